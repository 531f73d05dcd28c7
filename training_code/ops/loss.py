"""The output head and its cross-entropy, fused so that the logits never exist all at once.

A chunk of tokens goes from hidden states to logits to gradients in one reused buffer. That happens
outside autograd and outside compiled graphs: the caller passes the gradient on with `backward`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.ops import LOSS_CHUNK_TOKENS
from training_code.ops.layers import matmul, matmul_into
from training_code.ops.softmax import SoftCap, choose_softmax

_CPU_CHUNK_TOKENS = 512


class Head:
    """The three matmuls with a [vocab, width] weight. Its gradient is added into `grad`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, grad: Tensor | None = None) -> None:
        self.weight, self.dtype, self.grad = weight.detach().to(dtype), dtype, grad

    def logits(self, x: Tensor, out: Tensor) -> None:
        matmul_into(out, x, self.weight.T)

    def backward(self, x: Tensor, slopes: Tensor, row_scale: Tensor) -> Tensor:
        """The gradient of `x`, given that of the logits as `slopes * row_scale`."""
        assert self.grad is not None
        scaled = (x * row_scale).to(self.dtype)
        if self.grad.dtype == self.dtype:
            matmul_into(self.grad, slopes.T, scaled, add=True)
        else:
            self.grad.add_(slopes.T @ scaled)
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
        self._chunk_tokens = LOSS_CHUNK_TOKENS if runtime.on_gpu else _CPU_CHUNK_TOKENS
        self._buffer = torch.empty(0)

    @torch.no_grad()
    def nll(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        """Each target's negative log-likelihood, [tokens, k]."""
        nll = torch.empty_like(targets, dtype=torch.float32)
        for rows, _, logits in self._chunks(hidden, head):
            nll[rows], _, _ = self._score(logits, targets[rows])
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
        for rows, x, slopes in self._chunks(hidden, head):
            nll[rows], picked, total = self._score(slopes, targets[rows])
            pull = shares[rows] * total * (self._cap.slope(picked) if self._cap else 1)
            slopes.scatter_add_(1, targets[rows], -pull.to(slopes.dtype))
            d_hidden[rows] = head.backward(x, slopes, row_weight[rows] / total)
        return nll, d_hidden

    def _chunks(self, hidden: Tensor, head: Head) -> Iterator[tuple[slice, Tensor, Tensor]]:
        size, vocab = min(self._chunk_tokens, len(hidden)), len(head.weight)
        if self._buffer.numel() < size * vocab or self._buffer.dtype != head.dtype:
            self._buffer = hidden.new_empty(size * vocab, dtype=head.dtype)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x = hidden[rows].to(head.dtype)
            logits = self._buffer[: len(x) * vocab].view(len(x), vocab)
            head.logits(x, logits)
            yield rows, x, logits

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The targets' losses and capped logits, and the softmax's total. Overwrites `logits`."""
        picked = logits.gather(1, targets).float()
        if self._cap:
            picked = self._cap(picked)
        top, total = self._softmax(logits)
        return top - picked + total.log(), picked, total
