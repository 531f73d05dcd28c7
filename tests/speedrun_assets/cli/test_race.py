"""The race's standings from stored runs, and a sprint that really trains."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from speedrun_assets.catalog import Catalog
from speedrun_assets.cli.race import RACERS
from tests.support.cli import invoke
from tests.support.homes import finished
from training_code.data.shards import open_shard
from training_code.evaluation import load_model
from training_code.recipes.targets import SPRINT_TARGET_LOSS
from training_code.runs import codec, layout
from training_code.runs.jobs import Job

SPRINT = {"SPEEDRUN_SCALE": ""}


def store_race(home, misses=None, **options):
    for place, (name, experiment) in enumerate(RACERS.items()):
        losses = {0: 7.6, experiment.resolve("sprint").steps: 4.0 if name == misses else 3.9}
        finished(home, name, scale="sprint", losses=losses, time_s=64 / 2**place, **options)


def test_the_standings_give_each_gain_beside_the_published_one(home):
    store_race(home, misses="tyler_step_4")

    race = invoke("race", "--json", home=home, **SPRINT).lines[-1]

    first, second, third, missed, after, _, record = race["standings"]
    assert race["target_loss"] == SPRINT_TARGET_LOSS
    assert (first["token_gain"], first["published_token_gain"]) == (None, None)
    assert (third["token_gain"], third["time_gain"]) == (second["tokens"] / third["tokens"], 2)
    assert third["published_token_gain"] == pytest.approx(9664 / 5800)
    assert third["published_time_gain"] == pytest.approx(27_025 / 16_303)
    assert missed["tokens"] is missed["token_gain"] is after["time_gain"] is None
    assert record["published_time_gain"] is None  # it was timed on other GPUs
    assert Path(race["plot"]).read_bytes().startswith(b"\x89PNG")
    said = invoke("race", home=home, **SPRINT).out
    assert "missed" in said and said.endswith("plot: home/plots/race.png\n")


def test_on_other_data_there_is_no_gain_to_give(home):
    store_race(home, data="builtin")
    race = invoke("race", "--data", "builtin", "--json", home=home, **SPRINT).lines[-1]
    assert race["target_loss"] is None
    assert {(row["token_gain"], row["caveat"]) for row in race["standings"]} == {(None, "")}


@pytest.mark.parametrize("name", RACERS)
def test_each_racer_was_tuned_alike_and_its_curve_ends_just_under_the_target(name):
    searches = Catalog.load(Path(__file__).parents[3] / "tuning").searches.values()
    (search,) = (s for s in searches if s.parent.parent.name == name and s.goal == "steps")
    recipe, sprint = RACERS[name].resolve("sprint"), RACERS[name].sprint

    assert (search.trials, len(search.space)) == (11, 2)
    assert sprint.tuned.keys() - {"steps", "val_every"} == search.space.keys()
    assert all(getattr(recipe, field) in values for field, values in search.space.items())
    steps, loss = sprint.curve[-1]
    assert steps == recipe.steps and SPRINT_TARGET_LOSS - 0.05 <= loss <= SPRINT_TARGET_LOSS


def test_a_sprint_trains_writes_and_loads(home):
    short = ("--set", "steps=3", "--set", "layers=1", "--set", "val_tokens=256")

    run = invoke("run", "tyler_step_3", *short, "--sample", "--json", home=home, **SPRINT).json

    model, job = load_model(run["run_dir"]), codec.read(Job, Path(run["run_dir"], layout.JOB))
    tokens = open_shard(home / layout.DATA / job.data.folder / job.data.val.name)[:257].tolist()
    logits = model.logits(torch.tensor(tokens[:-1]).view(2, 128)).flatten(0, 1)
    nats = F.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="sum").item()
    text = model.tokenizer.decode_bytes(tokens[1:])
    assert logits.size(1) == 2048
    assert run["val_bpb"] == pytest.approx(nats / math.log(2) / len(text), abs=2e-3)
    assert run["sample"].startswith("We") and len(run["sample"]) > 2
