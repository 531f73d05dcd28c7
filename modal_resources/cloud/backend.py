"""The client's side of the Modal target."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import modal
from modal.config import config

from modal_resources.backend import Launch
from modal_resources.cloud import calls, compile_cache, container, data, functions
from modal_resources.cloud.calls import Call
from modal_resources.cloud.faults import patient, translated
from modal_resources.cloud.notes import SharedNotes
from modal_resources.cloud.relay import Listener, ModalInbox, has_passed
from modal_resources.cloud.store import ModalStore
from modal_resources.home import DOWNLOADS
from modal_resources.runs import Runs
from modal_resources.supervisor.protocol import RESERVE_S, STOPPED
from training_code.data.spec import Dataset, Need, OnProgress, Source
from training_code.errors import PassingError, SpeedrunError, UnavailableError
from training_code.retries import wait_out
from training_code.runs import codec, layout
from training_code.runs.events import Event
from training_code.runs.files import slug
from training_code.runs.jobs import ScriptJob
from training_code.runs.layout import RunId
from training_code.runs.results import Ending, Result

_QUEUED = ("note", "Waiting for Modal to start the job. Time in its queue costs nothing.")
_OUTAGE = ("warning", "Modal does not answer. The job keeps running, and this waits for it.")
_CREDENTIALS = ("token_id", "access_token", "oauth_refresh_token", "oidc_token_file")
_SIGN_IN_TRIES = 3


def has_credentials() -> bool:
    """Whether any are configured. Needs no network."""
    return any(config.get(setting) for setting in _CREDENTIALS)


def _sign_in() -> None:
    try:
        with translated():
            modal.Client.from_env().hello()
    except PassingError as error:
        # The SDK has tried to connect for a minute, and a laptop without a network should be told.
        if isinstance(error.__cause__, modal.exception.ConnectionError):
            raise UnavailableError(str(error)) from None
        raise


class ModalBackend:
    def __init__(self, home: Path, owner: str) -> None:
        """`home` is a folder on this machine, for downloads and for preparing the user's data."""
        if not has_credentials():
            raise SpeedrunError(
                "There are no Modal credentials on this machine. Make an account at modal.com, "
                "then run `modal token new`."
            )
        wait_out(_sign_in, _SIGN_IN_TRIES)
        self._home, self._own_folder = home, slug(owner)
        self._shared = SharedNotes()
        self._inboxes: dict[str, ModalInbox] = {}
        self.store = ModalStore(home / DOWNLOADS, self._shared)
        self._runs = Runs(self.store)

    def prepare(self, source: Source, need: Need, on_progress: OnProgress) -> Dataset:
        if source.on_hub:
            request = container.DataRequest(source, need)
            return data.download(self._shared, self.store, request, on_progress)
        root, folder = self._home / layout.DATA, data.UPLOADS / self._own_folder
        return data.send(self.store, source, need, on_progress, root=root, folder=folder)

    def share(self, file: Path, sha256: str) -> PurePosixPath:
        place = data.UPLOADS / self._own_folder / f"{sha256}{file.suffix}"
        if self.store.known_hashes([place]) != {place: sha256}:
            self.store.upload(layout.DATA, {place: file})
            self.store.remember_hashes({place: sha256})
        return place

    def submit(self, launch: Launch) -> bool:
        runs = [job.run for job in launch.jobs]
        if any(map(self.is_live, runs)):
            return False
        if call := self._worker(launch.worker):
            if not (
                calls.claim(self._shared, str(runs[0]), call.ticket) and self._open_runs(launch)
            ):
                return False
            if self._inbox(call).post(launch.jobs[0]):
                return True
            call.wait()  # it has just closed, and holds its claims until it ends
        with translated(), tempfile.TemporaryDirectory() as scratch:
            app, function = functions.for_launch(launch, Path(scratch))  # which needs the secrets
            self._check_scripts(launch)
            call = calls.start(
                self._shared,
                app,
                function,
                codec.dumps(launch),
                claims=[*map(str, runs), *filter(None, [launch.worker])],
                last_check=lambda: self._open_runs(launch),
            )
        return call is not None

    def dismiss(self, worker: str, *, wait: bool) -> None:
        if call := self._worker(worker):
            self._inbox(call).post(None)
            if wait:
                call.wait()

    @patient
    def is_live(self, run: RunId) -> bool:
        return self._holds(self._call(run), run)

    def follow(self, run: RunId) -> Iterator[Sequence[Event]]:
        call, listener, announced = self._call(run), Listener(self._runs, run), None
        while call:
            try:
                if not self._holds(call, run):
                    break
                delay = None if call.has_started() else _QUEUED
                batch = listener.from_notes(call.notes)
            except UnavailableError:
                delay, batch = _OUTAGE, []
            if delay and delay != announced:  # not part of the run's stream, hence no number
                batch.append(Event(-1, time.time(), delay[0], {"message": delay[1]}))
            announced = delay
            yield batch
            time.sleep(calls.POLL_S)
        yield listener.from_volume()

    @patient
    def ending(self, run: RunId) -> Ending:
        call = self._call(run)
        # Before the file: to node 0, an end that another node caused looks like being stopped.
        if call and (failure := call.notes.get("failure")):
            return Ending("failed", f"{failure} See {call.ticket.page}.")
        if ending := self._runs.read(Ending, run.path / layout.ENDING):
            return ending
        if call is None or call.notes.get("stop"):
            return STOPPED
        reply = call.poll()
        cause = reply.error if reply and reply.error else "The job left no result."
        return Ending(
            "failed", f"{cause} See {call.ticket.page}.", killed=bool(reply and reply.lost)
        )

    def cancel(self, run: RunId) -> None:
        if self.is_live(run) and (call := self._call(run)):
            call.stop(RESERVE_S)
            said = (self.store.exists(run.path / name) for name in (layout.RESULT, layout.ENDING))
            if not any(said):  # it was still queued, or had to be terminated
                ending = {run.path / layout.ENDING: codec.dumps(STOPPED).encode()}
                self.store.upload(layout.RUNS, ending)

    def job_of(self, run: RunId) -> str | None:
        call = self._call(run)
        return call.ticket.id if call else None

    def link(self, run: RunId) -> str | None:
        call = self._call(run)
        return call.ticket.page if call else None

    def prices(self) -> dict[str, float]:
        try:
            rates = patient(lambda: modal.Workspace.from_context().billing.rates())()
        except SpeedrunError:  # a member's role may not let them see the workspace's billing
            return {}
        return {key: float(usd) for key, usd in rates.items() if usd > 0}  # 0 would lift the cap

    def disposable(self, *, everybodys: bool) -> dict[PurePosixPath, str]:
        reasons = {compile_cache.FOLDER: "a cache", data.UPLOADS: "copies of files on your disk"}
        if everybodys:
            return reasons | {container.DATA_CACHE: "a cache"}
        return {folder / self._own_folder: reason for folder, reason in reasons.items()}

    def _check_scripts(self, launch: Launch) -> None:
        """On a CPU: that their files compile, and that their packages are in the image."""
        scripts = {job.run.asset: job for job in launch.jobs if isinstance(job, ScriptJob)}
        if not scripts:
            return
        argument = codec.dumps(replace(launch, jobs=tuple(scripts.values())))
        with translated(), tempfile.TemporaryDirectory() as scratch:
            call = calls.start(
                self._shared, *functions.for_script_check(launch, Path(scratch)), argument
            )
        assert call
        if error := call.wait_or_stop().error:
            raise SpeedrunError(error)

    def _call(self, run: RunId) -> Call | None:
        return calls.holder(self._shared, str(run))

    def _worker(self, name: str | None) -> Call | None:
        call = calls.holder(self._shared, name) if name else None
        return call if call and patient(call.poll)() is None else None

    def _inbox(self, call: Call) -> ModalInbox:
        return self._inboxes.setdefault(call.ticket.id, ModalInbox(call.notes))

    def _holds(self, call: Call | None, run: RunId) -> bool:
        if call is None or call.poll():
            return False
        return not (has_passed(call.notes, run) and self._has_arrived(run))

    def _has_arrived(self, run: RunId) -> bool:
        """In the middle of a launch each volume is committed in the background, in its own time."""
        if result := self._runs.read(Result, run.path / layout.RESULT):
            return not self._runs.damage(result, thorough=False)
        return self.store.exists(run.path / layout.ENDING)  # it was given up

    def _open_runs(self, launch: Launch) -> bool:
        """List the runs while they queue. False if another client has finished them meanwhile."""
        jobs = [job for job in launch.jobs if not self.store.exists(job.run.path / layout.RESULT)]
        for job in jobs:
            self.store.remove(job.run.path / layout.ENDING)
        if jobs:
            specs = {job.run.path / layout.JOB: codec.dumps(job).encode() for job in jobs}
            self.store.upload(layout.RUNS, specs)
        return bool(jobs)
