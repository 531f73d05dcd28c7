"""Keller Jordan's Muon: a matrix moves along its Nesterov momentum, orthogonalized.

Every rank keeps all the momentum, which is cheap and makes a checkpoint suit any number of ranks.
The costly part, orthogonalizing, runs on batches of one shape, and each rank takes a share.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.ops.layers import row_norms
from training_code.optim.gradients import grad_of
from training_code.optim.newton_schulz import (
    Coefficients,
    gram_newton_schulz,
    newton_schulz,
    symmetric_newton_schulz,
)
from training_code.optim.sharding import all_gather

_CPU_BATCH_ELEMENTS = 2**22  # more would only push the batch out of the cache
_LARGE_SIDE = 768  # from here, symmetry saves a CPU more than batching does
_MAX_GRAM_GROWTH = 3e5  # of its rounding errors, as in five of the ladder's rounds


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What the published forms of Muon differ in."""

    momentum: float
    coefficients: Coefficients
    eps: float
    """Added to the norm of the Nesterov mean."""
    decay: float = 0.0
    gain: Callable[[int, int], float]
    """Multiplies the learning rate of a matrix of that shape."""


def ladder_rule(momentum: float, iterations: int) -> Rule:
    return Rule(
        momentum=momentum,
        coefficients=((3.4445, -4.7750, 2.0315),) * iterations,
        eps=1e-7 * (1 - momentum),  # it is meant for a sum, and not a mean
        gain=lambda rows, columns: math.sqrt(max(rows, columns)),
    )


class _Matrix(NamedTuple):
    weight: Tensor
    grad: Tensor
    momentum: Tensor


class Muon:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        runtime: Runtime,
        rule: Rule,
        stacked: Mapping[str, int] | None = None,
    ) -> None:
        """`stacked` names the parameters that hold several matrices, and says how many."""
        self._runtime, self._rule = runtime, rule
        self.state: dict[str, Tensor] = {}
        by_shape = defaultdict(list)
        for name, parameter in parameters.items():
            momentum = self.state[f"momentum.{name}"] = torch.zeros_like(parameter)
            tensors = (parameter.detach(), grad_of(parameter), momentum)
            for matrix in map(_Matrix, *(t.chunk((stacked or {}).get(name, 1)) for t in tensors)):
                by_shape[matrix.weight.shape].append(matrix)

        self._batches: list[list[_Matrix]] = []
        for shape, matrices in by_shape.items():
            share = len(matrices) if runtime.on_gpu else _CPU_BATCH_ELEMENTS // shape.numel()
            size = max(share, 1) * runtime.ranks
            self._batches += [matrices[i : i + size] for i in range(0, len(matrices), size)]

    def step(self, lr: float) -> None:
        for batch in self._batches:
            weights, grads, momenta = map(list, zip(*batch, strict=True))
            # A running mean, where Muon is written with a sum: one pass, and the same direction.
            torch._foreach_lerp_(momenta, grads, 1 - self._rule.momentum)
            if self._rule.decay:
                torch._foreach_mul_(weights, 1 - lr * self._rule.decay)
            gain = self._rule.gain(*weights[0].shape)
            torch._foreach_add_(weights, self._directions(batch).unbind(), alpha=-lr * gain)

    def _directions(self, batch: Sequence[_Matrix]) -> Tensor:
        rank, ranks = self._runtime.rank, self._runtime.ranks
        share = math.ceil(len(batch) / ranks)
        nesterov = batch[0].weight.new_zeros(share, *batch[0].weight.shape)
        for slot, matrix in zip(nesterov, batch[rank * share :], strict=False):
            torch.lerp(matrix.grad, matrix.momentum, self._rule.momentum, out=slot)
        directions = orthogonalize(nesterov, self._runtime.dtype, self._rule)
        if ranks > 1:
            own, directions = directions, directions.new_empty(ranks * share, *nesterov.shape[1:])
            all_gather(directions, own)
        return directions[: len(batch)].float()


def orthogonalize(means: Tensor, dtype: torch.dtype, rule: Rule) -> Tensor:
    """Muon's directions for a batch of Nesterov means, which it overwrites."""
    norms = row_norms(means).norm(dim=1, keepdim=True)
    x = means.div_(norms + rule.eps).to(dtype)
    growth = math.prod(a**2 for a, _, _ in rule.coefficients)
    short, long = sorted(x.shape[1:])
    if x.is_cpu and dtype == torch.bfloat16 and short >= _LARGE_SIDE:
        return symmetric_newton_schulz(x, rule.coefficients)
    use_gram = dtype == torch.float32 and growth < _MAX_GRAM_GROWTH and long >= 2 * short
    return (gram_newton_schulz if use_gram else newton_schulz)(x, rule.coefficients)
