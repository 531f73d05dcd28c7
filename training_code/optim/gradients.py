"""All of a model's gradients in one buffer for each dtype, summed over ranks once per update."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.ops.layers import row_norms


class Gradients:
    """A group is one collective. Give the groups in the order of the forward pass."""

    def __init__(
        self, groups: Sequence[Sequence[nn.Parameter]], runtime: Runtime, row: int
    ) -> None:
        """The norm is taken `row` values at a time, because one long sum loses digits on a CPU."""
        self._ranks = runtime.ranks
        dtypes = dict.fromkeys(parameter.dtype for group in groups for parameter in group)
        parts = ([p for p in group if p.dtype == dtype] for group in groups for dtype in dtypes)
        self._groups = [part for part in parts if part]
        self._buffers, free = [], {}
        for dtype in dtypes:
            size = sum(p.numel() for group in groups for p in group if p.dtype == dtype)
            buffer = torch.zeros(-(-size // row), row, dtype=dtype, device=runtime.device)
            self._buffers.append(buffer)
            free[dtype] = buffer.view(-1)
        self._buckets, self._slots = [], {}
        for group in self._groups:
            dtype, sizes = group[0].dtype, [parameter.numel() for parameter in group]
            bucket, free[dtype] = free[dtype].tensor_split([sum(sizes)])
            self._buckets.append(bucket)
            for parameter, slot in zip(group, bucket.split(sizes), strict=True):
                self._slots[parameter] = slot.view_as(parameter).detach()  # a view is slow to trace
        self._reductions: list[Any] = []
        self.zero()

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for parameter, slot in self._slots.items():  # a user's optimizer may have dropped it
            parameter.grad = slot

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around an update's last backward pass: a group is sent as soon as it is complete.

        They leave last first on every rank, even if a parameter takes no part on one of them.
        """
        missing = [len(group) for group in self._groups]

        def send() -> None:
            missing.pop()
            if self._ranks > 1:
                self._reductions.append(dist.all_reduce(self._buckets[len(missing)], async_op=True))

        def arrived(index: int, _: Tensor) -> None:
            missing[index] -= 1
            while missing and missing[-1] == 0:
                send()

        with ExitStack() as hooks:
            for index, group in enumerate(self._groups):
                for parameter in group:
                    hook = parameter.register_post_accumulate_grad_hook(partial(arrived, index))
                    hooks.enter_context(hook)
            yield
        while missing:
            send()

    def wait(self) -> None:
        """On a GPU the stream waits for the sums, and the host does not."""
        while self._reductions:
            self._reductions.pop().wait()

    def clip(self, max_norm: float | None) -> Tensor:
        """Returns their norm from before."""
        rows = torch.cat([row_norms(buffer) for buffer in self._buffers])
        norm = rows.square().sum().sqrt()
        if max_norm is not None:
            for buffer in self._buffers:
                buffer.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm


def add_gradients(output: Tensor, d_output: Tensor, sums: Mapping[Tensor, Tensor]) -> None:
    """A backward pass that adds each parameter's gradient to its sum, all in a few launches."""
    grads = torch.autograd.grad(output, list(sums), d_output, allow_unused=True)
    by_dtype = defaultdict(list)
    for total, grad in zip(sums.values(), grads, strict=True):
        if grad is not None:
            by_dtype[grad.dtype].append((total, grad))
    for pairs in by_dtype.values():
        torch._foreach_add_(*zip(*pairs, strict=True))


def grad_of(parameter: nn.Parameter) -> Tensor:
    assert parameter.grad is not None, "its gradient buffer comes first"
    return parameter.grad
