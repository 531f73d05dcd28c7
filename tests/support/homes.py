"""Homes whose runs are written straight to disk, for testing what reads them."""

from modal_resources.planning.request import resolve
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun
from modal_resources.settings import Settings
from training_code.data.spec import DataFile, Dataset
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.files import Digest, publish
from training_code.runs.layout import RunId
from training_code.runs.results import Attempt, Ledger, Point, TrainResult


def open_runner(home, **options):
    return Runner(Settings.from_env(**{"home": str(home), "scale": "smoke"} | options))


def request_for(home, asset="tyler_step_3", **options):
    return resolve(EXPERIMENTS[asset], open_runner(home, **options).settings)[0]


def interrupted(
    home, asset="tyler_step_3", *, step=4, take=1, continues=None, request=None, **options
):
    """A run that got as far as a checkpoint at `step`, or with None, as far as its spec."""
    placed = request or request_for(home, asset, **options)
    shard = DataFile("shard.bin", 1, "0" * 64)
    data = Dataset(
        name=placed.source.name,
        version=placed.source.version,
        folder="none",
        val=shard,
        train=(shard,),
        pass_tokens=1,
        vocab=placed.source.vocab,
    )
    run = RunId(placed.asset, placed.key.fingerprint, take)
    job = placed.job(run, data, open_runner(home, **options).settings, continues)
    codec.write(home / run.path / layout.JOB, job)
    if step:
        publish(home / run.path / layout.CHECKPOINTS / str(step) / layout.MARKER, "{}")
    return job


def finished(home, asset="tyler_step_3", *, losses=None, time_s=10.0, result=None, **options):
    """`losses` are by step. `result` holds any other fields of the result."""
    job = interrupted(home, asset, **options)
    recipe, weights = job.recipe, job.run.path / layout.WEIGHTS
    losses = losses or {0: 11.0, recipe.steps: 7.0}
    curve = tuple(
        Point(step, recipe.tokens_after(step), time_s * step / recipe.steps, loss)
        for step, loss in losses.items()
    )
    publish(home / weights, "weights")
    digest = Digest.of(home / weights)
    fields = {
        "files": {str(weights): digest},
        "device": "a processor",
        "ranks": 1,
        "torch_version": "2.13.0",
        "curve": curve,
        "weights_sha256": digest.sha256,
        "reloaded_val_loss": curve[-1].val_loss,
    }
    outcome = TrainResult(**fields | (result or {}))
    codec.write(home / job.run.path / layout.LEDGER, Ledger((Attempt(0.0, time_s + 5, 0.0),)))
    codec.write(home / job.run.path / layout.RESULT, outcome)
    return FinishedRun(job.run, job, outcome)
