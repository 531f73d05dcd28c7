"""Results, grouped so that only like is ranked against like."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean
from typing import Any, NamedTuple

from modal_resources.identity import Conditions, RunKey, pool
from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun
from speedrun_assets.compare.track3 import THRESHOLD
from speedrun_assets.reports import captions
from training_code.recipes.experiment import Experiment, Published
from training_code.runs.jobs import Job, TrainJob
from training_code.runs.results import Point


class MeanPoint(NamedTuple):
    step: int
    tokens: int | None
    train_time_s: float
    val_losses: list[float]
    """One for each run."""


@dataclass(frozen=True)
class Entry:
    """Every seed and take of one recipe and build, or of one version of a script, as means."""

    runs: tuple[FinishedRun, ...]
    trainable: Trainable | None
    """None if the asset is no longer declared."""
    diverged: int = 0
    """Further seeds of it, which have no result."""

    @property
    def latest(self) -> FinishedRun:
        return self.runs[-1]

    @property
    def experiment(self) -> Experiment | None:
        return self.trainable if isinstance(self.trainable, Experiment) else None

    @property
    def overrides(self) -> dict[str, Any]:
        return captions.overrides(self.latest.job, self.trainable)

    @property
    def name(self) -> str:
        return captions.caption(self.latest.id.asset, self.overrides)

    @property
    def description(self) -> str:
        return captions.description(self.latest.job, self.trainable)

    @property
    def val_loss(self) -> float:
        return fmean(run.result.final.val_loss for run in self.runs)

    @property
    def time_s(self) -> float:
        return self._mean_time_s([run.result.final for run in self.runs])

    @property
    def curve(self) -> list[MeanPoint]:
        """At the validations that all of its runs made."""
        by_step = [{point.step: point for point in run.result.curve} for run in self.runs]
        shared = (
            [run[step] for run in by_step]
            for step in by_step[0]
            if all(step in run for run in by_step)
        )
        return [
            MeanPoint(at[0].step, at[0].tokens, self._mean_time_s(at), [p.val_loss for p in at])
            for at in shared
        ]

    @property
    def finishes(self) -> list[Point]:
        """Where each run met the target, or ended. Empty unless all did, or their mean loss does.

        The mean of only the lucky ones would flatter it.
        """
        if self.diverged or not (target := self.latest.job.target_loss):
            return []
        job = self.latest.job
        if isinstance(job, TrainJob) and job.recipe.track == 3:
            return self._valid_claim(target)
        points = [run.result.first_below(target) or run.result.final for run in self.runs]
        met = self.val_loss <= target or all(point.val_loss <= target for point in points)
        return points if met else []

    @property
    def target_time_s(self) -> float | None:
        return self._mean_time_s(self.finishes) if self.finishes else None

    @property
    def target_step(self) -> float | None:
        return fmean(point.step for point in self.finishes) if self.finishes else None

    @property
    def published(self) -> Published | None:
        full = self.latest.job.scale == "full"
        return self.experiment.published if self.experiment and full and self._races else None

    @property
    def broken_rules(self) -> list[str]:
        job = self.latest.job
        return job.recipe.broken_rules(job.scale) if isinstance(job, TrainJob) else []

    @property
    def caveat(self) -> str:
        sprint = self.experiment and self.latest.job.scale == "sprint" and self.experiment.sprint
        return sprint.caveat if sprint and self._races else ""

    @property
    def warnings(self) -> list[str]:
        stalled, seeds = sum(bool(run.result.stalls) for run in self.runs), len(self.runs)
        counts = {"diverged": self.diverged, "stalled": stalled}
        troubles = (f"{n} of {seeds + self.diverged} {what}" for what, n in counts.items() if n)
        return [*troubles, *self.broken_rules]

    def _valid_claim(self, target: float) -> list[Point]:
        """Track 3 takes one step for all runs, and at full scale a margin for their noise."""
        seeds = len({run.job.seed for run in self.runs})
        margin = THRESHOLD / math.sqrt(seeds) if self.latest.job.scale == "full" else 0.0
        steps = zip(*(run.result.curve for run in self.runs), strict=False)
        return next(([*at] for at in steps if fmean(p.val_loss for p in at) <= target - margin), [])

    def _mean_time_s(self, points: list[Point]) -> float:
        """Without the runs that stalled, unless all did."""
        sound = [p for p, run in zip(points, self.runs, strict=True) if not run.result.stalls]
        return fmean(point.train_time_s for point in sound or points)

    @property
    def _races(self) -> bool:
        """It is a built-in recipe, unchanged and in its race."""
        return bool(captions.reference_curve(self.latest.job, self.trainable))


@dataclass(frozen=True)
class Group:
    title: str
    track: int
    entries: tuple[Entry, ...]
    """Best first: by time to the target, or in track 3 by updates, and then by loss."""

    def parent(self, entry: Entry) -> Entry | None:
        """The parent's latest entry with the same overrides and the same build."""
        parent = entry.experiment and entry.experiment.parent
        alike = [e for e in self.entries if parent and e.latest.id.asset == parent.name]
        build = entry.latest.result.build
        alike = [
            e for e in alike if (e.overrides, e.latest.result.build) == (entry.overrides, build)
        ]
        return max(alike, key=lambda e: e.latest.result.finished_at, default=None)


def group(
    runs: Iterable[FinishedRun], trainables: Mapping[str, Trainable], diverged: Iterable[Job] = ()
) -> list[Group]:
    """The language models among `runs`, the largest scale first. A search ranks its own."""
    found: dict[Conditions, dict[Any, list[FinishedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: run.result.finished_at):
        job, result = run.job, run.result
        is_trial = job.part_of == run.id.asset
        if not is_trial and (not isinstance(job, TrainJob) or job.recipe.language_model):
            found[Conditions.of(job, result)][run.id.asset, pool(job, result)].append(run)

    groups, lost = [], Counter((job.run.asset, RunKey.of(job).experiment) for job in diverged)
    for conditions, same in sorted(found.items()):
        entries = [
            Entry(tuple(runs), trainables.get(asset), lost[asset, runs[0].key.experiment])
            for (asset, _), runs in same.items()
        ]
        entries.sort(key=lambda entry: _rank(entry, conditions.track))
        job = entries[0].latest.job
        validation = f"{conditions.val_tokens:,}" if conditions.val_tokens else "the script's own"
        title = (
            f"{job.scale} scale · {PurePath(job.data.name).name} {job.data.version[:8]} · "
            f"{conditions.hardware or 'track 3'} · {validation} validation tokens"
        ) + (f" · target {job.target_loss}" if job.target_loss else "")
        groups.append(Group(title, conditions.track, tuple(entries)))
    return groups


def _rank(entry: Entry, track: int) -> tuple[float, ...]:
    """What breaks the rules would win easily, so it comes last."""
    score = entry.target_step if track == 3 else entry.target_time_s
    return bool(entry.diverged or entry.broken_rules), score or math.inf, entry.val_loss
