"""What this machine has to train on, found without importing torch."""

import importlib.metadata
import os
import re
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from training_code.machine import processor_name, usable_cores


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float


def usable_gpus() -> list[Card]:
    """The GPUs that torch would see, in its order. Empty if the user asked for the CPU."""
    if os.environ.get("SPEEDRUN_DEVICE") == "cpu" or not _torch_has_cuda():
        return []
    installed = _installed_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(installed.values())

    def find(entry: str) -> Card | None:
        for index, (uuid, card) in enumerate(installed.items()):
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry)):
                return card
        return None

    # CUDA ignores everything from the first entry that names no device.
    found = takewhile(bool, (find(entry.strip()) for entry in visible.split(",")))
    return [card for card in found if card]


def processor() -> str:
    """Such as `AMD EPYC 7R13 (2 cores)`."""
    cores = usable_cores()
    return f"{processor_name()} ({cores} core{'s' * (cores > 1)})"


def _torch_has_cuda() -> bool:
    try:
        return not importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return False


def _installed_gpus() -> dict[str, Card]:
    """By UUID."""
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = re.findall(r"^(GPU-\S+), (.+), (\d+)$", table, re.MULTILINE)
    return {uuid: Card(name, int(memory_mib) / 1024) for uuid, name, memory_mib in rows}
