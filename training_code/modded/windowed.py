"""Sliding-window attention inside documents: three kernels for one formula.

Slot i sees slot j when both are in the same document and 0 ≤ i − j ≤ window. A token has one slot,
or two in a paired layer.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.compiler.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from training_code.engine.runtime import to_device
from training_code.ops.attention import attend, band_mask, first_keys

_UNSPLIT_TOKENS = 2304
"""FlashAttention 3 splits the keys, as for decoding, unless the longest document alone fills 80% of
an H100's 132 multiprocessors. Six heads in blocks of 128 do so from this length on."""


class Windowed(ABC):
    """Attention over one batch, whose documents it knows."""

    @abstractmethod
    def __init__(self, starts: Tensor, longest: int, device: torch.device) -> None:
        """`starts` is [B, T] on the host, true where a document or a micro-batch starts.

        No document has more than `longest` tokens.
        """

    @abstractmethod
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int, scale: float, per_token: int
    ) -> Tensor:
        """All four tensors are [B, per_token · T, heads, d]."""


class Flash(Windowed):
    """Variable-length flash attention. Each document is a sequence, so there is no mask to read."""

    def __init__(self, starts: Tensor, longest: int, device: torch.device) -> None:
        offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
        self._offsets = to_device(offsets, device)
        self._longest = max(longest, min(_UNSPLIT_TOKENS, starts.numel()))  # only an upper bound
        # The graph's only dynamic dimension. Padding it would limit the number of documents.
        torch.compiler.config.dynamic_sources = r".*\._offsets$"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int, scale: float, per_token: int
    ) -> Tensor:
        offsets, longest = per_token * self._offsets, per_token * self._longest
        # Contiguous, so that the output has the strides that the compiler expects of it.
        query, key, value = (x.flatten(0, 1).contiguous() for x in (q, k, v))
        mixed = varlen_attn(
            query, key, value, offsets, offsets, longest, longest, scale=scale,
            window_size=(window, 0),
        )  # fmt: skip
        assert isinstance(mixed, Tensor)
        return mixed.view(q.shape)


class Banded(Windowed):
    """For any device and precision. It skips the blocks that lie outside the window."""

    def __init__(self, starts: Tensor, longest: int, device: torch.device) -> None:
        self._documents = to_device(starts.cumsum(1), device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int, scale: float, per_token: int
    ) -> Tensor:
        mask = band_mask(self._documents.repeat_interleave(per_token, dim=1), window)
        q = q * (scale * math.sqrt(q.size(-1)))  # `attend` divides by the root
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


class InCpp(Banded):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int, scale: float, per_token: int
    ) -> Tensor:
        mask = first_keys(self._documents.repeat_interleave(per_token, dim=1), window)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v, mask, scale).transpose(1, 2)
