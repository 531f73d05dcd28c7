import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.cli import Outcome, environment

ROOT = Path(__file__).parents[1]
PACKAGES = ("training_code", "modal_resources", "speedrun_assets")


def test_the_wheel_holds_every_file_and_trains_from_an_empty_folder(tmp_path, home):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for package in PACKAGES:
        shutil.copytree(
            ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
        wheel.extractall(site)

    empty.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "speedrun_assets", "run", "tyler_step_3", "--json"],
        cwd=empty,
        env=environment(home, PYTHONPATH=str(site)),
        capture_output=True,
        text=True,
    )
    result = Outcome(done.returncode, done.stdout, done.stderr).json
    assert result["val_loss"] < result["initial_val_loss"]
    assert result["data"] == "builtin"
