"""Where one rank's time went. Figures are unions of intervals, so no moment counts twice."""

import bisect
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from speedrun_assets.traces import intervals
from speedrun_assets.traces.intervals import Interval, Span, overlap, total, union
from speedrun_assets.traces.reading import Trace
from training_code.runs.trace_format import REGIONS

TOP = 10
TIMES = ("span_us", "idle_us", "compute_us", "comm_us", "overlap_us")

_NAMESPACES = re.compile(r"^void |at::native::|\(anonymous namespace\)::|autograd::engine::")
_COLLECTIVE = ("gloo:", "nccl:", "mpi:", "ucc:")
_COMMUNICATION = re.compile(r"[nr]ccl|^(gloo:|c10d::|_c10d_functional::|record_param_comms)", re.I)


@dataclass(frozen=True)
class Region:
    name: str
    host_us: float
    """Spent in it by the training loop, less any region inside it."""
    gpu_us: float
    """For which the GPU ran work that was launched in it."""
    idle_us: float
    """The part of `host_us` in which the device did nothing."""


@dataclass(frozen=True)
class Operation:
    """A kernel, or on a CPU an operator less those that it calls."""

    name: str
    calls: int
    time_us: float


@dataclass(frozen=True)
class Timeline:
    """In nanoseconds from the start of the span."""

    regions: list[Span]
    compute: list[Interval]
    communication: list[Interval]

    def later(self, ns: int) -> "Timeline":
        return Timeline(
            [Span(start + ns, end + ns, name) for start, end, name in self.regions],
            [(start + ns, end + ns) for start, end in self.compute],
            [(start + ns, end + ns) for start, end in self.communication],
        )

    def __add__(self, other: "Timeline") -> "Timeline":
        return Timeline(
            self.regions + other.regions,
            self.compute + other.compute,
            self.communication + other.communication,
        )


@dataclass(frozen=True, kw_only=True)
class RankSummary:
    rank: int
    path: Path
    """Of its first cycle."""
    cycles: int = 1
    device: Literal["GPU", "CPU"]
    steps: int
    span_us: float
    idle_us: float
    compute_us: float
    comm_us: float
    overlap_us: float
    regions: tuple[Region, ...]
    top: tuple[Operation, ...]
    dropped_events: int
    timeline: Timeline = field(repr=False)

    @property
    def overlap_pct(self) -> float:
        """The share of communication during which compute also runs."""
        return 100 * self.overlap_us / self.comm_us if self.comm_us else 0.0

    @property
    def non_compute_us(self) -> float:
        return self.span_us - self.idle_us - self.compute_us

    @property
    def exposed_comm_us(self) -> float:
        return self.comm_us - self.overlap_us

    @property
    def transfer_us(self) -> float:
        """For which the GPU only copied or cleared memory."""
        return round(self.non_compute_us - self.exposed_comm_us, 3)

    def share(self, microseconds: float) -> float:
        return microseconds / self.span_us if self.span_us else 0.0


@functools.lru_cache(maxsize=4096)
def communicates(name: str) -> bool:
    """Whether a kernel or an operator moves data between ranks."""
    return _COMMUNICATION.search(name) is not None


def short_name(name: str, chars: int = 60) -> str:
    """A kernel's name can run to a page of C++ templates."""
    name = _NAMESPACES.sub("", " ".join(name.split()))
    return name if len(name) <= chars else name[: chars - 1] + "…"


def analyze(trace: Trace, rank: int) -> RankSummary:
    """One cycle, with all of its operations. `join` keeps the longest."""
    on_gpu = bool(trace.kernels or trace.transfers)
    work, calls, collectives = (trace.kernels, trace.kernels, []) if on_gpu else _cpu_work(trace)
    compute = union(span for span in work if not communicates(span.name))
    communication = union([*collectives, *(span for span in work if communicates(span.name))])
    busy = union([*compute, *communication, *trace.transfers])
    regions = _regions(trace)
    # A GPU's span is from its first work to its last. A CPU is also on the clock between operators.
    bounds = busy if on_gpu else union([*busy, *trace.steps, *regions])
    start, end = (bounds[0][0], bounds[-1][1]) if bounds else (0, 0)
    return RankSummary(
        rank=rank,
        path=trace.path,
        device="GPU" if on_gpu else "CPU",
        steps=len(trace.steps),
        span_us=(end - start) / 1000,
        idle_us=(end - start - total(busy)) / 1000,
        compute_us=total(compute) / 1000,
        comm_us=total(communication) / 1000,
        overlap_us=overlap(compute, communication) / 1000,
        regions=_time_per_region(regions, trace, _gaps(busy, start, end)),
        top=_operations(work, calls),
        dropped_events=trace.dropped_events,
        timeline=Timeline(regions, compute, communication).later(-start),
    )


def join(cycles: Sequence[RankSummary]) -> RankSummary:
    """One rank's profiling cycles, end to end. The time between them was not recorded."""
    timeline, elapsed = Timeline([], [], []), 0
    for cycle in cycles:
        timeline += cycle.timeline.later(elapsed)
        elapsed += round(cycle.span_us * 1000)
    operations = _added_up(operation for cycle in cycles for operation in cycle.top)
    totals: dict[str, Any] = {
        name: sum(getattr(cycle, name) for cycle in cycles)
        for name in ("steps", "dropped_events", *TIMES)
    }
    return replace(
        cycles[0],
        **totals,
        cycles=len(cycles),
        regions=tuple(_added_up(region for cycle in cycles for region in cycle.regions)),
        top=tuple(sorted(operations, key=lambda operation: -operation.time_us)[:TOP]),
        timeline=timeline,
    )


_Row = TypeVar("_Row", Region, Operation)


def _added_up(rows: Iterable[_Row]) -> list[_Row]:
    """One for each name."""
    sums: dict[str, _Row] = {}
    for row in rows:
        if before := sums.get(row.name):
            pairs = zip(astuple(before)[1:], astuple(row)[1:], strict=True)
            row = type(row)(row.name, *(round(a + b, 3) for a, b in pairs))
        sums[row.name] = row
    return list(sums.values())


def _cpu_work(trace: Trace) -> tuple[list[Span], list[Span], list[Span]]:
    """The operators' own time, their calls, and the collectives.

    A collective runs on a thread of its own, and the copies that it makes there are its own.
    """
    collectives: list[Span] = []
    own: list[Span] = []
    operators: list[Span] = []
    main = _main_thread(trace)
    for thread in sorted({*trace.operators, *trace.annotations}):
        spans = [*trace.operators.get(thread, ()), *trace.annotations.get(thread, ())]
        theirs = [span for span in spans if span.name.startswith(_COLLECTIVE)]
        collectives += theirs
        if not theirs or thread == main:
            operators += trace.operators.get(thread, ())
            own += intervals.own_time(trace.operators.get(thread, ()))
    return own, operators, collectives


def _operations(timed: Iterable[Span], counted: Iterable[Span]) -> tuple[Operation, ...]:
    calls, times = Counter(span.name for span in counted), Counter[str]()
    for start, end, name in timed:
        times[name] += end - start
    return tuple(Operation(name, calls[name], ns / 1000) for name, ns in times.items())


def _main_thread(trace: Trace) -> str | None:
    """The one that marks the steps, or else the one with the most time in operators and regions."""

    def busy(thread: str) -> int:
        spans = [*trace.operators.get(thread, ()), *trace.annotations.get(thread, ())]
        return total(union(span for span in spans if not span.name.startswith(_COLLECTIVE)))

    threads = sorted({*trace.operators, *trace.annotations})
    return trace.step_thread or max(threads, key=busy, default=None)


def _regions(trace: Trace) -> list[Span]:
    """Ours wherever they lie, and in anyone's trace the loop's outermost annotations."""
    annotations = trace.annotations.get(_main_thread(trace) or "", ())
    named = [span for span in annotations if not span.name.startswith(_COLLECTIVE)]
    ours = [span for span in named if span.name in REGIONS]
    return intervals.own_time({*intervals.outermost(named), *ours})


def _gaps(busy: list[Interval], start: int, end: int) -> list[Interval]:
    edges = [start, *(edge for interval in busy for edge in interval), end]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _time_per_region(pieces: list[Span], trace: Trace, idle: list[Interval]) -> tuple[Region, ...]:
    """By launch time alone, because the backward pass launches its kernels from another thread."""
    host, launched = defaultdict(list), defaultdict(list)
    for piece in pieces:
        host[piece.name].append((piece.start, piece.end))
    for at, work in trace.launched:
        index = bisect.bisect_right(pieces, at, key=lambda piece: piece.start) - 1
        if index >= 0 and at < pieces[index].end:
            launched[pieces[index].name].append(work)
    longest = sorted(host, key=lambda name: (name not in REGIONS, -total(host[name])))[:TOP]
    return tuple(
        Region(
            name, total(own) / 1000, total(union(launched[name])) / 1000, overlap(own, idle) / 1000
        )
        for name, own in host.items()
        if name in longest
    )
