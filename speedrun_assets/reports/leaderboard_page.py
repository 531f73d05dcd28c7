"""The leaderboard as a plot, as Markdown and as one self-contained page."""

import html
from collections.abc import Sequence

from speedrun_assets.reports import markup, plots
from speedrun_assets.reports.leaderboard import COLUMNS, Entry, Group

EMPTY = "Nothing has been trained yet. Start with `speedrun run tyler_step_3`."

_FIGURE_LENGTH = 12  # a cell this short is not broken, which would part a time from its unit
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
  .figure { white-space: nowrap; }
  th { color: #5a6578; font-weight: 600; }
  img { max-width: 100%; margin-top: 1rem; }
</style>
<h1>speedrun leaderboard</h1>
<p>Results are ranked only within one scale, data and hardware. Figures are means over the runs.</p>
"""


def table(group: Group) -> tuple[list[str], list[list[str]]]:
    """Headers and rows, without the columns that are empty in this group."""
    rows = group.rows
    kept = [index for index in range(len(COLUMNS)) if any(row[index] for row in rows)]
    return [COLUMNS[i] for i in kept], [[row[i] for i in kept] for row in rows]


def plot(entries: Sequence[Entry]) -> bytes:
    """Each entry's latest run, against tokens and against time."""
    by_tokens, by_time = [], []
    for colour, entry in enumerate(entries):
        # The loss before training is the same for all, and would flatten the rest.
        points = [point for point in entry.latest.result.curve if point.step]
        by_time.append(
            plots.Curve(entry.name, [(p.train_time_s, p.val_loss) for p in points], colour)
        )
        by_tokens.append(
            plots.Curve(entry.name, [(p.tokens, p.val_loss) for p in points if p.tokens], colour)
        )
        if entry.published and entry.experiment:
            tokens_after = entry.experiment.recipe.tokens_after
            curve = [(tokens_after(step), loss) for step, loss in entry.published.curve if step]
            by_tokens.append(plots.Curve(f"{entry.name}, published", curve, colour, "x--", True))

    target = entries[0].latest.job.target_loss
    figure = plots.new_figure(11, 3.8)
    left, right = figure.subplots(1, 2, sharey=True)
    plots.draw_losses(left, by_tokens, "tokens", target)
    plots.draw_losses(right, by_time, "training time (s)", target)
    legend = {
        line.get_label(): line
        for axes in (right, left)
        for line in axes.get_legend_handles_labels()[0]
    }
    figure.legend(legend.values(), legend, loc="outside right upper", frameon=False, fontsize=8)
    return plots.to_png(figure)


def as_markdown(groups: Sequence[Group]) -> str:
    sections = [
        f"### {markup.markdown(group.title)}\n\n{markup.markdown_table(*table(group))}"
        for group in groups
    ]
    return "\n\n".join(sections) or EMPTY


def as_html(groups: Sequence[Group], pngs: Sequence[bytes]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(_cell(tag, cell) for cell in cells) + "</tr>\n"

    sections = []
    for group, png in zip(groups, pngs, strict=True):
        headers, rows = table(group)
        body = row("th", headers) + "".join(row("td", cells) for cells in rows)
        image = f'<img alt="Loss against tokens and time" src="{markup.png_address(png)}">'
        sections.append(f"<h2>{_text(group.title)}</h2>\n<table>\n{body}</table>\n{image}\n")
    return _PAGE + ("".join(sections) or f"<p>{_text(EMPTY)}</p>\n") + "</html>\n"


def _cell(tag: str, text: str) -> str:
    kind = ' class="figure"' if len(text) <= _FIGURE_LENGTH else ""
    return f"<{tag}{kind}>{_text(text)}</{tag}>"


def _text(text: str) -> str:
    return html.escape(markup.plain(text))
