"""The one training loop. It owns the clock, validation, checkpoints, events and the profiler."""

from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from training_code.data.guard import DataGuard
from training_code.engine import checkpoints
from training_code.engine.clock import Clock
from training_code.engine.profiling import profiled
from training_code.engine.runtime import Runtime
from training_code.engine.spinning import Spinning
from training_code.engine.stopping import StoppedError, StopVote, signals_request_a_stop
from training_code.engine.writer import RunWriter
from training_code.errors import SpeedrunError
from training_code.families import State, Trainer, build_trainer
from training_code.recipes.base import TARGET_LOSS
from training_code.runs import codec, layout, machine
from training_code.runs.files import Digest, sha256_of
from training_code.runs.jobs import Origin, TrainJob
from training_code.runs.results import Point, TrainResult, read_ledger


def train(job: TrainJob, home: Path, runtime: Runtime) -> TrainResult | None:
    """Train `job` from wherever it left off. Rank 0 writes the result and returns it."""
    with closing(RunWriter(job, home, runtime)) as writer:
        result = _Training(job, home, runtime, writer).run()
    if result is not None:
        runs = filter(None, (job.run, job.continues))
        spent_usd = sum(read_ledger(home / run.path).spent_usd for run in runs)
        result = replace(result, wandb_url=writer.wandb_url, estimated_cost_usd=spent_usd)
        codec.write(home / job.run.path / layout.RESULT, result)
    return result


def warm_up(trainer: Trainer) -> None:
    """Compile off the clock, and leave the trainer as it was.

    Even uncompiled, a process's first update is several times slower than the rest, which would
    count against whichever run comes first in a comparison.
    """
    with trainer.unchanged():
        trainer.warm_up()


def _starting_weights(origin: Origin, home: Path, trainer: Trainer) -> dict[str, Tensor]:
    path = home / origin.path
    if not path.is_file() or sha256_of(path) != origin.sha256:
        raise SpeedrunError(f"{path} has changed since this job was submitted. Run it again.")
    weights, own = checkpoints.read_weights(path), trainer.model.state_dict()
    for name in sorted(own.keys() | weights.keys()):  # a recipe's code decides some of them
        ours, theirs = (list(each[name].shape) if name in each else None for each in (own, weights))
        if ours != theirs:
            raise SpeedrunError(
                f"The weights of {origin.run} do not fit: {name} is {theirs or 'absent'} there, "
                f"and {ours or 'absent'} here. Give both recipes the same code and options."
            )
    return weights


class _Training:
    def __init__(self, job: TrainJob, home: Path, runtime: Runtime, writer: RunWriter) -> None:
        self.job, self.recipe, self.home = job, job.recipe, home
        self.runtime, self.writer = runtime, writer
        self.check_data = DataGuard(job.data, home).check if runtime.rank == 0 else lambda: None
        torch.manual_seed(job.seed)
        self.trainer = build_trainer(job.recipe, job.data, home, runtime)
        self.progress = checkpoints.restore(self.trainer, job, home, runtime, writer.emit)
        if job.origin and not self.progress.curve:
            self.trainer.load_weights(_starting_weights(job.origin, home, self.trainer))
        self.first_step = self.progress.step
        self.clock = Clock(runtime, self.progress.train_time_s, self.progress.queued_s)
        self.spinning = Spinning()

    def run(self) -> TrainResult | None:
        self._announce()
        warm_up(self.trainer)
        if not self.progress.curve:
            self._validate()
        with signals_request_a_stop(), closing(self.spinning):
            return self._finish(self._update_until_done())

    def _update_until_done(self) -> Mapping[str, float]:
        """Returns the last validation's metrics."""
        recipe, runtime, progress = self.recipe, self.runtime, self.progress
        vote = StopVote(runtime.device, runtime.rank, runtime.ranks, self.job.checkpoint_every)
        # 3.28 is a loss for each of GPT-2's tokens, and says nothing about shorter ones.
        target = self.job.target_loss or (0.0 if self.job.data.vocab else TARGET_LOSS)
        traces = self.home / self.job.run.traces
        profiling = profiled(traces, runtime) if recipe.always_profiled else nullcontext()
        with profiling as profiler_step:
            while True:
                self._update()
                if profiler_step:
                    self.clock.stop()  # starting and stopping the profiler is not an update
                    profiler_step()

                last = progress.step == recipe.steps
                if recipe.validates_after(progress.step):
                    metrics = self._validate()
                    if last or (recipe.stop_at_target and metrics["val_loss"] <= target):
                        vote.close()
                        return metrics

                save, stop = vote.decide(progress.step)
                if save:
                    self._save()
                if stop:
                    vote.close()
                    self.writer.drain()
                    raise StoppedError(f"Stopped with a checkpoint at step {progress.step}.")

    def _update(self) -> None:
        if not self.runtime.on_gpu:
            self.spinning.adapt()
        self.clock.start()
        # Random state is a function of the step, so a resumed run has none to restore.
        seed = hash((self.job.seed, self.progress.step, self.runtime.rank))
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        metrics = self.trainer.update(self.progress.step)
        self.progress.step += 1
        self._report("train", metrics)

    def _validate(self) -> Mapping[str, float]:
        self.clock.stop()
        step = self.progress.step
        metrics = self.trainer.validate(step)
        self.check_data()
        self._report("val", metrics)
        tokens = self.recipe.tokens_after(step)
        self.progress.curve += (Point(step, tokens, self.clock.elapsed_s, metrics["val_loss"]),)
        return metrics

    def _save(self) -> None:
        self.clock.stop()
        self.writer.drain()  # at most one copy of the state waits in memory
        self.check_data()
        self.progress.train_time_s, self.progress.queued_s = (
            self.clock.elapsed_s,
            self.clock.queued_s,
        )
        self.progress.peak_memory_mib = self._peak_memory_mib()
        self.writer.checkpoint(self.trainer.state(), replace(self.progress))
        if self.runtime.device.type == "cpu":
            self.writer.drain()  # writing would take cores from the timed updates

    def _finish(self, metrics: Mapping[str, float]) -> TrainResult | None:
        self.writer.drain()
        peak_memory_mib = self._peak_memory_mib()
        for line in self.trainer.report():
            self.writer.emit("note", message=line)
        weights = self.job.run.path / layout.WEIGHTS
        digest, reloaded_val_loss = self._save_and_reload(self.home / weights)
        if digest is None:
            return None
        stalls = self.writer.finish(peak_memory_mib, self.clock.queued_s)
        return TrainResult(
            files={str(weights): digest},
            device=machine.device_name(self.runtime.device),
            ranks=self.runtime.ranks,
            torch_version=str(torch.__version__),
            curve=self.progress.curve,
            epochs=self.trainer.epochs(self.progress.step),
            peak_memory_mib=peak_memory_mib,
            weights_sha256=digest.sha256,
            reloaded_val_loss=reloaded_val_loss,
            metrics={name: value for name, value in metrics.items() if name != "val_loss"},
            choices=dict(self.trainer.choices),
            fallbacks=self.runtime.fallbacks,
            resumed_from_step=self.first_step or None,
            resume_changes=self.progress.resume_changes,
            builds=self.progress.builds,
            stalls=stalls,
        )

    def _save_and_reload(self, path: Path) -> tuple[Digest | None, float]:
        """Save the weights, then prove the file: validate again on nothing but its contents."""
        digest, live = None, self.trainer.model.state_dict()
        if self.runtime.rank == 0:
            digest = checkpoints.write_weights(path, State(live, {}).on_host().tensors)
        for tensor in live.values():
            tensor.zero_()
        if self.runtime.rank == 0:
            self.trainer.model.load_state_dict(checkpoints.read_weights(path))
        if self.runtime.ranks > 1:  # other nodes cannot see the file
            for tensor in live.values():
                dist.broadcast(tensor, src=0)
        return digest, self.trainer.validate(self.progress.step)["val_loss"]

    def _announce(self) -> None:
        step, steps = self.first_step, self.recipe.steps
        choices = ", ".join(f"{piece}: {kind}" for piece, kind in self.trainer.choices.items())
        verb = f"Resuming at step {step} of" if step else "Starting"
        message = f"{verb} {steps} steps on {self.job.hardware} ({choices})."
        self.writer.emit("start", step=step, steps=steps, message=message)
        if (reported := self.writer.reported_step) > step:
            self.writer.emit("note", message=f"Repeating steps {step + 1} to {reported} silently.")
            if step == 0:  # not resumed, but its log joins two attempts all the same
                self.progress.resume_changes = (f"started over after step {reported}",)
        for fallback in self.runtime.fallbacks:
            self.writer.emit("note", message=fallback)
        if (self.runtime.compiled and self.runtime.on_gpu) or self.trainer.compiles_on_cpu:
            self.writer.emit("note", message="Compiling, off the clock. The result is cached.")

    def _report(self, kind: str, metrics: Mapping[str, Tensor | float]) -> None:
        # A repeated step keeps the time that it first had, so the log and the result agree.
        if (first_s := self.writer.reported_s.get((kind, self.progress.step))) is not None:
            self.clock.set(first_s)
        self.writer.measure(
            kind,
            metrics,
            step=self.progress.step,
            steps=self.recipe.steps,
            tokens=self.recipe.tokens_after(self.progress.step),
            train_time_s=self.clock.elapsed_s,
        )

    def _peak_memory_mib(self) -> float:
        return max(self.progress.peak_memory_mib, machine.peak_memory_mib(self.runtime.device))
