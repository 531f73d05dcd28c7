"""One picture of a job's traces: each rank's time, and the slowest rank's timeline and top work."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from speedrun_assets.reports import plots
from speedrun_assets.traces.analysis import RankSummary, short_name
from speedrun_assets.traces.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COMPUTE, _COMMUNICATION, _HOST = "C0", "C1", "C2"
_PARTS = {
    "compute": ("compute_us", _COMPUTE),
    "communication alone": ("exposed_comm_us", _COMMUNICATION),
    "transfers alone": ("transfer_us", "C4"),
    "idle": ("idle_us", "lightgrey"),
}
_MOST_RANKS, _MOST_OPERATIONS, _LABEL_CHARS = 32, 6, 36
_COLUMNS = 2000  # more than the picture has pixels


def plot_ranks(ranks: Sequence[RankSummary], slowest: RankSummary) -> bytes:
    shown = ranks[:_MOST_RANKS]
    rows = [len(shown) + 1, len(slowest.regions) + 2, _MOST_OPERATIONS]
    figure = plots.new_figure(9, 2.2 + 0.23 * sum(rows))
    shares, timeline, top = panels = figure.subplots(3, height_ratios=rows)
    _draw_shares(shares, shown)
    _draw_timeline(timeline, slowest)
    _draw_top(top, slowest)
    for axes in panels:
        axes.invert_yaxis()
        axes.tick_params(labelsize=8, left=False)
        axes.xaxis.set_major_formatter("{x:,g} ms")
        axes.spines[["top", "right", "left"]].set_visible(False)
    return plots.to_png(figure)


def _draw_shares(axes: "Axes", ranks: Sequence[RankSummary]) -> None:
    lefts = [0.0] * len(ranks)
    for name, (part, colour) in _PARTS.items():
        widths = [getattr(rank, part) / 1000 for rank in ranks]
        if any(widths):
            axes.barh(range(len(ranks)), widths, left=lefts, color=colour, label=name)
        lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
    _name(axes, "Where the time went", [f"rank {rank.rank}" for rank in ranks])
    if any(lefts):
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, fontsize=8)


def _draw_timeline(axes: "Axes", rank: RankSummary) -> None:
    timeline = rank.timeline
    lanes = [
        (region.name, _HOST, [(s.start, s.end) for s in timeline.regions if s.name == region.name])
        for region in rank.regions
    ]
    lanes.append((f"{rank.device} compute", _COMPUTE, timeline.compute))
    lanes.append(("communication", _COMMUNICATION, timeline.communication))
    for row, (_, colour, spans) in enumerate(lanes):
        bars = [
            (start / 1e6, (end - start) / 1e6)
            for start, end in _coarse(spans, rank.span_us * 1000 / _COLUMNS)
        ]
        axes.broken_barh(bars, (row - 0.4, 0.8), color=colour, linewidth=0, snap=False)
    axes.set_ylim(-0.6, len(lanes) - 0.4)  # an empty lane keeps its room
    _name(axes, f"Timeline of rank {rank.rank}", [name for name, _, _ in lanes])


def _coarse(spans: Sequence[Interval], column_ns: float) -> list[Interval]:
    """Spans that begin within a column become one, of their summed length, to be drawn quickly."""
    merged: list[Interval] = []
    for start, end in spans:
        if merged and start - merged[-1][0] < column_ns:
            merged[-1] = (merged[-1][0], merged[-1][1] + end - start)
        else:
            merged.append((start, end))
    return merged


def _draw_top(axes: "Axes", rank: RankSummary) -> None:
    top = rank.top[:_MOST_OPERATIONS]
    axes.barh(range(len(top)), [operation.time_us / 1000 for operation in top], color="grey")
    kind = "kernels" if rank.device == "GPU" else "operators"
    _name(axes, f"Top {kind} of rank {rank.rank}", [operation.name for operation in top])


def _name(axes: "Axes", title: str, rows: Sequence[str]) -> None:
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_yticks(range(len(rows)), [plots.label(short_name(row, _LABEL_CHARS)) for row in rows])
