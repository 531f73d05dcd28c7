"""The figures of a script that reports no loss."""

from typing import Any

from modal_resources import dispatch
from modal_resources.planning.budget import Plan
from modal_resources.runner import Runner
from speedrun_assets.reports.markup import nearby
from training_code.runs import layout
from training_code.runs.results import ScriptResult


def outcome(runner: Runner, plan: Plan) -> tuple[dict[str, Any], str]:
    """For programs and for people. Raises with the reason if the plan's job left no result."""
    dispatch.require_result(runner.backend, plan.decision.run)
    run, reused = runner.runs.open(plan.decision.run), plan.decision.action == "reuse"
    assert run.job and isinstance(run.result, ScriptResult)
    figures: dict[str, Any] = {
        "asset": run.id.asset,
        "status": "finished",
        "reused": reused,
        "time_s": run.result.time_s,
        "estimated_cost_usd": run.result.estimated_cost_usd,
        "hardware": run.job.hardware,
        "scale": run.job.scale,
        "seed": run.job.seed,
        "target": runner.settings.target,
        "fingerprint": run.id.fingerprint,
        "take": run.id.take,
        "run_dir": runner.store.locate(run.id.path),
        "log": runner.store.locate(run.id.path / layout.LOG),
    }
    return figures, (
        f"succeeded in {run.result.time_s:.1f} s on {run.job.hardware}{' (reused)' * reused}\n"
        f"log: {nearby(figures['log'])}"
    )
