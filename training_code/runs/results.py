"""What a job leaves behind: its result or why it has none, and the machine time that it used.

`result.json` is written last, and only it means success.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal

from training_code.runs import codec, layout
from training_code.runs.files import Digest

UNRECORDED_BUILD = "unrecorded"
SAVE_EVERY_S = 1.0


@dataclass(frozen=True, kw_only=True)
class Result(codec.Tagged):
    files: dict[str, Digest]
    """Outputs that must be intact for the result to be reused, by path relative to the home."""
    device: str
    """The processor or GPU that the job found."""
    ranks: int
    torch_version: str
    estimated_cost_usd: float = 0.0
    finished_at: float = field(default_factory=time.time)

    @property
    def hashes(self) -> dict[PurePosixPath, str]:
        return {PurePosixPath(path): digest.sha256 for path, digest in self.files.items()}


@dataclass(frozen=True)
class Point:
    """One validation."""

    step: int
    tokens: int | None
    train_time_s: float
    val_loss: float


@dataclass(frozen=True, kw_only=True)
class TrainResult(Result):
    """Of a recipe or a script. None stands for what a script's log does not tell."""

    kind: ClassVar[str] = "train"

    curve: tuple[Point, ...]
    epochs: float | None = None
    peak_memory_mib: float | None = None
    weights_sha256: str | None = None
    reloaded_val_loss: float | None = None
    """Measured again after wiping the weights and loading them from the saved file."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last validation's other figures, such as accuracy."""
    choices: dict[str, str] = field(default_factory=dict)
    """The precision and the kernels that ran."""
    fallbacks: tuple[str, ...] = ()
    resumed_from_step: int | None = None
    resume_changes: tuple[str, ...] = ()
    """What differs from the attempt that this one continued: its code, build or hardware."""
    builds: tuple[str, ...] = ()
    """Of the numerical code that made its updates, in order. The first release recorded none."""
    stalls: tuple[str, ...] = ()
    """Why its time cannot be trusted."""
    wandb_url: str | None = None

    @property
    def final(self) -> Point:
        return self.curve[-1]

    @property
    def build(self) -> str:
        """Times are pooled only where this is equal."""
        return "+".join(self.builds) or UNRECORDED_BUILD

    @property
    def tokens_per_s(self) -> float | None:
        tokens, seconds = self.final.tokens, self.final.train_time_s
        return tokens / seconds if tokens and seconds else None

    def first_below(self, loss: float) -> Point | None:
        return next((point for point in self.curve if point.val_loss <= loss), None)


@dataclass(frozen=True, kw_only=True)
class ScriptResult(Result):
    """Of a script that reports no loss. Its `files` hold the log."""

    kind: ClassVar[str] = "script"

    time_s: float


@dataclass(frozen=True, kw_only=True)
class TraceResult(Result):
    """Its `files` are the traces, one a rank."""

    kind: ClassVar[str] = "trace"


@dataclass(frozen=True)
class Ending:
    """Why the latest attempt left no result."""

    status: Literal["failed", "stopped", "over_budget"]
    message: str
    cause: Literal["diverged", "out_of_memory"] | None = None
    """A fault of this run's own recipe, which says nothing about the others of its launch."""
    killed: bool = False
    """From outside, or cut off from its peers. Another attempt may well succeed."""

    @property
    def diverged(self) -> bool:
        """0.1.0 recorded no cause."""
        return self.cause == "diverged" or bool(re.search(r"^\S+ diverged\b", self.message))


@dataclass(frozen=True)
class Attempt:
    started_at: float
    seen_at: float
    """Refreshed while it runs, so that an attempt that is killed still counts."""
    usd_per_s: float

    @property
    def seconds(self) -> float:
        return self.seen_at - self.started_at


@dataclass(frozen=True)
class Ledger:
    attempts: tuple[Attempt, ...] = ()

    @property
    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def spent_usd(self) -> float:
        return sum(a.seconds * a.usd_per_s for a in self.attempts)


def read_ledger(run_dir: Path) -> Ledger:
    path = run_dir / layout.LEDGER
    return codec.read(Ledger, path) if path.exists() else Ledger()


class Meter:
    """Adds an attempt to a run's ledger, and keeps it up to date."""

    def __init__(self, run_dir: Path, usd_per_s: float, now: float) -> None:
        self._path = run_dir / layout.LEDGER
        self._earlier = read_ledger(run_dir).attempts
        self._attempt = Attempt(now, now, usd_per_s)
        self.save(now)

    @property
    def ledger(self) -> Ledger:
        return Ledger((*self._earlier, self._attempt))

    def tick(self, now: float) -> None:
        if now - self._attempt.seen_at >= SAVE_EVERY_S:
            self.save(now)

    def save(self, now: float) -> None:
        self._attempt = replace(self._attempt, seen_at=max(now, self._attempt.seen_at))
        with suppress(OSError):  # a full disk must not stop the count, which the cost cap rests on
            codec.write(self._path, self.ledger)
