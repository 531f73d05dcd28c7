"""What the record adds to the fused loss: its soft cap, its extra targets and FP8 matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training_code.engine.runtime import Runtime, to_device
from training_code.ops.softmax import SoftCap
from training_code.recipes.modded import MICRO_BATCHES

CAP = SoftCap(limit=11.5, scale=15.0, shift=5.0)
"""Soft cap: bounded logits keep the head from growing overconfident at a high learning rate.

The record writes it as 23·σ((logit + 5)/7.5). That is this plus 11.5, which a softmax ignores.
"""

# Fixed scales need no pass to find a tensor's largest value. They are the published ones, and the
# gradient's is divided as the loss is, so FP8 rounds as it does on eight ranks.
_X_SCALE, _WEIGHT_SCALE, _GRAD_SCALE = 100 / 448, 1.6 / 448, 0.75 / 448 / MICRO_BATCHES
_CHUNK_TOKENS = 16_384
"""It divides the micro-batches of every stage, so they all share its graphs."""


def look_ahead(targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Multi-token prediction: the same logits also score the tokens after the next.

    That is more signal per token for no more matmuls. Takes [B, T] and [K], and returns each
    token's K targets and their weights, both [B·T, K]. Beyond a micro-batch's end the weight is 0.
    """
    count = len(weights)
    ahead = F.pad(targets, (0, count - 1), value=-1).unfold(1, count, 1).flatten(0, 1)
    return ahead.clamp_min(0), weights * (ahead >= 0)


class Fp8Loss:
    """The head's matmuls are the model's largest, and FP8 has twice bfloat16's peak FLOPs.

    Activations and weights take the more precise e4m3, and gradients the wider e5m2. The logits are
    read twice: for the softmax's total, and to write their gradient straight into FP8.
    """

    def __init__(self, weight: Tensor, grad: Tensor, runtime: Runtime) -> None:
        """The weight's gradient is added into `grad`."""
        self._weight, self._grad = weight.detach(), grad
        # Apart, because cuBLAS wants each one's address aligned.
        scales = (_X_SCALE, _WEIGHT_SCALE, _GRAD_SCALE)
        self._scales = [to_device(torch.tensor(scale), runtime.device) for scale in scales]
        self._to_fp8 = runtime.compile(_to_fp8)
        self._score = runtime.compile(_score)
        self._slopes = runtime.compile(_slopes)
        self.quantize()

    def quantize(self) -> None:
        """After the weight has changed. One cast then serves all of an update's matmuls."""
        self._by_rows, self._by_columns = self._to_fp8(self._weight, _WEIGHT_SCALE)

    def __call__(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """As `FusedLoss.with_gradients`."""
        d_hidden = torch.empty_like(hidden)
        chunks = (whole.split(_CHUNK_TOKENS) for whole in (hidden, targets, weights, d_hidden))
        return torch.cat(list(map(self._chunk, *chunks))), d_hidden

    def _chunk(self, x: Tensor, targets: Tensor, weights: Tensor, d_x: Tensor) -> Tensor:
        x_scale, weight_scale, grad_scale = self._scales
        x_rows, x_columns = self._to_fp8(x, _X_SCALE)
        logits = torch._scaled_mm(
            x_rows, self._by_rows.T, x_scale, weight_scale, out_dtype=x.dtype, use_fast_accum=True
        )
        nll, row_scale = self._score(logits, targets, weights)
        rows, columns = self._slopes(logits, row_scale, targets, weights)
        del logits
        torch._scaled_mm(
            rows, self._by_columns, grad_scale, weight_scale, out_dtype=x.dtype, out=d_x
        )
        self._grad += torch._scaled_mm(
            columns.T, x_columns, grad_scale, x_scale, out_dtype=torch.float32
        )
        return nll


def _score(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' losses, and each row's weight over its softmax's total."""
    total = _capped(logits).exp().sum(-1, keepdim=True)  # at most e²³ each, so it needs no maximum
    nll = total.log() - _capped(logits.gather(1, targets))
    return nll, weights.sum(-1, keepdim=True) / total


def _slopes(
    logits: Tensor, row_scale: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits' gradient, as `_to_fp8` gives it."""
    capped, words = _capped(logits), torch.arange(logits.size(1), device=logits.device)
    d_capped = row_scale * capped.exp()
    for target, weight in zip(targets.split(1, dim=1), weights.split(1, dim=1), strict=True):
        d_capped = d_capped - weight * (words == target)
    return _to_fp8(d_capped * CAP.slope(capped - CAP.limit), _GRAD_SCALE, torch.float8_e5m2)


def _capped(logits: Tensor) -> Tensor:
    """In the record's own form, since a GPU computes σ faster than tanh."""
    return 2 * CAP.limit * ((logits.float() + CAP.shift) * (2 / CAP.scale)).sigmoid()


def _to_fp8(
    x: Tensor, scale: float, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """Stored by rows and by columns, as an FP8 matmul wants its left and its right operand."""
    largest = torch.finfo(dtype).max  # beyond it, e4m3 has only NaN
    by_rows = (x.float() / scale).clamp(-largest, largest).to(dtype)
    return by_rows, by_rows.T.contiguous().T
