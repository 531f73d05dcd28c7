"""Seeing a job through: submitting it, following it, and answering an interruption."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter

from modal_resources.backend import Backend, Launch
from modal_resources.reporting import Reporter
from modal_resources.runs import Run, Runs
from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.events import MEASUREMENTS
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId
from training_code.runs.results import Ending

_QUEUE_POLL_S = 10.0
_TAIL_BYTES = 4000


class NoResultError(SpeedrunError):
    def __init__(self, run: RunId, ending: Ending, runs: Runs) -> None:
        self.run, self.ending, self.passing = run, ending, ending.killed
        failure = ending.cause or ("killed" if ending.killed else "error")
        self.cause = failure if ending.status == "failed" else ending.status
        self._store, self._log = runs.store, run.path / layout.OUTPUT
        super().__init__(
            f"{run} has no result. {ending.message}\n"
            f"Materializing it again {runs.outlook(run)}.\n"
            f"What the job printed: {self._store.locate(self._log)}"
        )

    @property
    def facts(self) -> dict[str, str]:
        facts = super().facts | {"run": str(self.run), "log": self._store.locate(self._log)}
        with suppress(OSError, SpeedrunError):
            facts["log_tail"] = self._store.read(self._log)[-_TAIL_BYTES:].decode(errors="replace")
        return facts


def live_runs(backend: Backend) -> list[Run]:
    runs = Runs(backend.store).all()
    return [run for run in runs if run.result is None and backend.is_live(run.id)]


def await_turn(backend: Backend, ours: Sequence[Job], max_jobs: int, reporter: Reporter) -> None:
    """Refuse what may be a repeat of one's own cloud job, and wait while too many of those run."""
    runs, trials, announced = {job.run for job in ours}, set(map(_trial, ours)), False
    while runs.isdisjoint(map(attrgetter("id"), live := live_runs(backend))):
        own = [run for run in live if run.owner in (ours[0].owner, None)]
        if rival := next((run.id for run in own if run.job and _trial(run.job) in trials), None):
            raise SpeedrunError(
                f"{rival.asset} already has a job on Modal, with other settings or code. "
                + _attach_or_cancel(rival)
            )
        jobs = len({backend.link(run.id) or run.id for run in own})
        if jobs < max_jobs:
            return
        if not announced:
            reporter.say(f"Waiting: Modal runs {jobs} of yours, and max_cloud_jobs is {max_jobs}.")
        announced = True
        time.sleep(_QUEUE_POLL_S)


def _trial(job: Job) -> tuple[str, str | int]:
    """A comparison draws its seeds anew after an edit, so its name stands for them."""
    return job.run.asset, job.part_of or job.seed


def see_through(
    backend: Backend,
    runs: Sequence[RunId],
    launch: Launch | None,
    reporter: Reporter,
    usd_per_s: float,
    owner: str,
    *,
    carry_on: bool = False,
) -> None:
    """Submit `launch`, or without one attach, and return once all of `runs` have results.

    With `carry_on`, one that diverged or ran out of memory needs none.
    """
    run, ours, history = runs[0], False, Runs(backend.store)
    told = {each: len(history.events(each)) for each in runs} if launch else {}
    try:
        if launch and usd_per_s:
            reporter.say("Submitting to Modal. A new image takes a few minutes to build.")
        ours = launch is not None  # from here on it may be running
        if launch and not (ours := backend.submit(launch)):
            reporter.say(f"{run} has just been started elsewhere. Attaching.")
        if link := backend.link(run):
            reporter.say(f"The job's page: {link}")
        for run in runs:
            try:
                watch(backend, run, reporter, told[run] if ours else None)
            except NoResultError as error:
                if not (carry_on and error.ending.cause):
                    raise
    except Exception:
        raise
    except BaseException:  # Ctrl-C, or Dagster's own interruption
        held, usd_per_hour = None if ours else Runs(backend.store).open(run), 3600 * usd_per_s
        if held and not held.belongs_to(owner):
            reporter.say(f"{run} is {held.owner}'s, and keeps running.", warning=True)
        elif usd_per_hour and not reporter.wants_to_cancel(run, usd_per_hour):
            message = f"{run} keeps running on Modal, at about ${usd_per_hour:.2f} an hour. "
            reporter.say(message + _attach_or_cancel(run), warning=True)
        else:
            _stop(backend, run, reporter, paid=bool(usd_per_s))
        raise


def watch(backend: Backend, run: RunId, reporter: Reporter, since: int | None = None) -> None:
    """Until its job ends. Raises with the job's own account of why it left no result.

    Events are reported from number `since`, or else from the start of the latest attempt.
    """
    if since is None:
        starts = (e.seq for e in Runs(backend.store).events(run) if e.kind == "start")
        since = max(starts, default=0)
    started = False  # the measurements before that are taken over from another run
    for event in chain.from_iterable(backend.follow(run)):
        if not 0 <= event.seq < since:
            started |= event.kind == "start"
            if started or event.kind not in MEASUREMENTS:
                reporter.event(run, event)
    require_result(backend, run)


def require_result(backend: Backend, run: RunId) -> None:
    runs = Runs(backend.store)
    if (opened := runs.open(run)).result is None:
        ending = Ending("failed", opened.problem) if opened.problem else backend.ending(run)
        raise NoResultError(run, ending, runs)


def _stop(backend: Backend, run: RunId, reporter: Reporter, *, paid: bool) -> None:
    try:
        reporter.say(f"Stopping {run}.")
        backend.cancel(run)
    except BaseException:
        command = f"speedrun cancel {run.name}" + " --target modal" * paid
        reporter.say(f"{run} may still be running. Make sure with `{command}`.", warning=True)
        raise
    outlook = Runs(backend.store).outlook(run)
    reporter.say(f"Stopped. Materializing it again {outlook}.", warning=True)


def _attach_or_cancel(run: RunId) -> str:
    return (
        f"Attach with `speedrun attach {run.name} --target modal`, "
        f"or stop it with `speedrun cancel {run.name} --target modal`."
    )
