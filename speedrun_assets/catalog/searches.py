"""A `[searches.NAME]` table: a parent, a space of its fields, a goal and limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from modal_resources.planning.request import Trainable
from speedrun_assets.search.space import Space, parse_space
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.script import Script

MAX_TRIALS = 500
_MAX_CONFIRM = 100


@dataclass(frozen=True, kw_only=True)
class _Terms:
    description: str = ""
    goal: Literal["loss", "steps"] = "loss"
    target_loss: float | None = None
    trials: int | None = None
    minutes: float | None = None
    max_cost_usd: float | None = None
    confirm: int = 3
    """Fresh seeds for the winner, and for the parent."""


@dataclass(frozen=True, kw_only=True)
class Search(_Terms):
    name: str
    parent: Trainable
    space: Space


@dataclass(frozen=True, kw_only=True)
class SearchTable(_Terms):
    parent: str
    space: dict[str, Any] = field(default_factory=dict)

    def load(self, name: str, experiments: Mapping[str, Trainable]) -> Search:
        if self.parent not in experiments:
            raise unknown("parent", self.parent, experiments)
        self._check()
        parent = experiments[self.parent]
        if isinstance(parent, Script) and self.goal == "steps":
            raise SpeedrunError('goal = "steps" is for recipes: a script sets its own length.')
        space = parse_space(self.space, parent if isinstance(parent, Script) else parent.unscaled)
        seeks = "the fewest steps" if self.goal == "steps" else "the lowest loss"
        description = self.description or f"Seeks {seeks} for {parent.name}."
        terms: dict[str, Any] = {"parent": parent, "space": space, "description": description}
        return Search(name=name, **vars(self) | terms)

    def _check(self) -> None:
        if (self.trials, self.minutes, self.max_cost_usd) == (None, None, None):
            raise SpeedrunError("It has no limit. Add trials = 20, minutes or max_cost_usd.")
        for key in ("trials", "minutes", "max_cost_usd", "target_loss"):
            if (value := getattr(self, key)) is not None and not 0 < value < math.inf:
                raise SpeedrunError(f"{key} is {value}. Set it to a finite number above 0.")
        if (self.trials or 0) > MAX_TRIALS:
            raise SpeedrunError(f"trials is {self.trials}. Set it to {MAX_TRIALS} or fewer.")
        if not 0 <= self.confirm <= _MAX_CONFIRM:
            raise SpeedrunError(f"confirm is {self.confirm}. Set it from 0 to {_MAX_CONFIRM}.")
        if self.goal == "loss" and self.target_loss:
            raise SpeedrunError('target_loss is for goal = "steps". Add that, or leave it out.')
        if self.goal == "loss" and not self.space:
            raise SpeedrunError(
                "space is empty. Add a field, as in "
                "space = { adam_lr = { low = 1e-3, high = 0.1, log = true } }."
            )
