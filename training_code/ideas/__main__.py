"""A rehearsal of the recipe on standard input: its whole model, on one row and on the CPU."""

import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError, explain
from training_code.families import build_trainer
from training_code.ops.emulation import EmulatedBfloat16
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import codec
from training_code.verify.harness import synthetic_data

_TOKENS, _MODULES_TOKENS = 32, 1024
"""A user's module may work in chunks, or change its ways on a long row."""


def rehearse(recipe: GPTRecipe, home: Path) -> None:
    tokens = min(recipe.seq_len, _MODULES_TOKENS if recipe.own_layers else _TOKENS)
    small = replace(
        recipe,
        seq_len=tokens,
        rows_per_step=1,
        micro_batch=1,
        val_tokens=tokens,
        muon_iterations=1,  # it is ours, and would take most of the time
    )
    if hasattr(small, "single_pass"):
        small = small.changed({"single_pass": False})
    dtype = torch.float32 if recipe.precision == "float32" else torch.bfloat16  # as on a GPU
    torch.manual_seed(0)
    with EmulatedBfloat16():
        runtime = Runtime(device=torch.device("cpu"), dtype=dtype)
        trainer = build_trainer(small, synthetic_data(home, small), home, runtime)
        trainer.warm_up()
        if not math.isfinite(loss := trainer.validate(0)["val_loss"]):
            raise SpeedrunError(f"The loss is {loss} after two updates. Look for a division by 0.")
        trainer.report()


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            rehearse(codec.decode(GPTRecipe, json.load(sys.stdin), "the recipe"), Path(folder))
    except Exception as error:
        Path(sys.argv[1]).write_text(explain(error), encoding="utf-8")
        sys.exit(1)
