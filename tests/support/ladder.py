"""Ladder recipes and data small enough to train in a blink."""

from pathlib import Path
from textwrap import dedent

import numpy as np
import torch
import torch.distributed as dist

from training_code.engine.runtime import Runtime
from training_code.families import build_trainer
from training_code.recipes.ladder_steps import LADDER
from training_code.recipes.records import TRACK_3 as BASELINE
from training_code.verify.harness import write_dataset
from training_code.verify.parity import CASES, run_case

CPU = torch.device("cpu")
TRACK_3 = CASES / "track_3.json"
EXAMPLES = Path(__file__).parents[2] / "examples"


def full(step, **changes):
    return LADDER[step - 1].resolve("full", changes)


def toy(step, **changes):
    """The smoke recipe, with a vocabulary of 128."""
    return LADDER[step - 1].resolve("smoke", {"vocab": 128, "eot_token": 7} | changes)


def toy_track_3(**changes):
    return BASELINE.resolve("smoke", {"vocab": 128} | changes)


def idea(text):
    """The value of a recipe's `code`."""
    return {"name": "idea.py", "text": f"import torch\nfrom torch import nn\n{dedent(text)}"}


def track_3_failures(home, runtime):
    deviations = run_case(TRACK_3, home, runtime)
    assert len(deviations) > 80
    return [str(deviation) for deviation in deviations if not deviation.passed]


def skewed_data(home, val_tokens=1000, shards=(700, 900)):
    random = np.random.default_rng(0)
    val, *train = (random.zipf(1.3, size) % 128 for size in (val_tokens, *shards))
    return write_dataset(home, val, train)


def trainer_for(recipe, home, runtime=None, seed=0, data=None):
    torch.manual_seed(seed)
    return build_trainer(recipe, data or skewed_data(home), home, runtime or Runtime(device=CPU))


def train(trainer, steps):
    """What must not depend on how the work is split."""
    updates = [trainer.update(step) for step in steps]
    losses = [float(update["train_loss"]) for update in updates]
    return [float(updates[0]["grad_norm"]), *losses, trainer.validate(0)["val_loss"]]


def train_as_rank(rank, splits, home, data):
    """In a process of its own, take part in each (ranks, recipe), and save the outcome."""
    torch.set_num_threads(1)
    for number, (ranks, recipe) in enumerate(splits):
        if rank < ranks:
            store = dist.FileStore(str(home / f"store-{number}"), ranks)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
            runtime = Runtime.detect(recipe.changed({"precision": "float32"}), CPU)
            trainer = trainer_for(recipe, home, runtime, data=data)
            outcome = train(trainer, range(8)), trainer.state().tensors
            torch.save(outcome, home / f"{number}-{rank}.pt")
            dist.destroy_process_group()
