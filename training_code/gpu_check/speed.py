"""The record and ladder steps 3 and 6, each timed beside its plain form."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError
from training_code.ladder.trainer import LadderTrainer
from training_code.modded.trainer import ModdedTrainer
from training_code.ops.mlp import Mlp, fused_mlp, plain_mlp
from training_code.ops.preflight import random_bfloat16
from training_code.recipes.base import Recipe, Scale
from training_code.recipes.ladder import LadderRecipe
from training_code.recipes.ladder_steps import LONG_SEQUENCES, MUON
from training_code.recipes.modded import ModdedRecipe
from training_code.verify.plain.ladder import PlainTrainer
from training_code.verify.plain.modded import PlainModdedTrainer
from training_code.verify.timing import Timing, Workload, time_in_turns

_ROUNDS, _MLP_PASSES = 3, 20
_UPSTREAM_MICRO_TOKENS = 32_768


def checks(device: torch.device, scale: Scale) -> Iterator[tuple[str, Callable[[], str]]]:
    on_gpu = device.type == "cuda"
    memory_gib = torch.cuda.get_device_properties(device).total_memory / 2**30 if on_gpu else None

    def timed(compare: Callable[[Any, torch.device], str], recipe: Recipe) -> str:
        try:
            fitted = recipe.at_scale(scale).fitted(1, memory_gib)
        except SpeedrunError as too_large:
            return f"not timed. {too_large}"
        return compare(fitted, device)

    yield "speed of the record", partial(timed, _record, ModdedRecipe(single_pass=False))
    yield "speed of step 3", partial(timed, _ladder, MUON)
    yield "speed of step 6", partial(timed, _ladder, LONG_SEQUENCES)


def mlp_gain(recipe: ModdedRecipe, runtime: Runtime) -> float:
    """Forward and backward. The GPU model assumes that our matmul is as fast as cuBLAS's."""
    states, weights = (max(recipe.micro_tokens), recipe.width), (4 * recipe.width, recipe.width)
    *drawn, upstream = random_bfloat16(runtime.device, states, weights, weights, states)
    operands = [operand.requires_grad_() for operand in drawn]

    def seconds(mlp: Mlp) -> float:
        began = time.perf_counter()
        for _ in range(_MLP_PASSES):
            torch.autograd.grad(mlp(*operands), operands, upstream)
        runtime.synchronize()
        return time.perf_counter() - began

    plain, fused = runtime.compile(plain_mlp), runtime.compile(fused_mlp)
    ratios = [seconds(plain) / seconds(fused) for _ in range(1 + _ROUNDS)]
    return statistics.median(ratios[1:])  # the first round compiles


def _ladder(recipe: LadderRecipe, device: torch.device) -> str:
    micro_batch = min(_UPSTREAM_MICRO_TOKENS // recipe.seq_len, recipe.micro_batch or 1)
    upstream = replace(recipe, micro_batch=micro_batch)
    ours = Workload(LadderTrainer, recipe, (1, 2))
    theirs = Workload(PlainTrainer, upstream, (1, 2))
    fast, plain, _ = time_in_turns(ours, theirs, device, _ROUNDS)
    return f"{_versus(fast, plain)}. The target on an H100 is 1.25 times"


def _record(recipe: ModdedRecipe, device: torch.device) -> str:
    # Adam steps on every other update. Each stage is a graph to compile, so the plain form runs
    # only the second, and the short extension is counted at the speed of the third.
    first, second, third, extension = recipe.schedule.stages
    pairs = [stage[1:3] for stage in (first, second, third)]  # after the stage's untimed update
    ours = Workload(ModdedTrainer, recipe, [step for pair in pairs for step in pair])
    theirs = Workload(PlainModdedTrainer, recipe, pairs[1])
    fast, plain, _ = time_in_turns(ours, theirs, device, _ROUNDS)

    means_s = [statistics.mean(fast.step_s[step] for step in pair) for pair in pairs]
    lengths = (len(first), len(second), len(third) + len(extension))
    run_s = sum(length * mean_s for length, mean_s in zip(lengths, means_s, strict=True))
    tokens = recipe.tokens_after(second.start + 1) - recipe.tokens_after(second.start)
    return (
        f"in its second stage, {_versus(replace(fast, tokens_per_s=tokens / means_s[1]), plain)}. "
        f"All {recipe.steps:,} steps would take {run_s:.0f} s; upstream takes 754 s on an H100"
    )


def _versus(fast: Timing, plain: Timing) -> str:
    return (
        f"{fast.tokens_per_s:,.0f} tokens/s in {fast.peak_memory_mib:,.0f} MiB, "
        f"{fast.tokens_per_s / plain.tokens_per_s:.2f} times the plain form's "
        f"{plain.tokens_per_s:,.0f} in {plain.peak_memory_mib:,.0f} MiB"
    )
