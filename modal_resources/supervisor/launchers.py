"""The command that starts a node's ranks, and the environment that they run in."""

import os
import secrets
import shlex
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Self

import psutil

import training_code
from modal_resources.backend import Launch
from modal_resources.supervisor.node import Node
from training_code.engine import failures, job_queue
from training_code.runs import telemetry
from training_code.runs.files import slug
from training_code.runs.jobs import Job, ScriptJob
from training_code.runs.layout import RunId
from training_code.runs.machine import BRIEF_SPIN, usable_cores
from training_code.scripts.environment import inherited as for_scripts

RAY_DASHBOARD_PORT = 8265
"""On node 0, when the launch asks for the dashboard."""

CODE_ROOT = Path(training_code.__file__).parents[1]
ENVIRONMENTS = "SPEEDRUN_ENVIRONMENTS"
"""Names the folder in which an image holds a launch's `own_environments`."""
FAILURES = "failures"
"""In the scratch folder, where the processes record theirs."""
QUEUE = "queue"
"""In the scratch folder, where a warm worker's ranks find their jobs."""
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes meet. Node 0 chooses it."""

    torchrun_port: int
    ray_port: int
    raylet_port: int
    ray_token: str

    @classmethod
    def choose(cls) -> Self:
        torchrun_port, ray_port, raylet_port = free_ports(3)
        return cls(torchrun_port, ray_port, raylet_port, secrets.token_hex())


def python_for(launch: Launch, run: RunId) -> Path:
    if run.asset in launch.own_environments:
        return Path(os.environ[ENVIRONMENTS], run.asset, "bin", "python")
    return Path(sys.executable)


def command(
    launch: Launch, node: Node, rendezvous: Rendezvous, job: Job, specs: Sequence[Path]
) -> list[str]:
    """`job` is the first of those that share it."""
    hardware, python, offer = launch.hardware, python_for(launch, job.run), []
    nodes, procs, meeting = hardware.nodes, hardware.procs, node.addresses[0]
    if isinstance(job, ScriptJob) and job.ray_job:
        # One rank submits it, and Ray shares out the machines.
        cores = max(1, usable_cores() // (nodes if node.on_loopback else 1))
        offer = [f"--cores={cores}", f"--gpus={procs * hardware.on_gpu}"]
        nodes, procs, meeting = 1, 1, "127.0.0.1"
    torchrun = [
        *(str(python), "-m", "training_code.engine.torchrun"),
        f"--nnodes={nodes}",
        f"--nproc-per-node={procs}",
        f"--master-addr={meeting}",
        f"--master-port={rendezvous.torchrun_port}",
        "--log-dir=torchrun",
        *("-m", "training_code", *map(str, specs)),
    ]
    if hardware.launcher == "torchrun":
        return torchrun
    host = "0.0.0.0" if hardware.target == "modal" else "127.0.0.1"  # a tunnel cannot use loopback
    return [
        *(str(python) if offer else sys.executable, "-m", "modal_resources.supervisor.ray_node"),
        *offer,
        f"--rank={node.rank}",
        f"--port={rendezvous.ray_port}",
        f"--raylet-port={rendezvous.raylet_port}",
        *([f"--dashboard-host={host}"] if launch.ray_dashboard else []),
        *(f"--address={address}" for address in node.addresses),
        *("--", *torchrun),
    ]


def environment(
    launch: Launch, node: Node, rendezvous: Rendezvous, job: Job, cache: Path, scratch: Path
) -> dict[str, str]:
    """This process's environment, with defaults for what the user has not set."""
    hardware, script = launch.hardware, job if isinstance(job, ScriptJob) else None
    ranks_here = hardware.ranks if node.on_loopback else hardware.procs
    cache /= slug(f"{hardware.device} torch {metadata.version('torch')}")
    defaults = telemetry.OFF | {
        **BRIEF_SPIN,
        "SPEEDRUN_DEVICE": "cuda" if hardware.on_gpu else "cpu",
        "OMP_NUM_THREADS": str(max(1, usable_cores() // ranks_here)),
        _INDUCTOR_CACHE: str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
    }
    if not script:  # the record changes its sizes as it goes, which would fragment a GPU's memory
        defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if interface := _interface_of(node.addresses[node.rank]):
        # Otherwise gloo listens wherever the host's name resolves to, which peers may not reach.
        defaults["GLOO_SOCKET_IFNAME"] = interface
        if hardware.target == "local":  # NCCL prefers any other interface to loopback
            defaults["NCCL_SOCKET_IFNAME"] = interface
    required = {
        "PET_NODE_RANK": str(node.rank),  # torchrun's --node-rank, which Ray's tasks inherit too
        failures.FOLDER: str(scratch / FAILURES),
        job_queue.FOLDER: str(scratch / QUEUE),
        "PYTHONPATH": python_path(CODE_ROOT),
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([str(python_for(launch, job.run).parent), *os.get_exec_path()]),
    }
    if hardware.launcher == "ray":
        required |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": rendezvous.ray_token}
    if own_gpus := hardware.uuids[node.rank * hardware.procs :][: hardware.procs]:
        required["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)
    # A Ray job's tasks get the environment of their nodes.
    inherited = for_scripts(script.secrets) if script and script.ray_job else dict(os.environ)
    inherited.pop("LOCAL_RANK", None)
    if "PYTORCH_CUDA_ALLOC_CONF" in inherited:  # its older name
        defaults.pop("PYTORCH_ALLOC_CONF", None)
    variables = defaults | inherited | required
    variables[_INDUCTOR_CACHE] = _without_spaces(variables[_INDUCTOR_CACHE], scratch / "inductor")
    return variables


def python_path(code_root: Path) -> str:
    """Finds our packages in `code_root` first, and works from any directory."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [code_root, *(Path(folder).absolute() for folder in inherited)]
    return os.pathsep.join(dict.fromkeys(map(str, folders)))


def free_ports(count: int) -> tuple[int, ...]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in sockets:
            probe.bind(("127.0.0.1", 0))
        return tuple(probe.getsockname()[1] for probe in sockets)


def _without_spaces(folder: str, link: Path) -> str:
    """Inductor puts its cache's path on the compiler's command line unquoted."""
    if shlex.quote(folder) == folder:
        return folder
    Path(folder).mkdir(parents=True, exist_ok=True)
    link.symlink_to(Path(folder).absolute())
    return str(link)


def _interface_of(address: str) -> str | None:
    for name, bound in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in bound):
            return name
    return None
