"""A comparison from `speedrun.toml`: an interleaved series, and its verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from modal_resources.planning.budget import OverCapError, Plan
from modal_resources.runs import FinishedRun
from speedrun_assets import checks
from speedrun_assets.assets.check_results import passes, run_checks
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.assets.training import code_version
from speedrun_assets.catalog import SHARDS, Catalog
from speedrun_assets.catalog.toml import GROUP, Comparison
from speedrun_assets.compare.judge import judge
from speedrun_assets.compare.stored_runs import StoredSides
from speedrun_assets.compare.submission import write_submission
from speedrun_assets.reports import markup
from training_code.runs.files import short_hash
from training_code.runs.jobs import TrainJob
from training_code.runs.layout import RunId
from training_code.runs.results import TrainResult


def comparison_asset(comparison: Comparison, catalog: Catalog) -> Asset:
    name = comparison.name
    sides = [catalog.trainables[side] for side in (comparison.baseline, comparison.candidate)]

    def materialize(session: AssetSession) -> Iterator[Any]:
        runner = session.runner
        plans, series = session.train(name)
        repeats = _repeat_stalled(plans, series, session) if _is_timed(comparison, series) else {}
        series = [repeats.get(run.id, run) for run in series]
        found = run_checks(checks.FOR_EVERY_RUN, series, None, runner.runs)
        stored = StoredSides(runner.runs, catalog, comparison.rules.metric)
        opened = [runner.runs.open(run.id) for run in series]
        old, new = stored.of(sides[0].name, opened[0::2]), stored.of(sides[1].name, opened[1::2])
        verdict = judge(old, new, comparison.rules)
        version = short_hash([[str(run.id) for run in series], verdict.as_json()])
        folder = runner.settings.home_path / "submissions" / f"{name}-{version}"
        if not folder.exists():
            write_submission(verdict, folder)

        figures = {
            "asset": name,
            **verdict.as_json(),
            "reused": all(plan.decision.action == "reuse" for plan in plans) and not repeats,
            "target": runner.settings.target,
            "dir": str(folder),
        }
        text = f"{verdict.text()}\nlogs and statistics: {markup.nearby(folder)}"
        session.display.result(figures | {"checks": passes(checks.FOR_EVERY_RUN, found)}, text)
        yield dg.MaterializeResult(
            metadata=typed(figures) | {"table": dg.MetadataValue.md(verdict.markdown())},
            data_version=dg.DataVersion(version),
            tags=session.tags(series[0].job.scale),
            check_results=found,
        )

    return Asset(
        name=name,
        work=materialize,
        # It trains seeds of its own, so of its sides it needs the recipes and not their results.
        deps=sorted({SHARDS, comparison.baseline, comparison.candidate}),
        description=markup.markdown(comparison.description),
        group=GROUP,
        kinds={"pytorch", "scipy"},
        code_version=short_hash([*map(code_version, sides), comparison.runs]),
        checks=checks.FOR_EVERY_RUN,
    )


def _is_timed(comparison: Comparison, series: Sequence[FinishedRun]) -> bool:
    tracks = {run.job.recipe.track if isinstance(run.job, TrainJob) else 1 for run in series}
    return (comparison.rules.track or min(tracks)) != 3


def _repeat_stalled(
    plans: Sequence[Plan], series: Sequence[FinishedRun], session: AssetSession
) -> dict[RunId, FinishedRun]:
    """Once each time. Where that costs money, not if a stall looks like the code's own doing."""
    runner, due = session.runner, {}
    for plan, run in zip(plans, series, strict=True):
        before = run.id.take > 1 and runner.runs.open(replace(run.id, take=run.id.take - 1)).result
        is_a_repeat = isinstance(before, TrainResult) and before.stalls
        always = all(other.result.stalls for other in series if other.id.asset == run.id.asset)
        if run.result.stalls and not ((is_a_repeat or always) and runner.usd_per_s(run.hardware)):
            session.say(f"Repeating {run.id}, because {run.result.stalls[0]}.", warning=True)
            due[run.id] = plan.request
    if not due:
        return {}
    again = runner.plan(list(due.values()), again=True)
    try:
        runner.carry_out(again, session)
    except OverCapError as error:  # the others may still give a verdict
        session.say(str(error), warning=True)
        return {}
    return dict(zip(due, runner.results(again), strict=True))
