"""What node 0 writes in the runs' folders: source snapshots, ledgers and endings."""

import functools
import io
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from modal_resources.backend import Launch
from modal_resources.supervisor.launchers import CODE_ROOT
from training_code.runs import codec, layout
from training_code.runs.files import publish
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId
from training_code.runs.results import Ending, Meter, read_ledger


class Accounting:
    """Of one launch. Time is charged to the first job that is not done, or that comes next."""

    def __init__(self, launch: Launch, home: Path, on_done: Callable[[RunId], None]) -> None:
        self._launch, self._home, self._on_done = launch, home, on_done
        self._jobs, self._waiting = list(launch.jobs), list(launch.jobs)
        self._meter: Meter | None = None
        self._charged_until, self._others_usd = time.time(), 0.0

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self._waiting if not self.is_done(job.run)]

    @property
    def current(self) -> Job:
        return self._waiting[0]

    @property
    def spent_usd(self) -> float:
        """By all the launch's jobs, in all their attempts."""
        if self._meter:
            return self._others_usd + self._meter.ledger.spent_usd
        return self._others_usd + (time.time() - self._charged_until) * self._launch.usd_per_s

    def is_done(self, run: RunId) -> bool:
        """Whether it has a result, or has been given up."""
        folder = self._home / run.path
        if (folder / layout.RESULT).exists():
            return True
        with suppress(FileNotFoundError):
            return self._launch.carry_on and bool(codec.read(Ending, folder / layout.ENDING).cause)
        return False

    def open(self) -> None:
        for job in self.unfinished:
            self._prepare(job)
        self.refresh()

    def add(self, job: Job) -> None:
        if any(job.run == known.run for known in self._jobs):  # two clients, one search
            return
        self._jobs.append(job)
        self._waiting.append(job)
        if not self.is_done(job.run):
            self._prepare(job)
        self.refresh()

    def give_up(self, ending: Ending) -> None:
        """On the current job alone."""
        codec.write(self._folder(self.current) / layout.ENDING, ending)
        self.refresh()

    def refresh(self) -> None:
        # The last job is let go with the launch, unless its client is to send another.
        last = 0 if self._launch.worker else 1
        while len(self._waiting) > last and self.is_done(self.current.run):
            self._stop_meter()
            self._on_done(self._waiting.pop(0).run)
        if self._meter is None and self._waiting and not self.is_done(self.current.run):
            self._start_meter(self.current)
        if self._meter:
            self._meter.tick(time.time())

    def close(self, ending: Ending | None) -> None:
        """The first job that is not done ended so, and the rest never had their turn."""
        if not self._waiting:  # the wait for a job that never came
            self._start_meter(self._jobs[-1])
        self._stop_meter()
        if ending and (jobs := self.unfinished):
            skipped = f"It never started, because {jobs[0].run} ended early. {ending.message}"
            for job in jobs:
                own = ending if job is jobs[0] else replace(ending, message=skipped, cause=None)
                with suppress(OSError):  # the backend explains a run that has no ending
                    codec.write(self._folder(job) / layout.ENDING, own)

    def _folder(self, job: Job) -> Path:
        return self._home / job.run.path

    def _prepare(self, job: Job) -> None:
        for half_written in self._folder(job).rglob(".*.partial"):  # by a killed attempt
            half_written.unlink(missing_ok=True)
        publish(self._folder(job) / layout.SOURCE, self._source)

    @functools.cached_property
    def _source(self) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for source in sorted((CODE_ROOT / "training_code").rglob("*")):
                if source.suffix in (".py", ".cpp"):
                    archive.write(source, source.relative_to(CODE_ROOT))
        return packed.getvalue()

    def _start_meter(self, job: Job) -> None:
        others = (other for other in self._jobs if other is not job)
        self._others_usd = sum(read_ledger(self._folder(other)).spent_usd for other in others)
        self._meter = Meter(self._folder(job), self._launch.usd_per_s, self._charged_until)

    def _stop_meter(self) -> None:
        if self._meter:
            self._charged_until = time.time()
            self._meter.save(self._charged_until)
            self._others_usd = self.spent_usd
        self._meter = None
