"""How the nodes work through a launch together.

Jobs that share one torchrun form a stage. Node 0 announces it, and every node runs it until one of
them calls a halt: node 0 when it is done or has to stop, and any node when it fails. Each then
stops its ranks and reports what went wrong, if anything. An empty stage ends the launch.

A warm worker's stage has no list of jobs. Node 0 announces them one by one, as clients send them.
"""

import itertools
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from modal_resources.backend import Launch
from modal_resources.home import CACHE
from modal_resources.supervisor import launchers
from modal_resources.supervisor.accounting import Accounting
from modal_resources.supervisor.causes import Cause, Priority, diagnose, root_cause
from modal_resources.supervisor.node import Inbox, Node
from modal_resources.supervisor.process_tree import GRACE_S, ProcessTree
from training_code.data.guard import DataChangedError, DataGuard
from training_code.engine import failures, job_queue
from training_code.errors import SpeedrunError, explain
from training_code.runs import codec, layout
from training_code.runs.jobs import NO_DATA, Job, ScriptJob
from training_code.runs.layout import RunId
from training_code.runs.results import Ending

STOPPED = Ending("stopped", "The job was stopped.")
RESERVE_S = GRACE_S + 5
"""The longest that stopping takes. A job stops while its cost cap still covers this."""
LINGER_S = 10.0
"""After a failure, for a launcher to say how its ranks ended."""
EXIT_S = 60.0
"""For the ranks to exit once their last result is written."""
ANNOUNCEMENT_S = 600.0
"""For node 0 to announce a stage."""
IDLE_S = 30.0
"""For a warm worker's client to send the next job."""
_NO_MORE = "no more"


@dataclass(frozen=True)
class Stage:
    number: int
    runs: tuple[RunId, ...] = ()
    rendezvous: launchers.Rendezvous = field(default_factory=launchers.Rendezvous.choose)


def supervise(
    launch: Launch,
    home: Path,
    node: Node | None = None,
    *,
    stop_requested: Callable[[], bool] = lambda: False,
    on_done: Callable[[RunId], None] = lambda run: None,
    inbox: Inbox | None = None,
    cache: Path | None = None,
    poll_s: float = 0.05,
) -> None:
    """Run this node's share of the jobs that have no result yet.

    Node 0 heeds `stop_requested`, and calls `on_done` whenever it moves on from a run. It takes a
    warm worker's further jobs from `inbox`. An exception has the ranks checkpoint and stop before
    it goes on.
    """
    node = node or Node()
    common = (launch, home, node, cache or home / CACHE, poll_s)
    if node.rank == 0:
        _Leader(*common, Accounting(launch, home, on_done), stop_requested, inbox).lead()
    else:
        _Supervisor(*common).follow()


@dataclass
class _Supervisor:
    """What every node does."""

    launch: Launch
    home: Path
    node: Node
    cache: Path
    poll_s: float
    runs: list[RunId] = field(init=False)
    """Those that this stage's ranks have been given."""

    def follow(self) -> None:
        for number in itertools.count():
            announcement = self.receive(f"stage-{number}", time.monotonic() + ANNOUNCEMENT_S)
            if announcement is None:
                raise SpeedrunError(f"Node {self.node.rank} heard nothing from node 0.")
            stage = codec.loads(Stage, announcement, "Node 0's message")
            if not stage.runs:
                return
            self.node.mailbox[f"report-{number}-{self.node.rank}"] = codec.dumps(self.run(stage))

    def run(self, stage: Stage) -> Cause:
        launch, node, rendezvous = self.launch, self.node, stage.rendezvous
        first = next((job for job in launch.jobs if job.run == stage.runs[0]), launch.jobs[0])
        self.runs = [] if launch.worker else list(stage.runs)
        specs = [self.home / run.path / layout.JOB for run in self.runs]
        command = launchers.command(launch, node, rendezvous, first, specs)
        # Away from the user's files, which could shadow modules. Ray's sockets need a short path.
        with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            variables = launchers.environment(launch, node, rendezvous, first, self.cache, scratch)
            with closing(ProcessTree(command, variables, scratch)) as tree:
                self.watch(stage, tree, scratch)
                where = f"On node {node.rank}: " if len(node.addresses) > 1 else ""
                return diagnose(_failures(tree, scratch), tree.last_line, where)

    def watch(self, stage: Stage, tree: ProcessTree, scratch: Path) -> None:
        key, halt = f"halt-{stage.number}", None
        try:
            while not halt:
                time.sleep(self.poll_s)
                self.record(stage, tree)
                if self.launch.worker:
                    self.pass_on(f"job-{stage.number}-{len(self.runs)}", scratch / launchers.QUEUE)
                if _failures(tree, scratch):
                    halt = "failed"
                else:
                    halt = "stopped" if self.calls_halt(tree) else self.node.mailbox.get(key)
        finally:
            self.node.mailbox[key] = halt or "stopped"
            tree.stop_ranks(lambda: self.record(stage, tree), LINGER_S if halt == "failed" else 0.0)
            self.record(stage, tree)

    def pass_on(self, key: str, queue: Path) -> None:
        """Give the ranks the job that node 0 has announced, or word that none follows."""
        message = self.node.mailbox.get(key)
        if message == _NO_MORE:
            job_queue.put(queue, len(self.runs), None)
        elif message:
            job = codec.loads(Job, message, "Node 0's message")
            spec = self.home / job.run.path / layout.JOB
            if not spec.exists():  # a container sees its volumes as they were when it started
                codec.write(spec, job)
            job_queue.put(queue, len(self.runs), spec)
            self.runs.append(job.run)

    def record(self, stage: Stage, tree: ProcessTree) -> None:
        # Each node has a file of its own, because a Modal volume keeps one writer's version.
        name = f"output-node{self.node.rank}.log" if self.node.rank else layout.OUTPUT
        if printed := tree.read():
            current = self.at_work() or (self.runs or stage.runs)[-1]
            # A full disk is the trainer's to report.
            with suppress(OSError), (self.home / current.path / name).open("ab") as log:
                log.write(printed)

    def at_work(self) -> RunId | None:
        results = ((run, self.home / run.path / layout.RESULT) for run in self.runs)
        return next((run for run, result in results if not result.exists()), None)

    def calls_halt(self, tree: ProcessTree) -> bool:
        return False  # rank 0 may have more to do, so this is for node 0 to say

    def receive(self, key: str, deadline: float) -> str | None:
        while (message := self.node.mailbox.get(key)) is None and time.monotonic() < deadline:
            time.sleep(self.poll_s)
        return message


@dataclass
class _Leader(_Supervisor):
    """Node 0, which also decides and does the accounting."""

    accounting: Accounting
    stop_requested: Callable[[], bool]
    inbox: Inbox | None
    stop: Ending | None = None
    started: float = field(default_factory=time.monotonic)
    last_seen_working: float = field(default_factory=time.monotonic)

    def lead(self) -> None:
        ending, numbers = None, itertools.count()
        try:
            self.accounting.open()
            while not ending and (runs := self.next_stage()):
                ending = self.reason_to_stop() or self.run_everywhere(Stage(next(numbers), runs))
                if ending and ending.cause and self.launch.carry_on:
                    self.accounting.give_up(ending)
                    ending = None
        except KeyboardInterrupt:  # a preemption is no ending: the launch starts again
            raise
        except BaseException as error:
            ending = Ending("failed", explain(error)) if isinstance(error, Exception) else STOPPED
            raise
        finally:
            self.accounting.close(ending)
            self.announce(Stage(next(numbers)))

    def next_stage(self) -> tuple[RunId, ...]:
        self.last_seen_working = time.monotonic()
        while self.await_job() and not self.reason_to_stop():
            time.sleep(self.poll_s)
        stages = itertools.groupby(self.accounting.unfinished, _stage_key)
        return next((tuple(job.run for job in jobs) for _, jobs in stages), ())

    def await_job(self) -> bool:
        """Look in the inbox if there is nothing to do. True while a job may yet come."""
        if self.accounting.unfinished or self.inbox is None or self.inbox.closed:
            return False
        if job := self.inbox.take(last_call=time.monotonic() - self.last_seen_working > IDLE_S):
            self.accounting.add(job)
        return not (self.accounting.unfinished or self.inbox.closed)

    def pass_on(self, key: str, queue: Path) -> None:
        if not self.at_work() and not self.await_job():
            jobs = self.accounting.unfinished
            self.node.mailbox[key] = codec.dumps(jobs[0]) if jobs else _NO_MORE
        super().pass_on(key, queue)

    def run_everywhere(self, stage: Stage) -> Ending | None:
        """The reason, if the stage leaves a job without a result."""
        self.announce(stage)
        causes = [self.run(stage)]
        deadline = time.monotonic() + RESERVE_S
        for rank in range(1, len(self.node.addresses)):
            if report := self.receive(f"report-{stage.number}-{rank}", deadline):
                causes.append(codec.loads(Cause, report, f"Node {rank}'s message"))
            else:
                silence = Ending("failed", f"Node {rank} stopped answering.", killed=True)
                causes.append(Cause(Priority.EXITED, silence))
        if not self.at_work():
            return None
        if self.stop:
            causes.append(Cause(Priority.STOP_REQUESTED, self.stop))
        ending = root_cause(causes).ending
        if ending.status == "failed":
            return _changed_data(self.accounting.current, self.home) or ending
        return ending

    def announce(self, stage: Stage) -> None:
        self.node.mailbox[f"stage-{stage.number}"] = codec.dumps(stage)

    def record(self, stage: Stage, tree: ProcessTree) -> None:
        super().record(stage, tree)
        self.accounting.refresh()

    def calls_halt(self, tree: ProcessTree) -> bool:
        if self.at_work():
            self.last_seen_working = time.monotonic()
        self.stop = self.reason_to_stop()
        hangs = time.monotonic() - self.last_seen_working > EXIT_S
        return tree.launcher.returncode == 0 or hangs or self.stop is not None

    def reason_to_stop(self) -> Ending | None:
        launch, spent_usd = self.launch, self.accounting.spent_usd
        cap_usd = launch.max_cost_usd
        if cap_usd is not None and spent_usd + RESERVE_S * launch.usd_per_s > cap_usd:
            return Ending(
                "over_budget",
                f"The job stopped at about ${spent_usd:.2f}, to stay within its cap of "
                f"${cap_usd:.2f}. Raise --max-cost (max_cost_usd), and any --monthly-budget.",
            )
        if launch.timeout_s and time.monotonic() - self.started > launch.timeout_s:
            return Ending("stopped", f"The job reached its timeout of {launch.timeout_s:,} s.")
        return STOPPED if self.stop_requested() else None


def _stage_key(job: Job) -> RunId | None:
    """Consecutive recipes share a torchrun, and so compile once. A script has its own."""
    return job.run if isinstance(job, ScriptJob) else None


def _failures(tree: ProcessTree, scratch: Path) -> dict[str, str | int]:
    code = tree.launcher.poll()
    return ({failures.LAUNCHER: code} if code else {}) | failures.read(scratch / launchers.FAILURES)


def _changed_data(job: Job, home: Path) -> Ending | None:
    """It can break a rank before the rank looks: a shard that is cut short gives SIGBUS."""
    try:
        if job.data != NO_DATA:
            DataGuard(job.data, home)
    except SpeedrunError as error:
        if isinstance(error, DataChangedError):
            return Ending("failed", str(error))
    return None
