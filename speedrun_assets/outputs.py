"""A trained run, as a downstream asset and `speedrun get` receive it."""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun, Runs
from modal_resources.runs import Run as StoredRun
from modal_resources.settings import Settings
from speedrun_assets.evaluation import fetch_model
from speedrun_assets.reports.figures import summarize
from speedrun_assets.shown import Shown
from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.files import publishing
from training_code.runs.jobs import TrainJob

if TYPE_CHECKING:
    from training_code.evaluation import LanguageModel


@dataclass(frozen=True)
class Run:
    """A finished run. Each of its `figures` is an attribute too, such as `run.val_loss`."""

    figures: dict[str, Any]
    _run: FinishedRun = field(repr=False)
    _settings: Settings = field(repr=False)

    @classmethod
    def of(cls, run: FinishedRun, runner: Runner) -> Self:
        figures = summarize(run, runner.store) | {"target": runner.settings.target}
        return cls(figures, run, runner.settings)

    @classmethod
    def shown(cls, shown: Shown, settings: Settings) -> Self:
        """From the target and the home that it was trained in, whatever the settings name."""
        home = Path(shown.folder).parents[2] if shown.target == "local" else settings.home
        runner = Runner(replace(settings, target=shown.target, home=str(home)))
        return cls.of(runner.runs.require_finished(shown.run), runner)

    def __getattr__(self, name: str) -> Any:
        if name in (figures := vars(self).get("figures", {})):  # empty while it is unpickled
            return figures[name]
        raise AttributeError(f"A run has no {name!r}. Its figures are: {', '.join(figures)}.")

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Copies its weights, result and logs into `folder`, over any earlier download there."""
        return download(Runner(self._settings).runs, self._run, folder)

    def load_model(self) -> "LanguageModel":
        """In float32 on the CPU, wherever it was trained."""
        from training_code.evaluation import load_model

        return load_model(fetch_model(Runner(self._settings).store, self._run))


def download(runs: Runs, run: FinishedRun | StoredRun, folder: str | os.PathLike[str]) -> Path:
    to = Path(folder).expanduser().absolute()
    if damage := run.result and runs.damage(run.result):
        raise SpeedrunError(f"{damage}. Materialize {run.id.asset} again.")
    for_resuming = isinstance(run.job, TrainJob) and run.id.path / layout.CHECKPOINTS
    copies = {
        entry.path: to / entry.path.relative_to(run.id.path)
        for entry in runs.store.entries(run.id.path, recursive=True)
        if not (entry.is_dir or for_resuming in entry.path.parents)
    }
    if layout.RUNS.name in to.resolve().parts:
        raise SpeedrunError(f"{to} is among the stored runs. Name a folder of your own.")
    if not (to / layout.JOB).exists():
        for taken in filter(Path.exists, copies.values()):
            raise SpeedrunError(f"{taken} is in the way. Name another folder.")
    # The spec goes first, since it marks the folder as a download even if the rest fails.
    paths = sorted(copies, key=lambda path: copies[path] != to / layout.JOB)
    for path, file in zip(paths, runs.store.fetch(paths), strict=True):
        with publishing(copies[path]) as scratch:
            shutil.copyfile(file, scratch)
    return to
