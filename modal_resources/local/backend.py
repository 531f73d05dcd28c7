"""The client's side of the local target."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from modal_resources.backend import Launch
from modal_resources.home import CACHE, DOWNLOADS
from modal_resources.local import inbox
from modal_resources.local.locks import Footprint, RunLock
from modal_resources.local.store import LocalStore
from modal_resources.supervisor.launchers import CODE_ROOT, python_path
from modal_resources.supervisor.process_tree import KILL_S, marking
from modal_resources.supervisor.protocol import RESERVE_S
from training_code.data.spec import Dataset, Need, OnProgress, Source
from training_code.errors import SpeedrunError, explain
from training_code.runs import codec, events, layout
from training_code.runs.events import Event
from training_code.runs.jobs import ScriptJob
from training_code.runs.layout import RunId
from training_code.runs.results import Ending

LAUNCH = "launch.json"
POLL_S = 0.05
_PROBE_BYTES = 2**16


class LocalBackend:
    def __init__(self, home: Path) -> None:
        self.home = home.resolve()
        self.store = LocalStore(self.home)

    def prepare(self, source: Source, need: Need, on_progress: OnProgress) -> Dataset:
        from training_code.data.sources import prepare  # imports numpy

        return prepare(source, need, self.home / layout.DATA, on_progress)

    def share(self, file: Path, sha256: str) -> PurePosixPath:
        return PurePosixPath(file)

    def submit(self, launch: Launch) -> bool:
        if launch.hardware.launcher == "ray":
            _check_ray(launch.hardware.nodes)
        _check_secrets(launch)
        footprint = Footprint(self.home, uuid.uuid4().hex)
        try:
            with footprint.hold() as lock, ExitStack() as unless_detached:
                unless_detached.callback(footprint.erase)
                # In one order, so that of two clients that want the same runs, one gets them all.
                for run in sorted(job.run for job in launch.jobs):
                    if not RunLock(self.home, run).acquire(footprint):
                        return False
                self._open_runs(launch)
                if launch.worker and inbox.hand_over(launch.worker, launch.jobs[0].run, footprint):
                    return True
                self._detach(launch, footprint, lock.fileno())
                unless_detached.pop_all()
        except OSError as error:
            raise SpeedrunError(
                f"Cannot start the job: {error.strerror} ({error.filename or self.home}). "
                "Free space with `speedrun prune`, or point SPEEDRUN_HOME at another folder."
            ) from error
        return True

    def dismiss(self, worker: str, *, wait: bool) -> None:
        inbox.dismiss(self.home, worker, wait=wait)

    def _open_runs(self, launch: Launch) -> None:
        for job in launch.jobs:
            folder = self.home / job.run.path
            if not (folder / layout.RESULT).exists():
                (folder / layout.ENDING).unlink(missing_ok=True)
                codec.write(folder / layout.JOB, job)

    def _detach(self, launch: Launch, footprint: Footprint, lock: int) -> None:
        # The job runs a copy of the code, so that edits made while it waits do not reach it.
        scratch = footprint.scratch
        scratch.mkdir(mode=0o700)
        transient = shutil.ignore_patterns(".*", "*.pyc.*")  # an editor's files, and Python's
        for package in ("training_code", "modal_resources"):
            shutil.copytree(CODE_ROOT / package, scratch / package, ignore=transient)
        codec.write(scratch / LAUNCH, launch)
        command = [sys.executable, "-m", "modal_resources.local", str(self.home), footprint.name]
        environment = {"PYTHONPATH": python_path(scratch), **marking(footprint.mark)}
        with (self.home / launch.jobs[0].run.path / layout.OUTPUT).open("ab") as output:
            supervisor = subprocess.Popen(
                command,
                cwd=scratch,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                start_new_session=True,
            )
        threading.Thread(target=supervisor.wait, daemon=True).start()  # leaves no zombie

    def is_live(self, run: RunId) -> bool:
        return RunLock(self.home, run).is_held()

    def follow(self, run: RunId) -> Iterator[Sequence[Event]]:
        path, offset = self.home / run.path / layout.EVENTS, 0
        while True:
            live, unread = self.is_live(run), b""
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                unread = file.read()
            offset += unread.rfind(b"\n") + 1
            yield events.parse(unread, path)
            if not live:
                return
            time.sleep(POLL_S)

    def ending(self, run: RunId) -> Ending:
        folder = self.home / run.path
        with suppress(FileNotFoundError):
            return codec.read(Ending, folder / layout.ENDING)
        try:  # a full disk has no room for the ending either
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(_PROBE_BYTES))
        except OSError as error:
            return Ending("failed", explain(error))
        message = "The job's supervisor was killed, or the machine restarted."
        return Ending("failed", message, killed=True)

    def cancel(self, run: RunId) -> None:
        lock = RunLock(self.home, run)
        deadline = time.monotonic() + RESERVE_S
        while lock.is_held():
            with suppress(OSError):  # on a full disk the job cannot checkpoint either
                lock.stop_request.touch()
            if time.monotonic() > deadline + KILL_S:
                raise SpeedrunError(f"Cannot end the process that holds {lock.path}. Is it yours?")
            if time.monotonic() > deadline:
                lock.evict()
            time.sleep(POLL_S)

    def job_of(self, run: RunId) -> str | None:
        return RunLock(self.home, run).holder

    def link(self, run: RunId) -> str | None:
        return None

    def prices(self) -> dict[str, float]:
        return {}

    def disposable(self, *, everybodys: bool) -> dict[PurePosixPath, str]:
        """Only the folders that we make, since a home may be a folder that holds others."""
        caches = (self.home / CACHE).glob("*-torch-*")
        found = [cache / compiler for cache in caches for compiler in ("inductor", "triton")]
        reasons = dict.fromkeys(found, "a cache")
        reasons |= {self.home / DOWNLOADS / v: "copies of files on Modal" for v in layout.VOLUMES}
        return {
            PurePosixPath(path.relative_to(self.home)): reason
            for path, reason in reasons.items()
            if path.exists() and (everybodys or path.stat().st_uid == os.getuid())
        }


def _check_secrets(launch: Launch) -> None:
    for job in launch.jobs:
        for name in job.secrets if isinstance(job, ScriptJob) else ():
            if name not in os.environ:
                raise SpeedrunError(
                    f"{job.run.asset} lists {name} in its secrets, and it is not set. "
                    "Export it, or put it in .env."
                )


def _check_ray(nodes: int) -> None:
    if not importlib.util.find_spec("ray"):
        raise SpeedrunError(
            "The launcher 'ray' needs Ray. Run `pip install 'ray[default]'`, "
            "or use --launcher torchrun."
        )
    if nodes > 1 and sys.platform != "linux":
        raise SpeedrunError(
            "Ray supports several nodes only on Linux. Use --nodes 1, or --launcher torchrun."
        )
