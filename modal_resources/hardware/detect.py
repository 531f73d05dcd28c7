"""What this machine has to train on, found without importing torch."""

import csv
import importlib.metadata
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

from training_code.runs.machine import processor_name, usable_cores

_PYPI_CUDA = 130
# From which CUDA version on a build of torch needs which driver and which compute capability.
_REQUIREMENTS = ((130, 580, 7.5), (128, 525, 7.0), (0, 525, 5.0))


@dataclass(frozen=True)
class InstalledGpu:
    uuid: str
    name: str
    memory_gib: float
    obstacle: str | None = None
    """Why this torch cannot use it."""


def visible_gpus() -> list[InstalledGpu]:
    """Those that CUDA would show. Empty if the user asked for the CPU."""
    if os.environ.get("SPEEDRUN_DEVICE") == "cpu":
        return []
    installed = _installed_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return installed

    def find(entry: str) -> InstalledGpu | None:
        for index, gpu in enumerate(installed):
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry)):
                return gpu
        return None

    # CUDA ignores everything from the first entry that names no device.
    found = takewhile(bool, (find(entry.strip()) for entry in visible.split(",")))
    return [gpu for gpu in found if gpu]


def processor() -> str:
    """Such as `AMD EPYC 7R13 (2 cores)`."""
    cores = usable_cores()
    return f"{processor_name()} ({cores} core{'s' * (cores > 1)})"


def memory_gib() -> float:
    """This machine's, or its container's if that is less."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # it says "max" where there is no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits) / 2**30


def _installed_gpus() -> list[InstalledGpu]:
    fields = "uuid,name,memory.total,driver_version"
    # Drivers before 510 refuse to be asked for a compute capability.
    rows = _query(f"{fields},compute_cap") or _query(fields)
    return [
        InstalledGpu(uuid, name, int(memory_mib) / 1024, _obstacle(*versions))
        for uuid, name, memory_mib, *versions in rows
        if memory_mib.isdecimal()
    ]


def _query(fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = (line for line in table.splitlines() if line.startswith("GPU-"))
    return list(csv.reader(rows, skipinitialspace=True))


def _obstacle(driver: str = "", capability: str = "") -> str | None:
    torch = importlib.metadata.version("torch")
    if not (build := re.fullmatch(r"[^+]*(?:\+cu(\d+))?|.*\+(?!cpu|rocm).*", torch)):
        return f"torch {torch} is not a CUDA build"
    cuda = int(build[1] or _PYPI_CUDA)
    _, least_driver, least_capability = next(row for row in _REQUIREMENTS if cuda >= row[0])
    if _number(driver) < least_driver:
        return f"its driver is {driver}, and torch {torch} needs {least_driver} or newer"
    if _number(capability) < least_capability:
        return f"its compute capability is {capability}, and torch {torch} needs {least_capability}"
    return None


def _number(version: str) -> float:
    """What nvidia-smi does not tell is no obstacle."""
    found = re.match(r"\d+(\.\d+)?", version)
    return float(found[0] if found else "inf")
