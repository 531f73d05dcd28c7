"""Who holds a run. The kernel drops an flock with its last holder, so a lock is never stale.

A launch has one lock, however many runs it has. The client takes it and hands the descriptor to the
supervisor, which `filelock` cannot do. A run's file names its launch until the supervisor lets go
in good order, and is itself locked only to be read or changed. The name of a launch that nobody
holds therefore means that its supervisor was killed, and leads to what it left behind.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modal_resources.supervisor import process_tree
from training_code.runs.files import short_hash
from training_code.runs.layout import RunId

FOLDER = "locks"


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@dataclass(frozen=True)
class Footprint:
    """What a launch has beside its runs: a lock, marked processes and a scratch folder."""

    home: Path
    name: str

    @property
    def mark(self) -> str:
        # With the home in it, a copy of a lock file does not lead to the original's processes.
        return short_hash([str(self.home), self.name])

    @property
    def scratch(self) -> Path:
        # Not TMPDIR, which differs between clients and can be too long for Ray's sockets.
        return Path("/tmp", f"speedrun-{self.mark[:8]}")

    def hold(self) -> BinaryIO:
        """A file that holds the launch's runs until its last copy is closed."""
        self._lock.parent.mkdir(parents=True, exist_ok=True)
        file = self._lock.open("ab")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def is_held(self) -> bool:
        with suppress(FileNotFoundError), self._lock.open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
        return False

    def erase(self) -> None:
        process_tree.kill(self.mark)
        shutil.rmtree(self.scratch, ignore_errors=True)
        with suppress(OSError):
            self._lock.unlink()

    @property
    def _lock(self) -> Path:
        return self.home / FOLDER / f"{self.mark}.launch"


@dataclass(frozen=True)
class RunLock:
    home: Path
    run: RunId

    @property
    def path(self) -> Path:
        return self.home / FOLDER / self.run.asset / f"{self.run.name}.lock"

    @property
    def stop_request(self) -> Path:
        return self.path.with_suffix(".stop")

    def acquire(self, footprint: Footprint, heir_to: str = "") -> bool:
        """False if it is taken, by any launch but the one that `heir_to` names."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            while not try_lock(file.fileno()):
                if self.is_held():
                    return False
                time.sleep(0.01)  # somebody was only looking
            if not (heir_to and heir_to == self.holder):
                if self._has_a_living_holder():
                    return False
                self.stop_request.unlink(missing_ok=True)
            file.truncate(0)
            file.write(footprint.name.encode())
        return True

    def release(self, footprint: Footprint) -> None:
        """Let go of a run for which no process is left to end."""
        with suppress(FileNotFoundError), self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if self.holder == footprint.name:
                file.truncate(0)

    def is_held(self) -> bool:
        """If it is not, then no process is left that writes to the run."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH) or self._has_a_living_holder()
        return False

    @property
    def holder(self) -> str:
        return self.path.read_text(errors="replace")

    def evict(self) -> None:
        """End whatever is left of the launch that the file names."""
        if name := self.holder:
            Footprint(self.home, name).erase()
            os.truncate(self.path, 0)

    def _has_a_living_holder(self) -> bool:
        if (name := self.holder) and Footprint(self.home, name).is_held():
            return True
        self.evict()
        return False
