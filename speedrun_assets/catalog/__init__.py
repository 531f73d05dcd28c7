"""Everything that can be materialized: the built-in experiments and the user's `speedrun.toml`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.catalog import toml
from training_code.errors import SpeedrunError, unknown
from training_code.recipes import EXPERIMENTS
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script

SHARDS = "fineweb_shards"
PAIRS = "sentence_pairs"
LEADERBOARD = "leaderboard"
MISTAKE = "fix_speedrun_toml"
JOBS = {
    "ladder": "All six steps.",
    "record": "The modded-nanogpt record.",
    "everything": "Every asset of the speedrun, if that is within the cap.",
}


def data_of(trainable: Trainable) -> str:
    """The asset that it trains on."""
    return SHARDS if isinstance(trainable, Script) or trainable.recipe.language_model else PAIRS


def has_loss(trainable: Trainable) -> bool:
    return isinstance(trainable, Experiment) or trainable.reports_loss


def upstream_of(trainable: Trainable) -> list[str]:
    """Its data, unless it names its own, and the asset whose weights it starts from."""
    if isinstance(trainable, Script):
        return [SHARDS] * (trainable.train_shards != 0)
    return [data_of(trainable)] * (not trainable.data) + [*filter(None, [trainable.starts_from])]


@dataclass(frozen=True)
class Catalog(toml.Workbench):
    """With the built-in experiments before the file's own."""

    mistake: str | None = None
    """Why it holds only what is built in."""

    @classmethod
    def load(cls, folder: Path = Path()) -> Self:
        return cls._of(toml.load(folder / toml.FILE, EXPERIMENTS))

    @classmethod
    def despite_mistakes(cls, file: Path = Path(toml.FILE)) -> Self:
        try:
            return cls._of(toml.load(file, EXPERIMENTS))
        except SpeedrunError as error:
            return replace(cls._of(toml.Workbench()), mistake=str(error))

    @classmethod
    def _of(cls, own: toml.Workbench) -> Self:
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
        mistake = [MISTAKE] * bool(self.mistake)
        return [SHARDS, PAIRS, *trained, *self.traces, *self.evals, LEADERBOARD, *mistake]

    @property
    def jobs(self) -> dict[str, list[str]]:
        ladder = [name for name, each in self.experiments.items() if each.group == "ladder"]
        selections = [SHARDS, *ladder], [SHARDS, "modded_nanogpt"], self.names
        return dict(zip(JOBS, selections, strict=True))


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
