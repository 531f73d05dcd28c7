"""Small parts that several techniques share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training_code.ops.cpu import functions, library
from training_code.ops.layers import add_rows, rms_norm

GATE_CHANNELS = 12
NORM_EPS = 2.0**-23


def rms(x: Tensor) -> Tensor:
    """RMS norm with no gain: the next matrix can learn one."""
    return rms_norm(x, NORM_EPS)


def weighted_sum(*terms: tuple[Tensor, Tensor]) -> Tensor:
    """Of three tensors, each after its learned scale."""
    (u, a), (v, b), (w, c) = terms
    if library.serves(a):
        return functions.WeightedSum.run(torch.stack((u, v, w)), a, b, c)
    return u * a + v * b + w * c


def scalar(value: float) -> nn.Parameter:
    """A learned number. It stays float32, and having no axis it does not promote bfloat16."""
    return nn.Parameter(torch.tensor(value))


def uniform(rows: int, width: int, gain: float = 1.0) -> nn.Parameter:
    """A matrix that multiplies the RMS of its input by `gain`."""
    bound = gain * math.sqrt(3 / width)
    return nn.Parameter(torch.empty(rows, width).uniform_(-bound, bound))


def zeros(*shape: int) -> nn.Parameter:
    """Whatever writes to the residual stream starts at zero, so that depth costs no stability."""
    return nn.Parameter(torch.zeros(shape))


def previous(x: Tensor, first: Tensor) -> Tensor:
    """[B, T, ...] moved one token later, with `first` in the gap."""
    return torch.cat((first, x[:, :-1]), dim=1)


class Gate(nn.Module):
    """Sparse gate: a sigmoid of the first 12 channels, which lets a token choose almost free."""

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.weight = zeros(outputs, GATE_CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x[..., :GATE_CHANNELS], self.weight).sigmoid()

    def heads(self, values: Tensor, x: Tensor, gain: float = 1) -> Tensor:
        """[B, T, heads, d] values, each head's times `gain` and its own gate."""
        if library.serves(values):
            return functions.Gate.run(values.flatten(2), x, self.weight, gain).view(values.shape)
        return values * (gain * self.forward(x))[..., None]


class Table(nn.Module):
    """An embedding that starts at zero."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = zeros(rows, width)
        self.grad: Tensor | None = None
        """If set, a backward pass adds into its rows, and builds no gradient of the whole table."""

    def forward(self, rows: Tensor) -> Tensor:
        if self.grad is None:
            return F.embedding(rows, self.weight)
        found: Tensor = _Lookup.apply(self.weight, rows, self.grad)
        return found


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(rows, grad)
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, d_found: Tensor) -> tuple[None, None, None]:
        rows, grad = ctx.saved_tensors
        add_rows(grad, rows, d_found)
        return None, None, None
