"""What each kind of call asks Modal for. Every call gets an app of its own, and so its own code."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import modal

from modal_resources.backend import Launch
from modal_resources.cloud import container, images
from modal_resources.cloud.calls import Function
from modal_resources.cloud.faults import patient
from modal_resources.cloud.store import writable_volume
from modal_resources.hardware.choose import MAX_TIMEOUT_S, Hardware
from modal_resources.hardware.gpus import CORES_PER_GPU, GPUS, MEMORY_GIB_PER_GPU
from modal_resources.supervisor.launchers import ENVIRONMENTS
from training_code.engine import wandb_tracker
from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.jobs import ScriptJob

MOUNT = "/speedrun"
WANDB_SECRET = "wandb-secret"
HUB_SECRET = "HF_TOKEN"
GPU_CHECK_TIMEOUT_S = 1800
GPU_CHECK_SHARES = 4
"""Most of the check is compiling, which the cores do while the GPU is paid for."""
_DATA_TIMEOUT_S = 12 * 3600
_PROBE_TIMEOUT_S = 120
_OVERHEAD_S = 300
"""Allowed around the supervisor's own limits, for fetching and saving the compile cache."""


def for_launch(launch: Launch, scratch: Path) -> tuple[modal.App, Function]:
    hardware = launch.hardware
    name = (GPUS[hardware.device].exactly if launch.exact_gpu else None) or hardware.device
    return _define(
        modal.App(launch.app),
        container.train,
        images.for_launch(launch, scratch),
        gpu=f"{name}:{hardware.procs}",
        shares=hardware.procs,
        nodes=hardware.nodes,
        rdma=GPUS[hardware.device].rdma,
        timeout_s=_backstop_s(launch),
        volumes=layout.VOLUMES,
        secrets=_secrets(launch),
        env=_wandb_mode() | _paths(launch),
    )


def for_script_check(launch: Launch, scratch: Path) -> tuple[modal.App, Function]:
    """In the launch's own image, which is then built and ready."""
    return _define(
        modal.App("speedrun-script-check"),
        container.check_scripts,
        images.for_launch(launch, scratch),
        shares=1,
        timeout_s=_PROBE_TIMEOUT_S,
        env=_paths(launch),
    )


def for_data() -> tuple[modal.App, Function]:
    return _define(
        modal.App("speedrun-data"),
        container.prepare,
        images.with_layers("preparing"),
        shares=2,
        timeout_s=_DATA_TIMEOUT_S,
        volumes=[layout.DATA],
        secrets=list(existing_secrets(HUB_SECRET).values()),
    )


def for_gpu_check(hardware: Hardware) -> tuple[modal.App, Function]:
    return _define(
        modal.App("speedrun-gpu-check"),
        container.check_gpu,
        images.with_layers("training", "flash-attention-3"),
        gpu=f"{hardware.device}:{hardware.procs}",
        shares=GPU_CHECK_SHARES * hardware.procs,
        timeout_s=GPU_CHECK_TIMEOUT_S,
    )


def for_probe(volume: PurePosixPath) -> tuple[modal.App, Function]:
    return _define(
        modal.App("speedrun-doctor"),
        container.probe,
        images.with_layers(),
        shares=1,
        timeout_s=_PROBE_TIMEOUT_S,
        volumes=[volume],
    )


@patient
def existing_secrets(*names: str) -> dict[str, modal.Secret]:
    """Modal has no optional secrets: naming one that is missing would fail the whole launch."""
    found = {}
    for name in names:
        with suppress(modal.exception.NotFoundError):
            found[name] = modal.Secret.from_name(name).hydrate()
    return found


def _secrets(launch: Launch) -> list[modal.Secret]:
    """A recipe gets our two if they exist. A script gets those that it lists, and no others."""
    scripts = [job for job in launch.jobs if isinstance(job, ScriptJob)]
    listed = {
        WANDB_SECRET if variable == "WANDB_API_KEY" else variable: variable
        for script in scripts
        for variable in script.secrets
    }
    names = {*listed, *([WANDB_SECRET, HUB_SECRET] if len(scripts) < len(launch.jobs) else [])}
    names -= {WANDB_SECRET} if _wandb_mode() else set()  # which could set a mode of its own
    found = existing_secrets(*sorted(names))
    for name in sorted(names & listed.keys() - found.keys()):
        raise SpeedrunError(
            f"A script lists {listed[name]} in its secrets, and Modal has no secret {name}. "
            f"Run `modal secret create {name} {listed[name]}=...`."
        )
    return list(found.values())


def _paths(launch: Launch) -> dict[str, str]:
    paths = {ENVIRONMENTS: images.ENVIRONMENTS} if launch.own_environments else {}
    return paths | ({"CUDA_HOME": images.CUDA_HOME} if launch.environment.cuda else {})


def _wandb_mode() -> dict[str, str]:
    """The user's wish that W&B hear nothing holds on Modal too."""
    if wandb_tracker.is_disabled():
        return {"WANDB_MODE": "disabled"}
    return {"WANDB_MODE": "offline"} if wandb_tracker.is_offline() else {}


def _backstop_s(launch: Launch) -> int:
    """The supervisor stops a job in good order. Should it hang, Modal's timeout ends the bill."""
    limit_s: float = launch.timeout_s or MAX_TIMEOUT_S
    if launch.max_cost_usd is not None and launch.usd_per_s:
        limit_s = min(limit_s, launch.max_cost_usd / launch.usd_per_s)
    return min(math.ceil(limit_s) + _OVERHEAD_S, MAX_TIMEOUT_S)


def _define(
    app: modal.App,
    body: Callable[[str, str], str],
    image: modal.Image,
    *,
    shares: int,
    timeout_s: int,
    gpu: str | None = None,
    nodes: int = 1,
    rdma: bool = False,
    volumes: Iterable[PurePosixPath] = (),
    secrets: Sequence[modal.Secret] = (),
    env: Mapping[str, str] | None = None,
) -> tuple[modal.App, Function]:
    """A share is the cores and the memory that go with one GPU."""
    decorate = app.function(
        image=image,
        gpu=gpu,
        cpu=CORES_PER_GPU * shares,
        memory=MEMORY_GIB_PER_GPU * 1024 * shares,
        timeout=timeout_s,
        retries=0,  # a preempted job restarts anyway, and a bug would be paid for again
        single_use_containers=True,
        volumes={f"{MOUNT}/{name}": writable_volume(name) for name in volumes},
        secrets=secrets,
        env={"SPEEDRUN_HOME": MOUNT, **(env or {})},
    )
    return app, decorate(modal.clustered(size=nodes, rdma=rdma)(body) if nodes > 1 else body)
