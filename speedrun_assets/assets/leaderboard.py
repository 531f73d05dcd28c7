"""`leaderboard`, which reads results and starts no training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import dagster as dg

from modal_resources.hardware.choose import Target
from modal_resources.home import USED_MODAL
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.catalog import LEADERBOARD, SHARDS, Catalog, data_of, has_loss
from speedrun_assets.reports import leaderboard, leaderboard_page, markup
from training_code.errors import SpeedrunError
from training_code.runs.files import publish, short_hash
from training_code.runs.jobs import Job

_DIALOG_CHARS = 1001
"""Dagster shows shorter Markdown in place, in a column too narrow for a table."""


def leaderboard_asset(catalog: Catalog) -> Asset:
    trained = [t.name for t in catalog.trainables.values() if has_loss(t) and data_of(t) == SHARDS]

    def materialize(session: AssetSession) -> Iterator[Any]:
        runs, diverged = _results(session)
        groups = leaderboard.group(runs, catalog.trainables, diverged)
        pngs = [leaderboard_page.plot(group.entries) for group in groups]
        page = session.runner.settings.home_path / "leaderboard.html"
        publish(page, leaderboard_page.as_html(groups, pngs))

        entries = [entry for group in groups for entry in group.entries]
        figures = {"asset": LEADERBOARD, "entries": len(entries), "report": str(page)}
        session.display.result(figures, _in_words(groups) + f"\nreport: {markup.nearby(page)}")
        images = [
            f"### {markup.markdown(group.title)}\n\n{markup.markdown_image(png, 'losses')}"
            for group, png in zip(groups, pngs, strict=True)
        ]
        table = leaderboard_page.as_markdown(groups).ljust(_DIALOG_CHARS if groups else 0)
        yield dg.MaterializeResult(
            metadata=typed(figures)
            | {
                "table": dg.MetadataValue.md(table),
                "plots": dg.MetadataValue.md("\n\n".join(images) or leaderboard_page.EMPTY),
            },
            data_version=dg.DataVersion(short_hash(sorted(str(run.id) for run in runs))),
        )

    return Asset(
        name=LEADERBOARD,
        work=materialize,
        deps=[*trained, *catalog.comparisons],
        description="A table and plots of whatever has been trained, and a page to share.",
        group="reports",
        kinds={"matplotlib"},
        automation_condition=dg.AutomationCondition.any_deps_updated(),
    )


def _results(session: AssetSession) -> tuple[list[FinishedRun], list[Job]]:
    """And the runs that diverged. From here, and from Modal if it is the target or has been."""
    settings, here = session.runner.settings, session.runner.runs
    found, diverged = here.finished(), here.diverged()
    other: Target = "local" if settings.target == "modal" else "modal"
    if other == "local" or (settings.home_path / USED_MODAL).exists():
        try:
            there = Runner(replace(settings, target=other)).runs
            found, diverged = found + there.finished(), diverged + there.diverged()
        except SpeedrunError as error:
            session.say(f"The results on Modal are left out. {error}", warning=True)
    return found, diverged


def _in_words(groups: list[leaderboard.Group]) -> str:
    lines = []
    for group in groups:
        width = max(len(entry.name) for entry in group.entries)
        lines.append(group.title)
        for e in group.entries:
            figures = f"  {e.name:{width}}  {e.val_loss:.4f}  {e.time_s:,.1f} s"
            if e.target_time_s:
                figures += f", at the target after {e.target_time_s:,.1f} s"
            lines.append("  ".join([figures, *e.warnings]))
    return "\n".join(lines) or leaderboard_page.EMPTY
