"""The leaderboard as a plot, as Markdown and as one self-contained page."""

import html
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from speedrun_assets.reports import markup, plots
from speedrun_assets.reports.figures import mfu
from speedrun_assets.reports.leaderboard import Entry, Group

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EMPTY = "Nothing has been trained yet. Start with `speedrun run tyler_step_3`."

_MOST_CURVES = 10  # as many as there are colours
_MOST_MARKERS, _LABEL_CHARS, _WORD_CHARS = 12, 58, 26
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>speedrun leaderboard</title>
<style>
  body { font: 14px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 76rem;
         margin: 2rem auto; padding: 0 1rem; }
  h2 { font-size: 1.05rem; margin-top: 2rem; }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
  th, td { padding: .35rem .6rem; border-bottom: 1px solid #dde2ea; text-align: left; }
  td { white-space: nowrap; vertical-align: top; }
  td:nth-child(2) { white-space: normal; overflow-wrap: anywhere; }
  small { display: block; color: #5a6578; }
  th { color: #5a6578; font-weight: 600; }
  img { max-width: 100%; margin-top: 1rem; }
</style>
<h1>speedrun leaderboard</h1>
<p>Results are ranked only within one scale, data and hardware. Figures are means over the runs,
and ± is their standard deviation.</p>
"""


def rows(group: Group) -> list[dict[str, str]]:
    """Without the columns that are empty in this group."""
    whole = [{"#": str(rank)} | _row(group, e) for rank, e in enumerate(group.entries, 1)]
    kept = [column for column in whole[0] if any(row[column] for row in whole)]
    return [{column: row[column] for column in kept} for row in whole]


def _row(group: Group, entry: Entry) -> dict[str, str]:
    parent, losses = group.parent(entry), [run.result.final.val_loss for run in entry.runs]
    tokens, step = entry.latest.result.final.tokens, group.track == 3 and entry.target_step
    utilization = [share for run in entry.runs if (share := mfu(run))]
    cost_usd = fmean(run.result.estimated_cost_usd for run in entry.runs)
    return {
        "asset": entry.name + " ⚠" * bool(entry.warnings),
        "runs": str(len(losses)),
        "val loss": f"{entry.val_loss:.4f}" + (f" ±{stdev(losses):.4f}" if losses[1:] else ""),
        "loss vs parent": f"{entry.val_loss - parent.val_loss:+.4f}" if parent else "",
        "time": _seconds(entry.time_s),
        "time vs parent": f"{entry.time_s / parent.time_s - 1:+.0%}" if parent else "",
        "time to target": _seconds(entry.target_time_s) if entry.target_time_s else "",
        "steps to target": f"{step:,.0f}" if step else "",
        "tokens": markup.short_number(tokens) if tokens else "",
        "MFU": f"{fmean(utilization):.0%}" if utilization else "",
        "cost": f"${cost_usd:.2f}" if cost_usd else "",
    }


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 1000 else 1 if seconds >= 1 else 2}f} s"


def remarks(entry: Entry) -> str:
    """What is too long for a column."""
    parts = [f"⚠ {'; '.join(entry.warnings)}." * bool(entry.warnings), entry.description]
    if published := entry.published:
        parts.append(
            f"Published: {published.val_loss:.4f} in {published.train_time_s:,.0f} s "
            f"on {published.gpus} x {published.gpu}."
        )
    return " ".join(filter(None, (*parts, entry.caveat, entry.latest.job.notes)))


def plot(entries: Sequence[Entry]) -> bytes:
    return plots.to_png(figure(entries))


def figure(entries: Sequence[Entry]) -> "Figure":
    """The first entries' mean losses, against tokens and against time."""
    shown, target = entries[:_MOST_CURVES], entries[0].latest.job.target_loss
    # A script's log tells no tokens.
    amount = "tokens" if any(entry.latest.result.final.tokens for entry in shown) else "step"
    by_amount, by_time = [], []
    for colour, entry in enumerate(shown):
        by_amount.append(_mean_curve(entry, amount, colour))
        by_time.append(_mean_curve(entry, "train_time_s", colour))
        if entry.published and entry.experiment:
            tokens_after = entry.experiment.recipe.tokens_after
            curve = [(tokens_after(step), loss) for step, loss in entry.published.curve if step]
            by_amount.append(plots.Curve("published", curve, colour, "x--", faint=True))

    drawn = plots.new_figure(8.9, 3.7 + 0.09 * len(shown))
    left, right = drawn.subplots(1, 2, sharey=True)
    plots.draw_losses(left, by_amount, amount, target)
    plots.draw_losses(right, by_time, "training time (s)", target)
    right.set_ylabel("")
    which = f"The first {len(shown)} of {len(entries)}. " * (len(entries) > len(shown))
    title = f"{which}Mean validation loss, shaded from the lowest run to the highest"
    drawn.suptitle(title, x=0.01, ha="left", fontsize=9)
    legend = {line.get_label(): line for axes in (right, left) for line in axes.lines}
    drawn.legend(
        legend.values(), legend, loc="outside lower left", ncols=2, frameon=False, fontsize=8
    )
    return drawn


def _mean_curve(entry: Entry, against: str, index: int) -> plots.Curve:
    # The loss before training is the same for all, and would flatten the rest.
    points = [point for point in entry.curve if point.step and getattr(point, against) is not None]
    return plots.Curve(
        f"{index + 1}. {markup.shortened(entry.name, _LABEL_CHARS)}",
        [(getattr(point, against), fmean(point.val_losses)) for point in points],
        colour=index,
        style="-" if len(points) > _MOST_MARKERS else "o-",
        band=[(min(point.val_losses), max(point.val_losses)) for point in points],
    )


def as_markdown(groups: Sequence[Group]) -> str:
    """For Dagster's dialog, which has room for about 115 characters, and breaks no word."""
    sections = []
    for group in groups:
        table = rows(group)
        cells = [map(_fitted, row.values()) for row in table]
        sections += [
            f"### {markup.markdown(group.title)}",
            markup.markdown_table(list(table[0]), [*map(list, cells)]),
            "\n".join(
                f"{rank}. **{markup.markdown(e.latest.id.asset)}** {markup.markdown(remarks(e))}"
                for rank, e in enumerate(group.entries, 1)
            ),
        ]
    return "\n\n".join(sections) or EMPTY


def _fitted(cell: str) -> str:
    if cell.endswith(" s"):
        return cell.removesuffix(" s") + "s"  # or the unit would get a line of its own
    return " ".join(markup.shortened(word, _WORD_CHARS) for word in cell.split())


def as_html(groups: Sequence[Group], pngs: Sequence[bytes]) -> str:
    sections = []
    for group, png in zip(groups, pngs, strict=True):
        table = rows(group)
        lines = ["".join(f"<th>{column}</th>" for column in table[0])]
        for entry, row in zip(group.entries, table, strict=True):
            rank, name, *figures = map(_text, row.values())
            cells = (rank, f"{name}<small>{_text(remarks(entry))}</small>", *figures)
            lines.append("".join(f"<td>{cell}</td>" for cell in cells))
        body = "".join(f"<tr>{line}</tr>\n" for line in lines)
        image = f'<img alt="Loss against tokens and time" src="{markup.png_address(png)}">'
        sections.append(f"<h2>{_text(group.title)}</h2>\n{image}\n<table>\n{body}</table>\n")
    return _PAGE + ("".join(sections) or f"<p>{_text(EMPTY)}</p>\n") + "</html>\n"


def _text(text: str) -> str:
    return html.escape(markup.plain(text))
