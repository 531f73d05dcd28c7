"""The traces of a job's ranks, as a sentence, tables and a plot."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from speedrun_assets.reports import markup
from speedrun_assets.traces.analysis import (
    TIMES,
    RankSummary,
    analyze,
    communicates,
    join,
    short_name,
)
from speedrun_assets.traces.plot import plot_ranks
from speedrun_assets.traces.reading import find_traces, read_trace


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Summary:
    ranks: tuple[RankSummary, ...]

    @property
    def slowest(self) -> RankSummary:
        """Collectives give all ranks the same pace, so the slowest is the one that waits least."""
        return max(self.ranks, key=lambda rank: rank.span_us - rank.exposed_comm_us)

    @property
    def bottleneck(self) -> str:
        """One sentence on the largest share of the time, over all ranks."""
        parts = ("compute_us", "exposed_comm_us", "idle_us", "transfer_us")
        shares = {part: fmean(r.share(getattr(r, part)) for r in self.ranks) for part in parts}
        largest = max(shares, key=shares.__getitem__)
        share = f"{shares[largest]:.0%} of the time"
        return f"The bottleneck is {self._describe(largest, share)}."

    @property
    def remarks(self) -> list[str]:
        remarks = [self.bottleneck]
        if len(self.ranks) > 1:
            remarks.append(f"The slowest is rank {self.slowest.rank}: it works longest by itself.")
        if (cycles := max(rank.cycles for rank in self.ranks)) > 1:
            remarks.append(f"A rank's files are {cycles} profiling cycles, which are added up.")
        if dropped := sum(rank.dropped_events for rank in self.ranks):
            remarks.append(f"The {dropped:,} shortest events were left out, to bound the size.")
        return remarks

    def figures(self) -> list[dict[str, Any]]:
        """For programs: one JSON object per rank."""
        slowest, bottleneck = self.slowest, self.bottleneck
        return [
            {
                "rank": rank.rank,
                **{name: round(getattr(rank, name), 3) for name in (*TIMES, "non_compute_us")},
                "overlap_pct": round(rank.overlap_pct, 2),
                "file": str(rank.path),
                "device": rank.device,
                "cycles": rank.cycles,
                "steps": rank.steps,
                "slowest": rank is slowest,
                "bottleneck": bottleneck,
                "regions": [dataclasses.asdict(region) for region in rank.regions],
                "top": [dataclasses.asdict(operation) for operation in rank.top],
            }
            for rank in self.ranks
        ]

    def tables(self) -> list[Table]:
        tables = [self._ranks_table(), _regions_table(self.slowest), _top_table(self.slowest)]
        return [table for table in tables if table.rows]

    def markdown(self) -> str:
        tables = [
            f"**{title}**\n\n{markup.markdown_table(headers, rows)}"
            for title, headers, rows in self.tables()
        ]
        return "\n\n".join([*map(markup.markdown, self.remarks), *tables])

    def plot(self) -> bytes:
        """A PNG."""
        return plot_ranks(self.ranks, self.slowest)

    def _ranks_table(self) -> Table:
        rows = [
            (
                *(rank.rank, rank.device, rank.steps or "-", _ms(rank.span_us)),
                *(_part(rank, us) for us in (rank.compute_us, rank.comm_us, rank.idle_us)),
                f"{rank.overlap_pct:.2f}%" if rank.comm_us else "-",
                rank.path.name + f" and {rank.cycles - 1} more" * (rank.cycles > 1),
            )
            for rank in self.ranks
        ]
        times = ("span", "compute", "communication", "idle")
        return Table("Ranks, in ms", ("rank", "device", "steps", *times, "overlap", "file"), rows)

    def _describe(self, part: str, share: str) -> str:
        rank = self.slowest
        if part == "compute_us":
            most = max(rank.regions, key=lambda r: r.gpu_us or r.host_us - r.idle_us, default=None)
            where = f", most of all in {most.name}" if most else ""
            names = [operation.name for operation in rank.top if not communicates(operation.name)]
            top = f", and {short_name(names[0])} takes longest" if names else ""
            return f"compute: it fills {share}{where}{top}"
        if part == "exposed_comm_us":
            hidden = fmean(rank.overlap_pct for rank in self.ranks)
            return (
                f"communication: ranks do nothing else for {share}, "
                f"and {hidden:.0f}% of it overlaps with compute"
            )
        if part == "transfer_us":
            return f"memory transfers: the GPU only copies or clears for {share}"
        most = max(rank.regions, key=lambda region: region.idle_us, default=None)
        where = f", most of all during {most.name}" if most and most.idle_us else ""
        if rank.device == "GPU":
            return f"the host: the GPU is idle for {share}{where}"
        return f"Python and waiting: no operator runs for {share}{where}"


def summarize(paths: Iterable[Path]) -> Summary:
    """Of trace files, or folders of them. One that is damaged or foreign raises, by its name."""
    processes: dict[object, list[RankSummary]] = {}
    for trace in map(read_trace, find_traces(paths)):
        # A process's cycles have names that differ only in a number: a step, or the time.
        known = trace.rank is not None or trace.process is not None
        key = (
            trace.rank,
            trace.process,
            re.sub(r"\d+", "", str(trace.path)) if known else trace.path,
        )
        cycles = processes.setdefault(key, [])
        rank = list(processes).index(key) if trace.rank is None else trace.rank
        cycles.append(analyze(trace, rank))
    ranks = map(join, processes.values())
    return Summary(tuple(sorted(ranks, key=lambda rank: (rank.path.parent, rank.rank))))


def _regions_table(rank: RankSummary) -> Table:
    columns = {"host": "host_us", "GPU": "gpu_us", "idle": "idle_us"}
    if rank.device == "CPU":
        del columns["GPU"]
    rows = [
        (short_name(region.name), *(_part(rank, getattr(region, us)) for us in columns.values()))
        for region in rank.regions
    ]
    return Table(f"Regions of rank {rank.rank}, in ms", ("region", *columns), rows)


def _top_table(rank: RankSummary) -> Table:
    kind = "kernel" if rank.device == "GPU" else "operator"
    rows = [(short_name(op.name), op.calls, _part(rank, op.time_us)) for op in rank.top]
    return Table(f"Top {kind}s of rank {rank.rank}, in ms", (kind, "calls", "time"), rows)


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1000:,.3f}"


def _part(rank: RankSummary, microseconds: float) -> str:
    return f"{_ms(microseconds)} ({rank.share(microseconds):.0%})"
