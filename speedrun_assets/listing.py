"""Every run of a home as a record, for `speedrun ls` and for pandas."""

import os
from typing import TYPE_CHECKING, Any

from modal_resources.planning.request import Trainable
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun, Run
from modal_resources.settings import Settings
from speedrun_assets import checks, environment
from speedrun_assets.catalog import Catalog
from speedrun_assets.reports.captions import overrides
from speedrun_assets.reports.figures import summarize
from training_code.runs.codec import encode
from training_code.runs.jobs import TraceJob, TrainJob
from training_code.runs.results import ScriptResult, TrainResult

if TYPE_CHECKING:
    import pandas as pd

Folder = str | os.PathLike[str]

_OF_EVERY_ROW = ("asset", "fingerprint", "take", "status", "scale", "seed", "val_loss")
_OF_A_CURVE = (
    *("asset", "fingerprint", "take", "scale", "seed"),
    *("step", "tokens", "train_time_s", "val_loss"),
)


def results(home: Folder | None = None, target: str | None = None) -> "pd.DataFrame":
    """A row for each run, with columns for its figures, its recipe's fields and its checks.

    `home` and `target` default to those of the commands.
    """
    import pandas as pd

    runner, rows = _open(home, target), []
    trainables = known_trainables(Catalog.despite_mistakes())
    for run in runner.runs.all():
        if isinstance(run.job, TraceJob):
            continue
        trainable = trainables.get(run.id.asset)
        row = listing(run, runner, trainable)
        if run.job and isinstance(run.result, TrainResult):
            finished = FinishedRun(run.id, run.job, run.result)
            row |= checks.verdicts(finished, trainable, runner.runs)
        row["step"] = row.get("steps") if row["status"] == "finished" else row.pop("steps", None)
        recipe = row.pop("recipe", None) or {}
        rows.append(row | {name: value for name, value in recipe.items() if name not in row})
    columns = dict.fromkeys([*_OF_EVERY_ROW, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns))


def curves(home: Folder | None = None, target: str | None = None) -> "pd.DataFrame":
    """A row for each validation of each finished run. Join it to `results` on the first three."""
    import pandas as pd

    rows = [
        vars(run.id) | {"scale": run.job.scale, "seed": run.job.seed} | vars(point)
        for run in _open(home, target).runs.finished()
        for point in run.result.curve
    ]
    return pd.DataFrame(rows, columns=list(_OF_A_CURVE))


def listing(run: Run, runner: Runner, trainable: Trainable | None) -> dict[str, Any]:
    figures = brief(run, runner, trainable) | {"run_dir": runner.store.locate(run.id.path)}
    if job := run.job:
        figures["recipe"] = job.recipe.values if isinstance(job, TrainJob) else None
        if isinstance(run.result, TrainResult):
            figures |= summarize(FinishedRun(run.id, job, run.result), runner.store)
    return figures


def brief(run: Run, runner: Runner, trainable: Trainable | None) -> dict[str, Any]:
    """Enough for a row of a table."""
    figures: dict[str, Any] = {
        "asset": run.id.asset,
        "fingerprint": run.id.fingerprint,
        "take": run.id.take,
        "name": run.id.name,
        "owner": run.owner,
        "problem": run.problem or (run.result and runner.runs.damage(run.result, thorough=False)),
    }
    if job := run.job:
        figures |= {"scale": job.scale, "data": job.data.name, "seed": job.seed, "notes": job.notes}
        figures["part_of"] = job.part_of
        figures["changes"] = encode(overrides(job, trainable))
        if isinstance(run.result, TrainResult):
            end = run.result.final
            figures |= {"val_loss": end.val_loss, "train_time_s": end.train_time_s}
            figures["steps"] = end.step
        elif isinstance(run.result, ScriptResult):
            figures["time_s"] = run.result.time_s
    if figures["problem"]:
        return figures | {"status": "damaged" if run.result else "unreadable"}
    if run.result:
        return figures | {"status": "finished"}
    ending = runner.runs.ending(run.id)
    status = (
        "running" if runner.backend.is_live(run.id) else ending.status if ending else "interrupted"
    )
    step, error = runner.runs.checkpoint_step(run.id), ending.message if ending else None
    return figures | {"status": status, "steps": step or None, "error": error}


def known_trainables(catalog: Catalog) -> dict[str, Trainable]:
    """A search's trials are told from its parent."""
    return catalog.trainables | {name: s.parent for name, s in catalog.searches.items()}


def _open(home: Folder | None, target: str | None) -> Runner:
    environment.load()
    return Runner(Settings.from_env(home=home and os.fspath(home), target=target))
