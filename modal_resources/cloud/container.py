"""The functions that run in Modal's containers, where Dagster is not installed."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import modal

from modal_resources.backend import Launch
from modal_resources.cloud.calls import POLL_S, answer
from modal_resources.cloud.compile_cache import CompileCache
from modal_resources.cloud.faults import patient
from modal_resources.cloud.notes import SharedNotes
from modal_resources.cloud.relay import ModalInbox, Relay
from modal_resources.cloud.store import ModalStore
from modal_resources.supervisor import launchers
from modal_resources.supervisor.node import Node
from modal_resources.supervisor.protocol import supervise
from training_code.data import hashes, sources
from training_code.data.spec import Dataset, Need, Source
from training_code.errors import SpeedrunError, UnavailableError
from training_code.runs import codec, layout, telemetry
from training_code.runs.events import EventWriter
from training_code.runs.files import publish, short_hash
from training_code.runs.layout import RunId
from training_code.runs.results import Result

DATA_CACHE = layout.DATA / hashes.CACHE
_OTHERS_COMMIT_S = 15.0
_REMEMBER_S = 5.0
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class DataRequest:
    source: Source
    need: Need

    @property
    def receipt_key(self) -> str:
        """Requests that differ only in how far they read share a receipt."""
        any_length = replace(self, need=replace(self.need, train_tokens=None))
        return f"receipt/{short_hash(codec.encode(any_length))}"

    @property
    def train_tokens(self) -> float:
        return math.inf if self.need.train_tokens is None else self.need.train_tokens


@dataclass(frozen=True)
class DataReceipt:
    request: DataRequest
    dataset: Dataset


def _answering(work: Callable[[SharedNotes, str], str | None]) -> Callable[[str, str], str]:
    """Modal calls it with a ticket's id, in whose place `work` gets the call's notes."""

    @functools.wraps(work)
    def function(ticket_id: str, text: str) -> str:
        return answer(SharedNotes(), ticket_id, lambda notes: work(notes, text) or "", _node_rank())

    return function


@_answering
def train(notes: SharedNotes, text: str) -> None:
    launch, home = codec.loads(Launch, text, "The job"), _home()
    relay = Relay(notes, home, [job.run for job in launch.jobs] if _node_rank() == 0 else [])
    node = _place(notes, launch, relay)
    _divide_threads(launch.hardware.procs)
    cache = CompileCache(home, launch.jobs[0].owner)
    cache.restore()

    def move_on(run: RunId) -> None:
        if launch.worker:  # its client waits for this result, and the ranks for that client
            _commit(layout.RUNS)
            _remember_hashes([run], home)
        relay.passed.append(run)

    try:
        with relay.running(), _ray_dashboard(launch, node, home):
            supervise(
                launch,
                home,
                node,
                stop_requested=relay.stop_requested.is_set,
                on_done=move_on,
                inbox=ModalInbox(notes, relay) if launch.worker else None,
                cache=cache.folder,
                poll_s=POLL_S / 2,
            )
    finally:  # also on a preemption, which leaves 30 s: the checkpoint first, the cache if it can
        _commit(layout.RUNS, layout.TRACES, layout.DATA)
        node.mailbox[f"committed-{node.rank}"] = "yes"
        if node.rank == 0:
            cache.save()
            _commit(layout.RUNS)
    if node.rank == 0:
        _await_commits(node)
        _remember_hashes([job.run for job in launch.jobs], home).join(_REMEMBER_S)


def _node_rank() -> int:
    try:
        return modal.Cluster.from_context().container_rank()
    except modal.exception.InvalidError:  # how the SDK says that this is no cluster
        return 0


def _place(notes: SharedNotes, launch: Launch, relay: Relay) -> Node:
    if launch.hardware.nodes == 1:
        return Node()
    cluster = modal.Cluster.from_context()
    addresses = cluster.container_ips("ipv4" if launch.hardware.launcher == "ray" else "ipv6")
    # A restart keeps its ticket but has new containers, and must not read the old ones' mail.
    mailbox = _Mailbox(notes / patient(cluster.container_ids)()[0], relay)
    return Node(rank=cluster.container_rank(), addresses=tuple(addresses), mailbox=mailbox)


def _divide_threads(ranks: int) -> None:
    """Modal sets these to the whole container's cores, which every rank would then take."""
    for name in _THREAD_VARIABLES:
        if name in os.environ:
            os.environ[name] = str(max(1, int(os.environ[name]) // ranks))


@dataclass(frozen=True)
class _Mailbox:
    """Training goes on through an outage of Modal's API, which the ranks do not need."""

    shared: SharedNotes
    relay: Relay

    def get(self, key: str, /) -> str | None:
        if self.relay.failure:  # the node that would have written is gone
            raise SpeedrunError(self.relay.failure)
        with suppress(UnavailableError):
            return self.shared.get(key)
        return None

    def __setitem__(self, key: str, value: str, /) -> None:
        _leave(self.shared, key, value)


def _leave(notes: SharedNotes, key: str, note: str) -> None:
    with suppress(UnavailableError):
        notes.put(key, note)


@contextmanager
def _ray_dashboard(launch: Launch, node: Node, home: Path) -> Iterator[None]:
    if not (launch.ray_dashboard and launch.hardware.launcher == "ray" and node.rank == 0):
        yield
        return
    with modal.forward(launchers.RAY_DASHBOARD_PORT) as tunnel:
        run_dir = home / launch.jobs[0].run.path
        message = f"Ray's dashboard is public at {tunnel.url}. Its token is in {layout.OUTPUT}."
        EventWriter(run_dir / layout.EVENTS).emit("warning", message=message)
        yield


def _await_commits(node: Node) -> None:
    """Modal may end the other nodes as soon as node 0 returns."""
    deadline = time.monotonic() + _OTHERS_COMMIT_S
    for rank in range(1, len(node.addresses)):
        while not node.mailbox.get(f"committed-{rank}") and time.monotonic() < deadline:
            time.sleep(POLL_S / 10)


def _remember_hashes(runs: Sequence[RunId], home: Path) -> threading.Thread:
    """It only saves a download, which is not worth holding GPUs through a rate limit."""

    def remember() -> None:
        for run in runs:
            with suppress(FileNotFoundError, SpeedrunError):
                result = codec.read(Result, home / run.path / layout.RESULT)
                ModalStore(home, SharedNotes()).remember_hashes(result.hashes)

    thread = threading.Thread(target=remember, daemon=True)
    thread.start()
    return thread


@_answering
def prepare(notes: SharedNotes, text: str) -> str:
    request, root = codec.loads(DataRequest, text, "The job"), _home() / layout.DATA
    reported_at = 0.0

    def report(task: str, done: int, total: int | None) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > POLL_S:
            reported_at = time.monotonic()
            _leave(notes, "progress", json.dumps([task, done, total]))

    try:
        dataset = sources.prepare(request.source, request.need, root, report)
    finally:
        _commit(layout.DATA)
    ModalStore(_home(), SharedNotes()).remember_hashes(dataset.hashes)
    SharedNotes().put(request.receipt_key, codec.dumps(DataReceipt(request, dataset)))
    return codec.dumps(dataset)


@_answering
def check_scripts(_: SharedNotes, text: str) -> None:
    launch = codec.loads(Launch, text, "The job")
    for job in launch.jobs:
        check = subprocess.run(
            [launchers.python_for(launch, job.run), "-P", "-m", "training_code.scripts.check"],
            input=codec.dumps(job),
            env=os.environ | {"PYTHONPATH": launchers.python_path(launchers.CODE_ROOT)},
            capture_output=True,
            text=True,
        )
        if check.returncode:
            raise SpeedrunError(
                f"{job.run.asset} cannot start, so no GPU was rented.\n{check.stderr.strip()}"
            )


@_answering
def check_gpu(notes: SharedNotes, _: str) -> None:
    command, report = [sys.executable, "-u", "-m", "training_code.gpu_check"], ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as check:
        for line in check.stdout or ():
            report += line
            _leave(notes, "progress", report)
    if check.returncode:
        raise SpeedrunError(f"The check exited with status {check.returncode}.")


def probe(ticket_id: str, name: str) -> str:
    """`name` is that of a scratch Dict and of a scratch volume."""
    return answer(SharedNotes(name), ticket_id, lambda notes: _probe(notes, PurePosixPath(name)))


def _probe(notes: SharedNotes, volume: PurePosixPath) -> str:
    """Does to a volume what a job does, and then waits to be told what to reply."""
    folder = _home() / volume
    (link := folder / "link").symlink_to(folder / "uploaded")  # as a script finds its shards
    publish(folder / "draft" / "written", link.read_text())
    link.unlink()
    shutil.rmtree(folder / "job", ignore_errors=True)  # the first container's
    (folder / "draft").rename(folder / "job")
    _commit(volume)
    notes.put("progress", "committed")
    while (reply := patient(notes.get)("reply")) is None:
        time.sleep(POLL_S)
    return reply


def _home() -> Path:
    home = Path(os.environ["SPEEDRUN_HOME"])
    os.environ.setdefault("HF_HUB_CACHE", str(home / DATA_CACHE / "hub"))  # download a model once
    os.environ.update(telemetry.OFF)
    return home


def _commit(*volumes: PurePosixPath) -> None:
    """Modal's own last commit comes after the reply, when a client may already have looked."""
    for name in volumes:
        try:
            patient(modal.Volume.from_name(str(name)).commit)()
        # The first is usually from the reload that follows. After the second, Modal's own remains.
        except (RuntimeError, UnavailableError) as error:
            print(f"Committing {name}: {error}", file=sys.stderr)
