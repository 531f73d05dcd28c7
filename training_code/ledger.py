"""The machine time that a run has used, over all of its attempts."""

from dataclasses import dataclass
from pathlib import Path

from training_code import layout, records


@dataclass(frozen=True)
class Attempt:
    started_at: float
    seen_at: float
    """Refreshed while it runs, so that an attempt that is killed still counts."""
    usd_per_s: float


@dataclass(frozen=True)
class Ledger:
    attempts: tuple[Attempt, ...] = ()

    @property
    def spent_usd(self) -> float:
        return sum((a.seen_at - a.started_at) * a.usd_per_s for a in self.attempts)


def read_ledger(run_dir: Path) -> Ledger:
    path = run_dir / layout.LEDGER
    return records.read(Ledger, path) if path.exists() else Ledger()
