"""`NAME_traces`: where a finished run's time goes."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from modal_resources.runs import FinishedRun
from speedrun_assets import checks
from speedrun_assets.assets.session import AssetSession, speedrun_asset, typed
from speedrun_assets.reports import markup
from training_code.errors import SpeedrunError
from training_code.recipes.experiment import Experiment
from training_code.runs.codec import FORMAT
from training_code.runs.files import short_hash


def traces_asset(name: str, of: Experiment) -> dg.AssetsDefinition:
    @speedrun_asset(
        name=name,
        deps=[of.name],
        description=f"Profiler traces of a few steps from `{of.name}`, and what they show.",
        group_name="traces",
        kinds={"pytorch"},
        code_version=str(FORMAT),
    )
    def materialize(session: AssetSession) -> Iterator[Any]:
        run = session.selection.finished(of.name)
        again = session.runner.settings.force and of.name not in session.selection.names
        yield dg.MaterializeResult(
            metadata=_analyze(name, of, run, session, again=again),
            data_version=dg.DataVersion(short_hash(run.id.name)),
        )

    return materialize


def record_alongside(
    of: Experiment, run: FinishedRun, session: AssetSession
) -> Iterator[dg.AssetMaterialization]:
    """The traces of a run that was selected without them, but is profiled all the same."""
    name = f"{of.name}_traces"
    if name in session.selection.names or not (
        session.runner.settings.profiler or of.recipe.always_profiled
    ):
        return
    try:
        metadata = _analyze(name, of, run, session, again=False)
    except SpeedrunError as error:
        session.say(f"{name} is not materialized. {error}", warning=True)
    else:
        yield dg.AssetMaterialization(name, metadata=metadata)


def _analyze(
    name: str, of: Experiment, run: FinishedRun, session: AssetSession, *, again: bool
) -> dict[str, Any]:
    from speedrun_assets.traces.summary import summarize

    runner = session.runner
    reused = not again and len(runner.runs.traces(run.id)) >= run.result.ranks
    if not reused:
        checks.require_sound(run, of, runner.runs)
        runner.trace(run, session)
    paths = runner.runs.traces(run.id)
    files = runner.store.fetch(paths)
    try:
        summary = summarize(files)
    except SpeedrunError as error:
        raise SpeedrunError(f"{error} To profile again: speedrun run {name} --force") from None
    figures = {
        "asset": name,
        "bottleneck": summary.bottleneck,
        "slowest_rank": summary.slowest.rank,
        "ranks": summary.figures(),
        "run": str(run.id),
        "reused": reused,
        "dir": runner.store.locate(run.id.traces),
        "files": [path.name for path in paths],
    }
    session.display.result(figures, f"{summary.bottleneck}\nfiles: {markup.nearby(figures['dir'])}")
    return typed(figures) | {
        "summary": dg.MetadataValue.md(summary.markdown()),
        "plot": dg.MetadataValue.md(markup.markdown_image(summary.plot(), "time per region")),
    }
