"""Tokens a second and peak memory, against the plain compiled form of the same recipe."""

import statistics
import timeit
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.ratios import report
from training_code.engine.runtime import has_fast_bfloat16
from training_code.ladder.trainer import LadderTrainer
from training_code.modded.trainer import ModdedTrainer
from training_code.recipes.base import Recipe
from training_code.recipes.ladder_steps import LADDER, LONG_SEQUENCES, SOFT_CAP
from training_code.recipes.modded import ModdedRecipe
from training_code.verify.plain.ladder import PlainTrainer
from training_code.verify.plain.modded import PlainModdedTrainer
from training_code.verify.timing import Timing, Workload, time_in_turns

_CPU = torch.device("cpu")
_TRAINERS = {
    "ladder": (LadderTrainer, PlainTrainer),
    "modded": (ModdedTrainer, PlainModdedTrainer),
}


def sprint() -> None:
    """With fast bf16 it is also measured in float32, which other processors use."""
    sizes = {"layers": 4, "width": 128, "heads": 2, "rows_per_step": 16, "seq_len": 128}
    recipe = SOFT_CAP.at_scale("sprint").changed(sizes | {"compile": True})
    targets = {"bfloat16": 1.8} if has_fast_bfloat16(_CPU) else {}
    for precision, target in (targets | {"float32": 1.4}).items():
        what = f"step 5 at the race's size, in {precision}"
        fast, _ = _speed(what, recipe.changed({"precision": precision}), (0,), 60, target)
        rate = fast.tokens_per_s * recipe.flops() / recipe.tokens_after(recipe.steps)
        best = _matmul_rate(getattr(torch, precision))
        print(f"That is {rate / best:.0%} of torch's matmul rate, {best / 1e9:.0f} GFLOP/s")


def ideas() -> None:
    """A recipe's code that restates a built-in part, against that part. Step 2 has no Muon."""
    restated = Path(__file__).with_name("restated.py").read_text()
    parts = (("mlp", "MLP", 3), ("attention", "Attention", 3), ("optimizers", "adamw", 2))
    for precision in ("bfloat16", "float32") if has_fast_bfloat16(_CPU) else ("float32",):
        for hook, part, step in parts:
            recipe = LADDER[step - 1].recipe.at_scale("sprint").changed({"precision": precision})
            code = {"name": "restated.py", "text": f"{restated}\n{hook} = {part}\n"}
            idea = recipe.changed({"code": code})
            ours, theirs = (Workload(LadderTrainer, each, (0,)) for each in (idea, recipe))
            own, built_in, _ = time_in_turns(ours, theirs, _CPU, 100, stock=False)
            what = f"Tokens a second, step {step}'s sprint with restated {hook}, in {precision}"
            report(what, own.tokens_per_s, built_in.tokens_per_s, "tokens/s", at_least=0.9)


def small() -> None:
    sizes = {"layers": 4, "width": 128, "heads": 2, "rows_per_step": 16, "seq_len": 256}
    recipe = SOFT_CAP.changed(sizes | {"val_tokens": 256})
    fast, plain = _speed("step 5 at the small size", recipe, (0,), 5, _target(3, 2.5))
    peaks = fast.peak_memory_mib, plain.peak_memory_mib
    report("Peak memory there", *peaks, "MiB", at_most=_target(0.5, 0.4))


def full_model() -> None:
    recipe = replace(SOFT_CAP, rows_per_step=2, val_tokens=1024)
    fast, plain = _speed("step 5 at 124M, 2 sequences of 1,024", recipe, (0,), 6, _target(1.4, 1.2))
    report("Peak memory there", fast.peak_memory_mib, plain.peak_memory_mib, "MiB", at_most=1)


def long_sequences() -> None:
    _speed("step 6 at tiny scale", LONG_SEQUENCES.at_scale("tiny"), (0,), 5, _target(2, 1.7))


def record() -> None:
    """The second of three stages has the mean batch. Adam steps on every other update."""
    recipe = ModdedRecipe().at_scale("tiny")
    steps = recipe.schedule.stages[1][:2]
    _speed("modded_nanogpt at tiny scale", recipe, steps, 4, _target(2, 1.7))


def _speed(
    what: str, recipe: Recipe, steps: Sequence[int], rounds: int, target: float
) -> tuple[Timing, Timing]:
    ours, theirs = (Workload(trainer, recipe, steps) for trainer in _TRAINERS[recipe.kind])
    fast, plain, runtime = time_in_turns(ours, theirs, _CPU, rounds)
    if not runtime.compiled:
        print("Nothing compiles on this machine, so both sides ran uncompiled.")
    speeds = fast.tokens_per_s, plain.tokens_per_s
    report(f"Tokens a second, {what}", *speeds, "tokens/s", at_least=target)
    return fast, plain


def _matmul_rate(dtype: torch.dtype, size: int = 1024) -> float:
    """FLOPs a second of a square matmul, in the median of many."""
    a, b = torch.randn(2, size, size).to(dtype)
    return 2 * size**3 / statistics.median(timeit.repeat(lambda: a @ b, number=1, repeat=100))


def _target(with_fast_bf16: float, without: float) -> float:
    return with_fast_bf16 if has_fast_bfloat16(_CPU) else without
