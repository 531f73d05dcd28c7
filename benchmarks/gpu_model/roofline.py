"""A kernel takes as long as its bytes or its FLOPs, whichever is longer, and a launch.

The rates are what well-tuned kernels reach on an H100. Communication takes no time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_model import null_gpu

BYTES_PER_S = 2.7e12
BF16_FLOPS_PER_S, FP8_FLOPS_PER_S, ATTENTION_FLOPS_PER_S = 650e12, 1200e12, 300e12
LAUNCH_S = 2e-6

_MATMULS = {  # where each one's left operand stands among its tensors, and its rate
    **dict.fromkeys(("mm", "bmm", "relu2_matmul"), (0, BF16_FLOPS_PER_S)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), (1, BF16_FLOPS_PER_S)),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), (0, FP8_FLOPS_PER_S)),
}
_DOCUMENT_REACH = 450  # tokens: beyond it, a wider window mostly meets the start of a document
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    bytes: float = 0
    flops: float = 0
    seconds: float = 0

    @classmethod
    def of(cls, launches: int, size: float, flops: float = 0, rate: float = 1) -> "Cost":
        return cls(
            launches, size, flops, max(size / BYTES_PER_S, flops / rate) + launches * LAUNCH_S
        )

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + vars(other)[name] for name, mine in vars(self).items()))


@contextmanager
def charging() -> Iterator[dict[str, Cost]]:
    """The cost of each kernel that runs inside, by name.

    Inductor counts the bytes of its own kernels, if `benchmark_kernel` was set as it compiled them.
    """
    costs: dict[str, Cost] = defaultdict(Cost)
    run = CachingAutotuner.run

    def run_and_charge(kernel: CachingAutotuner, *args: Any, **options: Any) -> Any:
        gigabytes = kernel.inductor_meta.get("kernel_num_gb")
        size = 1e9 * gigabytes if gigabytes else _bytes(_on_gpu(args))
        costs[kernel.inductor_meta["kernel_name"]] += Cost.of(1, size)
        return run(kernel, *args, **options)

    with mock.patch.object(CachingAutotuner, "run", run_and_charge), _Operators(costs):
        yield costs


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, costs: dict[str, Cost]) -> None:
        super().__init__()
        self._costs = costs

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, before = dict(kwargs or {}), null_gpu.counts()
        result = op(*args, **options)
        if launches := null_gpu.counts().since(before).launches:
            options.pop("out", None)
            name = op.__name__.partition(".")[0]
            if op.namespace == "c10d":  # the fake group copies where NCCL would communicate
                self._costs[name] += Cost(launches)
            else:
                self._costs[name] += _cost(name, launches, (*args, *options.values()), result)
        return result


def _cost(name: str, launches: int, args: tuple[Any, ...], result: Any) -> Cost:
    inputs, outputs = _on_gpu(args), _on_gpu(result)
    size = _bytes(inputs + outputs)
    if name in _MATMULS:
        left, rate = _MATMULS[name]
        return Cost.of(launches, size, 2 * inputs[left].numel() * outputs[0].size(-1), rate)
    if "varlen" in name or "scaled_dot" in name:
        flops = 4 * inputs[0].numel() * _mean_keys(name, args) * (2.5 if "backward" in name else 1)
        return Cost.of(launches, size, flops, ATTENTION_FLOPS_PER_S)

    if name in ("embedding", "gather", "index", "index_select"):
        size = 2 * _bytes(outputs)
    elif name.startswith("scatter"):
        size = _SECTOR_BYTES * inputs[1].numel()
    elif name in ("zero_", "fill_", "copy_"):  # these do not read what they overwrite
        size -= _bytes(inputs[:1])
    elif name.endswith("_like") or name.startswith("new_"):
        size = _bytes(outputs)
    elif name.startswith(("_foreach", "_fused_adam")) and name.endswith("_"):
        size += _bytes(_on_gpu(args[0]))  # written, though not returned
    return Cost.of(launches, size)


def _mean_keys(name: str, args: tuple[Any, ...]) -> float:
    """How many keys a query meets. In a window, half a block of them is computed and masked."""
    if "scaled_dot" in name:
        return float(args[0].size(2) / 2)
    window, _ = next(arg for arg in args if isinstance(arg, list))
    slots_per_token = 6 / args[0].size(1)  # the record has six heads, or three pairs
    return float(64 + 0.8 * min(window, _DOCUMENT_REACH * slots_per_token))


def _on_gpu(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.is_cuda]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A broadcast tensor is read once."""
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)
