"""How a client hands a run to a warm worker, by a Unix socket."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modal_resources.local import locks
from modal_resources.local.locks import Footprint, RunLock
from training_code.runs import codec, layout
from training_code.runs.files import publish
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId

_SOCKET = "inbox"
_DISMISSAL, _TAKEN = b"dismissed", b"taken"
_MESSAGE_BYTES = 4096
_MESSAGE_S = 5.0
"""For a client that has connected to say what it wants."""


@dataclass(frozen=True)
class _Offer:
    run: RunId
    holder: str


class LocalInbox:
    """The worker's end. Each run that it takes over joins `held`."""

    closed = False

    def __init__(self, worker: str, footprint: Footprint, held: set[RunId]) -> None:
        self._home, self._footprint, self._held = footprint.home, footprint, held
        self._address = _address(self._home, worker)
        self._listener = socket.create_server(
            str(footprint.scratch / _SOCKET), family=socket.AF_UNIX
        )
        self._listener.setblocking(False)
        publish(self._address, footprint.name)

    def take(self, *, last_call: bool) -> Job | None:
        with suppress(BlockingIOError, TimeoutError, ConnectionError):
            # Kept, so that a client that dismisses the worker hears when it has ended.
            self._client, _ = self._listener.accept()
            self._client.settimeout(_MESSAGE_S)
            message = self._client.recv(_MESSAGE_BYTES)
            if message not in (b"", _DISMISSAL):
                offer = codec.loads(_Offer, message, "The client's message")
                if RunLock(self._home, offer.run).acquire(self._footprint, heir_to=offer.holder):
                    self._held.add(offer.run)
                    with suppress(ConnectionError):  # the job outlives its client
                        self._client.sendall(_TAKEN)
                    return codec.read(Job, self._home / offer.run.path / layout.JOB)
                self._client.close()
            last_call |= message == _DISMISSAL
        if last_call:
            self.closed = True
            self._address.unlink(missing_ok=True)
            self._listener.close()
        return None


def hand_over(worker: str, run: RunId, holder: Footprint) -> bool:
    offer = codec.dumps(_Offer(run, holder.name)).encode()
    return _tell(holder.home, worker, offer, wait=True) == _TAKEN


def dismiss(home: Path, worker: str, *, wait: bool) -> None:
    _tell(home, worker, _DISMISSAL, wait=wait)


def _tell(home: Path, worker: str, message: bytes, *, wait: bool) -> bytes:
    """The client's end. Returns the answer, which is empty if the worker is gone or has ended."""
    with (
        socket.socket(socket.AF_UNIX) as connection,
        suppress(FileNotFoundError, ConnectionError, PermissionError),
    ):
        footprint = Footprint(home, _address(home, worker).read_text())
        connection.connect(str(footprint.scratch / _SOCKET))
        connection.sendall(message)
        if wait:
            return connection.recv(_MESSAGE_BYTES)
    return b""


def _address(home: Path, worker: str) -> Path:
    """A file that names the worker's footprint."""
    return home / locks.FOLDER / f"{worker}.worker"
