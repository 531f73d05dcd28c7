"""A checkpoint and its result: one asset for each recipe and each script."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import dagster as dg

from modal_resources.planning.budget import Plan
from modal_resources.planning.request import Trainable, code_version_of
from modal_resources.runs import FinishedRun
from speedrun_assets import checks
from speedrun_assets.assets import page, traces
from speedrun_assets.assets.check_results import run_checks
from speedrun_assets.assets.declaration import Asset, Namespace
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.catalog import SHARDS, data_of, has_loss, upstream_of
from speedrun_assets.catalog.toml import GROUP
from speedrun_assets.evaluation import sample_of
from speedrun_assets.reports import captions, markup, plots, script_outcome
from speedrun_assets.reports.figures import summarize
from speedrun_assets.shown import figures_of, latest
from training_code.recipes.experiment import Experiment
from training_code.runs.codec import encode
from training_code.runs.files import publish, short_hash
from training_code.runs.fingerprint import identifying_fields
from training_code.runs.jobs import TrainJob

_SAMPLE_WIDTH = 76


def training_asset(trainable: Trainable, space: Namespace) -> Asset:
    name, its_checks = trainable.name, (*checks.checks_for(trainable), checks.no_drift)

    def train(session: AssetSession) -> Iterator[Any]:
        plans, series = session.train(name)
        metadata = _metadata(trainable, series, _report(plans, series, session), session)
        found = run_checks(its_checks, series, trainable, session.runner.runs)
        yield _result(name, metadata, found, session)
        if isinstance(trainable, Experiment):
            yield from traces.record_alongside(trainable, series[0], session)

    def execute(session: AssetSession) -> Iterator[Any]:
        outcomes = [script_outcome.outcome(session.runner, p) for p in session.see_through(name)]
        for figures, text in outcomes:
            session.display.result(figures, text)
        reused = all(figures["reused"] for figures, _ in outcomes)
        yield _result(name, typed(outcomes[0][0]) | {"reused": reused}, [], session)

    return Asset(
        name=name,
        work=train if has_loss(trainable) else execute,
        deps=upstream_of(trainable),
        description=page.description(trainable, space),
        group=trainable.group if isinstance(trainable, Experiment) else GROUP,
        kinds={"pytorch"},
        code_version=code_version(trainable),
        checks=its_checks if has_loss(trainable) else (),
    )


def _result(
    name: str, metadata: dict[str, Any], found: list[dg.AssetCheckResult], session: AssetSession
) -> dg.MaterializeResult[None]:
    done, settings = session.carried_out[name], session.selection.settings_for(name)
    to_repeat = {"settings": dg.MetadataValue.json(settings.to_repeat())}
    return dg.MaterializeResult(
        metadata=metadata | to_repeat | done.metadata,
        data_version=dg.DataVersion(short_hash([plan.decision.run.name for plan in done.plans])),
        tags=session.tags(settings.chosen_scale),
        check_results=found,
    )


def _report(
    plans: Sequence[Plan], series: Sequence[FinishedRun], session: AssetSession
) -> list[dict[str, Any]]:
    """Show each run's figures, and return them."""
    runner, reported = session.runner, []
    history = runner.runs.finished(series[0].id.asset)
    for plan, run in zip(plans, series, strict=True):
        reused, trainable = plan.decision.action == "reuse", plan.request.trainable
        drift = checks.drift(run, history)
        figures = summarize(run, runner.store) | {
            "reused": reused,
            "drift": drift or [],
            "target": runner.settings.target,
            "modal_url": runner.backend.link(run.id),
            "plot": str(_loss_plot(trainable, run, session)),
            "changes": encode(captions.overrides(run.job, trainable)),
        }
        writes = isinstance(trainable, Experiment) and data_of(trainable) == SHARDS
        if runner.settings.sample and writes:
            figures["sample"] = sample_of(runner.store, run)
        found = checks.verdicts(run, trainable, runner.runs)
        found[checks.no_drift.__name__] = None if drift is None else not drift
        line = figures | {"status": "finished", "checks": found}
        session.display.result(line, _in_words(figures, run.result.metrics))
        reported.append(figures)
    return reported


def _in_words(figures: dict[str, Any], metrics: dict[str, float]) -> str:
    began = figures["initial_val_loss"]
    loss = ("" if began is None else f"{began:.4f} -> ") + f"{figures['val_loss']:.4f}"
    loss += f", {figures['val_bpb']:.3f} bits a byte" if figures["val_bpb"] else ""
    loss += "".join(f", {name} {value:.4f}" for name, value in metrics.items())
    speed = f", {figures['tokens_per_s']:,.0f} tokens/s" if figures["tokens_per_s"] else ""
    passes = "" if figures["epochs"] is None else f", {figures['epochs']:.2g} passes"
    cost = f", about ${figures['estimated_cost_usd']:.2f}" if figures["estimated_cost_usd"] else ""
    stalled = "".join(f"\nnot a time to trust: {stall}" for stall in figures["stalls"])
    reached = f"met at step {figures['target_step']:,}" if figures["target_step"] else "not met"
    target = f"target {figures['target_loss']}: {reached}\n" if figures["target_loss"] else ""
    sample = ""
    if "sample" in figures:
        sample = f"\n{textwrap.fill(' '.join(figures['sample'].split()), _SAMPLE_WIDTH)}\n\n"
    return (
        f"val_loss {loss}{' (reused)' * figures['reused']}\n{target}"
        f"{figures['steps']:,} steps in {figures['train_time_s']:.1f} s{speed}{cost}{stalled}\n"
        f"{figures['scale']} scale on {figures['data']}{passes}, seed {figures['seed']}\n"
        f"{sample}files: {markup.nearby(figures['run_dir'])}\n"
        f"plot:  {markup.nearby(figures['plot'])}"
    )


def _metadata(
    trainable: Trainable,
    series: Sequence[FinishedRun],
    figures: list[dict[str, Any]],
    session: AssetSession,
) -> dict[str, Any]:
    first, plot = series[0], Path(figures[0]["plot"]).read_bytes()
    before = figures_of(latest(session.context.instance, session.space.key(trainable.name)))
    metadata = page.headline(trainable, series, session.runner.runs)
    metadata |= page.best_full_scale([before, *figures])
    metadata["plot"] = dg.MetadataValue.md(markup.markdown_image(plot, "loss by step"))
    metadata |= {name: value for name, value in typed(figures[0]).items() if name not in metadata}
    metadata["reused"] = all(run["reused"] for run in figures)
    if len(series) > 1:
        columns = ("seed", "val_loss", "train_time_s", "fingerprint", "build")
        rows = [dg.TableRecord({column: run[column] for column in columns}) for run in figures]
        metadata["runs"] = dg.MetadataValue.table(rows)
        metadata["mean_val_loss"] = fmean(run["val_loss"] for run in figures)
        if len({run["build"] for run in figures}) == 1:
            metadata["mean_time_s"] = fmean(run["train_time_s"] for run in figures)
    if isinstance(first.job, TrainJob) and isinstance(trainable, Experiment):
        recipe = first.job.recipe
        metadata["recipe"] = dg.MetadataValue.json(recipe.values)
        if trainable.parent:
            changes = captions.difference(recipe, trainable.parent, first.job.scale)
            rows_ = [(name, *map(captions.spell, both)) for name, both in changes.items()]
            table = markup.markdown_table(("field", trainable.parent.name, trainable.name), rows_)
            metadata["difference_from_parent"] = dg.MetadataValue.md(table)
    return metadata


def _loss_plot(trainable: Trainable, run: FinishedRun, session: AssetSession) -> Path:
    """Drawn once for each result, because importing matplotlib takes longer than reusing it."""
    path = session.runner.settings.home_path / "plots" / f"{run.id.asset}-{run.id.name}.png"
    if not path.exists() or path.stat().st_mtime < run.result.finished_at:
        job = run.job
        name = captions.caption(run.id.asset, captions.overrides(job, trainable))
        png = plots.loss_plot(
            f"{name}: {job.scale} scale on {Path(job.data.name).name}",
            session.runner.runs.events(run.id),
            captions.reference_curve(job, trainable),
            job.target_loss,
        )
        publish(path, png)
    return path


def code_version(trainable: Trainable) -> str:
    if isinstance(trainable, Experiment):
        recipe = trainable.recipe
        fields = identifying_fields(recipe)
        return short_hash([code_version_of(recipe), fields, encode(trainable.changes)])
    return code_version_of(trainable)
