"""A trained run's figures, under the names that Dagster's metadata and `--json` share."""

import math
from typing import Any

from modal_resources.backend import Store
from modal_resources.hardware.gpus import peak_tflops
from modal_resources.identity import RECORD_VAL_TOKENS
from modal_resources.runs import FinishedRun
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import layout
from training_code.runs.jobs import TrainJob
from training_code.runs.remarks import remarks


def summarize(run: FinishedRun, store: Store) -> dict[str, Any]:
    job, result, target = run.job, run.result, run.job.target_loss
    reached = result.first_below(target) if target else None
    obstacles = record_obstacles(run)
    weights = run.id.path / layout.WEIGHTS
    return {
        "asset": run.id.asset,
        "val_loss": result.final.val_loss,
        "val_bpb": bits_per_byte(run),
        "initial_val_loss": result.curve[0].val_loss if result.curve[0].step == 0 else None,
        **result.metrics,
        "train_time_s": result.final.train_time_s,
        "steps": result.final.step,
        "tokens": result.final.tokens,
        "epochs": result.epochs,
        "tokens_per_s": result.tokens_per_s,
        "mfu": mfu(run),
        "peak_memory_mib": result.peak_memory_mib,
        "estimated_cost_usd": result.estimated_cost_usd,
        "target_loss": target,
        "target_step": reached and reached.step,
        "target_time_s": reached and reached.train_time_s,
        "record_eligible": not obstacles,
        "ineligible_because": obstacles,
        "scale": job.scale,
        "data": job.data.name,
        "data_version": job.data.version,
        "seed": job.seed,
        "notes": job.notes,
        "started_from": str(job.origin.run) if isinstance(job, TrainJob) and job.origin else None,
        "remarks": remarks(job, result),
        "hardware": job.hardware,
        "device": result.device,
        "torch_version": result.torch_version,
        "build": result.build if isinstance(job, TrainJob) else None,
        "choices": result.choices,
        "fallbacks": list(result.fallbacks),
        "stalled": bool(result.stalls),
        "stalls": list(result.stalls),
        "resumed_from_step": result.resumed_from_step,
        "resume_changes": list(result.resume_changes),
        "fingerprint": run.id.fingerprint,
        "take": run.id.take,
        "run_dir": store.locate(run.id.path),
        "checkpoint": store.locate(weights) if result.weights_sha256 else None,
        "weights_sha256": result.weights_sha256,
        "wandb_url": result.wandb_url,
    }


def bits_per_byte(run: FinishedRun) -> float | None:
    """The final loss, in a unit that does not depend on the vocabulary."""
    job = run.job
    if not (job.data.val_bytes and isinstance(job, TrainJob)):
        return None
    nats = run.result.final.val_loss * (job.recipe.need().val_tokens - 1)
    return nats / math.log(2) / job.data.val_bytes


def record_obstacles(run: FinishedRun) -> list[str]:
    """Why a run cannot count towards a speedrun record."""
    job = run.job
    recipe = job.recipe if isinstance(job, TrainJob) else None
    timed = not (recipe and recipe.track == 3)
    reasons = {
        f"reduced to {job.scale} scale": job.scale != "full",
        "not trained on FineWeb": job.data.name != "fineweb",
        "validated on other tokens": recipe and recipe.need().val_tokens - 1 != RECORD_VAL_TOKENS,
        "stalled": timed and run.result.stalls,
        "profiled": recipe and recipe.always_profiled,
        "resumed": timed
        and (run.result.resumed_from_step is not None or run.result.resume_changes),
    }
    broken = recipe.broken_rules(job.scale) if recipe else []
    return [*(reason for reason, holds in reasons.items() if holds), *broken]


def mfu(run: FinishedRun) -> float | None:
    """The model's FLOPs as a share of the GPUs' peak."""
    tflops, final = peak_tflops(run.result.device), run.result.final
    if not (tflops and final.tokens and final.train_time_s and isinstance(run.job, TrainJob)):
        return None
    recipe = run.job.recipe
    if isinstance(recipe, GPTRecipe) and recipe.own_layers:  # whose FLOPs we cannot count
        return None
    flops = recipe.flops() * final.tokens / recipe.tokens_after(recipe.steps)
    return flops / (final.train_time_s * run.result.ranks * tflops * 1e12)
