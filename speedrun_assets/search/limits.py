"""A search's minutes and dollars, which cover all that it has ever run, confirming included."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from modal_resources.planning.estimate import Duration
from modal_resources.supervisor.protocol import RESERVE_S
from speedrun_assets.catalog.searches import Search
from speedrun_assets.search.trials import Trial
from training_code.recipes.base import Recipe
from training_code.recipes.script import Script
from training_code.runs.jobs import TrainJob


@dataclass(frozen=True)
class Limits:
    search: Search
    runs: Collection[Trial]
    usd_per_s: float
    setup_s: float
    """Still to pay before the next run."""
    guess: Duration
    """For `guessed`. It serves until trials have been timed."""
    guessed: Recipe | Script

    @property
    def spent_usd(self) -> float:
        return sum(run.ledger.spent_usd for run in self.runs)

    @property
    def left_s(self) -> dict[str, float]:
        """By the key of each limit that applies."""
        search, left = self.search, {}
        if search.minutes:
            left["minutes"] = 60 * search.minutes - sum(run.ledger.seconds for run in self.runs)
        if search.max_cost_usd and self.usd_per_s:
            left_usd = search.max_cost_usd - self.spent_usd
            left["max_cost_usd"] = left_usd / self.usd_per_s - RESERVE_S
        return {key: seconds - self.setup_s for key, seconds in left.items()}

    def seconds(self, work: Recipe | Script) -> float:
        """That a warm worker would spend on it."""
        rates, overheads = [], []
        for trial in self.runs:
            if run := trial.run:
                done = _size(run.job.recipe) if isinstance(run.job, TrainJob) else 1.0
                rates.append(run.result.final.train_time_s / done)
                overheads.append(max(trial.ledger.seconds - run.result.final.train_time_s, 0.0))
        rate = median(rates or [(self.guess.run_s or 0.0) / _size(self.guessed)])
        return rate * _size(work) + median(overheads[1:] or [0.0])  # the first one started up


def _size(work: Recipe | Script) -> float:
    """A script's trials are taken to be alike."""
    return work.flops() if isinstance(work, Recipe) else 1.0
