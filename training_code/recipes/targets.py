"""The loss that a run races to."""

from training_code.data.spec import Dataset, Source
from training_code.recipes.base import (
    SPRINT_VAL_TOKENS,
    SPRINT_VOCAB,
    TARGET_LOSS,
    Recipe,
    Scale,
)

SPRINT_TARGET_LOSS = 3.93
"""1.7465 bits a byte."""
TRACK_3_SPRINT_LOSS = 3.75

_TARGETS = {
    ("full", "fineweb", None): TARGET_LOSS,
    ("sprint", "speeches", SPRINT_VOCAB): SPRINT_TARGET_LOSS,
}


def target_loss(scale: Scale, data: Source | Dataset, recipe: Recipe | None) -> float | None:
    """Each race has its own scale, text and tokens. Elsewhere no loss means anything by itself.

    A script has no recipe, and is taken to keep the rules.
    """
    if recipe and recipe.init_from:
        return None
    if scale == "sprint" and recipe and recipe.need().val_tokens != SPRINT_VAL_TOKENS + 1:
        return None  # in so short a text, other tokens are much easier or harder
    target = _TARGETS.get((scale, data.name, data.vocab))
    own = scale == "sprint" and recipe and recipe.track == 3
    return TRACK_3_SPRINT_LOSS if target and own else target
