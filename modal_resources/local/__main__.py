"""`HOME NAME LOCK...`: the detached process that holds a launch's runs and supervises its nodes.

It inherits a locked file descriptor for each job.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from modal_resources.backend import Launch
from modal_resources.local import locks
from modal_resources.local.backend import LAUNCH, POLL_S
from modal_resources.local.inbox import LocalInbox
from modal_resources.local.locks import Footprint, RunLock
from modal_resources.supervisor import Node, supervise
from modal_resources.supervisor.accounting import Accounting
from modal_resources.supervisor.protocol import STOPPED
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.layout import RunId


def run_nodes(launch: Launch, footprint: Footprint, held: dict[RunId, int]) -> None:
    home, terminated = footprint.home, threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    followers: list[Future[None]] = []

    def stop_requested() -> bool:
        for follower in filter(Future.done, followers):
            follower.result()  # raises its error
        return terminated.is_set() or any(RunLock(home, run).stop_request.exists() for run in held)

    def release(run: RunId) -> None:
        locks.release(held.pop(run))

    if not wait_for_cores(launch, home, stop_requested):
        Accounting(launch, home, release).close(STOPPED)
        return
    node = Node(addresses=("127.0.0.1",) * launch.hardware.nodes)
    inbox = LocalInbox(launch.worker, footprint, held) if launch.worker else None
    with ThreadPoolExecutor(launch.hardware.nodes) as pool:
        for rank in range(1, launch.hardware.nodes):
            followers.append(pool.submit(supervise, launch, home, replace(node, rank=rank)))
        supervise(launch, home, node, stop_requested=stop_requested, on_done=release, inbox=inbox)


def wait_for_cores(launch: Launch, home: Path, stop_requested: Callable[[], bool]) -> bool:
    """Hold the machine from now until this process ends. False if the job is stopped first."""
    cores = os.open(home / locks.FOLDER / "cores.lock", os.O_CREAT | os.O_RDWR, 0o666)
    if locks.try_lock(cores):
        return True
    events = EventWriter(home / launch.jobs[0].run.path / layout.EVENTS)
    events.emit("note", message="Waiting for another local job to end, so as not to share cores.")
    while not locks.try_lock(cores):
        if stop_requested():
            return False
        time.sleep(POLL_S)
    return True


def main(home: str, name: str, *descriptors: str) -> None:
    tempfile.tempdir = str(Path.cwd())  # the footprint's folder, which goes even after a kill
    launch = codec.read(Launch, Path(LAUNCH))
    held = {job.run: int(lock) for job, lock in zip(launch.jobs, descriptors, strict=True)}
    footprint = Footprint(Path(home), name)
    try:
        run_nodes(launch, footprint, held)
    finally:
        footprint.erase()
        for descriptor in held.values():
            os.ftruncate(descriptor, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
