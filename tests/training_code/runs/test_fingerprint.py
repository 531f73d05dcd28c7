import shutil
import subprocess
import sys

import pytest

from training_code.recipes import EXPERIMENTS
from training_code.runs import codec
from training_code.runs.files import publish
from training_code.runs.fingerprint import (
    MANIFEST,
    NOT_NUMERICAL,
    PACKAGE,
    Manifest,
    code_of,
    numerical_files,
    read_code,
)
from training_code.verify import golden

FAMILIES = codec.read(Manifest, PACKAGE / MANIFEST).families
ADAMW, SHARDS, TRAINER = "optim/adamw.py", "data/shards.py", "ladder/trainer.py"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "training_code")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def append(path, line):
    path.write_text(f"{path.read_text()}\n{line}\n")


def renew(copy, *options):
    command = [sys.executable, "-m", "training_code.verify.golden", *options]
    return subprocess.run(command, cwd=copy.parent, capture_output=True, text=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_manifest_is_current(family):
    stale = "The numerical code was edited. Before a release, run `make manifest`."
    files = numerical_files(family, shipped=FAMILIES[family])
    assert files == FAMILIES[family].files, stale
    assert code_of(family).version == FAMILIES[family].id


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_golden_runs_agree(name):
    deviations = golden.compare(name)
    assert len(deviations) > 24
    assert [str(deviation) for deviation in deviations if not deviation.passed] == []


def test_every_module_that_is_left_out_exists():
    paths = {module: PACKAGE.joinpath(*module.split(".")) for module in NOT_NUMERICAL}
    assert [m for m, p in paths.items() if not (p.is_dir() or p.with_suffix(".py").exists())] == []


def test_comments_docstrings_messages_and_line_ends_do_not_count(copy):
    edit(copy / ADAMW, '"""', '# A remark.\n\n"""Reworded. ')
    edit(copy / SHARDS, "holds Llama 3 tokens", "has the tokens of another model")
    edit(copy / SHARDS, "Restore it, or", "Put it back, or")
    edit(copy / "loop.py", "Compiling, off the clock", "Compiling, which is not timed")
    (copy / TRAINER).write_bytes((copy / TRAINER).read_bytes().replace(b"\n", b"\r\n"))
    edit(copy / "ops/cpu/softmax.cpp", "// The cap and", "// A remark.\n\n// Reworded. The cap and")
    edit(copy / "recipes/pairs.py", "learns to spot", "is taught to spot")
    assert read_code("ladder", copy) == code_of("ladder")
    assert read_code("pairs", copy) == code_of("pairs")


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (ADAMW, "amsgrad=False", "amsgrad=True"),
        (SHARDS, "offset=HEADER_BYTES", "offset=1022"),
        ("ops/cpu/common.cpp", "x > 80.f", "x > 70.f"),
        ("ops/cpu/matmul.cpp", "kTileRows = 6", "kTileRows = 4"),
    ],
)
def test_a_changed_constant_counts(copy, module, old, new):
    edit(copy / module, old, new)
    assert read_code("ladder", copy).version != code_of("ladder").version


@pytest.mark.parametrize(
    ("family", "module", "counts"),
    [
        ("ladder", "ladder/model.py", True),
        ("ladder", "optim/newton_schulz.py", True),
        ("ladder", "ladder/loader.py", True),
        ("ladder", "recipes/ladder.py", True),
        ("ladder", "loop.py", True),
        ("ladder", "__main__.py", True),
        ("ladder", "optim/__init__.py", True),
        ("ladder", "recipes/__init__.py", False),
        ("modded", SHARDS, True),
        ("modded", "recipes/modded_schedule.py", True),
        ("modded", "modded/model.py", True),
        ("pairs", "pairs/model.py", True),
        ("ladder", "modded/model.py", False),
        ("modded", "ladder/loader.py", False),
        ("modded", "recipes/ladder.py", False),
        ("ladder", "engine/wandb_tracker.py", False),
        ("pairs", "data/hub/client.py", False),
    ],
)
def test_a_statement_counts_where_it_can_change_the_result(copy, family, module, counts):
    append(copy / module, "EDITED = 1")
    assert (read_code(family, copy).version != code_of(family).version) == counts


@pytest.mark.parametrize(
    ("module", "line"),
    [("optim/mine.py", "from .mine import K"), ("mine.py", "from training_code import mine")],
)
def test_a_module_that_a_contestant_adds_counts_too(copy, module, line):
    append(copy / ADAMW, line)
    versions = set()
    for value in (1, 2):
        (copy / module).write_text(f"K = {value}")
        versions.add(read_code("ladder", copy).version)
    assert len(versions) == 2


def test_a_family_of_the_users_own_needs_no_manifest(copy):
    publish(copy / "mine" / "trainer.py", "K = 1")
    before = read_code("mine", copy)
    (copy / "mine" / "trainer.py").write_text("K = 2")
    assert read_code("mine", copy).version != before.version


@pytest.mark.exhaustive
def test_a_moved_module_keeps_the_id_once_the_manifest_is_renewed(copy):
    (copy / ADAMW).rename(copy / "optim" / "moved.py")
    edit(copy / TRAINER, "training_code.optim.adamw", "training_code.optim.moved")
    assert read_code("ladder", copy).version != code_of("ladder").version

    assert renew(copy).returncode == 0
    assert read_code("ladder", copy).version == code_of("ladder").version
    assert read_code("ladder", copy).build != code_of("ladder").build


def test_other_maths_is_refused_the_id(copy):
    edit(copy / ADAMW, "self._betas[1]", "self._betas[1] + 0.001")
    refused = renew(copy)
    assert (refused.returncode, "NEW_MATHS=ladder" in refused.stderr) == (1, True)
    assert (copy / MANIFEST).read_bytes() == (PACKAGE / MANIFEST).read_bytes()


@pytest.mark.exhaustive
def test_other_maths_can_be_declared(copy):
    edit(copy / ADAMW, "self._betas[1]", "self._betas[1] + 0.001")
    assert renew(copy, "--new-maths", "ladder").returncode == 0
    assert renew(copy).returncode == 0
    assert read_code("ladder", copy).version != code_of("ladder").version
    assert read_code("modded", copy) == code_of("modded")
