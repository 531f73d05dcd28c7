"""Ladder recipes and data small enough to train in a blink."""

import numpy as np
import torch

from training_code.parity.harness import write_dataset
from training_code.recipes.ladder_steps import LADDER
from training_code.runtime import Runtime
from training_code.trainers import build_trainer

CPU = torch.device("cpu")


def full(step, **changes):
    return LADDER[step - 1].resolve("full", changes)


def toy(step, **changes):
    """The smoke recipe, with a vocabulary of 128."""
    return LADDER[step - 1].resolve("smoke", {"vocab": 128, "eot_token": 7} | changes)


def skewed_data(home, val_tokens=1000, shards=(700, 900)):
    random = np.random.default_rng(0)
    val, *train = (random.zipf(1.3, size) % 128 for size in (val_tokens, *shards))
    return write_dataset(home, val, train)


def trainer_for(recipe, home, runtime=None, seed=0, data=None):
    torch.manual_seed(seed)
    return build_trainer(recipe, data or skewed_data(home), home, runtime or Runtime(device=CPU))
