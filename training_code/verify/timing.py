"""Times a fast trainer beside its plain form: each in its own process, taking turns."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from training_code.engine.runtime import Runtime
from training_code.recipes.base import Recipe
from training_code.runs import machine
from training_code.verify.harness import synthetic_trainer


@dataclass(frozen=True)
class Workload:
    trainer: type
    recipe: Recipe
    steps: Sequence[int]
    """The updates that make one round."""


@dataclass(frozen=True)
class Timing:
    step_s: dict[int, float]
    """Each update's median time over the rounds."""
    tokens_per_s: float
    peak_memory_mib: float


def time_in_turns(
    fast: Workload, plain: Workload, device: torch.device, rounds: int, stock: bool = True
) -> tuple[Timing, Timing, Runtime]:
    """Both get the same seed, tokens and precision. A first round, which compiles, is not timed.

    With `stock`, the plain one's process keeps the usual allocator, and threads that spin as usual.
    """
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as theirs,
    ):
        with mock.patch.dict(os.environ, machine.BRIEF_SPIN):  # a process starts here
            for process in (ours,) if stock else (ours, theirs):
                runtime = process.submit(Runtime.detect, fast.recipe, device).result()
        started = ours.submit(_start, fast, Path(folder, "fast"), runtime)
        if device.type != "cpu":  # a GPU may not hold the peaks of both
            started.result()
        theirs.submit(_start, plain, Path(folder, "plain"), runtime).result()
        started.result()

        our_s, their_s = [], []
        for _ in range(rounds):
            our_s.append(ours.submit(_run, fast.steps, device).result())
            their_s.append(theirs.submit(_run, plain.steps, device).result())
        return _timing(fast, our_s, ours, device), _timing(plain, their_s, theirs, device), runtime


def _timing(
    work: Workload, rounds_s: list[list[float]], process: Executor, device: torch.device
) -> Timing:
    step_s = dict(zip(work.steps, map(statistics.median, zip(*rounds_s, strict=True)), strict=True))
    tokens = sum(work.recipe.tokens_after(s + 1) - work.recipe.tokens_after(s) for s in step_s)
    peak_memory_mib = process.submit(machine.peak_memory_mib, device).result()
    return Timing(step_s, tokens / sum(step_s.values()), peak_memory_mib)


_trainer: Any = None
"""The one that this process runs."""


def _start(work: Workload, home: Path, runtime: Runtime) -> None:
    global _trainer
    _trainer = synthetic_trainer(work.trainer, work.recipe, home, runtime)
    _run(work.steps, runtime.device)


def _run(steps: Sequence[int], device: torch.device) -> list[float]:
    seconds = []
    for step in steps:
        if step - 1 not in steps:
            # Untimed. It takes back the caches and the freed memory, sets the loader reading
            # ahead, and outlasts the spinning of the other side's threads.
            _trainer.update(max(step - 1, 0))
            torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        loss = _trainer.update(step)["train_loss"]
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
        if not loss.isfinite():
            raise ArithmeticError(f"{type(_trainer).__name__}'s loss is {loss} at step {step}.")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # makes room for the other one's turn
    return seconds
