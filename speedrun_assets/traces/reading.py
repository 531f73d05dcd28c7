"""Any trace that `torch.profiler` wrote, reduced to the spans that the analysis needs."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from speedrun_assets.traces.intervals import Span
from training_code.errors import SpeedrunError
from training_code.runs import trace_format
from training_code.runs.trace_format import ANNOTATION, KERNEL, OPERATOR, STEP_PREFIX, TRANSFERS

MAX_BYTES = 2**30
"""Of one trace, unpacked."""

_LAUNCHES = ("cuda_runtime", "cuda_driver")
# Earlier versions of PyTorch named the categories otherwise. The earliest named only the process.
_OLD_CATEGORIES = {
    "Operator": OPERATOR,
    "CPU functions": OPERATOR,
    "Kernel": KERNEL,
    "CUDA functions": KERNEL,
    "Memcpy": TRANSFERS[0],
    "Memset": TRANSFERS[1],
    "Runtime": _LAUNCHES[0],
}
_CATEGORIES = {ANNOTATION, OPERATOR, KERNEL, *TRANSFERS, *_LAUNCHES}
_RANK_IN_NAME = re.compile(r"rank[-_ ]?(\d{1,6})", re.IGNORECASE)
_MAX_US = 2**63


class _Event(NamedTuple):
    span: Span
    category: str
    process: int | None
    thread: str
    correlation: int | None


@dataclass
class Trace:
    """Times are nanoseconds. Host spans are listed by thread."""

    path: Path
    rank: int | None
    dropped_events: int
    process: int | None = None
    steps: list[Span] = field(default_factory=list)
    step_thread: str | None = None
    annotations: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    operators: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    kernels: list[Span] = field(default_factory=list)
    transfers: list[Span] = field(default_factory=list)
    launched: list[tuple[int, Span]] = field(default_factory=list)
    """Work on the GPU, after the time at which the host asked for it."""


def is_trace_name(name: str) -> bool:
    return name.lower().endswith((".json", ".json.gz")) and not name.startswith(".")


def rank_in_name(path: Path) -> int | None:
    named = _RANK_IN_NAME.search(path.name)
    return int(named[1]) if named else None


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths`, and the JSON files anywhere in its folders."""
    found = []
    for path in paths:
        files = [path]
        if path.is_dir():
            files = sorted(f for f in path.rglob("*") if is_trace_name(f.name) and not f.is_dir())
        if not files:
            raise SpeedrunError(f"{path} holds no .json or .json.gz file. Name a folder of traces.")
        found += files
    return list(dict.fromkeys(found))


def read_trace(path: Path) -> Trace:
    try:
        # Decimal, because a float drops the nanoseconds from a time since 1970.
        document = trace_format.parse(_unpacked(path), object_hook=_slimmed, parse_float=Decimal)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, ArithmeticError) as error:
        raise SpeedrunError(f"{path} is damaged: {error}. Record or download it again.") from None
    except RecursionError:
        raise _foreign(path) from None
    except OSError as error:
        raise SpeedrunError(f"{path} cannot be read: {error.strerror}. Check the path.") from None

    header = document if isinstance(document, dict) else {"traceEvents": document}
    events = header.get("traceEvents")
    if not isinstance(events, list):
        raise _foreign(path)
    trace = Trace(path, _rank(header, path), _whole(header.get(trace_format.DROPPED_KEY)) or 0)
    _sort_into(trace, [event for event in events if isinstance(event, _Event)])
    if not (trace.operators or trace.kernels or trace.transfers):
        raise _foreign(path)
    return trace


def _foreign(path: Path) -> SpeedrunError:
    return SpeedrunError(
        f"{path} is not a PyTorch trace: it holds no operators or kernels. "
        "Give a file that torch.profiler wrote, or move this one out of the folder."
    )


def _unpacked(path: Path) -> bytes:
    with path.open("rb") as packed:
        file = gzip.GzipFile(fileobj=packed) if packed.peek(2)[:2] == b"\x1f\x8b" else packed
        chunks = [file.read(2**20)]
        if not chunks[0].removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"[")):
            raise _foreign(path)
        while chunks[-1] and file.tell() <= MAX_BYTES:
            chunks.append(file.read(2**20))
        if file.tell() > MAX_BYTES:
            raise SpeedrunError(
                f"{path} holds more than {MAX_BYTES >> 20} MiB. Profile fewer steps, or no stacks."
            )
    return b"".join(chunks)


def _slimmed(values: dict[str, Any]) -> Any:
    """Shrinks each event as it is parsed, so that a large trace is never whole in memory."""
    if "ph" not in values:
        return values
    category = str(values.get("cat", values.get("pid")))
    category = _OLD_CATEGORIES.get(category, category)
    if values["ph"] != "X" or category not in _CATEGORIES:
        return None
    start, duration = _nanoseconds(values.get("ts")), _nanoseconds(values.get("dur"))
    args = values.get("args")
    return _Event(
        Span(start, start + max(duration, 0), str(values.get("name", ""))),
        category,
        _whole(values.get("pid")),
        str(values.get("tid")),
        _whole(args.get("correlation")) if isinstance(args, dict) else None,
    )


def _nanoseconds(microseconds: Any) -> int:
    if type(microseconds) not in (int, Decimal) or not -_MAX_US < microseconds < _MAX_US:
        raise ValueError(f"an event has {microseconds!r:.40} for a time")
    return int(microseconds * 1000)


def _whole(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _rank(header: dict[str, Any], path: Path) -> int | None:
    info = header.get("distributedInfo")
    if isinstance(info, dict) and (rank := _whole(info.get("rank"))) is not None:
        return rank
    return rank_in_name(path)


def _sort_into(trace: Trace, events: list[_Event]) -> None:
    launches = {e.correlation: e.span.start for e in events if e.category in _LAUNCHES}
    for span, category, process, thread, correlation in events:
        if category == KERNEL or category in TRANSFERS:
            (trace.kernels if category == KERNEL else trace.transfers).append(span)
            if correlation is not None and correlation in launches:
                trace.launched.append((launches[correlation], span))
        elif span.name.startswith(STEP_PREFIX):
            trace.steps.append(span)
            trace.step_thread = thread
        elif category == ANNOTATION:
            trace.annotations[thread].append(span)
        elif category == OPERATOR:
            trace.operators[thread].append(span)
            trace.process = process
