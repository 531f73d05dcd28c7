"""A search from `speedrun.toml`: its trials, its winner, and the winner's confirmation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from modal_resources.reporting import Reporter
from modal_resources.worker import WarmWorker
from speedrun_assets import checks
from speedrun_assets.assets.check_results import passes, run_checks
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.assets.training import code_version
from speedrun_assets.catalog import upstream_of
from speedrun_assets.catalog.searches import Search
from speedrun_assets.catalog.toml import GROUP
from speedrun_assets.reports import markup
from speedrun_assets.reports.captions import assignments
from speedrun_assets.reports.search import SearchReport
from speedrun_assets.search.searcher import Searcher
from speedrun_assets.search.trials import Trial
from training_code.runs.events import Event
from training_code.runs.files import short_hash
from training_code.runs.layout import RunId


def search_asset(search: Search) -> Asset:
    name = search.name
    terms = [repr(value) for key, value in vars(search).items() if key != "parent"]

    def materialize(session: AssetSession) -> Iterator[Any]:
        searcher, brief, reused = session.selection.searcher(name), _Brief(session), True
        with WarmWorker(session.runner, name, brief) as worker:
            for trial in searcher.run(worker):
                brief.quiet, reused = True, False
                yield _progress(trial, searcher, session)

        report = SearchReport(searcher)
        png, findings = report.plot(), list(report.findings())
        shown = [trial.run for trial in (report.best, *report.winner) if trial.run]
        found = run_checks(checks.FOR_EVERY_RUN, shown, None, session.runner.runs)
        figures = report.figures | {"reused": reused, "plot": str(session.save_plot(name, png))}
        plot = f"plot: {markup.nearby(figures['plot'])}"
        text = "\n".join([*findings, plot, "", report.recipe()])
        session.display.result(figures | {"checks": passes(checks.FOR_EVERY_RUN, found)}, text)
        pages = {
            "summary": "\n\n".join(map(markup.markdown, findings)),
            "plot": markup.markdown_image(png, "loss by trial and by field"),
            "table": report.table(),
        }
        yield dg.MaterializeResult(
            metadata={key: dg.MetadataValue.md(page) for key, page in pages.items()}
            | typed({key: value for key, value in figures.items() if key not in pages}),
            data_version=dg.DataVersion(short_hash([str(run.id) for run in shown])),
            tags=session.tags(session.selection.settings_for(name).chosen_scale),
            check_results=found,
        )

    return Asset(
        name=name,
        work=materialize,
        deps=upstream_of(search.parent),  # of its parent it needs the recipe, and not the result
        description=markup.markdown(search.description),
        group=GROUP,
        kinds={"pytorch", "optuna"},
        code_version=short_hash([code_version(search.parent), terms]),
        checks=checks.FOR_EVERY_RUN,
    )


def _progress(trial: Trial, searcher: Searcher, session: AssetSession) -> dg.AssetObservation:
    """Says it, and returns it as figures, which Dagster plots while the search goes on."""
    search, trials = searcher.search, searcher.trials
    best = searcher.goal.best(trials)
    if trial.seed in searcher.fresh_seeds:
        side = "winner" if trial.id.asset == search.name else "parent"
        session.say(f"Confirming the {side}, seed {trial.seed}: {trial.outcome}")
    else:
        count = f"{len(trials)}" + (f" of {search.trials}" if search.trials else "")
        lead = "  (best so far)" if best == trial else f"  (best: {best.outcome})" if best else ""
        session.say(f"Trial {count}: {assignments(trial.point)}: {trial.outcome}{lead}")
    figures = {
        "run": str(trial.id),
        "trials": len(trials),
        "trial_val_loss": trial.run and trial.val_loss,
        "best_trial_val_loss": best and best.val_loss,
    }
    return dg.AssetObservation(session.space.key(search.name), metadata=typed(figures))


@dataclass
class _Brief(Reporter):
    """After the first trial, passes on only the progress bar and warnings."""

    session: AssetSession
    quiet: bool = False

    def say(self, message: str, *, warning: bool = False) -> None:
        if warning or not self.quiet:
            self.session.say(message, warning=warning)

    def progress(self, label: str, done: int, total: int | None) -> None:
        self.session.progress(label, done, total)

    def event(self, run: RunId, event: Event) -> None:
        if event.kind in ("train", "warning") or not self.quiet:
            self.session.event(run, event)

    def wants_to_cancel(self, run: RunId, usd_per_hour: float) -> bool:
        return self.session.wants_to_cancel(run, usd_per_hour)
