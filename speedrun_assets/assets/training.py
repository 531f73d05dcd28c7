"""A checkpoint and its result: one asset for each recipe and each script."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import dagster as dg

from modal_resources.planning.budget import Plan
from modal_resources.planning.request import Trainable, code_version_of
from modal_resources.runs import FinishedRun
from speedrun_assets import checks
from speedrun_assets.assets import traces
from speedrun_assets.assets.check_results import check_spec, run_checks
from speedrun_assets.assets.session import AssetSession, speedrun_asset, typed
from speedrun_assets.catalog import data_of
from speedrun_assets.catalog.toml import GROUP
from speedrun_assets.reports import markup, plots
from speedrun_assets.reports.figures import aims_at_target, summarize
from training_code.recipes.base import TARGET_LOSS
from training_code.recipes.experiment import Experiment
from training_code.runs.codec import encode
from training_code.runs.files import publishing, short_hash
from training_code.runs.fingerprint import identifying_fields
from training_code.runs.jobs import TrainJob


def training_asset(trainable: Trainable) -> dg.AssetsDefinition:
    name, its_checks = trainable.name, checks.checks_for(trainable)

    @speedrun_asset(
        name=name,
        deps=[data_of(trainable)],
        description=_description(trainable),
        group_name=trainable.group if isinstance(trainable, Experiment) else GROUP,
        kinds={"pytorch"},
        code_version=code_version(trainable),
        check_specs=[check_spec(check, name) for check in its_checks],
    )
    def materialize(session: AssetSession) -> Iterator[Any]:
        plans, series = session.train(name)
        metadata = _metadata(trainable, series, _report(plans, series, session), session)
        yield dg.MaterializeResult(
            metadata=metadata | session.carried_out[name].metadata,
            data_version=dg.DataVersion(short_hash([run.id.name for run in series])),
            check_results=run_checks(its_checks, series, trainable, session.runner.runs),
        )
        if isinstance(trainable, Experiment):
            yield from traces.record_alongside(trainable, series[0], session)

    return materialize


def _report(
    plans: Sequence[Plan], series: Sequence[FinishedRun], session: AssetSession
) -> list[dict[str, Any]]:
    """Show each run's figures, and return them."""
    runner, reported = session.runner, []
    for plan, run in zip(plans, series, strict=True):
        reused = plan.decision.action == "reuse"
        drift = [] if reused else checks.drift(run, runner.runs.finished(run.id.asset))
        for warning in drift:
            session.say(f"{run.id}: {warning}", warning=True)
        figures = summarize(run, runner.store) | {
            "reused": reused,
            "drift": drift,
            "target": runner.settings.target,
            "modal_url": runner.backend.link(run.id),
            "plot": str(_loss_plot(plan.request.trainable, run, session)),
        }
        found = checks.verdicts(run, plan.request.trainable, runner.runs)
        line = figures | {"status": "finished", "checks": found}
        session.display.result(line, _in_words(figures, run.result.metrics))
        reported.append(figures)
    return reported


def _in_words(figures: dict[str, Any], metrics: dict[str, float]) -> str:
    began = figures["initial_val_loss"]
    loss = ("" if began is None else f"{began:.4f} -> ") + f"{figures['val_loss']:.4f}"
    loss += "".join(f", {name} {value:.4f}" for name, value in metrics.items())
    speed = f", {figures['tokens_per_s']:,.0f} tokens/s" if figures["tokens_per_s"] else ""
    passes = "" if figures["epochs"] is None else f", {figures['epochs']:.2g} passes"
    cost = f", about ${figures['estimated_cost_usd']:.2f}" if figures["estimated_cost_usd"] else ""
    return (
        f"val_loss {loss}{' (reused)' * figures['reused']}\n"
        f"{figures['steps']:,} steps in {figures['train_time_s']:.1f} s{speed}{cost}\n"
        f"{figures['scale']} scale on {figures['data']}{passes}, seed {figures['seed']}\n"
        f"files: {figures['run_dir']}\n"
        f"plot:  {figures['plot']}"
    )


def _metadata(
    trainable: Trainable,
    series: Sequence[FinishedRun],
    figures: list[dict[str, Any]],
    session: AssetSession,
) -> dict[str, Any]:
    first, metadata = series[0], typed(figures[0])
    plot = _loss_plot(trainable, first, session).read_bytes()
    metadata["plot"] = dg.MetadataValue.md(markup.markdown_image(plot, "loss by step"))
    settings = session.selection.settings_for(trainable.name)
    metadata["settings"] = dg.MetadataValue.json(settings.to_repeat())
    if len(series) > 1:
        columns = ("seed", "val_loss", "train_time_s", "fingerprint", "build")
        rows = [dg.TableRecord({column: run[column] for column in columns}) for run in figures]
        metadata["runs"] = dg.MetadataValue.table(rows)
        metadata["mean_val_loss"] = fmean(run["val_loss"] for run in figures)
        if len({run["build"] for run in figures}) == 1:
            metadata["mean_time_s"] = fmean(run["train_time_s"] for run in figures)
    if isinstance(first.job, TrainJob) and isinstance(trainable, Experiment):
        recipe = first.job.recipe
        metadata["recipe"] = dg.MetadataValue.json(encode(recipe))
        if trainable.parent:
            changes = recipe.difference(trainable.parent.resolve(first.job.scale))
            rows_ = [(k, *v) for k, v in changes.items() if k not in recipe.splitting_fields]
            table = markup.markdown_table(("field", trainable.parent.name, trainable.name), rows_)
            metadata["difference_from_parent"] = dg.MetadataValue.md(table)
    return metadata


def _loss_plot(trainable: Trainable, run: FinishedRun, session: AssetSession) -> Path:
    """Drawn once for each result, because importing matplotlib takes longer than reusing it."""
    name = f"{run.id.asset}-{run.id.name}-{run.result.finished_at:.0f}.png"
    path = session.runner.settings.home_path / "plots" / name
    if not path.exists():
        comparable = aims_at_target(run)
        published = (
            trainable.published if comparable and isinstance(trainable, Experiment) else None
        )
        png = plots.loss_plot(
            f"{run.id.asset}: {run.job.scale} scale on {Path(run.job.data.name).name}",
            session.runner.runs.events(run.id),
            published.curve if published else (),
            TARGET_LOSS if comparable else None,
        )
        with publishing(path) as scratch:
            scratch.write_bytes(png)
    return path


def _description(trainable: Trainable) -> str:
    description = markup.markdown(trainable.description)
    if isinstance(trainable, Experiment) and (published := trainable.published):
        description += (
            f"\n\nPublished by {published.credit}: {published.val_loss:.4f} in "
            f"{published.train_time_s:,.0f} s on {published.gpus} x {published.gpu}."
        )
    return description


def code_version(trainable: Trainable) -> str:
    if isinstance(trainable, Experiment):
        recipe = trainable.recipe
        fields = identifying_fields(recipe)
        return short_hash([code_version_of(recipe), fields, encode(trainable.changes)])
    return code_version_of(trainable)
