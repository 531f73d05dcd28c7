"""Everything that rank 0 writes while training, done beside the updates and not between them."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from training_code.engine import checkpoints
from training_code.engine.runtime import Runtime
from training_code.engine.wandb_tracker import Tracker
from training_code.errors import DIVERGED, SpeedrunError
from training_code.families import State
from training_code.logs import stalls, writing
from training_code.runs import layout, machine
from training_code.runs.events import MEASUREMENTS, Event, EventWriter
from training_code.runs.files import publish
from training_code.runs.jobs import Job, TrainJob


class RunWriter:
    """Writes events, `train.log` and checkpoints, in order, on one background thread.

    The order matters: a checkpoint is written only after every loss before it proved finite.
    Every rank makes the same calls, and all but rank 0's do nothing.
    """

    wandb_url: str | None = None
    reported_step = 0
    """The last update that an earlier attempt reported."""

    def __init__(self, job: TrainJob, home: Path, runtime: Runtime) -> None:
        self._run_dir, self._writes = home / job.run.path, runtime.rank == 0
        self._thread = ThreadPoolExecutor(1, "writer")
        self._pending: deque[Future[None]] = deque()
        self._failed = False
        self.reported_s: dict[tuple[str, int], float] = {}
        """By kind and step, the clock at each measurement of an earlier attempt."""
        if not self._writes:
            return
        self._run_dir.mkdir(parents=True, exist_ok=True)
        self._events = EventWriter(self._run_dir / layout.EVENTS)
        updates = (event.data["step"] for event in self._events.history if event.kind == "train")
        self.reported_step = max(updates, default=0)
        self.reported_s = self._clock_readings()
        # The log is made anew from the events, so a crash cannot leave the two at odds.
        lines = filter(None, map(writing.format_line, self._events.history))
        header = log_header(job, runtime.device, runtime.ranks, runtime.compiled)
        publish(self._run_dir / layout.LOG, header + "".join(f"{line}\n" for line in lines))
        if code := job.recipe.own_code:
            publish(self._run_dir / layout.CODE / code.name, code.text)
        self._tracker = Tracker(job.run, home)

    def emit(self, kind: str, **data: Any) -> None:
        self._submit(lambda: self._write(kind, data))

    def measure(self, kind: str, metrics: Mapping[str, Tensor | float], **data: Any) -> None:
        """Emit metrics that may still be on the device. One that is not finite ends the run."""
        if self._writes:
            read = _start_reading(metrics)
            self._submit(lambda: self._write_if_finite(kind, data, read()))

    def checkpoint(self, state: State, progress: checkpoints.LoopState) -> None:
        if not self._writes:
            return
        began, state = time.perf_counter(), state.on_host()

        def write() -> None:
            checkpoints.save(self._run_dir, state, progress)
            seconds = time.perf_counter() - began
            self._write("checkpoint", {"step": progress.step, "seconds": seconds})

        self._submit(write)

    def finish(self, peak_memory_mib: float, queued_s: float) -> tuple[str, ...]:
        """On rank 0. Returns why the run's time cannot be trusted, if it cannot."""
        self.drain()
        clock = {step: seconds for (_, step), seconds in self._clock_readings().items()}
        found = stalls.in_updates(clock, warmed_up=True)
        found += stalls.from_sharing(queued_s, clock[max(clock)])
        for stall in found:
            self._write("warning", {"message": stalls.warning(stall)})
            self._append_to_log(f"{writing.STALL}{stall}\n")
        self._append_to_log(writing.footer(peak_memory_mib))
        return tuple(found)

    def drain(self) -> None:
        """Wait until all is written, and raise whatever went wrong."""
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()
        if self._writes:
            self._tracker.close(_gpu_memory_peaks())
            self.wandb_url = self._tracker.url
            if self._tracker.problem:
                self._events.emit("warning", message=self._tracker.problem)

    def _submit(self, task: Callable[[], None]) -> None:
        def unless_failed() -> None:
            if not self._failed:
                self._failed = True
                task()
                self._failed = False

        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if self._writes:
            self._pending.append(self._thread.submit(unless_failed))

    def _clock_readings(self) -> dict[tuple[str, int], float]:
        measured = (event for event in self._events.history if event.kind in MEASUREMENTS)
        return {(event.kind, event.data["step"]): event.data["train_time_s"] for event in measured}

    def _write_if_finite(self, kind: str, data: dict[str, Any], metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                # Whoever reads only the log must not take it for one that was cut short.
                last = Event(0, 0.0, kind, data | {f"{kind}_loss": math.nan})
                self._append_to_log(f"{writing.format_line(last)}\n")
                raise SpeedrunError(
                    f"{DIVERGED}: {name} is {value} at step {data['step']}. "
                    "Lower the learning rates, or lengthen the warm-up."
                )
        self._write(kind, data | metrics)

    def _write(self, kind: str, data: dict[str, Any]) -> None:
        event = self._events.emit(kind, **data)
        if event and (line := writing.format_line(event)):
            self._append_to_log(line + "\n")

    def _append_to_log(self, text: str) -> None:
        with (self._run_dir / layout.LOG).open("a", encoding="utf-8") as log:
            log.write(text)


def log_header(job: Job, device: torch.device, ranks: int, compiled: bool | None = None) -> str:
    name, cuda = machine.device_name(device), torch.version.cuda
    return writing.header(
        job, device=name, ranks=ranks, torch_version=torch.__version__, cuda=cuda, compiled=compiled
    )


def _gpu_memory_peaks() -> dict[str, float]:
    if not torch.cuda.is_initialized():
        return {}
    return {
        "peak_mem_alloc_mib": torch.cuda.max_memory_allocated() / 2**20,
        "peak_mem_reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
    }


def _start_reading(metrics: Mapping[str, Tensor | float]) -> Callable[[], dict[str, float]]:
    """Queue the copies to the host. Only the function that this returns waits for them."""
    on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in metrics.values())
    copies = {
        name: value.detach().to("cpu", non_blocking=True) if isinstance(value, Tensor) else value
        for name, value in metrics.items()
    }
    copied = torch.cuda.Event(blocking=True) if on_gpu else None
    if copied:
        copied.record()

    def read() -> dict[str, float]:
        if copied:
            copied.synchronize()
        return {name: float(value) for name, value in copies.items()}

    return read
