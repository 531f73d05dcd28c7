"""Everything that can be materialized: the built-in experiments and the user's `speedrun.toml`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.catalog import toml
from speedrun_assets.catalog.searches import Search
from training_code.errors import SpeedrunError, unknown
from training_code.recipes import EXPERIMENTS
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script

SHARDS = "fineweb_shards"
PAIRS = "sentence_pairs"
LEADERBOARD = "leaderboard"
JOBS = {
    "ladder": (f"key:{SHARDS} or group:ladder", "All six steps."),
    "record": (f"key:{SHARDS} or key:modded_nanogpt", "The modded-nanogpt record."),
    "everything": ("*", "Every asset, if that is within the cap."),
}
"""Each with its selection, in Dagster's syntax, and its description."""


def data_of(trainable: Trainable) -> str:
    """The asset that it trains on."""
    return SHARDS if isinstance(trainable, Script) or trainable.recipe.language_model else PAIRS


@dataclass(frozen=True)
class Catalog:
    experiments: dict[str, Experiment]
    scripts: dict[str, Script]
    comparisons: dict[str, toml.Comparison]
    searches: dict[str, Search]
    sweeps: dict[str, toml.Sweep]

    @classmethod
    def load(cls, folder: Path = Path()) -> Self:
        own = toml.load(folder / toml.FILE, EXPERIMENTS)
        return cls(**vars(replace(own, experiments=EXPERIMENTS | own.experiments)))

    @cached_property
    def trainables(self) -> dict[str, Trainable]:
        return {**self.experiments, **self.scripts}

    @cached_property
    def sweep_of(self) -> dict[str, str]:
        return {asset: name for name, sweep in self.sweeps.items() for asset in sweep.assets}

    @property
    def traces(self) -> dict[str, Experiment]:
        return {f"{name}_traces": experiment for name, experiment in self.experiments.items()}

    @property
    def evals(self) -> dict[str, Experiment]:
        return {f"{name}_eval": e for name, e in self.experiments.items() if data_of(e) == SHARDS}

    @property
    def names(self) -> list[str]:
        trained = (*self.trainables, *self.comparisons, *self.searches)
        return [SHARDS, PAIRS, *trained, *self.traces, *self.evals, LEADERBOARD]


def find_run(runs: Runs, name: str, scale: str | None) -> FinishedRun:
    """`ASSET/FINGERPRINT`, or the newest run of `ASSET`, at `scale` if there is one."""
    asset, _, folder = name.partition("/")
    known = dict.fromkeys([*Catalog.load().trainables, *(run.asset for run in runs.ids())])
    if asset not in known:
        raise unknown("asset", asset, known, listed=0)
    finished = {run.id.name: run for run in runs.finished(asset)}
    if not finished:
        raise SpeedrunError(
            f"{asset} has no finished run here. Train it with `speedrun run {asset}`, "
            "or name the --target that it was trained on."
        )
    if not folder:
        at_scale = [run for run in finished.values() if run.job.scale == scale]
        return runs.latest_intact(at_scale or list(finished.values()))
    if folder not in finished:
        raise unknown(f"finished run of {asset}", folder, finished)
    return finished[folder]
