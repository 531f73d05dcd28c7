"""A small corpus trains, or is refused with a remedy that is itself accepted."""

import re
import shlex

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from modal_resources.planning.request import resolve
from modal_resources.settings import Settings
from tests.support.cli import invoke
from tests.support.homes import finished
from training_code.data.shards import write_shard
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.runs.remarks import remarks

MODELS = st.sampled_from([name for name, each in EXPERIMENTS.items() if each.recipe.language_model])
SCALES = st.sampled_from(["smoke", "tiny", "sprint", "full"])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """By its tokens, of which a tenth are for validation."""
    folder = tmp_path_factory.mktemp("corpora")

    def of(tokens):
        if not (place := folder / str(tokens)).exists():
            write_shard(place / "a_val_000000.bin", np.arange(tokens // 10) % 2000)
            write_shard(place / "a_train_000001.bin", np.arange(tokens * 9 // 10) % 2000)
        return {"home": str(folder / "home"), "data": str(place)}

    return of


def accepted_or_remedied(asset, overrides, **options):
    """The request, after at most one remedy. None if the refusal gave no values."""

    def request(changes):
        return resolve(EXPERIMENTS[asset], Settings(overrides=overrides | changes, **options))[0]

    try:
        return request({})
    except SpeedrunError as refusal:
        offered = re.findall(r"[Ss]et ('?\w+=\S+?)\.?(?=,? |$)", str(refusal))
    return request(dict(shlex.split(w)[0].split("=") for w in offered)) if offered else None


@given(MODELS, SCALES, st.sampled_from([5000, 20_011, 125_000, 2_000_000]), st.data())
def test_a_small_corpus_trains_as_it_is_or_with_the_remedy(corpus, asset, scale, tokens, data):
    overrides = data.draw(st.sampled_from([{}, {"val_tokens": 2**21}, {"steps": 50}]))
    procs = data.draw(st.sampled_from([1, 2, 8]))
    request = accepted_or_remedied(asset, overrides, scale=scale, procs=procs, **corpus(tokens))
    assert request.recipe.need().val_tokens <= tokens // 10


@given(
    MODELS,
    SCALES,
    st.sampled_from("width heads seq_len rows_per_step micro_batch val_tokens".split()),  # noqa: SIM905
    st.integers(1, 200),
    st.integers(1, 8),
    st.sampled_from([None, 22, 79]),
)
@example("tyler_step_1", "full", "micro_batch", 100, 2, 22)
def test_a_value_that_a_refusal_suggests_is_accepted(asset, scale, field, value, ranks, gib):
    def fit(changes):
        EXPERIMENTS[asset].resolve(scale, changes).fitted(ranks, gib)

    assume(not (gib == 22 and asset == "modded_nanogpt"))  # which needs a larger GPU anyway
    assume(ranks in (1, 2, 4, 8) or field == "rows_per_step")  # one mistake at a time
    try:
        fit({field: value})
    except SpeedrunError as refusal:
        if offered := re.findall(r"[Ss]et (\w+)=(\d+)", str(refusal)):
            fit({field: value} | dict(offered))


def test_plan_and_the_result_say_what_a_small_corpus_does(corpus, home):
    data = corpus(20_011)["data"]
    said = invoke("plan", "tyler_step_3", "--scale", "tiny", "--data", data, home=home).out
    assert "The data is passed over 13.6 times" in said
    assert "Validation shrinks to 1,920 tokens, from 16,384" in said

    losses = {0: 11.0, 60: 5.0, 120: 5.5}
    run = finished(home, scale="tiny", data=data, losses=losses, result={"epochs": 13.6})
    shrunk, passes, upwards = remarks(run.job, run.result)
    assert "on 1,920 tokens, not 16,384" in shrunk and "13.6 times" in passes
    assert "from 5.0000 at step 60 to 5.5000" in upwards
    ample = finished(home, data=data, result={"epochs": 0.1})
    assert remarks(ample.job, ample.result) == []


def test_a_loss_that_swings_within_each_pass_has_not_turned_upwards(corpus, home):
    """A sprint, fine-tuned on a book."""
    swings = [5.82, 4.11, 4.11, 4.33, 3.81, 3.87, 4.23, 3.71, 3.67, 3.80]
    losses = dict(zip(range(0, 250, 25), swings, strict=True)) | {240: 3.74}
    run = finished(home, data=corpus(20_011)["data"], losses=losses, result={"epochs": 3.1})
    assert remarks(run.job, run.result) == []
