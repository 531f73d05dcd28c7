"""Why a job ended. When one rank fails all of them complain, so causes compete."""

import json
import re
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from training_code.results import Ending

ERROR_PREFIX = "speedrun-error: "

_FORWARDED = re.compile(r"\[node (\d{1,4})\] ")
_RAISED = re.compile(re.escape(ERROR_PREFIX) + r'(".*")')
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
_LOST_CONNECTION = re.compile(
    r"connection (?:was likely )?(?:closed|reset|refused)|broken pipe|DistNetworkError"
    r"|DistStoreError|ncclRemoteError|remote process exited|gloo/transport|connectFullMesh",
    re.IGNORECASE,
)
# torchrun's own report.
_EXITED = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d{1,3}) \(pid: (\d+)\)")
_CLOSED = re.compile(r"Sending process (\d+) closing signal")


class Weight(IntEnum):
    BYSTANDER = 0
    """It lost its peers, or was ended on their account."""
    EXITED = 1
    ASKED = 2
    RAISED = 3
    KILLED = 4


@dataclass(frozen=True)
class Cause:
    weight: int
    ending: Ending


def weightiest(causes: Iterable[Cause | None]) -> Cause | None:
    """The earliest of those that explain the most."""
    return max(filter(None, causes), key=lambda cause: cause.weight, default=None)


def diagnose(output: str, exit_code: int | None, *, node: int, nodes: int) -> Cause | None:
    """What went wrong, going by a launcher's output. It has no exit code if we ended it."""
    lines = defaultdict(list)
    for line in output.split("\n"):
        forwarded = _FORWARDED.match(line)
        lines[int(forwarded[1]) if forwarded else node].append(_FORWARDED.sub("", line, count=1))
    clues = [(n, *clue) for n in lines for clue in _clues("\n".join(lines[n]))]
    if exit_code is not None and exit_code < 0:
        clues.append((node, Weight.KILLED, _killed("The launcher", -exit_code)))
    elif exit_code:
        weight, words = _last_words(output)
        clues.append((node, weight, f"The launcher exited with status {exit_code}: {words}"))
    return weightiest(
        Cause(int(weight), Ending("failed", f"On node {n}: {message}" if nodes > 1 else message))
        for n, weight, message in clues
    )


def _clues(output: str) -> Iterator[tuple[Weight, str]]:
    for quoted in _RAISED.findall(output):
        try:
            message, _ = json.JSONDecoder().raw_decode(quoted)
        except ValueError:  # ranks wrote over each other
            message = quoted
        yield Weight.BYSTANDER if _LOST_CONNECTION.search(message) else Weight.RAISED, message

    closed_by_torchrun = set(_CLOSED.findall(output))
    for exited in _EXITED.finditer(output):
        who, code = f"Rank {exited[1]}", int(exited[2])
        if exited[3] in closed_by_torchrun:
            continue
        if code == -signal.SIGTERM:  # how we stop a rank that has nothing to save
            yield Weight.BYSTANDER, _killed(who, -code)
        elif code == -signal.SIGABRT:  # how gloo and NCCL often leave after an error
            yield Weight.EXITED, _killed(who, -code)
        elif code < 0:
            yield Weight.KILLED, _killed(who, -code)
        else:
            weight, words = _last_words(output)
            yield weight, f"{who} exited with status {code}: {words}"


def _killed(who: str, number: int) -> str:
    name = {known.value: known.name for known in signal.Signals}.get(number, f"signal {number}")
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    return f"{who} was killed by {name}.{hint} Run the same command to resume."


def _last_words(output: str) -> tuple[Weight, str]:
    """The first exception that was printed, or else the last line."""
    exceptions = [line for line in _EXCEPTION.findall(output) if "ChildFailedError" not in line]
    last_line = output.strip().rpartition("\n")[2].strip("=")
    words = exceptions[0] if exceptions else last_line or "it gave no reason."
    return Weight.BYSTANDER if _LOST_CONNECTION.search(words) else Weight.EXITED, words[:1000]
