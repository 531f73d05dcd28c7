"""The ladder and track 3 as upstream trains them, on one rank: the script that `export` writes.

The whole model is one compiled graph under autocast, with full logits. Muon takes one matrix at a
time.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from torch import Tensor

from training_code.data.shards import open_shard
from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime
from training_code.ideas.hooks import load
from training_code.recipes.gpt import GPTRecipe
from training_code.standalone import script_of


def plain_form(recipe: GPTRecipe, runtime: Runtime) -> ModuleType:
    precision = cast(Any, runtime.precision)
    alike = replace(recipe.fitted(1, None), precision=precision, compile=runtime.compiled)
    return load(script_of(alike, "The plain form."))


class PlainTrainer:
    def __init__(self, recipe: GPTRecipe, data: Dataset, data_dir: Path, runtime: Runtime) -> None:
        self._script = plain_form(recipe, runtime)
        self._shards = [open_shard(data_dir / f.name) for f in data.train[: recipe.train_shards]]
        self.model = self._script.GPT().to(runtime.device)
        self._optimizers = self._script.build_optimizers(self.model)

    def update(self, step: int) -> Mapping[str, Tensor]:
        rows = self._script.batch_of(self._shards, step)
        return {"train_loss": self._script.update(self.model, self._optimizers, rows, step)}
