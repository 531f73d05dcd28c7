import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import launches
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.recipes.base import SCALES, Recipe
from training_code.runs import codec
from training_code.runs.files import publishing
from training_code.runs.jobs import Job

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)
SPEC = json.loads(codec.dumps(launches.job("a")))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_recipe_survives_json(name, scale):
    recipe = EXPERIMENTS[name].resolve(scale)
    assert codec.loads(Recipe, codec.dumps(recipe), "it") == recipe


def test_whoever_can_name_a_job_can_decode_every_recipe():
    code = "from training_code.runs.jobs import Recipe; print(*sorted(Recipe.kinds()))"
    kinds = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert kinds == ["ladder", "modded", "pairs", "track3"]


@given(st.sampled_from(sorted(SPEC)), JSON)
def test_a_wrong_value_gives_a_job_or_an_error_that_names_the_file(key, value):
    try:
        assert isinstance(codec.loads(Job, json.dumps(SPEC | {key: value}), "job.json"), Job)
    except SpeedrunError as error:
        assert str(error).startswith("job.json")


@given(st.binary())
def test_arbitrary_bytes_are_called_damaged(content):
    with pytest.raises(SpeedrunError, match=r"job\.json is damaged"):
        codec.loads(Job, content, "job.json")


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(codec.NewerFormatError, match=r"format 2.*Upgrade"):
        codec.loads(Job, json.dumps(SPEC | {"format": 2, "kind": "new"}), "job.json")


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), publishing(path) as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("result.json", "old")]


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ("adam_lr", "3e-4", 3e-4),
        ("adam_lr", ".5", 0.5),
        ("adam_lr", "1", 1.0),
        ("steps", "1_000", 1000),
        ("steps", "1e3", 1000),
        ("steps", 20, 20),
        ("compile", "False", False),
        ("train_shards", "none", None),
        ("precision", "float32", "float32"),
    ],
)
def test_fields_are_set_as_people_type_them(field, typed, value):
    assert getattr(EXPERIMENTS["tyler_step_3"].resolve("tiny", {field: typed}), field) == value


@given(st.sampled_from(sorted(EXPERIMENTS)), st.data())
def test_any_typed_value_is_taken_or_refused_in_words(name, data):
    experiment = EXPERIMENTS[name]
    field = data.draw(st.sampled_from(sorted(codec.encode(experiment.recipe))))
    typed = data.draw(
        st.text(max_size=6) | st.sampled_from(["0", "-1", "nan", "inf", "[]", "null"])
    )
    try:
        recipe = experiment.resolve("smoke", {field: typed}).fitted(1, None)
    except SpeedrunError as error:
        assert str(error).endswith(".")
    else:
        assert recipe.steps > 0
        assert codec.loads(Recipe, codec.dumps(recipe), "it") == recipe
