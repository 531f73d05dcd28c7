"""What a home has started on Modal in this calendar month, by this machine's clock."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from modal_resources.backend import Backend
from modal_resources.runs import Runs
from training_code.runs import codec
from training_code.runs.layout import RunId

FOLDER = "spending"
_SUBMITTING_S = 3600.0
"""Building an image may take this long."""


@dataclass(frozen=True)
class Entry:
    run: RunId
    before_usd: float
    """In its ledger when this home first started it in this month."""
    after_usd: float
    """In its ledger when it ended, or until then an estimate."""
    due_by: float
    """It counts as running until then, even if it is not live yet."""
    ended: bool = False


@dataclass(frozen=True)
class Record:
    entries: dict[str, Entry] = field(default_factory=dict)


class Month:
    """Jobs outlive their clients, so a run is settled by whoever next looks."""

    def __init__(self, home: Path, backend: Backend | None) -> None:
        self._folder, self._backend = home / FOLDER, backend
        self.lock = FileLock(self._folder / ".lock")

    def committed_usd(self) -> float:
        with self.lock:
            entries = self._read()
            if (settled := {name: self._settled(e) for name, e in entries.items()}) != entries:
                codec.write(self._path, Record(settled))
        return sum(entry.after_usd - entry.before_usd for entry in settled.values())

    def add(self, estimates_usd: Mapping[RunId, float]) -> float:
        """Returns what their earlier attempts have spent."""
        with self.lock:
            entries, spent = self._read(), {run: self._spent_usd(run) for run in estimates_usd}
            due_by = time.time() + _SUBMITTING_S
            for run, estimate_usd in estimates_usd.items():
                before_usd = entries[str(run)].before_usd if str(run) in entries else spent[run]
                entries[str(run)] = Entry(run, before_usd, spent[run] + estimate_usd, due_by)
            codec.write(self._path, Record(entries))
        return sum(spent.values())

    def submitted(self, runs: list[RunId]) -> None:
        """From now on, one of them that is not live has ended."""
        with self.lock:
            entries = self._read()
            for name in entries.keys() & map(str, runs):
                entries[name] = replace(entries[name], due_by=0.0)
            codec.write(self._path, Record(entries))

    def _settled(self, entry: Entry) -> Entry:
        if entry.ended or not self._backend:
            return entry
        if self._backend.is_live(entry.run):
            spent_usd = self._spent_usd(entry.run)
            return replace(entry, after_usd=max(entry.after_usd, spent_usd), due_by=0.0)
        if time.time() < entry.due_by:
            return entry
        return replace(
            entry, after_usd=max(self._spent_usd(entry.run), entry.before_usd), ended=True
        )

    def _spent_usd(self, run: RunId) -> float:
        assert self._backend
        return Runs(self._backend.store).ledger(run).spent_usd

    @property
    def _path(self) -> Path:
        return self._folder / f"{time.strftime('%Y-%m')}.json"

    def _read(self) -> dict[str, Entry]:
        return dict(codec.read(Record, self._path).entries) if self._path.exists() else {}
