"""What passes between a running container and its clients, faster than a volume would carry it.

The container keeps the end of each run's events in one note. A client reads that note, and turns
to the file on the volume for whatever came before it. A warm worker's jobs go the other way.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modal_resources.cloud.calls import POLL_S
from modal_resources.cloud.notes import SharedNotes
from modal_resources.runs import Runs
from training_code.errors import SpeedrunError, UnavailableError
from training_code.runs import codec, events, layout
from training_code.runs.events import Event
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId

TAIL_BYTES = 2**16
_CLOSED = "closed"


class Relay:
    """The container's end. It has a thread, so that a slow API never delays the cost cap."""

    def __init__(self, notes: SharedNotes, home: Path, runs: list[RunId]) -> None:
        self._notes, self._home, self.runs = notes, home, runs
        self._sent: dict[str, str] = {}
        self.passed: list[RunId] = []
        """Those that are done, while the call goes on to the next."""
        self.stop_requested = threading.Event()
        self.failure: str | None = None
        """The error with which another node has left the cluster."""

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()

        def exchange_until_ended() -> None:
            while not ended.wait(POLL_S):
                self._exchange()

        self._exchange()
        threading.Thread(target=exchange_until_ended, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _exchange(self) -> None:
        passed = set(self.passed)
        news = {f"passed/{run}": "yes" for run in passed}
        news |= {f"events/{run}": self._tail(run) for run in self.runs[:] if run not in passed}
        with suppress(SpeedrunError):  # the next round tries again
            if self._notes.get("stop"):
                self.stop_requested.set()
            self.failure = self._notes.get("failure")
            for key, note in news.items():
                if self._sent.get(key, "") != note:
                    self._notes.put(key, note)
                    self._sent[key] = note

    def _tail(self, run: RunId) -> str:
        """Its first line may be cut short, which readers of events tolerate."""
        with suppress(OSError), (self._home / run.path / layout.EVENTS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read().decode(errors="replace")
        return ""


def has_passed(notes: SharedNotes, run: RunId) -> bool:
    return notes.get(f"passed/{run}") is not None


class ModalInbox:
    """A warm worker's further jobs, in numbered notes. Either end may close it, by the next note.

    A container that starts again after a preemption finds them all again.
    """

    closed = False

    def __init__(self, notes: SharedNotes, relay: Relay | None = None) -> None:
        self._notes, self._relay, self._number = notes / "job", relay, 0

    def post(self, job: Job | None) -> bool:
        """None closes it. False if it was closed already."""
        note = codec.dumps(job) if job else _CLOSED
        while (standing := self._notes.settle(str(self._number), note)) != _CLOSED:
            self._number += 1
            if standing == note:
                return True
        return False

    def take(self, *, last_call: bool) -> Job | None:
        key, note = str(self._number), None
        with suppress(UnavailableError):
            note = self._notes.settle(key, _CLOSED) if last_call else self._notes.get(key)
        if note is None or note == _CLOSED:
            self.closed = last_call or note == _CLOSED
            return None
        self._number += 1
        job = codec.loads(Job, note, "The client's message")
        if self._relay:
            self._relay.runs.append(job.run)
        return job


class Listener:
    """The client's end. It gives each event once."""

    def __init__(self, runs: Runs, run: RunId) -> None:
        self._runs, self._run = runs, run
        # With the time, since a restart numbers on from the last event that was committed.
        self._seen: set[tuple[int, float]] = set()
        self._next_seq = 0

    def from_notes(self, notes: SharedNotes) -> list[Event]:
        tail = events.parse((notes.get(f"events/{self._run}") or "").encode())
        if not tail:
            return []
        earlier = self.from_volume() if tail[0].seq > self._next_seq else []
        # Until the volume has caught up, the tail waits, so that the order holds.
        return earlier + (self._unseen(tail) if tail[0].seq <= self._next_seq else [])

    def from_volume(self) -> list[Event]:
        return self._unseen(self._runs.events(self._run))

    def _unseen(self, stream: list[Event]) -> list[Event]:
        unseen = [event for event in stream if (event.seq, event.at) not in self._seen]
        self._seen.update((event.seq, event.at) for event in unseen)
        self._next_seq = max([self._next_seq, *(event.seq + 1 for event in unseen)])
        return unseen
