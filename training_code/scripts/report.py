"""Rank 0's account of a script: its log, its events, and in the end its result."""

import math
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from training_code.data.guard import DataGuard
from training_code.engine.writer import log_header
from training_code.errors import DIVERGED, SpeedrunError
from training_code.logs import reading, stalls, writing
from training_code.runs import layout, machine
from training_code.runs.events import EventWriter
from training_code.runs.files import Digest, publish
from training_code.runs.jobs import NO_DATA, ScriptJob
from training_code.runs.results import Point, Result, ScriptResult, TrainResult, read_ledger

_SHOWN_CHARS = 100_000


def report_on(job: ScriptJob, home: Path, ranks: int) -> "Report":
    return (_LossReport if job.reports_loss else _OutputReport)(job, home, ranks)


class Report(ABC):
    def __init__(self, job: ScriptJob, home: Path, ranks: int) -> None:
        self._job, self._run_dir, self._ranks = job, home / job.run.path, ranks
        on_gpu = os.environ.get("SPEEDRUN_DEVICE") != "cpu" and torch.cuda.is_available()
        self._device = torch.device("cuda:0" if on_gpu else "cpu")
        self._data_guard = None if job.data == NO_DATA else DataGuard(job.data, home)
        header = log_header(job, self._device, ranks)
        publish(self._run_dir / layout.LOG, writing.listing(job.contents) + header)
        self._events = EventWriter(self._run_dir / layout.EVENTS)
        again = any(event.kind == "start" for event in self._events.history)
        verb = "A script cannot resume, so starting over with" if again else "Starting"
        self._events.start_over(f"{verb} {job.script} on {job.hardware}.")

    def add(self, text: str, pid: int) -> None:
        """Whole lines that the process has printed."""
        with (self._run_dir / layout.LOG).open("a", encoding="utf-8") as log:
            log.write(text)

    @abstractmethod
    def result(self) -> Result: ...

    def _common_fields(self) -> dict[str, Any]:
        if self._data_guard:
            self._data_guard.check()
        return {
            "files": {str(self._job.run.path / layout.LOG): Digest.of(self._run_dir / layout.LOG)},
            "device": machine.device_name(self._device),
            "ranks": self._ranks,
            "torch_version": str(torch.__version__),
            "estimated_cost_usd": read_ledger(self._run_dir).spent_usd,
        }


class _OutputReport(Report):
    """What it prints is all that it has to show."""

    def __init__(self, job: ScriptJob, home: Path, ranks: int) -> None:
        super().__init__(job, home, ranks)
        self._started, self._room = time.monotonic(), _SHOWN_CHARS

    def add(self, text: str, pid: int) -> None:
        super().add(text, pid)
        if self._room > 0:
            more = f"\nThe rest is in {layout.LOG}." * (len(text) >= self._room)
            self._events.emit("note", message=text[: self._room].rstrip() + more)
        self._room -= len(text)

    def result(self) -> ScriptResult:
        return ScriptResult(**self._common_fields(), time_s=time.monotonic() - self._started)


class _LossReport(Report):
    def __init__(self, job: ScriptJob, home: Path, ranks: int) -> None:
        super().__init__(job, home, ranks)
        self._previous: reading.Line | None = None
        self._queued: list[tuple[float, float]] = []

    def add(self, text: str, pid: int) -> None:
        super().add(text, pid)
        lines = filter(None, map(reading.parse_line, text.splitlines()))
        for line in (line for line in lines if line.train_time_s is not None):
            if self._previous and reading.starts_over(self._previous, line):
                self._events.start_over("The script counts its steps anew. Its last run counts.")
            if line != self._previous:
                self._emit(line)
            self._previous = line
        if self._previous and self._previous.step and (queued_s := machine.queued_s(pid)):
            self._queued.append((time.monotonic(), queued_s))

    def _emit(self, line: reading.Line) -> None:
        at = {"step": line.step, "steps": line.steps, "train_time_s": line.train_time_s}
        if line.val_loss is None:
            finite = line.train_loss is not None and math.isfinite(line.train_loss)
            self._events.emit(
                "train", **at, tokens=None, train_loss=line.train_loss if finite else None
            )
        elif math.isfinite(line.val_loss):
            self._events.emit("val", **at, tokens=None, val_loss=line.val_loss)
        else:
            raise SpeedrunError(
                f"{DIVERGED}: val_loss is {line.val_loss} at step {line.step}. "
                f"Lower {self._job.script}'s learning rates, or lengthen its warm-up."
            )

    def result(self) -> TrainResult:
        path = self._run_dir / layout.LOG
        runs = reading.parse(path.read_bytes(), path)
        log = next((run for run in reversed(runs) if run.lines), reading.Log())
        if log.lines and not log.final and log.lines[-1].step and log.lines[-1] in log.validations:
            log.stopped = True  # on purpose, as some results of track 3 do
            self.add(f"{writing.STOPPED}\n", 0)
        if log.final is None or log.final.train_time_s is None:
            raise SpeedrunError(
                f"{self._job.script} printed no final loss. On rank 0, make its last step print "
                "a line like `step:20/20 val_loss:3.2791 train_time:77933ms`. "
                "If it trains nothing, add reports_loss = false to its table."
            )
        curve = {
            line.step: Point(line.step, None, line.train_time_s or 0.0, line.val_loss)
            for line in log.lines
            if line.val_loss is not None
        }
        found = log.stalls
        if self._queued and machine.has_cores_of_its_own(self._device, self._ranks):
            (began, before_s), (ended, after_s) = self._queued[0], self._queued[-1]
            found += stalls.from_sharing(after_s - before_s, ended - began)
        for stall in found:
            self._events.emit("warning", message=stalls.warning(stall))
            self.add(f"{writing.STALL}{stall}\n", 0)
        return TrainResult(
            **self._common_fields(),
            curve=tuple(curve.values()),
            peak_memory_mib=log.peak_memory_mib,
            stalls=tuple(found),
        )
