"""A run of a search, and what the search learns from it."""

import math
from dataclasses import dataclass

from modal_resources.runs import FinishedRun
from speedrun_assets.search.space import Point
from training_code.runs.layout import RunId
from training_code.runs.results import Ledger


@dataclass(frozen=True, kw_only=True)
class Trial:
    id: RunId
    point: Point
    seed: int
    ledger: Ledger
    run: FinishedRun | None = None
    cause: str | None = None
    """Why it can never finish: it diverged, or ran out of memory."""

    @property
    def ended(self) -> bool:
        return bool(self.run or self.cause)

    @property
    def started_at(self) -> float:
        return min((attempt.started_at for attempt in self.ledger.attempts), default=math.inf)

    @property
    def val_loss(self) -> float:
        return self.run.result.final.val_loss if self.run else math.inf

    @property
    def outcome(self) -> str:
        return f"{self.val_loss:.4f}" if self.run else (self.cause or "").replace("_", " ")
