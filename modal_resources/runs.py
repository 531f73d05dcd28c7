"""The runs that a store holds, on either target."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeVar, cast

from modal_resources.backend import Store
from modal_resources.hardware.choose import Hardware, Target
from modal_resources.identity import RunKey
from training_code.errors import SpeedrunError
from training_code.runs import codec, events, layout
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId
from training_code.runs.results import Ending, Ledger, Result, TrainResult

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    id: RunId
    job: Job | None = None
    """None until it has been submitted."""
    result: Result | None = None
    problem: str | None = None
    """Why its records cannot be read."""

    @property
    def owner(self) -> str | None:
        return self.job.owner if self.job else None

    def belongs_to(self, owner: str) -> bool:
        """0.1.0 recorded no owner. Such a run is its home's, but on Modal it may be anybody's."""
        on_modal = self.job and self.job.placement.get("target") == "modal"
        return self.owner == owner or not (self.owner or on_modal)


@dataclass(frozen=True)
class FinishedRun:
    """A finished run of a recipe or a script."""

    id: RunId
    job: Job
    result: TrainResult

    @functools.cached_property
    def key(self) -> RunKey:
        return RunKey.of(self.job)

    @property
    def hardware(self) -> Hardware:
        return cast(Hardware, codec.decode(Hardware, self.job.placement, "placement"))


class Runs:
    def __init__(self, store: Store, target: Target | None = None) -> None:
        """With `target`, listings leave out the copies of runs that were made on the other."""
        self.store, self._target = store, target
        self._finished: dict[RunId, Run] = {}

    def ids(self, asset: str | None = None) -> list[RunId]:
        assets = [asset] if asset else self._folders(layout.RUNS)
        found = (RunId.parse(a, name) for a in assets for name in self._folders(layout.RUNS / a))
        return sorted(filter(None, found))

    def open(self, run: RunId) -> Run:
        """A damaged record is reported in `problem`. One in a newer format raises."""
        if run in self._finished:  # its records never change again
            return self._finished[run]
        try:
            job = self.read(Job, (folder := run.path) / layout.JOB)
            opened = Run(run, job, self.read(Result, folder / layout.RESULT))
        except codec.DamagedError as error:
            return Run(run, problem=str(error))
        if opened.job and opened.result:
            self._finished[run] = opened
        return opened

    def all(self, asset: str | None = None) -> list[Run]:
        """For listings, where one unreadable run must not hide the others."""
        found = []
        for run in self.ids(asset):
            try:
                found.append(self.open(run))
            except codec.NewerFormatError as error:
                found.append(Run(run, problem=str(error)))
        return [run for run in found if not self._is_a_copy(run)]

    def finished(self, asset: str | None = None) -> list[FinishedRun]:
        """Every finished training run, oldest first."""
        found = [
            FinishedRun(run.id, run.job, run.result)
            for run in self.all(asset)
            if run.job and isinstance(run.result, TrainResult)
        ]
        return sorted(found, key=lambda run: run.result.finished_at)

    def diverged(self) -> list[Job]:
        unfinished = (run for run in self.all() if not (run.result or run.problem))
        return [r.job for r in unfinished if r.job and (end := self.ending(r.id)) and end.diverged]

    def require_finished(self, run: RunId) -> FinishedRun:
        opened = self.open(run)
        if not (opened.job and isinstance(opened.result, TrainResult)):
            where = self.store.locate(run.path / layout.JOB)
            raise SpeedrunError(f"{where} is missing. Train it again with --force.")
        return FinishedRun(run, opened.job, opened.result)

    def damage(self, result: Result, *, thorough: bool = True) -> str | None:
        """What has happened to a result's files since it was written. Or only to their sizes."""
        paths = result.hashes
        found: Mapping[PurePosixPath, object] = (
            self.store.hashes(paths) if thorough else self.store.sizes(paths)
        )
        for path, digest in zip(paths, result.files.values(), strict=True):
            if found.get(path) != (digest.sha256 if thorough else digest.size):
                return f"{path} has been {'altered' if path in found else 'deleted'}"
        return None

    def checkpoint_step(self, run: RunId) -> int:
        """Of the newest checkpoint with a marker, or 0. The job checks its contents on resuming."""
        entries = self.store.entries(run.path / layout.CHECKPOINTS, recursive=True)
        names = (entry.path.parent.name for entry in entries if entry.path.name == layout.MARKER)
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def outlook(self, run: RunId) -> str:
        """What materializing it again would do, to end a sentence."""
        step = self.checkpoint_step(run)
        return f"continues from step {step}" if step else "starts over"

    def events(self, run: RunId) -> list[events.Event]:
        path = run.path / layout.EVENTS
        try:
            return events.parse(self.store.read(path), self.store.locate(path))
        except FileNotFoundError:
            return []

    def traces(self, run: RunId) -> list[PurePosixPath]:
        entries = self.store.entries(run.traces)
        return sorted(e.path for e in entries if e.path.name.endswith((".json", ".json.gz")))

    def ledger(self, run: RunId) -> Ledger:
        return self.read(Ledger, run.path / layout.LEDGER) or Ledger()

    def ending(self, run: RunId) -> Ending | None:
        try:
            return self.read(Ending, run.path / layout.ENDING)
        except (codec.DamagedError, codec.NewerFormatError) as error:
            return Ending("failed", str(error))

    def latest_intact(self, candidates: Sequence[FinishedRun]) -> FinishedRun:
        """Or the latest of all, whose damage the caller will then come upon and report."""
        intact = (run for run in reversed(candidates) if not self.damage(run.result))
        return next(intact, candidates[-1])

    def read(self, cls: type[T], path: PurePosixPath) -> T | None:
        try:
            return codec.loads(cls, self.store.read(path), self.store.locate(path))
        except FileNotFoundError:
            return None

    def _is_a_copy(self, run: Run) -> bool:
        made_on = run.job.placement.get("target") if run.job else None
        return self._target is not None and made_on not in (None, self._target)

    def _folders(self, path: PurePosixPath) -> list[str]:
        names = (entry.path.name for entry in self.store.entries(path) if entry.is_dir)
        return [name for name in names if not name.startswith(".")]
