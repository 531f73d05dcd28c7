"""The machines that a job asks for."""

import importlib.util
import os
import re
from dataclasses import dataclass, replace
from typing import Literal

from modal_resources.hardware import detect
from modal_resources.hardware.gpus import GPUS, Gpu, identify
from training_code.errors import SpeedrunError, unknown

Target = Literal["local", "modal"]
Launcher = Literal["torchrun", "ray"]

MAX_NODES = 32
MAX_PROCS = 32
MAX_TIMEOUT_S = 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Hardware:
    target: Target
    device: str
    """A GPU's type, or the processor's name and cores."""
    memory_gib: float | None = None
    """Of one GPU. None on CPUs."""
    procs: int = 1
    """Ranks on each node."""
    nodes: int = 1
    launcher: Launcher = "torchrun"
    uuids: tuple[str, ...] = ()
    """The UUIDs of the GPUs of this machine that it uses."""
    spare_uuids: tuple[str, ...] = ()
    """Others of the same type, which will do as well if those are busy."""

    @property
    def ranks(self) -> int:
        return self.procs * self.nodes

    @property
    def on_gpu(self) -> bool:
        return self.memory_gib is not None

    def __str__(self) -> str:
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        if self.on_gpu:
            return f"{self.ranks} x {self.device}{nodes}"
        return f"{self.device}, {self.ranks} rank{'s' * (self.ranks > 1)}{nodes}"


def parse_gpu(text: str, procs: int | None = None) -> tuple[Gpu, int | None]:
    """`H100:8` as a type and a count, which `procs` may give instead."""
    name, colon, count = text.strip().partition(":")
    if name.upper() not in GPUS:
        raise unknown("GPU", name, (gpu.name for gpu in GPUS.values() if gpu.per_node))
    if colon and not re.fullmatch(r"[1-9][0-9]{0,3}", count):
        raise SpeedrunError(f"--gpu takes a type and a count, such as {name}:2, not {text!r}.")
    if colon and procs and int(count) != procs:
        raise SpeedrunError(
            f"--gpu {text} and --procs {procs} disagree: each GPU runs one rank. Leave out --procs."
        )
    return GPUS[name.upper()], int(count) if colon else procs


def on_modal(gpu: Gpu, count: int, nodes: int = 1, launcher: Launcher = "torchrun") -> Hardware:
    """Checked here, because Modal's client would accept anything."""
    whole_node = f"--gpu {gpu.name}:{gpu.per_node}"
    if not gpu.per_node:
        raise SpeedrunError(f"Modal does not rent the {gpu.name}. Choose another, such as L40S.")
    if count > gpu.per_node:
        raise SpeedrunError(
            f"A node has 1 to {gpu.per_node} {gpu.name} GPUs, not {count}. "
            f"Use {whole_node}, and --nodes for more."
        )
    if nodes > 1 and count != gpu.per_node:
        raise SpeedrunError(
            f"A cluster must use whole nodes, and {gpu.name}:{count} is part of one. "
            f"Use {whole_node}, or leave out --nodes."
        )
    cluster = Hardware(target="modal", device=gpu.name, nodes=nodes, launcher=launcher)
    return replace(cluster, memory_gib=gpu.memory_gib, procs=count)


def on_this_machine(
    wanted: Gpu | None, procs: int | None, nodes: int, launcher: Launcher, default_cpu_ranks: int
) -> tuple[list[Hardware], list[str]]:
    """Every GPU, then fewer, then the CPU unless a GPU was asked for; and why any is left out."""
    if launcher == "ray" and not importlib.util.find_spec("ray"):
        raise SpeedrunError("--launcher ray needs Ray. Run: pip install 'ray[default]'")
    visible = detect.visible_gpus()
    gpus = [gpu for gpu in visible if not gpu.obstacle and wanted in (None, identify(gpu.name))]
    reasons = [f"Not on the {gpu.name}: {gpu.obstacle}." for gpu in visible if gpu.obstacle]
    if gpus and (ranks := (procs or 1) * nodes) > len(gpus):
        reasons.append(f"{ranks} ranks need a GPU each, and this machine has {len(gpus)}.")
        gpus = []
    must_be_gpu = wanted or os.environ.get("SPEEDRUN_DEVICE") == "cuda"
    if must_be_gpu and not gpus:
        asker = f"--gpu {wanted.name}" if wanted else "SPEEDRUN_DEVICE=cuda"
        names = ", ".join(dict.fromkeys(gpu.name for gpu in visible)) or "no GPU"
        raise SpeedrunError(
            f"{' '.join(reasons) or f'This machine has {names}.'} "
            f"Add --target modal to rent one, or leave out {asker}."
        )

    cpu = Hardware(target="local", device=detect.processor(), nodes=nodes, launcher=launcher)
    choices, roomiest = [], sorted(gpus, key=lambda gpu: -gpu.memory_gib)
    for count in [procs] if gpus and procs else range(len(gpus) // nodes, 0, -1):
        chosen = [gpu for gpu in gpus if gpu in roomiest[: count * nodes]]
        device = " and ".join(dict.fromkeys(gpu.name for gpu in chosen))
        memory_gib, uuids = min(gpu.memory_gib for gpu in chosen), tuple(g.uuid for g in chosen)
        spares = tuple(gpu.uuid for gpu in gpus if gpu.name == device and gpu not in chosen)
        on_gpus = replace(cpu, device=device, memory_gib=memory_gib, procs=count)
        choices.append(replace(on_gpus, uuids=uuids, spare_uuids=spares))
    if not must_be_gpu:
        choices.append(replace(cpu, procs=procs or max(1, default_cpu_ranks // nodes)))
    return choices, list(dict.fromkeys(reasons))
