"""How a client hands a run to a warm worker: by a Unix socket, which carries its lock too."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modal_resources.local import locks
from modal_resources.local.locks import Footprint
from training_code.runs import codec, layout
from training_code.runs.files import publish
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId

_SOCKET = "inbox"
_DISMISSAL, _TAKEN = b"dismissed", b"taken"
_MESSAGE_BYTES = 4096
_MESSAGE_S = 5.0
"""For a client that has connected to say what it wants."""


class LocalInbox:
    """The worker's end. The lock of each run that it takes joins `held`."""

    closed = False

    def __init__(self, worker: str, footprint: Footprint, held: dict[RunId, int]) -> None:
        self._home, self._held = footprint.home, held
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
            message, descriptors, _, _ = socket.recv_fds(self._client, _MESSAGE_BYTES, 1)
            if descriptors:
                run = codec.loads(RunId, message, "The client's message")
                self._held[run] = descriptors[0]
                with suppress(ConnectionError):  # the job outlives its client
                    self._client.sendall(_TAKEN)
                return codec.read(Job, self._home / run.path / layout.JOB)
            last_call |= message == _DISMISSAL
        if last_call:
            self.closed = True
            self._address.unlink(missing_ok=True)
            self._listener.close()
        return None


class Caller:
    """The client's end, connected to a worker that lives."""

    def __init__(self, footprint: Footprint, connection: socket.socket) -> None:
        self.footprint, self._connection = footprint, connection

    def hand_over(self, run: RunId, lock: int) -> bool:
        with suppress(ConnectionError):
            socket.send_fds(self._connection, [codec.dumps(run).encode()], [lock])
            return self._connection.recv(_MESSAGE_BYTES) == _TAKEN
        return False

    def dismiss(self, *, wait: bool) -> None:
        with suppress(ConnectionError):
            self._connection.sendall(_DISMISSAL)
            if wait:
                self._connection.recv(1)


@contextmanager
def calling(home: Path, worker: str | None) -> Iterator[Caller | None]:
    with socket.socket(socket.AF_UNIX) as connection:
        caller = None
        with suppress(FileNotFoundError, ConnectionError, PermissionError):
            if worker:
                footprint = Footprint(home, _address(home, worker).read_text())
                connection.connect(str(footprint.scratch / _SOCKET))
                caller = Caller(footprint, connection)
        yield caller


def _address(home: Path, worker: str) -> Path:
    """A file that names the worker's footprint."""
    return home / locks.FOLDER / f"{worker}.worker"
