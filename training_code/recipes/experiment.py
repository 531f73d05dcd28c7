"""A recipe with a name: what becomes an asset."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe, Scale

Curve = tuple[tuple[int, float], ...]
"""Validation loss by update. The last point is the result."""


class Technique:
    """One idea of a recipe: why it helps, and the fields that it changes in the parent."""

    def __init__(self, why: str, **fields: Any) -> None:
        self.why, self.fields = why, fields


@dataclass(frozen=True, kw_only=True)
class Published:
    """What the recipe's authors measured at full scale, on FineWeb."""

    credit: str
    gpu: str
    gpus: int
    train_time_s: float
    curve: Curve
    same_validation: bool = True
    """False if the losses come from other validation tokens than ours."""

    @property
    def val_loss(self) -> float:
        return self.curve[-1][1]


@dataclass(frozen=True, kw_only=True)
class Sprint:
    """A recipe's entry in the race at sprint scale."""

    tuned: Mapping[str, Any]
    curve: Curve
    """Measured on the speeches."""
    caveat: str = ""
    """Why it does not gain here what it gains at full scale."""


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
    techniques: tuple[Technique, ...] = ()
    published: Published | None = None
    sprint: Sprint | None = None
    """Its own, or that of the built-in recipe that it derives from."""
    data: Mapping[str, str | None] | None = None
    """If it names its own: the settings that say what it is, and how to read it."""
    starts_from: str | None = None
    """The other asset that its `init_from` names."""

    @property
    def lineage(self) -> "list[Experiment]":
        """Itself, its parent, and so on."""
        return [self, *(self.parent.lineage if self.parent else ())]

    @property
    def unscaled(self) -> Recipe:
        """With its changes, and unchecked: they may suit only a smaller scale."""
        return functools.reduce(
            lambda recipe, edit: recipe.changed(edit), self.changes, self.recipe
        )

    def given(self, name: str, overrides: Mapping[str, Any]) -> Any:
        """What a user has set a field to, if anything."""
        edits = [{name: edit[name]} for edit in (*self.changes, overrides) if name in edit]
        return self.recipe.changed(edits[-1]).value(name) if edits else None

    def resolve(
        self, scale: Scale, overrides: Mapping[str, Any] | None = None, start: Recipe | None = None
    ) -> Recipe:
        """`start` is the recipe of the weights that it starts from, whose sizes it takes."""
        if overrides or start:
            return self._resolve(scale, overrides or {}, start)
        if scale not in self._as_declared:
            self._as_declared[scale] = self._resolve(scale, {}, None)
        return self._as_declared[scale]

    @functools.cached_property
    def _as_declared(self) -> dict[Scale, Recipe]:
        """A listing compares each of thousands of runs with it."""
        return {}

    def _resolve(self, scale: Scale, overrides: Mapping[str, Any], start: Recipe | None) -> Recipe:
        if start and start.kind != self.recipe.kind:
            raise SpeedrunError(
                f"init_from names a {start.kind} model, and {self.name} trains a "
                f"{self.recipe.kind} model. Start from a run of its own family."
            )
        sizes = start.sizes if start else {}
        recipe = self.recipe.at_scale(scale)
        tuned = self.sprint.tuned if self.sprint and scale == "sprint" else {}
        for changes in (tuned, sizes, *self.changes, overrides):
            recipe = recipe.changed(changes)
        if misfits := [name for name, size in sizes.items() if getattr(recipe, name) != size]:
            ours = " and ".join(f"{name}={getattr(recipe, name)}" for name in misfits)
            flags = " ".join(f"--set {name}={sizes[name]}" for name in misfits)
            raise SpeedrunError(f"The weights of init_from do not fit {ours}. Add {flags}.")
        recipe.check()
        return recipe
