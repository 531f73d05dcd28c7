"""The built-in experiments, by asset name. Nothing here imports torch."""

from training_code.recipes.experiment import Experiment

EXPERIMENTS: dict[str, Experiment] = {}
