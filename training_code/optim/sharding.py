"""Parameters that every rank holds, and that each rank updates only a share of.

A reduce-scatter hands each rank the summed gradient of its share, and an all-gather returns the
updated weights. Together they move as many bytes as one all-reduce, while the optimizer's work
and state are divided by the number of ranks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training_code.engine.runtime import Runtime

# torch 2.13 renames both, and deprecates the names that 2.11 has.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Bank:
    """Parameters laid end to end as items of one shape, with a run of items for each rank.

    The parameters and their gradients become views of two buffers, so a collective copies nothing.
    Never set those gradients to None.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        runtime: Runtime,
        item_shape: tuple[int, ...] = (),
        *,
        sharded: bool = True,
        grad_dtype: torch.dtype | None = None,
    ) -> None:
        """Unless it is `sharded`, every rank's share is the whole, and a `JointReduce` sums it.

        Gradients add up in `grad_dtype`, and are rounded to the weights' only to be reduced.
        """
        self._rank, self._ranks = (runtime.rank, runtime.ranks) if sharded else (0, 1)
        sizes = [parameter.numel() for parameter in parameters]
        self._items = sum(sizes) // math.prod(item_shape)
        padded = -(-self._items // self._ranks) * self._ranks
        self.weights = parameters[0].new_zeros(padded, *item_shape)
        self.grads = torch.zeros_like(self.weights, dtype=grad_dtype)
        self.slots: dict[Tensor, Tensor] = {}
        """Each parameter's part of `grads`. In the weights' dtype, that is also its `.grad`."""
        alike = self.grads.dtype == self.weights.dtype
        parts = (whole.view(-1)[: sum(sizes)].split(sizes) for whole in (self.weights, self.grads))
        for parameter, weight, grad in zip(parameters, *parts, strict=True):
            parameter.data = weight.view_as(parameter).copy_(parameter.detach())
            self.slots[parameter] = grad.view_as(parameter).detach()
            parameter.grad = self.slots[parameter] if alike else None

        self.own_weights = self.weights.chunk(self._ranks)[self._rank]
        in_place = alike and runtime.ranks == 1
        self.own_grad = self.grads if in_place else torch.zeros_like(self.own_weights)
        """The share's gradient over all ranks. It adds up until the optimizer zeroes it."""
        self._reducing: tuple[Any, Tensor] | None = None
        self._gathering: Any = None

    def absorb(self, twin: "Bank") -> None:
        """Take over the gradient of a bank of the same shape, reduced or not."""
        self.grads.add_(twin.grads)
        twin.grads.zero_()
        if twin.own_grad is not twin.grads:
            self.own_grad.add_(twin.own_grad)
            twin.own_grad.zero_()

    def start_reduce(self) -> None:
        if self._ranks > 1:
            incoming, outgoing = torch.empty_like(self.own_grad), self.grads.to(self.weights.dtype)
            self._reducing = reduce_scatter(incoming, outgoing, async_op=True), incoming

    def finish_reduce(self) -> None:
        """Move what the backward passes have left on every rank into `own_grad`."""
        incoming = self.grads
        if self._reducing is not None:
            (work, incoming), self._reducing = self._reducing, None
            work.wait()  # on a GPU the stream waits, and the host does not
        if incoming is not self.own_grad:
            self.own_grad.add_(incoming)
            self.grads.zero_()

    def start_gather(self) -> None:
        if self._ranks > 1:
            self._gathering = all_gather(self.weights, self.own_weights, async_op=True)

    def finish_gather(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()
            self._gathering = None

    def join(self, share: Tensor) -> Tensor:
        """All ranks' shares of some state, without the padding. Collective."""
        if self._ranks == 1:
            return share
        whole = share.new_empty(len(self.weights), *share.shape[1:])
        all_gather(whole, share)
        return whole[: self._items]

    def take_share(self, share: Tensor, whole: Tensor) -> None:
        """Fill `share` from what `join` gave, on any number of ranks."""
        own = whole[self._rank * len(share) :][: len(share)]
        share.zero_()[: len(own)] = own


class JointReduce:
    """Sums small tensors over the ranks in one all-reduce, since each would cost as much alone."""

    def __init__(self, tensors: Sequence[Tensor], runtime: Runtime) -> None:
        self._tensors, self._work = tensors, None
        if runtime.ranks > 1:
            self._joined = torch.cat(list(tensors))
            self._work = dist.all_reduce(self._joined, async_op=True)

    def finish(self) -> None:
        """Each tensor then holds its sum."""
        if self._work is not None:
            self._work.wait()
            sums = self._joined.split([len(tensor) for tensor in self._tensors])
            torch._foreach_copy_(list(self._tensors), sums)
