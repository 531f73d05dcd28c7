"""One trainer per recipe family, in the module that the recipe's `kind` names."""

import importlib
from pathlib import Path

from training_code import layout
from training_code.data.spec import Dataset
from training_code.recipes.base import Recipe
from training_code.runtime import Runtime
from training_code.trainers.base import Trainer


def build_trainer(recipe: Recipe, data: Dataset, home: Path, runtime: Runtime) -> Trainer:
    # Imported on demand: one family's libraries need not be installed to train another.
    family = importlib.import_module(f"{__name__}.{recipe.kind}")
    trainer: Trainer = family.TRAINER(recipe, data, home / layout.DATA / data.folder, runtime)
    return trainer
