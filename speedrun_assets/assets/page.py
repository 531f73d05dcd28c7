"""What a person reads first on a training asset's page, before any run and after one."""

import base64
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import dagster as dg

from modal_resources.identity import Conditions, pool
from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.assets.declaration import Namespace
from speedrun_assets.reports import captions, markup
from speedrun_assets.reports.leaderboard import Entry
from speedrun_assets.reports.standings import published_gains
from training_code.recipes.experiment import Experiment
from training_code.runs.results import Point

_SKETCH_POINTS = 28
_ON_MATERIALIZING = "Materializing it prepares missing shards or pairs, and reuses a finished run."
_OF_THE_BEST = ("val_loss", "train_time_s", "data", "hardware", "target", "fingerprint")


def description(trainable: Trainable, space: Namespace) -> str:
    parts = [markup.markdown(trainable.description), _ON_MATERIALIZING]
    if isinstance(trainable, Experiment):
        parts += _from_parent(trainable, space) + _as_published(trainable)
    return "\n\n".join(parts)


def _from_parent(experiment: Experiment, space: Namespace) -> list[str]:
    if not (parent := experiment.parent):
        return []
    link = f"[{parent.name}](/assets/{space.key(parent.name).to_user_string()})"
    changes = experiment.unscaled.difference(parent.unscaled)

    def listed(names: Any) -> str:
        return ", ".join(
            f"`{name}` " + markup.markdown(" → ".join(map(captions.spell, changes[name])))
            for name in names
            if name in changes
        )

    lines = [
        f"- {each.why}" + (f" ({fields})" if (fields := listed(each.fields)) else "")
        for each in experiment.techniques
    ]
    return [f"It is {link} with these changes:", *(lines or [listed(changes) or "None."])]


def _as_published(experiment: Experiment) -> list[str]:
    if not (published := experiment.published):
        return []
    text = (
        f"Published by {published.credit}: {published.val_loss:.4f} in "
        f"{published.train_time_s:,.0f} s on {published.gpus} x {published.gpu}."
    )
    if gain := _gains(*published_gains(experiment, experiment.parent)):
        text += f" That gains {gain}."
    if not (sprint := experiment.sprint):
        return [text]
    return [text, f"A sprint is tuned to `{captions.assignments(sprint.tuned)}`. {sprint.caveat}"]


def _gains(tokens: float | None, time: float | None) -> str:
    named = {"tokens": tokens, "time": time}
    return " and ".join(f"{gain:.2f}× in {name}" for name, gain in named.items() if gain)


def headline(trainable: Trainable, series: Sequence[FinishedRun], runs: Runs) -> dict[str, Any]:
    first = series[0]
    job, final = first.job, first.result.final
    loss = fmean(run.result.final.val_loss for run in series)
    figures = f"Loss {loss:.4f}" + f", the mean of {len(series)} seeds" * (len(series) > 1)
    terms = (
        f"{final.step:,} steps in {final.train_time_s:,.1f} s, "
        f"at {job.scale} scale on {job.hardware}"
    )
    if changed := captions.overrides(job, trainable):
        terms += f", with {captions.assignments(changed):.300}"
    pages = {"curve": sketch(first.result.curve), "summary": _led_by(figures, terms)}
    if isinstance(trainable, Experiment) and trainable.parent:
        pages |= _gain(Entry(tuple(series), trainable), trainable.parent, runs)
    return {name: dg.MetadataValue.md(page) for name, page in pages.items() if page}


def _led_by(lead: str, text: str) -> str:
    return f"**{markup.narrow(lead)}**  \n{markup.narrow(text)}"


def _gain(entry: Entry, parent: Experiment, runs: Runs) -> dict[str, str]:
    """Over the parent's latest runs with the same overrides, under the same conditions."""
    ours = entry.latest
    alike = [
        run
        for run in runs.finished(parent.name)
        if Conditions.of(run.job, run.result) == Conditions.of(ours.job, ours.result)
        and run.result.build == ours.result.build
        and captions.overrides(run.job, parent) == entry.overrides
    ]
    published = _gains(*published_gains(entry.experiment, parent))
    published = published and f" Published, at full scale: {published}."
    if not alike:
        advice = f"Materialize {parent.name} with the same settings, and then this again."
        return {"gain_to_measure": markup.narrow(advice + published)}
    newest = pool(alike[-1].job, alike[-1].result)
    before = Entry(tuple(run for run in alike if pool(run.job, run.result) == newest), parent)
    loss, seconds = entry.val_loss - before.val_loss, entry.time_s - before.time_s
    measured = f"{loss:+.4f} in loss, {seconds:+,.1f} s"
    if entry.finishes and before.finishes:  # as in the race, each counts its whole schedule
        old, new = (each.latest.result.final.tokens or 1 for each in (before, entry))
        measured = _gains(old / new, before.time_s / entry.time_s)
    stalled = any(all(run.result.stalls for run in each.runs) for each in (before, entry))
    caveat = " A run stalled, so do not trust the time." * stalled
    return {"gain": _led_by(measured, f"Against {parent.name}.{caveat}{published}")}


def best_full_scale(pages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Handed on from page to page, oldest first, so that a trial does not hide a paid result.

    The lowest loss is best. Of other data the newer counts, unless the older is FineWeb.
    """
    rows = [dict(row.data) for p in pages if (t := p.get("best_full_scale")) for row in t.records]
    rows += [dict(page) for page in pages if page.get("scale") == "full"]
    if not rows:
        return {}
    data = "fineweb" if any(row["data"] == "fineweb" for row in rows) else rows[-1]["data"]
    best = min((row for row in rows if row["data"] == data), key=lambda row: row["val_loss"])
    row = {name: best.get(name) for name in _OF_THE_BEST}  # Dagster stores them sorted
    row |= {"val_loss": round(best["val_loss"], 4), "train_time_s": round(best["train_time_s"], 1)}
    return {"best_full_scale": dg.MetadataValue.table([dg.TableRecord(row)])}


def sketch(curve: Sequence[Point]) -> str:
    """The validation loss in under 1,000 characters, which Dagster shows without a click."""
    if len(curve) < 2:
        return ""
    last = len(curve) - 1
    points = [
        curve[i] for i in sorted({i * last // _SKETCH_POINTS for i in range(_SKETCH_POINTS + 1)})
    ]
    low, high = min(p.val_loss for p in points), max(p.val_loss for p in points)
    path = " ".join(
        f"{45 + 245 * p.step / (curve[-1].step or 1):.0f},"
        f"{95 - 85 * (p.val_loss - low) / (high - low or 1):.0f}"
        for p in points
    )
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="295" height="116" fill="#888" '
        'font-size="12" font-family="sans-serif">'
        f'<path d="M{path}" fill="none" stroke="#57d" stroke-width="2"/>'
        '<path d="M45 8V99H290" fill="none" stroke="#888"/>'
        f'<text y="14">{high:.4g}</text><text y="99">{low:.4g}</text>'
        f'<text x="290" y="113" text-anchor="end">step {curve[-1].step:,}</text></svg>'
    )
    return f"![loss](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"
