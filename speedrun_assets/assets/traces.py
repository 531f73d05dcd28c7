"""`NAME_traces`: where a finished run's time goes."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from modal_resources.runs import FinishedRun
from speedrun_assets import checks
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.reports import markup
from speedrun_assets.shown import figures_of, latest
from training_code.errors import SpeedrunError
from training_code.recipes.experiment import Experiment
from training_code.runs.files import short_hash


def traces_asset(name: str, of: Experiment) -> Asset:
    def materialize(session: AssetSession) -> Iterator[Any]:
        run = session.selection.finished(of.name)
        again = session.runner.settings.force and of.name not in session.selection.names
        yield dg.MaterializeResult(
            metadata=session.departure(run) | _analyze(name, of, run, session, again=again),
            data_version=dg.DataVersion(short_hash(run.id.name)),
            tags=session.tags(run.job.scale),
        )

    return Asset(
        name=name,
        work=materialize,
        deps=[of.name],
        description=f"Profiler traces of a few steps from `{of.name}`, and what they show. "
        f"To view them: `speedrun traces open {of.name}`",
        group="traces",
        kinds={"pytorch"},
    )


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
        key = session.space.key(name)
        if figures_of(latest(session.context.instance, key)).get("run") != str(run.id):
            yield dg.AssetMaterialization(key, metadata=metadata, tags=session.tags(run.job.scale))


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
    view = f"speedrun traces open {run.id}" + " --target modal" * (run.hardware.target == "modal")
    text = f"{summary.bottleneck}\nfiles: {markup.nearby(figures['dir'])}\nview:  {view}"
    session.display.result(figures, text)
    return {
        "bottleneck": summary.bottleneck,
        "open_with": dg.MetadataValue.md(f"`{view}`"),
        "plot": dg.MetadataValue.md(markup.markdown_image(summary.plot(), "time per region")),
        "summary": dg.MetadataValue.md(summary.markdown()),
    } | typed(figures)
