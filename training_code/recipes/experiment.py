"""A recipe with a name: what becomes an asset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from training_code.recipes.base import Recipe, Scale


@dataclass(frozen=True, kw_only=True)
class Published:
    """What the recipe's authors measured at full scale, on FineWeb."""

    credit: str
    gpu: str
    gpus: int
    train_time_s: float
    curve: tuple[tuple[int, float], ...]
    """Validation loss by update. The last point is the result."""
    same_validation: bool = True
    """False if the losses come from other validation tokens than ours."""

    @property
    def val_loss(self) -> float:
        return self.curve[-1][1]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    name: str
    description: str
    group: str
    recipe: Recipe
    """At full scale, before `changes`."""
    changes: tuple[Mapping[str, Any], ...] = ()
    """A user's edits, applied in order after scaling, so that they hold at every scale."""
    parent: "Experiment | None" = None
    published: Published | None = None

    @property
    def lineage(self) -> "list[Experiment]":
        """Itself, its parent, and so on."""
        return [self, *(self.parent.lineage if self.parent else ())]

    def resolve(self, scale: Scale, overrides: Mapping[str, Any] | None = None) -> Recipe:
        recipe = self.recipe.at_scale(scale)
        for changes in (*self.changes, overrides or {}):
            recipe = recipe.changed(changes)
        recipe.check()
        return recipe
