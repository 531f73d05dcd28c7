"""The loss that a run races to."""

from training_code.data.spec import Dataset, Source
from training_code.recipes.base import SPRINT_VOCAB, TARGET_LOSS, Scale

SPRINT_TARGET_LOSS = 3.93

_TARGETS = {
    ("full", "fineweb", None): TARGET_LOSS,
    ("sprint", "speeches", SPRINT_VOCAB): SPRINT_TARGET_LOSS,
}


def target_loss(scale: Scale, data: Source | Dataset) -> float | None:
    """Each race has its own scale, text and tokens. Elsewhere no loss means anything by itself."""
    return _TARGETS.get((scale, data.name, data.vocab))
