import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedrun_assets.catalog import toml
from training_code.errors import SpeedrunError
from training_code.recipes.ladder_steps import LADDER

BUILTIN = {experiment.name: experiment for experiment in LADDER}

FILE = """
[recipes.child]
parent = "faster"
set.steps = 7

[recipes.faster]
parent = "tyler_step_3"
description = "Ein Versuch für später"
set = { muon_lr = 0.002, steps = 9 }

[recipes.grid]
parent = "tyler_step_3"
sweep = { adam_lr = [0.003, 1e-5], clip_norm = ["none", 1] }

[scripts.fork]
folder = "fork"
script = "train_gpt.py"
files = ["*.py", "lib"]
args = ["--fast"]
packages = ["kernels"]
dockerfile = "Dockerfile"
minutes = 9

[comparisons.duel]
baseline = "grid_adam_lr_0p003_clip_norm_1"
candidate = "fork"
runs = 3
"""


@pytest.fixture
def load(tmp_path):
    names = "train_gpt.py", "kernels.py", "Dockerfile", "lib/a/b.cu", "lib/.env", "lib/.git/HEAD"
    for name in (*names, "lib/__pycache__/b.pyc"):
        (tmp_path / "fork" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fork" / name).write_text(f"# {name}")

    def load(text, encoding="utf-8"):
        (tmp_path / toml.FILE).write_bytes(text.encode(encoding))
        return toml.load(tmp_path / toml.FILE, BUILTIN)

    return load


def test_no_file_declares_nothing(tmp_path):
    assert toml.load(tmp_path / toml.FILE, BUILTIN) == toml.Workbench()


@pytest.mark.parametrize("scale", ["smoke", "tiny", "sprint", "full"])
def test_a_recipe_is_its_parent_with_changes_at_every_scale(load, scale):
    child = load(FILE).experiments["child"]
    difference = child.resolve(scale).difference(BUILTIN["tyler_step_3"].resolve(scale))
    assert {name: new for name, (_, new) in difference.items()} == {"muon_lr": 0.002, "steps": 7}
    assert (child.parent.name, child.parent.parent.name) == ("faster", "tyler_step_3")
    assert child.published is None


def test_a_sweep_names_each_combination_by_its_values(load):
    grid = {n: e.resolve("tiny") for n, e in load(FILE).experiments.items() if "grid" in n}
    assert {name: (recipe.adam_lr, recipe.clip_norm) for name, recipe in grid.items()} == {
        "grid_adam_lr_0p003_clip_norm_none": (0.003, None),
        "grid_adam_lr_0p003_clip_norm_1": (0.003, 1.0),
        "grid_adam_lr_1em05_clip_norm_none": (1e-5, None),
        "grid_adam_lr_1em05_clip_norm_1": (1e-5, 1.0),
    }


def test_a_script_takes_its_files_along_but_no_hidden_ones(load):
    workbench = load(FILE)
    fork = workbench.scripts["fork"]
    assert {name: base64.b64decode(data).decode() for name, data in fork.files.items()} == {
        name: f"# {name}" for name in ("train_gpt.py", "kernels.py", "lib/a/b.cu")
    }
    assert (fork.script, fork.args, fork.packages) == ("train_gpt.py", ("--fast",), ("kernels",))
    assert (fork.dockerfile, fork.minutes, fork.need().train_shards) == ("# Dockerfile", 9, 9)
    assert (workbench.comparisons["duel"].candidate, workbench.comparisons["duel"].runs) == (
        "fork",
        3,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(FILE.replace("\n", "\r\n"), encoding) == load(FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[recipes.child]", "[recipe.child]", "section 'recipe'. Did you mean 'recipes'"),
        ("[scripts.fork]", "[[scripts]]", r"\[scripts.NAME\]"),
        ('parent = "faster"', 'parnet = "faster"', "recipes.child: .* Did you mean 'parent'"),
        ('parent = "faster"', "", "recipes.child: parent is missing"),
        ('parent = "faster"', 'parent = "fastr"', "recipes.child: .* Did you mean 'faster'"),
        ('parent = "faster"', 'parent = "child"', "recipes.child go round in a circle"),
        ('parent = "faster"', 'parent = "grid"', "Unknown parent 'grid'.*grid_adam_lr"),
        ('parent = "faster"', "parent = faster", "line 3.*quotes"),
        ("set.steps", "steps", r"recipes.child: .*written set\.steps"),
        ("muon_lr =", "moun_lr =", "recipes.faster: .* Did you mean 'muon_lr'"),
        ("steps = 7", "steps = 7.5", "recipes.child: steps must be a whole number"),
        ("steps = 7", "steps = -1", "recipes.child: steps is -1"),
        ("0.002", "nan", "recipes.faster: muon_lr is nan"),
        ("[0.003, 1e-5]", "0.003", "sweep.adam_lr must be a list"),
        ("[0.003, 1e-5]", "[]", "sweep.adam_lr is empty"),
        ("[0.003, 1e-5]", "[0.003, 3e-3]", "repeats a value"),
        ("[0.003, 1e-5]", str(list(range(200))), "400 combinations"),
        ("sweep = {", "set.adam_lr = 1\nsweep = {", "adam_lr is in both"),
        ("recipes.child", "recipes.my-child", "letters, digits and underscores"),
        ("recipes.child", "recipes.Tyler_step_1", "belongs to tyler_step_1"),
        ("recipes.child", "recipes.tyler_step_1_eval", "belongs to tyler_step_1"),
        ("scripts.fork", "scripts.faster_traces", "belongs to faster"),
        ("comparisons.duel", "comparisons.leaderboard", "belongs to leaderboard"),
        ("recipes.child", "recipes.lambda", "Dagster reserves"),
        ('"train_gpt.py"', '"train_gtp.py"', "scripts.fork: .* Did you mean 'train_gpt.py'"),
        ('"train_gpt.py"', '"../speedrun.toml"', "not a path inside"),
        ('"lib"', '"/lib"', "not a path inside"),
        ('"lib"', '"*.rs"', r"files entry '\*.rs'"),
        ('folder = "fork"', 'folder = "frok"', "folder 'frok' does not exist"),
        ('["--fast"]', '"--fast"', "args must be a list"),
        ("minutes = 9", "minutes = 0", "minutes is 0"),
        ('candidate = "fork"', 'candidate = "frok"', "comparisons.duel: .* Did you mean 'fork'"),
        ("runs = 3", "runs = 1", "from 2 to 500"),
    ],
)
def test_a_mistake_names_its_place_and_remedy(load, old, new, message):
    with pytest.raises(SpeedrunError, match=f"speedrun.toml: .*({message})"):
        load(FILE.replace(old, new))


def test_data_among_a_scripts_files_is_refused(load, tmp_path):
    with (tmp_path / "fork/lib/shard.bin").open("wb") as file:
        file.truncate(17 * 2**20)
    with pytest.raises(SpeedrunError, match=r"shard\.bin being the largest"):
        load(FILE)


def test_every_name_that_dagster_reserves_is_refused(load):
    from dagster._core.definitions.utils import DISALLOWED_NAMES

    for name in DISALLOWED_NAMES:
        with pytest.raises(SpeedrunError, match="Dagster reserves"):
            load(f'[recipes.{name}]\nparent = "tyler_step_1"')


VALUES = st.recursive(
    st.booleans() | st.integers(-9, 2**40) | st.floats(-9, 9) | st.text("a.*/[\0", max_size=4),
    lambda items: st.lists(items, max_size=2),
    max_leaves=3,
)
SETTINGS = [line for line in FILE.splitlines() if " = " in line]


@given(line=st.sampled_from(SETTINGS), value=VALUES)
def test_any_value_loads_or_is_refused_in_words(tmp_path_factory, line, value):
    folder = tmp_path_factory.mktemp("toml")
    for name in ("train_gpt.py", "Dockerfile", "lib"):
        (folder / name).touch()
    text = FILE.replace(line, f"{line.split(' = ')[0]} = {json.dumps(value)}")
    (folder / toml.FILE).write_text(text.replace('folder = "fork"', ""), encoding="utf-8")
    try:
        assert "child" in toml.load(folder / toml.FILE, BUILTIN).experiments
    except SpeedrunError as error:
        assert toml.FILE in str(error)
