"""A GPU cluster with nothing in it: meta tensors, collectives that only count, and no Triton.

Code takes its GPU path, is traced and differentiated as the compiler would, and has its shapes and
dtypes checked by PyTorch's meta kernels. Reading a value, which would stall a GPU's host, raises.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._dynamo.backends.debugging import aot_eager_decomp_partition
from torch.nn.attention import flex_attention
from torch.utils._device import _device_constructors

from training_code.engine.runtime import Runtime


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    size_bytes: int
    """Of the whole tensor, and not of one rank's share."""


@dataclass
class MetaGpu:
    runtime: Runtime
    collectives: list[Collective] = field(default_factory=list)
    graphs: list[torch.fx.GraphModule] = field(default_factory=list)
    """One for each compilation. `Runtime.compile` raises at a graph break."""

    def traffic(self):
        """The number and the bytes of each kind of collective since the last call."""
        counts, sizes = Counter(), Counter()
        for collective in self.collectives:
            counts[collective.name] += 1
            sizes[collective.name] += collective.size_bytes
        self.collectives.clear()
        return {name: (counts[name], sizes[name]) for name in counts}


class _CountingGroup(dist.ProcessGroup):
    def __init__(self, gpu):
        super().__init__(gpu.runtime.rank, gpu.runtime.ranks)
        self.gpu = gpu

    def getBackendName(self):
        return "counting"

    def allreduce(self, tensors, options=None):
        return self._count("all_reduce", *tensors)

    def broadcast(self, tensors, options=None):
        return self._count("broadcast", *tensors)

    def all_gather_single(self, whole, share, options=None):
        return self._count("all_gather", whole, share)

    def reduce_scatter_single(self, share, whole, options=None):
        return self._count("reduce_scatter", whole, share)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # torch 2.11

    def _count(self, name, whole, share=None):
        assert whole.is_meta and whole.is_contiguous(), "NCCL takes contiguous tensors on the GPU"
        if share is not None:
            assert share.is_contiguous() and share.dtype == whole.dtype
            assert share.numel() * self.size() == whole.numel()
        self.gpu.collectives.append(Collective(name, whole.dtype, whole.nbytes))
        done = torch.futures.Future()
        done.set_result(None)
        return _create_work_from_future(done)


@contextmanager
def meta_gpu(ranks, rank=0, compiled=True):
    """Rank `rank` of `ranks` GPUs with fast bf16."""
    meta = torch.device("meta")
    _device_constructors.cache_clear()  # transformers fills it while it has replaced torch.linspace
    gpu = MetaGpu(
        Runtime(device=meta, rank=rank, ranks=ranks, dtype=torch.bfloat16, compiled=compiled)
    )
    real_compile = torch.compile

    def backend(graph, inputs, **options):
        gpu.graphs.append(graph)
        return aot_eager_decomp_partition(graph, inputs)

    def compile_without_triton(function=None, **options):
        return real_compile(function, **options | {"backend": backend})

    dist.Backend.register_backend("counting", lambda *_: _CountingGroup(gpu), devices=["meta"])
    dist.init_process_group("counting", store=dist.HashStore(), rank=rank, world_size=ranks)
    try:
        with (
            mock.patch.object(torch, "compile", compile_without_triton),
            mock.patch.object(flex_attention, "_validate_device", _any_device),
        ):
            yield gpu
    finally:
        dist.destroy_process_group()


def _any_device(query, key, value):
    pass
