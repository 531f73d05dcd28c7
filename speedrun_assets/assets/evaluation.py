"""`NAME_eval`: what a trained language model writes, and how it scores."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from speedrun_assets import checks
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.evaluation import evaluate
from speedrun_assets.reports import markup
from speedrun_assets.reports.captions import caption, overrides
from training_code.recipes.experiment import Experiment
from training_code.runs.codec import encode
from training_code.runs.files import short_hash


def eval_asset(name: str, of: Experiment) -> Asset:
    def materialize(session: AssetSession) -> Iterator[Any]:
        runner, run = session.runner, session.selection.finished(of.name)
        checks.require_sound(run, of, runner.runs)
        session.say(f"Evaluating {caption(str(run.id), overrides(run.job, of))}.")
        answer = evaluate(runner.store, run, runner.settings)
        if answer.problem:
            session.say(answer.problem, warning=True)
        score = {f"hellaswag_{k}": v for k, v in (encode(answer.hellaswag) or {}).items()}
        figures = {"asset": name, "run": str(run.id), **score, "problem": answer.problem}
        lines = [*map(repr, answer.samples), *(f"{k}: {v:.4g}" for k, v in score.items())]
        session.display.result(figures | {"samples": list(answer.samples)}, "\n".join(lines))
        samples = "\n\n".join(f"> {markup.markdown(sample)}" for sample in answer.samples)
        yield dg.MaterializeResult(
            metadata=session.departure(run)
            | {"samples": dg.MetadataValue.md(samples)}
            | typed(figures),
            data_version=dg.DataVersion(short_hash(encode(answer))),
            tags=session.tags(run.job.scale),
        )

    return Asset(
        name=name,
        work=materialize,
        deps=[of.name],
        description=f"Samples and a HellaSwag score from `{of.name}`, made on this machine's CPU.",
        group="evaluation",
        kinds={"pytorch"},
    )
