"""The GPUs that Modal rents and what they cost. Every price is an estimate."""

import functools
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from training_code.errors import SpeedrunError, unknown

# Modal's default of an eighth of a core would throttle compilation and data loading.
CORES_PER_GPU = 2
MEMORY_GIB_PER_GPU = 16


@dataclass(frozen=True)
class Gpu:
    name: str
    """As Modal spells it."""
    memory_gib: float
    peak_tflops: float
    """Dense bf16, from NVIDIA's data sheets. The T4 has no bf16, so its figure is for fp16."""
    per_node: int = 8
    """Modal rents from one to this many in a container. Zero: not at all."""
    rdma: bool = False
    """Whether Modal's clusters of it have RDMA."""
    billed_as: str | None = None
    exactly: str | None = None
    """If Modal may give a faster GPU for this name, the name that rules that out."""


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", 15, 65),
        Gpu("L4", 22, 121),
        Gpu("A10", 22, 125, per_node=4),
        Gpu("L40S", 44, 362),
        Gpu(
            "A100", 40, 312, billed_as="A100-40GB", exactly="A100-40GB"
        ),  # may run on the 80 GB model
        Gpu("A100-40GB", 40, 312),
        Gpu("A100-80GB", 80, 312),
        Gpu("RTX-PRO-6000", 95, 500),
        Gpu("H100", 79, 989, rdma=True, exactly="H100!"),  # may run on an H200
        Gpu("H100!", 79, 989, rdma=True, billed_as="H100"),  # never does
        Gpu("H200", 140, 989, rdma=True),
        Gpu("B200", 178, 2250, rdma=True),
        Gpu("B200+", 178, 2250, rdma=True, billed_as="B200", exactly="B200"),  # may run on a B300
        Gpu("B300", 268, 2250, rdma=True),
        Gpu("RTX-4090", 24, 165, per_node=0),  # the ladder's times were published on it
    )
}

# Modal's key for each price, and its dollars an hour in September 2026. Both are from
# PuxHocDL/m-gpux, m_gpux/core/pricing.py.
_PRICES = {
    "T4": ("gpu_hour_cost_t4", 0.59),
    "L4": ("gpu_hour_cost_l4", 0.80),
    "A10": ("gpu_hour_cost_a10g", 1.10),
    "L40S": ("gpu_hour_cost_l40s", 1.95),
    "A100-40GB": ("gpu_hour_cost_a100_40gb", 2.10),
    "A100-80GB": ("gpu_hour_cost_a100_80gb", 2.50),
    "RTX-PRO-6000": ("gpu_hour_cost_rtx6000", 3.03),
    "H100": ("gpu_hour_cost_h100", 3.95),
    "H200": ("gpu_hour_cost_h200", 4.54),
    "B200": ("gpu_hour_cost_b200", 6.25),
    "B300": ("gpu_hour_cost_b300", 7.10),
    "cpu_core": ("cpu_hour_cost", 0.047),
    "memory_gib": ("mem_gib_hour_cost", 0.008),
}


class Prices:
    def __init__(self, quoted: Mapping[str, float], file: str | None) -> None:
        """The user's own go before those that Modal quotes, and those before the built-in ones."""
        own = _read_prices(Path(file).expanduser()) if file else {}
        self._usd_per_hour = {n: quoted.get(key) or usd for n, (key, usd) in _PRICES.items()} | own
        basis = "Modal's current prices" if quoted else "the built-in prices"
        self.basis = f"{file} and {basis}" if own else basis

    def usd_per_s(self, gpu: str, shares: int = 1) -> float:
        """Of one GPU, with so many shares of cores and memory."""
        prices = self._usd_per_hour
        share = prices["cpu_core"] * CORES_PER_GPU + prices["memory_gib"] * MEMORY_GIB_PER_GPU
        return (prices[GPUS[gpu].billed_as or gpu] + shares * share) / 3600


@functools.cache
def identify(device_name: str) -> Gpu | None:
    """The GPU that a name stands for: Modal's, or CUDA's, such as `NVIDIA A100-SXM4-80GB`."""
    if exact := GPUS.get(device_name.upper()):
        return exact
    words = _words(device_name)
    if "LAPTOP" in words or (words & {"H100", "H200"} and words & {"PCIE", "NVL"}):
        return None  # slower GPUs that are sold under the same name
    matches = [gpu for gpu in GPUS.values() if _words(gpu.name) <= words]
    return max(matches, key=lambda gpu: len(_words(gpu.name)), default=None)


def peak_tflops(device_name: str) -> float | None:
    gpu = identify(device_name)
    return gpu.peak_tflops if gpu else None


def _words(name: str) -> set[str]:
    # Modal's A10 reports itself as AWS's variant, the A10G.
    return {"A10" if word == "A10G" else word for word in re.split(r"[\s-]+", name.upper())}


def _read_prices(path: Path) -> dict[str, float]:
    example = "Each line gives dollars an hour, such as `H100 = 4.29`."
    try:
        prices = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SpeedrunError(
            f"Cannot read the price file {path}: {error.strerror}. Create it, or name another."
        ) from None
    except ValueError as error:
        raise SpeedrunError(f"The price file {path} is not TOML: {error}. {example}") from None
    for name, price in prices.items():
        if name not in _PRICES:
            raise SpeedrunError(f"In {path}: {unknown('price', name, _PRICES)}")
        # A price of zero would switch the cost cap off.
        if type(price) not in (int, float) or not 0 < price < math.inf:
            raise SpeedrunError(
                f"In {path}: {name} must be a number above zero, not {price!r:.40}. {example}"
            )
    return prices
