"""One side of a comparison: how each of its runs went."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple, Self

from training_code.logs.reading import Log
from training_code.logs.writing import Setup

VAL_LOSS = "val_loss"


class Reading(NamedTuple):
    val_loss: float
    train_time_s: float | None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one run ended. The loss of one that diverged is not finite."""

    name: str
    steps: int
    val_loss: float
    train_time_s: float | None
    setup: Setup
    curve: dict[int, Reading] = field(default_factory=dict)
    stalls: tuple[str, ...] = ()
    in_track_3s_style: bool = False
    fields: frozenset[str] = frozenset()
    """Of its log, beside `val_loss`."""

    @classmethod
    def of_log(cls, name: str, log: Log, metric: str) -> Self:
        """As far as it got. One that ends without `metric` stands on its plain validation loss."""
        end = log.validations[-1].step if log.validations else 0
        fields = frozenset(name for line in log.lines if line.step >= end for name in line.others)
        readings = (
            (n, n.others.get(metric) if metric in fields else n.val_loss) for n in log.lines
        )
        stated = [(line, loss) for line, loss in readings if loss is not None]
        curve = {line.step: Reading(loss, line.train_time_s) for line, loss in stated}
        last = curve[max(curve)] if curve else Reading(math.nan, None)
        return cls(
            name=name,
            steps=log.lines[-1].step if log.lines else 0,
            val_loss=math.nan if log.diverged else last.val_loss,
            train_time_s=last.train_time_s,
            setup=log.setup,
            curve=curve,
            fields=fields,
            stalls=tuple(log.stalls),
            in_track_3s_style=log.in_track_3s_style,
        )

    @property
    def diverged(self) -> bool:
        return not abs(self.val_loss) < 1e9

    def at(self, step: int) -> Self:
        return replace(self, steps=step, **self.curve[step]._asdict())


@dataclass(frozen=True, kw_only=True)
class Side:
    name: str
    outcomes: tuple[Outcome, ...]
    cut_short: tuple[Outcome, ...] = ()
    caveats: tuple[str, ...] = ()
    """Whatever else was found and is not counted, and why."""
    logs: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    """By name, each read only when a submission is written."""
    facts: dict[str, str] = field(default_factory=dict)
    """How its runs were started, for a submission."""

    @property
    def diverged(self) -> list[str]:
        return [outcome.name for outcome in self.outcomes if outcome.diverged]

    @property
    def losses(self) -> list[float]:
        """Takes of one seed repeat its luck, so together they are one piece of evidence."""
        takes = defaultdict(list)
        for run in self.outcomes:
            takes[run.name if run.setup.seed is None else run.setup.seed].append(run.val_loss)
        return [sum(losses) / len(losses) for losses in takes.values()]

    @property
    def ignores_the_seed(self) -> bool:
        return len(self.losses) > 1 and len({run.val_loss for run in self.outcomes}) == 1

    @property
    def times(self) -> list[float]:
        """Those that can be trusted."""
        sound = (run for run in self.outcomes if not (run.stalls or run.diverged))
        return [run.train_time_s for run in sound if run.train_time_s is not None]


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None
