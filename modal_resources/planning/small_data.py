"""Suiting a recipe to data that has less than it asks for."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modal_resources.settings import set_flags
from training_code.data import sources
from training_code.data.spec import Source
from training_code.errors import SpeedrunError
from training_code.recipes.base import SPRINT_VAL_TOKENS, Recipe

Changes = dict[str, Any]


@dataclass(frozen=True)
class Corpus:
    source: Source
    root: Path

    def suit(
        self, recipe: Recipe, with_changes: Callable[[Changes], Recipe], *, val_is_set: bool
    ) -> Recipe:
        """With less validation, if need be. A refusal ends in changes that were found to pass.

        `with_changes` gives the recipe as it would be with more `--set`, or refuses as that would.
        """
        suited = recipe if val_is_set else recipe.changed(self._less_validation(recipe))
        if not (shortage := self._shortage(suited)):
            return suited
        for changes in recipe.for_less_data():
            with suppress(SpeedrunError):
                less = self._less_validation(smaller := with_changes(changes))
                if not self._shortage(smaller.changed(less)):
                    shortage += f" Or add {set_flags(changes | less if val_is_set else changes)}."
                    break
        raise SpeedrunError(shortage)

    def _less_validation(self, recipe: Recipe) -> Changes:
        need = recipe.need()
        if self.source.name in sources.NAMES and need.val_tokens <= SPRINT_VAL_TOKENS + 1:
            return {}  # they all have that much, and need not be tokenized to tell
        held = sources.val_tokens(self.source, need, self.root)
        return recipe.validating_on(held - 1) if held < need.val_tokens else {}

    def _shortage(self, recipe: Recipe) -> str | None:
        try:
            sources.pass_tokens(self.source, recipe.need(), self.root)
        except SpeedrunError as error:
            return str(error)
        return None
