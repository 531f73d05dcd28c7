"""A rehearsal of the recipe on standard input: its whole model, on a few tokens and on the CPU."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError, explain
from training_code.families import build_trainer
from training_code.ideas.hooks import run_module
from training_code.ladder.trainer import GPTTrainer
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import codec
from training_code.verify.harness import synthetic_data

_TOKENS = 32


def rehearse(recipe: GPTRecipe, home: Path) -> None:
    tokens = min(recipe.seq_len, _TOKENS)
    small = replace(
        recipe,
        seq_len=tokens,
        rows_per_step=2,
        micro_batch=2,
        val_tokens=tokens,
        muon_iterations=1,  # it is ours, and would take most of the time
    )
    torch.manual_seed(0)
    runtime = Runtime(device=torch.device("cpu"))
    trainer = build_trainer(small, synthetic_data(home, small), home, runtime)
    assert isinstance(trainer, GPTTrainer)
    trainer.warm_up()
    if not torch.isfinite(torch.tensor(loss := trainer.validate(0)["val_loss"])):
        raise SpeedrunError(f"The loss is {loss} after two updates. Look for a division by zero.")
    if recipe.precision != "float32":  # as a GPU will call them
        for modules in trainer.own_modules.values():
            x = torch.randn(1, tokens, recipe.width, dtype=torch.bfloat16, requires_grad=True)
            run_module(modules[0], x).sum().backward()


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            rehearse(codec.loads(GPTRecipe, sys.stdin.read(), "The recipe"), Path(folder))
    except Exception as error:
        Path(sys.argv[1]).write_text(explain(error), encoding="utf-8")
        sys.exit(1)
