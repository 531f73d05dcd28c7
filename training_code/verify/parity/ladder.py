"""Runs a case of the ladder or of track 3, whose numbers come from their authors' own code."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from training_code.engine import checkpoints
from training_code.engine.runtime import Runtime
from training_code.families import build_trainer
from training_code.ladder.trainer import GPTTrainer
from training_code.optim.gradients import grad_of
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import layout
from training_code.verify.harness import RUN, Case, Deviation, deviations, losses_of, write_dataset


def compare(case: Case, full: GPTRecipe, home: Path, runtime: Runtime) -> Iterator[Deviation]:
    recipe, data = _shrink(full, case), case["data"]
    stream = _tokens(case, data["train_seed"], data["train_shards"] * data["train_shard_tokens"])
    val = _tokens(case, data["val_seed"], data["val_shard_tokens"])
    dataset = write_dataset(home, val, np.split(np.array(stream), data["train_shards"]))

    trainer = build_trainer(recipe, dataset, home, runtime)
    assert isinstance(trainer, GPTTrainer)
    initial = _draw_weights(case, _as_in_cases(trainer.model.state_dict()))
    # The loop finds those weights as a checkpoint at step 0.
    if runtime.rank == 0:
        checkpoints.save(home / RUN.path, trainer.state().on_host(), checkpoints.LoopState())
    losses = losses_of(recipe, dataset, home, runtime)
    final = _as_in_cases(checkpoints.read_weights(home / RUN.path / layout.WEIGHTS))

    expected, bounds = case["expected"], case["tolerance"]
    sums = [trainer.loader.sequences(step)[:, :-1].sum(dtype=int) for step in range(recipe.steps)]
    got = {
        "input_token_sums": runtime.sum_over_ranks(
            torch.tensor(sums, device=runtime.device)
        ).tolist(),
        "first_loss": losses["train"][0],
        "grad_norms": _first_grad_norms(trainer),
        "train_losses": losses["train"],
        "final_norms": {
            **{name: _norm(weight) for name, weight in final.items()},
            "layers": math.hypot(*(_norm(w) for n, w in final.items() if "." in n and w.ndim == 2)),
            "vectors": math.hypot(*(_norm(w) for w in final.values() if w.ndim == 1)),
        },
        "val_loss": losses["val"][-1],
    }
    for name, value in got.items():
        absolute, relative = bounds.get(f"{name}_abs", 0), bounds.get(f"{name}_rel", 0)
        yield from deviations(name, value, expected[name], absolute=absolute, relative=relative)
    for name, norm in expected["update_norms"].items():
        bound = bounds[f"update_norms_{'layers' if name.startswith('layers') else 'embed'}_rel"]
        moved = _norm(final[name] - initial[name])
        yield from deviations(f"update_norms[{name}]", moved, norm, relative=bound)


def _shrink(full: GPTRecipe, case: Case) -> GPTRecipe:
    schedule = case["schedule"]
    return replace(
        full,
        **{f.name: case["model"][f.name] for f in fields(full) if f.name in case["model"]},
        steps=schedule["iterations"],
        warmup=schedule["warmup"],
        warmdown=schedule["warmdown"],
        rows_per_step=schedule["sequences_per_step"],
        micro_batch=schedule["micro_batch"],
        val_tokens=case["data"]["val_sequences"] * case["model"]["seq_len"],
    )


def _tokens(case: Case, seed: int, count: int) -> list[int]:
    data, eot, tokens = case["data"], case["model"]["eot_token"], [0]
    for ends, follows, fresh in np.random.RandomState(seed).random_sample((count, 3)).tolist():
        if ends < data["p_eot"]:
            tokens.append(eot)
        elif follows < data["p_follow"]:
            tokens.append((5 * tokens[-1] + 3) % eot)
        else:
            tokens.append(int(fresh * fresh * fresh * eot))
    return tokens[1:]


def _as_in_cases(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of the model's tensors, with the cases' names, order and [out, in] shapes."""
    views: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name.endswith("qkv"):
            parts = zip("qkv", tensor.chunk(3), strict=True)
            views |= {name.removesuffix("qkv") + letter: part for letter, part in parts}
        else:
            views[name.removesuffix(".weight")] = tensor.T if name.endswith("down") else tensor
    return views


def _draw_weights(case: Case, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fill `weights`, and return a copy."""
    random, drawn = np.random.RandomState(case["weights"]["seed"]), {}
    for name, weight in weights.items():
        std = case["weights"]["std"][name.rpartition(".")[2]]
        values = std * random.standard_normal(weight.shape) + name.endswith("gain")
        drawn[name] = torch.from_numpy(values).float()
        weight.copy_(drawn[name])
    return drawn


def _first_grad_norms(trainer: GPTTrainer) -> dict[str, float]:
    """With the ladder's factor and clip, which its optimizers saw, taken out."""
    unclipped = float(trainer.update(0)["grad_norm"])
    grads = _as_in_cases({name: grad_of(p) for name, p in trainer.model.named_parameters()})
    norms = {name: _norm(grad) for name, grad in grads.items()}
    applied = getattr(trainer.recipe, "grad_factor", 1) * math.hypot(*norms.values()) / unclipped
    return {name: norm / applied for name, norm in norms.items()}


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())
