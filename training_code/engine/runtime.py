"""The process that a trainer runs in: its rank, its device, and what that device is fast at."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import torch
import torch.compiler.config
import torch.distributed as dist

from training_code.ops.cpu import library
from training_code.recipes.base import Recipe

F = TypeVar("F", bound=Callable[..., Any])

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MAX_GRAPHS = 10_000
_GPU_NEEDS = "Triton, a C compiler and an intact cache (`speedrun prune` clears that)"
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    dtype: torch.dtype = torch.float32
    """Of the large matmuls."""
    compiled: bool = False
    """By torch.compile on a GPU, and with the kernels of `ops/cpu` on a CPU."""
    fallbacks: tuple[str, ...] = ()
    """Each fast piece that this machine cannot use, why, and what runs in its place."""

    @classmethod
    def detect(cls, recipe: Recipe, device: torch.device) -> Self:
        """The fastest set-up that the recipe allows and every rank has. Collective."""
        if device.type == "cpu":
            _keep_freed_memory()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        fallbacks = []

        bfloat16 = recipe.precision == "bfloat16"
        if recipe.precision == "auto":
            bfloat16 = _on_all_ranks(has_fast_bfloat16(device), device)
            if not bfloat16:
                fallbacks.append("This hardware has no fast bf16, so matmuls run in float32.")

        compiled = False
        if recipe.compile or (recipe.compile is None and device.type == "cpu"):
            obstacle = _obstacle(device)
            compiled = _on_all_ranks(obstacle is None, device)
            if not compiled:
                needs = "a C++ compiler" if device.type == "cpu" else _GPU_NEEDS
                fallbacks.append(
                    f"Compiling does not work here ({obstacle or 'on another rank'}), so the same "
                    f"maths runs uncompiled, and slower. It needs {needs}."
                )

        return cls(
            device=device,
            rank=rank,
            ranks=ranks,
            dtype=torch.bfloat16 if bfloat16 else torch.float32,
            compiled=compiled,
            fallbacks=tuple(fallbacks),
        )

    @property
    def on_gpu(self) -> bool:
        """Also true of the meta device, which lets a machine without a GPU follow a GPU's path."""
        return self.device.type != "cpu"

    @property
    def cpp_kernels(self) -> bool:
        return self.compiled and not self.on_gpu

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place. Collective."""
        if self.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def synchronize(self) -> None:
        """Wait for the kernels that a GPU has queued."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def compile(self, function: F) -> F:
        """`function` as one graph, or unchanged unless this is a GPU that compiles."""
        compiles = self.compiled and self.on_gpu
        return compile_for_fixed_shapes(function, fullgraph=True) if compiles else function


def compile_for_fixed_shapes(function: F, **options: Any) -> F:
    """Graphs belong to the function's code, so a second trainer finds those of the first.

    Python numbers become constants of a graph: pass any that change as tensors.
    """
    # A sweep trains many shapes in one process, each with graphs of its own for the same code.
    config = torch.compiler.config
    config.recompile_limit = config.accumulated_recompile_limit = _MAX_GRAPHS
    return cast(F, torch.compile(function, dynamic=False, **options))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without making it wait for the GPU, which takes pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Read from the hardware's features and never timed, so that a resumed run decides alike."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions torch emulates bf16, up to a hundred times slower than float32.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for `device`, found by trying."""
    try:
        if device.type == "cpu":
            library.load()
        else:
            _compile_something(device)
    except Exception as error:  # a missing compiler, header or library each has its own type
        return str(error).strip().partition("\n")[0][:200]
    return None


def _compile_something(device: torch.device) -> None:
    """If that fails, the caches may be damaged, and this process goes on with spare ones.

    Other ranks and jobs are reading the caches, so nothing is deleted. They find the same spares.
    """
    zeros = torch.zeros(64, device=device)
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(zeros)
    except Exception:
        for variable in os.environ.keys() & _CACHES:
            os.environ[variable] += "/spare"
        # Another kernel, since the compiler remembers where the first one's files were.
        torch.compile(lambda x: x + 2, fullgraph=True)(zeros)


def _on_all_ranks(holds: bool, device: torch.device) -> bool:
    if not dist.is_initialized():
        return holds
    everywhere = torch.tensor(int(holds), device=device)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return bool(everywhere)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every update would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
