"""The output head and its cross-entropy, fused so that the logits never exist all at once.

A chunk of tokens goes from hidden states to logits to gradients in one reused buffer. That happens
outside autograd and outside compiled graphs: the caller passes the gradient on with `backward`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.ops import LOSS_CHUNK_TOKENS
from training_code.ops.layers import matmul
from training_code.ops.softmax import SoftCap, choose_softmax

_CPU_CHUNK_TOKENS, _CPU_CHUNK_LOGITS = 512, 2**22
"""A chunk has the larger of the two sizes."""
_WORDS = 4096
"""Rows of the head's gradient at a time, where their product must exist before it is added."""
_MAX_UNSHIFTED_CAP = 40
"""Up to e⁴⁰, a softmax's total and the gradients that it divides stay inside float32's range."""


class Head:
    """The three matmuls with a [vocab, width] weight. Its gradient is added into `grad`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, grad: Tensor | None = None) -> None:
        self.weight, self.dtype, self.grad = weight.detach().to(dtype), dtype, grad

    def logits(self, x: Tensor, out: Tensor) -> None:
        torch.mm(x, self.weight.T, out=out)

    def backward(self, x: Tensor, slopes: Tensor, row_scale: Tensor) -> Tensor:
        """The gradient of `x`, given that of the logits as `slopes * row_scale`."""
        assert self.grad is not None
        scaled = (x * row_scale).to(self.dtype)
        if self.grad.dtype == self.dtype:
            torch.addmm(self.grad, slopes.T, scaled, out=self.grad)
        elif self.grad.is_cuda:  # cuBLAS adds into float32, and never rounds the product
            torch.addmm(self.grad, slopes.T, scaled, out_dtype=self.grad.dtype, out=self.grad)
        else:
            for grad, part in zip(self.grad.split(_WORDS), slopes.T.split(_WORDS), strict=True):
                grad.add_(part @ scaled)
        return matmul(slopes, self.weight) * row_scale


class BiasedHead(Head):
    """With a bias. The gradients of both are added into their own."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype, weight.grad)
        self._bias, self._bias_grad = bias.detach().to(dtype), bias.grad

    def logits(self, x: Tensor, out: Tensor) -> None:
        torch.addmm(self._bias, x, self.weight.T, out=out)

    def backward(self, x: Tensor, slopes: Tensor, row_scale: Tensor) -> Tensor:
        assert self._bias_grad is not None
        self._bias_grad.add_((row_scale.T.to(self.dtype) @ slopes)[0])
        return super().backward(x, slopes, row_scale)


class FusedLoss:
    """Scores `hidden` [tokens, width] against `targets` [tokens, k], in nats."""

    def __init__(self, runtime: Runtime, cap: SoftCap | None = None) -> None:
        self._cap = cap
        self._softmax = choose_softmax(runtime, cap)
        unshifted = runtime.on_gpu and cap and cap.limit <= _MAX_UNSHIFTED_CAP
        self._unshifted = runtime.compile(_unshifted_slopes) if unshifted else None
        self._on_gpu = runtime.on_gpu
        self._buffer = torch.empty(0)

    @torch.no_grad()
    def nll(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        """Each target's negative log-likelihood, [tokens, k]."""
        nll = torch.empty_like(targets, dtype=torch.float32)
        for rows, _, logits in self._chunks(hidden, head):
            nll[rows] = self._score(logits, targets[rows])[0]
        return nll

    @torch.no_grad()
    def with_gradients(
        self, hidden: Tensor, head: Head, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`nll`, and the gradient of `(nll * weights).sum()` for `hidden` and into `head.grad`."""
        nll = torch.empty_like(targets, dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        row_weight = weights.sum(-1, keepdim=True)
        shares = (weights / row_weight).nan_to_num_()  # a row may have no weight at all
        for rows, x, logits in self._chunks(hidden, head):
            nll[rows], picked, slopes, total = self._score(logits, targets[rows])
            pull = shares[rows] * total * (self._cap.slope(picked) if self._cap else 1)
            _add_at(slopes, targets[rows], -pull.to(slopes.dtype))
            d_hidden[rows] = head.backward(x, slopes, row_weight[rows] / total)
            del slopes  # before the next chunk's exist
        return nll, d_hidden

    def _chunks(self, hidden: Tensor, head: Head) -> Iterator[tuple[slice, Tensor, Tensor]]:
        vocab = len(head.weight)
        on_cpu = max(_CPU_CHUNK_TOKENS, _CPU_CHUNK_LOGITS // vocab)
        size = min(LOSS_CHUNK_TOKENS if self._on_gpu else on_cpu, len(hidden))
        if self._buffer.numel() < size * vocab or self._buffer.dtype != head.dtype:
            self._buffer = hidden.new_empty(size * vocab, dtype=head.dtype)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x = hidden[rows].to(head.dtype)
            logits = self._buffer[: len(x) * vocab].view(len(x), vocab)
            head.logits(x, logits)
            yield rows, x, logits

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The targets' losses and capped logits, the slopes and their total. Spends `logits`."""
        picked = logits.gather(1, targets).float()
        if self._cap:
            picked = self._cap(picked)
            if self._unshifted:
                slopes, total = self._unshifted(logits, self._cap)
                return total.log() - picked, picked, slopes, total
        top, total = self._softmax(logits)
        return top - picked + total.log(), picked, logits, total


def _add_at(slopes: Tensor, targets: Tensor, values: Tensor) -> None:
    if slopes.is_cpu and slopes.dtype == torch.bfloat16:  # scatter would widen all of `slopes`
        slopes.index_put_((torch.arange(len(slopes))[:, None], targets), values, accumulate=True)
    else:
        slopes.scatter_add_(1, targets, values)


def _unshifted_slopes(logits: Tensor, cap: SoftCap) -> tuple[Tensor, Tensor]:
    """A cap bounds the logits, so one pass does, with none to find the largest.

    The slopes are a new tensor, because Inductor overwrites an input by way of a copy.
    """
    capped = cap(logits.float())
    powers = capped.exp()
    return (powers * cap.slope(capped)).to(logits.dtype), powers.sum(-1, keepdim=True)
