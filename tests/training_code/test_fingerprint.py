import shutil
from pathlib import Path

import pytest

import training_code
from training_code.fingerprint import code_version, read_code_version


def version_after(tmp_path, family, module, edit):
    copy = tmp_path / "training_code"
    shutil.copytree(Path(training_code.__file__).parent, copy)
    (copy / module).write_text(edit((copy / module).read_text()))
    return code_version(family, copy)


def test_comments_docstrings_and_blank_lines_do_not_count(tmp_path):
    def reword(text):
        return "# A remark.\n\n" + text.replace('"""', '"""Reworded. ', 1)

    assert version_after(tmp_path, "ladder", "models/gpt.py", reword) == code_version("ladder")


@pytest.mark.parametrize(
    ("family", "module", "counts"),
    [
        ("ladder", "models/gpt.py", True),
        ("ladder", "optim/newton_schulz.py", True),
        ("ladder", "data/loader.py", True),
        ("ladder", "recipes/ladder.py", True),
        ("ladder", "loop.py", True),
        ("modded", "recipes/modded_schedule.py", True),
        ("modded", "models/modded/model.py", True),
        ("pairs", "models/classifiers.py", True),
        ("ladder", "models/modded/model.py", False),
        ("ladder", "tracking.py", False),
        ("pairs", "data/hub.py", False),
    ],
)
def test_a_statement_counts_where_it_can_change_the_result(tmp_path, family, module, counts):
    edited = version_after(tmp_path, family, module, lambda text: text + "\nEDITED = 1\n")
    assert (edited != code_version(family)) == counts


@pytest.mark.parametrize(
    ("module", "line"),
    [("models/mine.py", "from .mine import K"), ("mine.py", "from training_code import mine")],
)
def test_a_module_that_a_contestant_adds_counts_too(tmp_path, module, line):
    version_after(tmp_path, "ladder", "models/gpt.py", lambda text: f"{text}\n{line}\n")
    versions = set()
    for value in (1, 2):
        (tmp_path / "training_code" / module).write_text(f"K = {value}")
        versions.add(read_code_version("ladder", tmp_path / "training_code"))
    assert len(versions) == 2
