"""The built-in experiments, by asset name. Nothing in this package imports torch."""

from training_code.recipes.experiment import Experiment
from training_code.recipes.ladder_steps import LADDER
from training_code.recipes.pairs import DDP_BASIC
from training_code.recipes.records import MODDED, TRACK_3

EXPERIMENTS: dict[str, Experiment] = {e.name: e for e in (*LADDER, MODDED, TRACK_3, DDP_BASIC)}
