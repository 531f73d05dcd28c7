"""The loss's only pass over the logits, which turns them into their own gradient in place.

With c the capped logits of a row, it leaves the slopes exp(c - top)·dc/dlogit, where top is the
row's largest c. It returns top and total = Σ exp(c - top), each [rows, 1]. Dividing by the total
is left to the caller, who can do it on the far smaller operands of the matmuls that follow.
"""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.ops.cpu import library

_CACHED_ELEMENTS = 2**18

Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class SoftCap:
    """limit·f((logit + shift)/scale), where f is tanh, or u/√(1 + u²) if it is `algebraic`."""

    limit: float
    scale: float
    shift: float = 0.0
    algebraic: bool = False

    def __call__(self, logits: Tensor) -> Tensor:
        u = (logits + self.shift) / self.scale
        return self.limit * (u * (1 + u.square()).rsqrt() if self.algebraic else u.tanh())

    def slope(self, capped: Tensor) -> Tensor:
        """The derivative, from the cap's own result."""
        slope = (self.limit - capped.square() / self.limit) / self.scale
        if self.algebraic:
            return slope * (1 - (capped / self.limit).square()).clamp_min(0).sqrt()
        return slope


def choose_softmax(runtime: Runtime, cap: SoftCap | None) -> Softmax:
    if runtime.on_gpu:
        return functools.partial(runtime.compile(softmax_slopes_), cap=cap)
    if runtime.cpp_kernels:
        return functools.partial(_in_cpp, cap=cap)
    return functools.partial(_in_slices, cap=cap)


def softmax_slopes_(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    """Compiled on a GPU. It works in place where it can, for a CPU without a compiler."""
    values = logits.float()
    top = values.amax(-1, keepdim=True)
    if cap and cap.algebraic:
        root = (values.add_(cap.shift).div_(cap.scale).square() + 1).rsqrt_()
        values, top = values.mul_(root).mul_(cap.limit), cap(top)
    elif cap:
        tanh = values.add_(cap.shift).div_(cap.scale).tanh_()
        values, top = cap.limit * tanh, cap(top)
    total = values.sub_(top).exp_().sum(-1, keepdim=True)
    if cap:
        sloped = values * root**3 if cap.algebraic else torch.ops.aten.tanh_backward(values, tanh)
        values = sloped.mul_(cap.limit / cap.scale)
    logits.copy_(values)
    return top, total


def _in_slices(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    """A few rows at a time, so that uncompiled temporaries stay in the processor's cache."""
    rows = max(_CACHED_ELEMENTS // logits.size(1), 1)
    tops, totals = zip(*(softmax_slopes_(part, cap) for part in logits.split(rows)), strict=True)
    return torch.cat(tops), torch.cat(totals)


def _in_cpp(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    *numbers, algebraic = astuple(cap or SoftCap(0, 1))
    top, total = torch.empty(len(logits), 1), torch.empty(len(logits), 1)
    library.call("softmax_slopes", logits, top, total, *map(float, numbers), algebraic)
    return top, total
