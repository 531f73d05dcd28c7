import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedrun_assets.catalog import Catalog
from speedrun_assets.search.proposals import propose
from speedrun_assets.search.space import Choices, Range, holds, parse_space
from training_code.errors import SpeedrunError
from training_code.recipes.ladder_steps import MUON

LIST = "space = { warmup = [0, 2] }"


def load(folder, *lines):
    text = "\n".join(["[searches.tune]", "parent = 'tyler_step_3'", *lines])
    (folder / "speedrun.toml").write_text(text)
    return Catalog.load(folder).searches["tune"]


def test_a_space_as_people_write_it(tmp_path):
    search = load(
        tmp_path,
        "minutes = 20",
        "[searches.tune.space]",
        "adam_lr = { low = '1e-3', high = 1, log = true }",
        "warmup = [40, 0, 20, 20]",
        "steps = { low = 1e2, high = 200 }",
        "activation = ['relu2', 'gelu']",
    )
    assert search.space == {
        "adam_lr": Range(0.001, 1.0, log=True),
        "warmup": Choices((0, 20, 40)),
        "steps": Range(100, 200),
        "activation": Choices(("relu2", "gelu")),
    }
    assert search.space["steps"].whole and not search.space["adam_lr"].whole
    assert search.confirm == 3


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ([LIST], "no limit"),
        (["trials = 3"], "space is empty"),
        (["trials = 0", LIST], "trials is 0"),
        (["trials = 501", LIST], "500 or fewer"),
        (["minutes = inf", LIST], "minutes is inf"),
        (["trials = 3", "confirm = -1", LIST], "confirm is -1"),
        (["trials = 3", "goal = 'step'", LIST], "Did you mean 'steps'"),
        (["trials = 3", "target_loss = 4", LIST], 'goal = "steps"'),
        (["trial = 3", LIST], "Did you mean 'trials'"),
        (["trials = 3", "space.adam_rl = [1]"], "Did you mean 'adam_lr'"),
        (["trials = 3", "space.adam_lr = []"], "space.adam_lr: Give a list"),
        (["trials = 3", "space.adam_lr = 0.1"], "space.adam_lr: Give a list"),
        (["trials = 3", "space.adam_lr = [nan]"], "out of bounds"),
        (["trials = 3", "space.adam_lr = { low = 1, high = 1 }"], "space.adam_lr: The range from"),
        (["trials = 3", "space.adam_lr = { low = 1 }"], "needs two numbers"),
        (["trials = 3", "space.adam_lr = { min = 0, high = 1 }"], "Unknown key 'min'"),
        (["trials = 3", "space.adam_lr = { low = 0, high = 1, log = true }"], "cannot start at 0"),
        (["trials = 3", "space.warmup = { low = 0.5, high = 2 }"], "a whole number"),
        (["trials = 3", "space.activation = ['silu']"], "Unknown activation 'silu'"),
    ],
)
def test_a_bad_search_is_refused_by_name(tmp_path, lines, said):
    with pytest.raises(SpeedrunError, match=rf"searches\.tune: .*{re.escape(said)}"):
        load(tmp_path, *lines)


ATOMS = st.booleans() | st.integers(-5, 2**40) | st.floats() | st.sampled_from(["gelu", "none", ""])
ENDS = st.dictionaries(st.sampled_from(["low", "high"]), ATOMS, min_size=1)
VALUES = ATOMS | st.lists(ATOMS, max_size=3) | st.builds(dict, ENDS, log=st.booleans())
SOUND = st.builds(dict, low=st.floats(1e-9, 1), high=st.floats(1, 1e3), log=st.booleans())
FIELDS = st.sampled_from(["adam_lr", "warmup", "activation", "clip_norm", "compile"])


@given(st.dictionaries(FIELDS, VALUES | SOUND, min_size=1, max_size=2))
def test_any_space_is_refused_or_holds_all_that_is_proposed(table):
    try:
        space = parse_space(table, MUON)
    except SpeedrunError as error:
        assert str(error).startswith("space.")
        return
    for point in itertools.islice(propose(space, [], seed=0), 5):
        assert holds(space, point)
        assert {name: getattr(MUON.changed(point), name) for name in point} == point
