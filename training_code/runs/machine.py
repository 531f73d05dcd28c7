"""Facts about the device that a rank runs on, for the record."""

import ctypes
import functools
import math
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from training_code.errors import PassingError

if TYPE_CHECKING:
    import torch

_CUDA_TRIES = 6
BRIEF_SPIN = {"GOMP_SPINCOUNT": "10000"}
"""A waiting thread sleeps after about 0.2 ms. By default it spins for thirty times as long, and on
a busy machine keeps the thread that it waits for from the core."""


def usable_cores(root: Path = Path("/")) -> int:
    """Those that this process may run on, and that its container's quota pays for."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _cpu_quotas(root))])


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores, of its control group and those above it, in either version of cgroups."""
    if not (groups := root / "proc/self/cgroup").exists():
        return
    for controllers, group in re.findall(r"^\d+:(.*?):/(.*)", groups.read_text(), re.MULTILINE):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for path in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / path
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # "max" and -1 mean no limit
                    yield int(quota) / int(period)


def queued_s(pid: int) -> float:
    """How long a process's threads have been ready to run without a core. Only Linux tells."""
    total_ns = 0
    with suppress(OSError, IndexError):  # a thread may end in the meantime
        for thread in Path(f"/proc/{pid}/task").iterdir():
            total_ns += int((thread / "schedstat").read_text().split()[1])
    return total_ns / 1e9


def has_cores_of_its_own(device: "torch.device", ranks: int) -> bool:
    """Whether the cores decide a job's time, and its own ranks need not take turns on them."""
    return device.type == "cpu" and ranks <= usable_cores()


@functools.cache
def processor_name() -> str:
    if sys.platform == "darwin":
        query = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    found = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return " ".join(found[1].split()) if found else platform.machine()


def start_cuda() -> None:
    """On some of Modal's L4 hosts the driver starts only at a later try, and torch tries once."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # torch will say that it finds no GPU
        return

    def start() -> None:
        if status := driver.cuInit(0):
            raise PassingError(
                f"The CUDA driver does not start (error {status}). Run the same command to try "
                "again, or set SPEEDRUN_DEVICE=cpu on a machine of your own."
            )

    if driver.cuInit(0):
        from training_code.retries import wait_out  # the GPU check can do without its library

        wait_out(start, _CUDA_TRIES)


def device_name(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name()


def peak_memory_mib(device: "torch.device") -> float:
    """Allocated on a GPU, or resident in this process on a CPU."""
    if device.type == "cuda":
        import torch

        return torch.cuda.max_memory_allocated(device) / 2**20
    return peak_resident_mib()


def peak_resident_mib() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux a process inherits its parent's ru_maxrss, so that is only a fallback.
    found = re.search(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**10
