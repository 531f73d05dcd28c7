"""One node of a Ray cluster that lasts for one stage.

Node 0 starts the head, submits `ray_driver` as a job and prints its log. For a script that is
itself a Ray job, it runs the command that submits that. The others join as workers. The supervisor
ends them all, so nothing here runs `ray stop`, which would also end the user's other clusters.
"""

import argparse
import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from modal_resources.supervisor.launchers import RAY_DASHBOARD_PORT, free_ports
from training_code.scripts import ray_job
from training_code.scripts.ray_job import START_S

# torchrun shares out the cores and the GPUs, and only log lines pass through the store.
_FOR_TORCHRUN = ("--num-cpus=0", "--num-gpus=0", f"--object-store-memory={100 * 2**20}")


def start_ray(rank: int, address: str, raylet_port: int, *options: str) -> subprocess.Popen[bytes]:
    agent, agent_grpc, runtime_env, metrics = free_ports(4)
    return subprocess.Popen(
        [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block"),
            f"--node-ip-address={address}",
            f"--resources={json.dumps({f'node-{rank}': 1})}",
            f"--temp-dir={Path.cwd()}",
            # The defaults are fixed ports, which two nodes on one machine cannot both have.
            f"--node-manager-port={raylet_port}",
            f"--dashboard-agent-listen-port={agent}",
            f"--dashboard-agent-grpc-port={agent_grpc}",
            f"--runtime-env-agent-port={runtime_env}",
            f"--metrics-export-port={metrics}",
            *("--min-worker-port=0", "--max-worker-port=0"),
            *("--disable-usage-stats", "--log-style=record", *options),
        ],
        stdout=subprocess.DEVNULL,  # advice on commands to type
    )


def join_on_loopback(_options: object, _is_head: bool) -> None:
    """A hook that lets `ray start` add a node, although Ray is told to allow only one.

    If it allows several, Ray swaps 127.0.0.1 for the machine's outward address. Given any other
    address, even 127.0.0.2, it listens on every interface.
    """
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.resolve_ip_for_localhost = lambda host: host


def wait_for(address: str, port: int, ray: subprocess.Popen[bytes] | None = None) -> None:
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline and (ray is None or ray.poll() is None):
        try:
            return socket.create_connection((address, port), timeout=1).close()
        except OSError:
            time.sleep(0.1)
    raise ConnectionError(f"Ray did not start on {address}:{port}.")


def await_nodes(count: int, head: subprocess.Popen[bytes]) -> None:
    from ray.util.state import list_nodes
    from ray.util.state.exception import RayStateApiException

    joined, deadline = 0, time.monotonic() + START_S
    while joined < count:
        if time.monotonic() > deadline or head.poll() is not None:
            raise ConnectionError(f"Only {joined} of {count} nodes joined the Ray cluster.")
        time.sleep(0.2)
        with suppress(RayStateApiException):
            joined = len(list_nodes(os.environ[ray_job.ADDRESS]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--address", action="append", required=True, help="of each node, in order")
    parser.add_argument("--port", type=int, required=True, help="of the head")
    parser.add_argument("--raylet-port", type=int, required=True, help="of the head's own node")
    parser.add_argument("--dashboard-host", help="to offer the dashboard to the user")
    parser.add_argument("--cores", type=int, help="for the tasks of a user's job")
    parser.add_argument("--gpus", type=int)
    parser.add_argument("command", nargs="+", help="to run on every node, or with --cores here")
    args = parser.parse_args()
    addresses = args.address
    head, own = addresses[0], addresses[args.rank]
    apart = head != "127.0.0.1"
    offer = (f"--num-cpus={args.cores}", f"--num-gpus={args.gpus}") if args.cores else _FOR_TORCHRUN

    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # they would redirect the job
        os.environ.pop(name, None)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=str(int(apart)),  # despite its name, on Linux too
        SPT_NOENV="1",  # a process that renames itself keeps its environment, and so its mark
        no_proxy=",".join(filter(None, ["127.0.0.1", *addresses, os.environ.get("no_proxy")])),
    )
    if not args.cores:
        os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    if args.rank:
        if not apart:
            os.environ["RAY_START_HOOK"] = "modal_resources.supervisor.ray_node.join_on_loopback"
        # The head's port opens much earlier, and a worker that finds no head node gives up.
        wait_for(head, args.raylet_port)
        joining = f"--address={head}:{args.port}"
        return start_ray(args.rank, own, free_ports(1)[0], joining, *offer).wait()

    spare_port, client_port = free_ports(2)
    dashboard_port = RAY_DASHBOARD_PORT if args.dashboard_host else spare_port
    started = start_ray(
        0,
        own,
        args.raylet_port,
        *offer,
        *("--head", f"--port={args.port}", f"--ray-client-server-port={client_port}"),
        f"--dashboard-host={args.dashboard_host or '127.0.0.1'}",
        f"--dashboard-port={dashboard_port}",
    )
    wait_for("127.0.0.1", dashboard_port, started)
    if args.dashboard_host:
        print(f"Ray's dashboard asks for this token: {os.environ['RAY_AUTH_TOKEN']}")
    os.environ[ray_job.ADDRESS] = f"http://127.0.0.1:{dashboard_port}"
    await_nodes(len(addresses), started)
    if args.cores:
        return subprocess.call(args.command)
    driver = [sys.executable, "-m", "modal_resources.supervisor.ray_driver", str(len(addresses))]
    return asyncio.run(ray_job.run_job(shlex.join(driver + args.command)))


if __name__ == "__main__":
    sys.exit(main())
