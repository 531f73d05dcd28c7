"""What `speedrun doctor` tries on Modal: each behaviour that jobs rely on, and a GPU.

The probes use the code that jobs use, on a scratch volume, a scratch Dict and two CPU containers.
"""

import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import modal

from modal_resources.cloud import calls, functions
from modal_resources.cloud.faults import patient
from modal_resources.cloud.notes import SharedNotes
from modal_resources.cloud.store import ModalStore
from modal_resources.hardware.choose import Hardware
from training_code.errors import SpeedrunError, explain

_START_S = 600.0
"""For a container to be scheduled and to report."""


@dataclass(frozen=True)
class ProbeResult:
    behaviour: str
    passed: bool
    answer: str
    """What the service said or did."""


def run() -> Iterator[ProbeResult]:
    name = f"speedrun-doctor-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as downloads:
        probes = _Probes(name, Path(downloads))
        *in_order, clean_up = (getattr(probes, n) for n in vars(_Probes) if not n.startswith("_"))
        try:
            yield from map(_attempt, in_order)
        finally:  # also after Ctrl-C
            removal = _attempt(clean_up)
        yield removal


def check_gpu(hardware: Hardware, on_output: Callable[[str], None]) -> str | None:
    """Why `training_code.gpu_check` failed there, if it did. Ctrl-C ends it: it keeps nothing."""
    shown = 0

    def show(output: str) -> None:
        nonlocal shown
        on_output(output[shown:])
        shown = len(output)

    call = calls.start(SharedNotes(), *functions.for_gpu_check(hardware), "")
    assert call, "it claims nothing, so nothing can stand in its way"
    return call.wait_or_stop(show).error


def _attempt(probe: Callable[[], str]) -> ProbeResult:
    behaviour = probe.__name__.replace("_", " ")
    try:
        return ProbeResult(behaviour, True, probe())
    except Exception as error:
        return ProbeResult(behaviour, False, _quote(error.__cause__ or error))


def _quote(error: BaseException) -> str:
    return " ".join(explain(error).split())[:300]


def _expect(found: object, expected: object) -> str:
    if found != expected:
        raise SpeedrunError(f"Expected {expected!r}, and got {found!r}.")
    return repr(found)


def _raw(request: Callable[[], object]) -> str:
    """The SDK's own answer, which our code hides once it has understood it."""
    try:
        return repr(request())
    except Exception as error:
        return _quote(error)


class _Probes:
    """Each public method returns what it saw, or raises. They build on each other, in order."""

    def __init__(self, name: str, downloads: Path) -> None:
        self._name, self._top, self._shared = name, PurePosixPath(name), SharedNotes(name)
        self._store = ModalStore(downloads, self._shared, [self._top])
        self._volume = modal.Volume.from_name(name)
        self._calls: list[calls.Call] = []

    def a_missing_dict_is_empty(self) -> str:
        _expect(patient(self._shared.get)("key"), None)
        return _raw(lambda: modal.Dict.from_name(self._name).get("key"))

    def the_first_writer_of_a_key_wins(self) -> str:
        return _expect([self._shared.settle("key", note) for note in "ab"], ["a", "a"])

    def a_missing_volume_is_empty(self) -> str:
        _expect(self._store.entries(self._top), [])
        return _raw(lambda: modal.Volume.from_name(self._name).listdir("/"))

    def an_upload_is_listed_and_read(self) -> str:
        self._store.upload(self._top, {self._top / "uploaded": b"replaced"})
        files = {self._top / "folder" / "empty": b"", self._top / "uploaded": b"text"}
        self._store.upload(self._top, files)
        _expect({path: self._store.read(path) for path in files}, files)
        listed = self._store.entries(self._top, recursive=True)
        sizes = {str(e.path.relative_to(self._top)): e.size for e in listed if not e.is_dir}
        return _expect(sizes, {"folder/empty": 0, "uploaded": 4})

    def a_missing_folder_is_empty(self) -> str:
        _expect(self._store.entries(self._top / "missing"), [])
        return _raw(lambda: self._volume.listdir("missing"))

    def a_missing_file_is_not_found(self) -> str:
        _expect(self._store.exists(self._top / "missing" / "file"), False)
        return _raw(lambda: list(self._volume.read_file("missing/file")))

    def removing_a_missing_file_is_harmless(self) -> str:
        self._store.remove(self._top / "missing" / "file")
        return _raw(lambda: self._volume.remove_file("missing/file", recursive=True))

    def a_folder_is_removed(self) -> str:
        self._store.remove(self._top / "folder")
        return _expect([entry.path.name for entry in self._store.entries(self._top)], ["uploaded"])

    def a_spawned_call_outlives_its_client(self) -> str:
        return self._running(self._start("first"))

    def a_second_launch_is_refused(self) -> str:
        self._first_call()
        return _expect(self._start("first"), None)

    def a_commit_reaches_the_client(self) -> str:
        self._first_call()
        return _expect(self._store.read(self._top / "job" / "written"), b"text")

    def another_client_attaches(self) -> str:
        self._first_call().notes.put("reply", "done")
        call = calls.holder(SharedNotes(self._name), "first")
        if call is None:
            raise SpeedrunError("The claim of the running call was not found.")
        _expect(call.wait(), calls.Reply("done"))
        return _expect(patient(call.poll)(), calls.Reply("done"))  # for a client that comes later

    def a_cancelled_call_ends(self) -> str:
        self._running(call := self._start("second"))
        assert call
        call.stop(grace_s=0)
        reply = patient(call.poll)()
        if not (reply and reply.error):
            raise SpeedrunError(f"Expected an error, and got {reply!r}.")
        return reply.error

    def scratch_objects_are_removed(self) -> str:
        try:
            for call in self._calls:
                call.stop(grace_s=0)
        finally:
            patient(modal.Volume.objects.delete)(self._name, allow_missing=True)
            patient(modal.Dict.objects.delete)(self._name, allow_missing=True)
        return self._name

    def _start(self, claim: str) -> calls.Call | None:
        call = calls.start(self._shared, *functions.for_probe(self._top), self._name, [claim])
        self._calls += [call] if call else []
        return call

    def _first_call(self) -> calls.Call:
        if not self._calls:
            raise SpeedrunError("Not tried, because no call could be started.")
        return self._calls[0]

    def _running(self, call: calls.Call | None) -> str:
        if call is None:
            raise SpeedrunError("A claim that nobody held was refused.")
        began = time.monotonic()
        while not patient(call.notes.get)("progress"):
            _expect(patient(call.poll)(), None)
            if time.monotonic() - began > _START_S:
                raise SpeedrunError(f"No container reported within {_START_S:.0f} s.")
            time.sleep(calls.POLL_S)
        _expect(patient(call.poll)(), None)
        return f"It reported after {time.monotonic() - began:.0f} s, and is running."
