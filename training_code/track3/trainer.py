"""An update of track 3 is the ladder's, with another model and other optimizers."""

import math
from collections.abc import Iterator, Mapping

from torch import nn

from training_code.ladder.trainer import GPTTrainer
from training_code.ops.loss import BiasedHead, Head
from training_code.optim.adamw import AdamW
from training_code.optim.muon import Muon, Rule
from training_code.recipes.track3 import Track3Recipe
from training_code.track3.model import Track3GPT

_COEFFICIENTS = (2.0, -1.5, 0.5)
"""They converge to 1, where the ladder's only hover around it, and so need more rounds."""


class Track3Trainer(GPTTrainer):
    recipe: Track3Recipe
    model: Track3GPT

    def _new_model(self) -> Track3GPT:
        return Track3GPT(self.recipe, self.runtime)

    def _head(self) -> Head:
        return BiasedHead(self.model.head.weight, self.model.head.bias, self.runtime.dtype)

    def _new_optimizers(
        self, matrices: Mapping[str, nn.Parameter], others: Mapping[str, nn.Parameter]
    ) -> Iterator[tuple[AdamW | Muon, float]]:
        recipe, rest = self.recipe, dict(others)
        for name, lr in (("embed", recipe.embed_lr), ("head.weight", recipe.head_lr)):
            if name in rest:
                yield self._adamw({name: rest.pop(name)}), lr
        yield self._adamw(rest), recipe.adam_lr
        rule = Rule(
            momentum=recipe.muon_momentum,
            coefficients=(_COEFFICIENTS,) * recipe.muon_iterations,
            eps=1e-7,
            decay=recipe.muon_decay,
            gain=lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
        )
        yield Muon(matrices, self.runtime, rule), recipe.muon_lr or 0.0


TRAINER = Track3Trainer
