"""`ray_driver NODES COMMAND...`: the Ray job, which runs the command as a task on each node."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import ray

from modal_resources.supervisor.protocol import LINGER_S
from modal_resources.supervisor.ray_node import START_S


def run(command: list[str]) -> Iterator[str]:
    """Yields the command's output, since Ray's own forwarding can drop a task's last lines."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            yield line.rstrip()
    if process.returncode:
        raise ChildProcessError(f"torchrun ended with status {process.returncode}.")


def relay(node: int, command: list[str], succeeded: SimpleQueue[bool]) -> None:
    task: Any = ray.remote(num_cpus=0, resources={f"node-{node}": 1}, max_retries=0)(run)
    try:
        for line in task.remote(command):
            sys.stdout.write(f"[node {node}] {ray.get(line)}\n")
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        sys.stdout.write(f"[node {node}] {type(cause).__name__}: {cause}\n")
        succeeded.put(False)
    else:
        succeeded.put(True)


def main(nodes: int, command: list[str]) -> int:
    ray.init()
    deadline = time.monotonic() + START_S
    while (joined := len(ray.nodes())) < nodes:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {joined} of {nodes} nodes joined the Ray cluster.")
        time.sleep(0.1)

    succeeded: SimpleQueue[bool] = SimpleQueue()
    relays = [
        threading.Thread(target=relay, args=(node, command, succeeded), daemon=True)
        for node in range(nodes)
    ]
    for thread in relays:
        thread.start()
    if all(succeeded.get() for _ in relays):
        return 0
    deadline = time.monotonic() + LINGER_S
    for thread in relays:
        thread.join(max(0.0, deadline - time.monotonic()))
    return 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
