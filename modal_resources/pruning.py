"""What can be deleted without losing a result: old checkpoints and corpora, caches, and copies."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from modal_resources.backend import Backend
from modal_resources.dispatch import live_runs
from modal_resources.local.store import LocalStore
from modal_resources.runs import Run, Runs
from training_code.runs import layout
from training_code.runs.files import short_hash
from training_code.runs.jobs import TrainJob

_PREPARED = ("corpora/", "small-vocab/", "shards/", "pairs-")
"""How the folders of prepared data begin. A version ends them."""
_VERSION = "[0-9a-f]" * 16
_RECENT_S = 600


@dataclass(frozen=True)
class Prunable:
    path: PurePosixPath
    size: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Pruner:
    backend: Backend
    runs: Runs
    owner: str | None
    """None takes everybody's."""
    interrupted: bool

    def find(self) -> list[Prunable]:
        live = live_runs(self.backend)
        in_use = {run.id for run in live}
        in_use |= {r.job.continues for r in live if isinstance(r.job, TrainJob) and r.job.continues}

        reasons = {} if live else dict(self.backend.disposable(everybodys=self.owner is None))
        for run in (runs := self.runs.all()):
            if run.id in in_use or run.problem or (self.owner and not run.belongs_to(self.owner)):
                continue
            if run.result and not self.runs.damage(run.result):
                reasons[run.id.path / layout.CHECKPOINTS] = "checkpoints of a finished run"
            elif self.interrupted:
                reasons[run.id.path / layout.CHECKPOINTS] = "checkpoints of an interrupted run"

        found = []
        for path, reason in reasons.items():
            entries = self.backend.store.entries(path, recursive=True)
            if size := sum(entry.size for entry in entries if not entry.is_dir):
                found.append(Prunable(path, size, reason))
        # What a container prepared on Modal was paid for, and a whole team may rely on it.
        if isinstance(store := self.backend.store, LocalStore) and not live:
            found += self._old_data(store.home, runs)
        return found

    def _old_data(self, home: Path, runs: Sequence[Run]) -> Iterator[Prunable]:
        """All but the newest of each kind, and what a run may yet be resumed or profiled on."""
        latest = {(r.id.asset, r.job.scale, r.job.owner): r.job for r in self.runs.finished()}
        jobs = [*latest.values(), *(run.job for run in runs if run.job and not run.result)]
        read = {job.data.folder for job in jobs}
        names, vocabs = {job.data.name for job in jobs}, {job.data.vocab for job in jobs}
        root = home / layout.DATA
        for kind in _PREPARED:
            for folder in sorted(root.glob(kind + _VERSION), key=os.path.getmtime)[:-1]:
                version = folder.name[-16:]
                respelled = {f"small-vocab/{short_hash([version, vocab])}" for vocab in vocabs}
                in_use = (
                    read & {str(folder.relative_to(root)), *respelled}
                    or any(version in name for name in names)  # as the user's own shards
                    or any(
                        time.time() - f.lstat().st_mtime < _RECENT_S
                        for f in folder.glob(".*.partial")
                    )
                )
                if not in_use and (self.owner is None or folder.stat().st_uid == os.getuid()):
                    size = sum(file.lstat().st_size for file in folder.iterdir())
                    path = PurePosixPath(folder.relative_to(home))
                    yield Prunable(path, size, "old data, which can be prepared again")

    def remove(self, agreed: Sequence[Prunable]) -> int:
        """Returns the bytes freed. It looks again, because a job may have started meanwhile."""
        paths = {item.path for item in agreed}
        still = [item for item in self.find() if item.path in paths]
        for item in still:
            self.backend.store.remove(item.path)
        return sum(item.size for item in still)
