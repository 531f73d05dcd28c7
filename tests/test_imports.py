"""The three packages depend in one direction, and the graph loads without the heavy libraries."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_by(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.partition(".")[0]) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("training_code", {"dagster", "modal", "pydantic", "modal_resources", "speedrun_assets"}),
        ("modal_resources", {"torch", "speedrun_assets"}),
        ("speedrun_assets", {"torch", "modal"}),
    ],
)
def test_no_file_imports_against_the_direction(package, forbidden):
    assert [(path, name) for path, name in imported_by(package) if name in forbidden] == []


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from speedrun_assets import defs", {"torch", "modal", "matplotlib", "scipy", "pyarrow"}),
        ("import speedrun_assets.cli", {"torch", "modal", "matplotlib", "scipy", "dagster"}),
        ("import modal_resources.cloud.container", {"torch", "dagster"}),
    ],
)
def test_loading_leaves_the_heavy_libraries_alone(code, absent, tmp_path):
    report = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", report], cwd=tmp_path, text=True)
    assert absent.isdisjoint(loaded.split())
