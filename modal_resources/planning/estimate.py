"""How long a job will hold its machines, and what that figure rests on."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from modal_resources.hardware.gpus import peak_tflops
from modal_resources.planning.request import RunRequest
from modal_resources.runs import FinishedRun, Runs
from training_code.recipes.base import Recipe
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script
from training_code.runs.codec import DamagedError, NewerFormatError
from training_code.runs.jobs import TrainJob
from training_code.runs.machine import usable_cores

_START_S = 45.0
# A faster GPU is a little harder to keep busy: llm.c's time on eight H100s is 1.4 times what the
# ladder's time on two RTX 4090s would suggest from their peak FLOP/s.
_OTHER_GPU_PENALTY = 1.4
_ASSUMED_MFU = 0.2
# Near what `make bench` measures without fast bf16. The first run on a machine replaces them.
_CPU_START_S, _CPU_COMPILE_S, _CORE_GFLOPS = 6.0, 5.0, 40


@dataclass(frozen=True)
class Duration:
    start_s: float
    compile_s: float
    run_s: float | None
    """None if nothing is known yet, which happens only on this machine."""
    basis: str

    @property
    def setup_s(self) -> float:
        return self.start_s + self.compile_s


class Estimator:
    """Goes by the runs that a store held when it was first asked, if there is one."""

    def __init__(self, runs: Runs | None) -> None:
        self._runs = runs
        self._finished = functools.cache(lambda asset: runs.finished(asset) if runs else [])

    def in_launch(self, request: RunRequest, warm: set[str]) -> Duration:
        """A launch starts once, and compiles once for each shape. This adds its own to `warm`."""
        duration, work = self.alone(request), request.work
        shape = work.shape if isinstance(work, Recipe) else work.name
        if shape in warm:
            duration = replace(duration, start_s=0.0, compile_s=0.0)
        elif warm and isinstance(work, Recipe):
            duration = replace(duration, start_s=0.0)
        warm.add(shape)
        return duration

    def alone(self, request: RunRequest) -> Duration:
        # An old run's damaged ledger must not stop a new one.
        with suppress(DamagedError, NewerFormatError):
            if run := next(self._precedents(request), None):
                return self._measured(request, run)
        work, hardware = request.work, request.hardware
        if isinstance(work, Recipe) and not hardware.on_gpu:
            run_s = work.flops() / (_CORE_GFLOPS * 1e9 * usable_cores())
            basis = f"a guess of {_CORE_GFLOPS} GFLOP/s a core, until a run here has been timed"
            return Duration(
                _CPU_START_S, _CPU_COMPILE_S * (work.compile is not False), run_s, basis
            )
        if (tflops := peak_tflops(hardware.device)) is None:
            return Duration(0.0, 0.0, None, "no run on this hardware yet")
        if isinstance(work, Script):
            return Duration(_START_S, 0.0, work.minutes and 60 * work.minutes, "its `minutes`")
        assert isinstance(request.trainable, Experiment)
        return _published(request.trainable, work, tflops, hardware.ranks)

    def _precedents(self, request: RunRequest) -> Iterator[FinishedRun]:
        """Unbroken runs on this hardware and at this scale: its own, latest first, then others'."""
        key, trainable = request.key, request.trainable
        lineage = trainable.lineage if isinstance(trainable, Experiment) else [trainable]
        for run in (run for each in lineage for run in reversed(self._finished(each.name))):
            theirs = run.key
            same = (theirs.hardware, theirs.scale) == (key.hardware, key.scale)
            # An edited script may do anything, while a recipe says how much work it is.
            edited = not theirs.work and theirs.code != key.code
            unbroken = run.result.resumed_from_step is None and not run.result.stalls
            if same and not edited and unbroken:
                yield run

    def _measured(self, request: RunRequest, run: FinishedRun) -> Duration:
        assert self._runs
        job, work, final = run.job, request.work, run.result.final
        wall_s, basis = self._runs.ledger(run.id).seconds, f"the measured time of {run.id}"
        if not (isinstance(job, TrainJob) and isinstance(work, Recipe)):
            return Duration(0.0, 0.0, wall_s, basis)
        whole_s = final.train_time_s * job.recipe.steps / final.step  # it may have stopped
        start_s = _START_S if request.hardware.target == "modal" else _CPU_START_S
        compile_s = max(wall_s - final.train_time_s - start_s, 0.0)
        if request.hardware.on_gpu and work.shape != job.recipe.shape:  # which is in no cache
            compile_s = max(compile_s, work.cold_compile_s * bool(work.compile))
        return Duration(start_s, compile_s, whole_s * work.flops() / job.recipe.flops(), basis)


def setup_s(recipe: Recipe) -> float:
    return _START_S + recipe.cold_compile_s * bool(recipe.compile)


def _published(experiment: Experiment, recipe: Recipe, tflops: float, ranks: int) -> Duration:
    setup = (_START_S, recipe.cold_compile_s * bool(recipe.compile))
    ancestor = next((each for each in experiment.lineage if each.published), None)
    if not (ancestor and ancestor.published):
        run_s = recipe.flops() / (_ASSUMED_MFU * ranks * tflops * 1e12)
        return Duration(*setup, run_s, f"{_ASSUMED_MFU:.0%} of the GPUs' peak FLOP/s")

    published = ancestor.published
    their_tflops = peak_tflops(published.gpu) or tflops
    run_s = published.train_time_s * recipe.flops() / ancestor.recipe.flops()
    run_s *= their_tflops * published.gpus / (tflops * ranks)
    run_s *= 1 if their_tflops == tflops else _OTHER_GPU_PENALTY
    basis = (
        f"{ancestor.name}'s published {published.train_time_s:,.0f} s on {published.gpus} x "
        f"{published.gpu}, scaled by FLOPs and peak FLOP/s"
    )
    return Duration(*setup, run_s, basis)
