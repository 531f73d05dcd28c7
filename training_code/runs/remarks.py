"""What a small corpus did to a run, for whoever reads its result."""

from training_code.runs.jobs import Job, TrainJob
from training_code.runs.results import TrainResult

FEW_PASSES = 4
"""Up to here, repeated text is nearly as good as new (Muennighoff et al., 2023)."""
_NOISE = 0.01


def remarks(job: Job, result: TrainResult) -> list[str]:
    if not isinstance(job, TrainJob):
        return []
    found, passes = [], result.epochs or 0.0
    if job.val_tokens_asked:
        found.append(
            f"It was validated on {job.recipe.need().val_tokens - 1:,} tokens, not "
            f"{job.val_tokens_asked:,}, because {job.data.name} has no more for that."
        )
    if passes > FEW_PASSES:
        found.append(f"It passed over {job.data.name} {passes:,.1f} times.")
    final = result.final
    # Text is read in order, so the loss swings within a pass. Only an earlier pass shows a trend.
    earlier = [p for p in result.curve if passes * (final.step - p.step) >= final.step]
    best = min(earlier, key=lambda point: point.val_loss, default=final)
    if final.val_loss > best.val_loss + _NOISE:
        found.append(
            f"Validation loss turned upwards, from {best.val_loss:.4f} at step {best.step:,} to "
            f"{final.val_loss:.4f}: the model may be learning its data by heart. "
            "Train for fewer steps, or on more data."
        )
    return found
