"""Plots, as PNG bytes. Matplotlib is imported only when one is drawn."""

import io
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from speedrun_assets.reports.markup import plain, short_number
from training_code.runs.events import Event

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DIALOG_PIXELS = 980
"""Dagster's dialog is no wider, and does not shrink a picture to fit."""


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float]]
    colour: int = 0
    style: str = "o-"
    faint: bool = False
    band: Sequence[tuple[float, float]] = ()
    """The lowest and the highest at each point."""


def new_figure(width: float = 7.0, height: float = 4.0) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(
        figsize=(width, height), dpi=min(110, DIALOG_PIXELS // width), layout="constrained"
    )


def to_png(figure: "Figure") -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def label(text: object) -> str:
    """Users' text for a plot, where a pair of dollar signs would begin a formula."""
    return plain(text).replace("$", r"\$")


def draw_losses(axes: "Axes", curves: Sequence[Curve], x_label: str, target: float | None) -> None:
    for curve in filter(lambda curve: curve.points, curves):
        axes.plot(
            *zip(*curve.points, strict=True),
            curve.style,
            color=f"C{curve.colour}",
            label=label(curve.label),
            alpha=0.4 if curve.faint else 1.0,
            linewidth=1.4,
            markersize=3,
        )
        if curve.band:
            xs, (lows, highs) = [x for x, _ in curve.points], zip(*curve.band, strict=True)
            axes.fill_between(xs, lows, highs, color=f"C{curve.colour}", alpha=0.2, linewidth=0)
    if target:
        axes.axhline(target, color="black", linestyle=":", linewidth=1, label=f"target {target}")
    axes.set(xlabel=x_label, ylabel="loss")
    axes.xaxis.set_major_formatter(lambda x, _: short_number(x))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def loss_plot(
    title: str,
    events: Sequence[Event],
    reference: Sequence[tuple[int, float]] = (),
    target: float | None = None,
) -> bytes:
    def losses(name: str) -> list[tuple[float, float]]:
        return [(e.data["step"], e.data[name]) for e in events if e.data.get(name) is not None]

    curves = [
        Curve("training", losses("train_loss"), 0, "-", faint=True),
        Curve("validation", losses("val_loss"), 1),
        Curve("reference", reference, 2, "x--"),
    ]
    figure = new_figure()
    axes = figure.subplots()
    draw_losses(axes, curves, "step", target)
    axes.set_title(label(title), loc="left", fontsize=10, wrap=True)
    if any(curve.points for curve in curves):
        axes.legend(frameon=False)
    return to_png(figure)


def field_plot(
    title: str,
    runs: Sequence[tuple[Mapping[str, Any], float]],
    log: Collection[str],
    best: int,
    best_so_far: Sequence[float] = (),
) -> bytes:
    """Final loss against each field, and with `best_so_far` against the runs' order too.

    A run whose loss is not finite is a cross along the top. `best` is an index into `runs`.
    """
    from matplotlib.ticker import MaxNLocator, NullFormatter

    panels = {name: [fields[name] for fields, _ in runs] for name in runs[0][0]}
    panels = ({"trial": list(range(1, len(runs) + 1))} if best_so_far else {}) | panels
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(max(3.2 * columns, 5), 3 * rows + 0.3)
    figure.suptitle(label(title), x=0.01, ha="left", fontsize=10)
    losses, first = [loss for _, loss in runs], None
    for index, (name, values) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=first)
        first = first or axes
        if not all(type(value) in (int, float) for value in values):
            values = list(map(label, values))
        axes.scatter(values, [loss if math.isfinite(loss) else math.nan for loss in losses], s=14)
        axes.scatter([values[best]], [losses[best]], s=90, marker="*", color="C1")
        failed = [value for value, loss in zip(values, losses, strict=True) if math.isinf(loss)]
        axes.plot(failed, [0.97] * len(failed), "xC3", transform=axes.get_xaxis_transform())
        if name == "trial":
            axes.step(values, best_so_far, where="post", color="C1", linewidth=1)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if name in log:
            axes.set_xscale("log")
            if max(values) > 5 * min(values):  # or the labels would run into each other
                axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=label(name), ylabel="" if index % columns else "final validation loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return to_png(figure)
