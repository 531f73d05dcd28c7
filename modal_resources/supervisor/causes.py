"""Why a job ended. When one rank fails all of them complain, so causes compete."""

import re
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from training_code.engine.failures import LAUNCHER
from training_code.errors import DIVERGED, killed_by
from training_code.runs import layout
from training_code.runs.results import Ending

NO_RESULT = Ending("failed", f"The trainer exited with status 0 but wrote no {layout.RESULT}.")

_LOST_CONNECTION = re.compile(
    r"connection (?:was likely )?(?:closed|reset|refused)|broken pipe|DistNetworkError"
    r"|DistStoreError|ncclRemoteError|remote process exited|gloo/transport|connectFullMesh",
    re.IGNORECASE,
)
# The other signals are a crash, which would happen again.
_FROM_OUTSIDE = re.compile(r"was killed by SIG(KILL|TERM|HUP|INT)\b")
# Not SIGKILL, which may as well be a user's.
_OUT_OF_MEMORY = re.compile(r"MemoryError|CUDA error: out of memory|can't allocate memory")


class Priority(IntEnum):
    NO_FAILURE = 0
    LAUNCHER_FAILED = 1
    """As it does whenever a rank fails."""
    BYSTANDER = 2
    """It lost its peers, or was ended on their account."""
    EXITED = 3
    """It ended badly, without an error message."""
    STOP_REQUESTED = 4
    """By the user, the cost cap or the timeout."""
    RAISED = 5
    KILLED = 6


_SIGNAL_PRIORITIES: dict[int, Priority] = {
    signal.SIGTERM: Priority.BYSTANDER,  # how we stop a rank that has nothing to save
    signal.SIGABRT: Priority.EXITED,  # how gloo and NCCL often leave after an error
}


@dataclass(frozen=True)
class Cause:
    priority: int
    ending: Ending


def root_cause(causes: Iterable[Cause]) -> Cause:
    """The earliest of those that explain the most."""
    nothing = Cause(Priority.NO_FAILURE, NO_RESULT)
    return max(causes, key=lambda cause: cause.priority, default=nothing)


def diagnose(failures: Mapping[str, str | int], last_line: str, where: str = "") -> Cause:
    """Of one node. `last_line` is its launcher's, and `where` goes before the message."""
    found = (_explain(who, failure, last_line) for who, failure in failures.items())
    return root_cause(Cause(priority, _failed(where + text)) for priority, text in found)


def _failed(message: str) -> Ending:
    if _FROM_OUTSIDE.search(message) or _LOST_CONNECTION.search(message):
        return Ending("failed", message, killed=True)
    if DIVERGED in message:
        return Ending("failed", message, "diverged")
    return Ending("failed", message, "out_of_memory" if _OUT_OF_MEMORY.search(message) else None)


def _explain(who: str, failure: str | int, last_line: str) -> tuple[Priority, str]:
    if isinstance(failure, str):
        return Priority.BYSTANDER if _LOST_CONNECTION.search(failure) else Priority.RAISED, failure
    if failure < 0:
        number = -failure
        hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
        return _SIGNAL_PRIORITIES.get(number, Priority.KILLED), f"{who} {killed_by(number)}.{hint}"
    if who == LAUNCHER:
        return Priority.LAUNCHER_FAILED, f"{who} failed: {last_line or 'it printed nothing.'}"
    return Priority.EXITED, f"{who} exited with status {failure}. See the run's {layout.OUTPUT}."
