"""`ray_driver NODES COMMAND...`: the Ray job, which runs the command as a task on each node."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import ray

from training_code.engine import failures


def run(node: int, command: list[str]) -> Iterator[str]:
    """Yields the command's output, since Ray's own forwarding can drop a task's last lines."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        # Apart from the reading, which goes on for as long as a killed torchrun's ranks do.
        threading.Thread(target=record_failure, args=(process,)).start()
        for line in process.stdout or ():
            yield f"[node {node}] {line.rstrip()}"
    if process.returncode:
        raise ChildProcessError(f"torchrun ended with status {process.returncode} on node {node}.")


def record_failure(torchrun: subprocess.Popen[str]) -> None:
    if code := torchrun.wait():
        failures.record(failures.LAUNCHER, code)


def main(nodes: int, command: list[str]) -> int:
    ray.init()

    task: Any = ray.remote(num_cpus=0, max_retries=0)(run)
    streams = [task.options(resources={f"node-{n}": 1}).remote(n, command) for n in range(nodes)]
    status = 0
    while streams:
        ready: Any = ray.wait(streams)[0][0]
        try:
            print(ray.get(next(ready)))
        except StopIteration:
            streams.remove(ready)
        except ChildProcessError as error:  # its node's supervisor now stops the others
            print(getattr(error, "cause", error))
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
