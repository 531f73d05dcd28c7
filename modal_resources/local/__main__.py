"""`HOME NAME`: the detached process that holds a launch's runs and supervises its nodes.

It inherits the descriptor of the launch's lock.
"""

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
from modal_resources.local import devices
from modal_resources.local.backend import LAUNCH, POLL_S
from modal_resources.local.inbox import LocalInbox
from modal_resources.local.locks import Footprint, RunLock
from modal_resources.supervisor.accounting import Accounting
from modal_resources.supervisor.node import Node
from modal_resources.supervisor.protocol import STOPPED, supervise
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.layout import RunId


def run_nodes(asked: Launch, footprint: Footprint, held: set[RunId]) -> None:
    home, terminated = footprint.home, threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    followers: list[Future[None]] = []

    def stop_requested() -> bool:
        for follower in filter(Future.done, followers):
            follower.result()  # raises its error
        return terminated.is_set() or any(RunLock(home, run).stop_request.exists() for run in held)

    def release(run: RunId) -> None:
        held.remove(run)
        RunLock(home, run).release(footprint)

    if not (launch := wait_for_devices(asked, home, stop_requested)):
        Accounting(asked, home, release).close(STOPPED)
        return
    node = Node(addresses=("127.0.0.1",) * launch.hardware.nodes)
    inbox = LocalInbox(launch.worker, footprint, held) if launch.worker else None
    with ThreadPoolExecutor(launch.hardware.nodes) as pool:
        for rank in range(1, launch.hardware.nodes):
            followers.append(pool.submit(supervise, launch, home, replace(node, rank=rank)))
        supervise(launch, home, node, stop_requested=stop_requested, on_done=release, inbox=inbox)


def wait_for_devices(
    launch: Launch, home: Path, stop_requested: Callable[[], bool]
) -> Launch | None:
    """On the devices that it holds until this process ends. None if the job is stopped first."""
    announced = False
    while not (hardware := devices.claim(launch.hardware, home)):
        if not announced:
            what = "GPUs" if launch.hardware.on_gpu else "cores"
            message = f"Waiting for another local job to end, so as not to share {what}."
            EventWriter(home / launch.jobs[0].run.path / layout.EVENTS).emit(
                "note", message=message
            )
        if stop_requested():
            return None
        announced = True
        time.sleep(POLL_S)
    return replace(launch, hardware=hardware)


def main(home: str, name: str) -> None:
    tempfile.tempdir = str(Path.cwd())  # the footprint's folder, which goes even after a kill
    launch = codec.read(Launch, Path(LAUNCH))
    held, footprint = {job.run for job in launch.jobs}, Footprint(Path(home), name)
    try:
        run_nodes(launch, footprint, held)
    finally:
        footprint.erase()
        for run in held:
            RunLock(footprint.home, run).release(footprint)


if __name__ == "__main__":
    main(*sys.argv[1:])
