"""The loss that a run races to."""

from training_code.recipes.base import TARGET_LOSS, Scale


def target_loss(scale: Scale, data: str) -> float | None:
    """Each race has its own scale and data. Elsewhere no loss means anything by itself."""
    return TARGET_LOSS if (scale, data) == ("full", "fineweb") else None
