"""Detached function calls that any client can find again, and that never start twice.

A client claims what it is about to write, such as a run, with a ticket, and only then spawns. The
ticket's `call` note is settled once: by that client, by its container if the client died first,
or as `abandoned` by whoever finds it still blank after a while. A container whose ticket names
anything but its own call exits at once.
"""

import itertools
import time
import traceback
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import modal
from modal import exception

from modal_resources.cloud.faults import passes, patient, translated
from modal_resources.cloud.notes import SharedNotes
from training_code.errors import PassingError, SpeedrunError, explain
from training_code.runs import codec

POLL_S = 1.0
LEASE_S = 60.0
"""For a client to get from its claim to its spawn."""
_ABANDONED = "abandoned"
_FORGOTTEN = "The job ended too long ago for Modal to say how."

Function: TypeAlias = "modal.Function[[str, str], str, str]"
"""Takes a ticket's id and an argument, and returns a `Reply`. All three are text."""


@dataclass(frozen=True)
class Ticket:
    id: str
    page: str
    """Its app's, in Modal's dashboard."""
    issued_at: float


@dataclass(frozen=True)
class Reply:
    """How a call ended. A container returns its errors, because a `TimeoutError` that it raised
    would look to the client like a call that is still running."""

    text: str = ""
    error: str | None = None
    lost: bool = False
    """By Modal's own fault."""


class Call:
    def __init__(self, shared: SharedNotes, ticket: Ticket) -> None:
        self.ticket = ticket
        self.notes = shared / ticket.id

    def poll(self) -> Reply | None:
        """None while it is queued, running or restarting."""
        call_id = self._id()
        if call_id == _ABANDONED:
            return Reply(error="The client was lost before it could start the job.")
        with translated():
            return _reply_of(call_id) if call_id else None

    def has_started(self) -> bool:
        return self.notes.get("started") is not None

    def wait(self, on_progress: Callable[[str], None] = lambda _: None) -> Reply:
        shown = None
        while True:
            reply = patient(self.poll)()
            if (progress := patient(self.notes.get)("progress")) and progress != shown:
                on_progress(shown := progress)
            if reply:
                return reply
            time.sleep(POLL_S)

    def wait_or_stop(self, on_progress: Callable[[str], None] = lambda _: None) -> Reply:
        """An interruption does not leave it running unseen."""
        try:
            return self.wait(on_progress)
        finally:
            self.stop(grace_s=0)

    @patient
    def stop(self, grace_s: float) -> None:
        """Ask first: Modal's own cancellation does not say when the ranks have checkpointed."""
        deadline = time.monotonic() + grace_s
        while self.poll() is None:
            self.notes.put("stop", "asked")
            call_id = self._id()
            may_be_saving = self.has_started() and time.monotonic() < deadline
            if call_id and call_id != _ABANDONED and not may_be_saving:
                with suppress(exception.NotFoundError):  # it may have just ended
                    modal.FunctionCall.from_id(call_id).cancel(terminate_containers=True)
            time.sleep(POLL_S)

    def _id(self) -> str | None:
        call_id = self.notes.get("call")
        if call_id is None and abs(time.time() - self.ticket.issued_at) > LEASE_S:
            return self.notes.settle("call", _ABANDONED)
        return call_id


@patient
def holder(shared: SharedNotes, name: str) -> Call | None:
    """The latest call to have claimed `name`, live or not."""
    claims = _claims(shared, name)
    return claims[-1] if claims else None


@patient
def start(
    shared: SharedNotes,
    app: modal.App,
    function: Function,
    argument: str,
    claims: Collection[str] = (),
    last_check: Callable[[], bool] = lambda: True,
) -> Call | None:
    """None if a live call holds one of the claims, or if `last_check`, made under them, fails."""
    call, interrupt = None, None
    # Entering builds the image, which can take minutes, so the claims are made inside.
    try:
        with translated(), app.run(detach=True):
            try:
                ours = Call(shared, Ticket(uuid.uuid4().hex, app.get_dashboard_url(), time.time()))
                if _claim_all(shared, ours, claims, last_check):
                    _spawn(app, function, argument, ours)
                    call = ours
            except KeyboardInterrupt as error:  # which the SDK would swallow
                interrupt = error
    except PassingError:
        if not (call or interrupt):  # or only the farewell failed, which a detached app outlives
            raise
    if interrupt:
        raise interrupt
    return call


def answer(
    shared: SharedNotes, ticket_id: str, work: Callable[[SharedNotes], str], rank: int = 0
) -> str:
    """The container's side: do `work`, which gets the call's notes, if the ticket is still good."""
    notes, call_id = shared / ticket_id, modal.current_function_call_id()
    try:
        if notes.settle("call", str(call_id)) != call_id:
            return codec.dumps(Reply(error="Another client has taken over."))
        notes.put("started", "yes")
        return codec.dumps(Reply(work(notes)))
    except Exception as error:
        failure = f"On node {rank}: {explain(error)}" if rank else explain(error)
        with suppress(SpeedrunError):
            notes.settle("failure", failure)
        if rank:  # Modal discards what these nodes return, and ends a cluster only if one raises
            raise RuntimeError(failure) from None
        return codec.dumps(Reply(error=failure))


def _spawn(app: modal.App, function: Function, argument: str, call: Call) -> None:
    """Raises a `PassingError` if the ticket has lapsed, so that the launch begins again."""
    call_id = _ABANDONED
    failure: BaseException = PassingError("Modal took too long to accept the job. Try again.")
    try:
        if call.notes.get("call") is None:
            call_id = function.spawn(call.ticket.id, argument).object_id
    except BaseException as error:
        failure = error
    # If only the spawn's reply was lost, then its container has the ticket, or must never start.
    if call.notes.settle("call", call_id) == _ABANDONED:
        with suppress(SpeedrunError):
            patient(app.stop)()
        raise failure
    if not isinstance(failure, Exception):  # an interruption
        raise failure


def _claim_all(
    shared: SharedNotes, call: Call, names: Collection[str], last_check: Callable[[], bool]
) -> bool:
    held = False
    try:
        # In one order, so that of two clients that want the same names, one gets them all.
        held = all(claim(shared, name, call.ticket) for name in sorted(names)) and last_check()
    finally:
        if not held:
            call.notes.settle("call", _ABANDONED)
    return held


@patient
def claim(shared: SharedNotes, name: str, ticket: Ticket) -> bool:
    """A Dict cannot swap a note atomically, so each claim takes the next number."""
    earlier, note = _claims(shared, name), codec.dumps(ticket)
    if earlier and earlier[-1].poll() is None:
        return earlier[-1].ticket == ticket
    return shared.settle(f"claim/{name}/{len(earlier)}", note) == note


def _claims(shared: SharedNotes, name: str) -> list[Call]:
    notes = (shared.get(f"claim/{name}/{number}") for number in itertools.count())
    return [
        Call(shared, codec.loads(Ticket, note or "", f"The claim on {name}"))
        for note in itertools.takewhile(bool, notes)
    ]


def _reply_of(call_id: str) -> Reply | None:
    try:
        text = modal.FunctionCall.from_id(call_id).get(timeout=0)
    except Exception as error:
        if cause := _why_it_ended(error):
            return Reply(error=cause, lost=isinstance(error, exception.InternalFailure))
        if type(error) is TimeoutError:  # the built-in one: it has not ended
            return None
        raise  # not knowing must never pass for knowing that it ended
    return codec.loads(Reply, text, "The container's reply")


def _why_it_ended(error: Exception) -> str | None:
    """None unless `error` is known to be about the call, and not about the request."""
    # The SDK raises a container's error anew, and marks that container's frames.
    if any(
        frame.filename.startswith("<ta-") for frame in traceback.extract_tb(error.__traceback__)
    ):
        return f"A container failed: {explain(error).rstrip('.')}."
    match error:
        case exception.RemoteError() | exception.InternalFailure():
            return f"Modal ended the job: {str(error).rstrip('.') or 'its app was stopped'}."
        case exception.FunctionTimeoutError():
            return "Modal ended the job at its time limit."
        case exception.OutputExpiredError() | exception.NotFoundError():
            return _FORGOTTEN
        case exception.ConflictError() if "expired" in str(error):
            return _FORGOTTEN
        case exception.ExecutionError() if not passes(error):  # an error that cannot be unpickled
            return f"A container failed: {str(error).rstrip('.')}."
    return None
