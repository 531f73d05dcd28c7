"""Causal attention, over a whole sequence or within each token's document and a sliding window.

Queries, keys and values are [B, heads, T, head size]. `documents` is [B, T], and never falls along
a sequence. A mask grows with T, and not with its square.
"""

from typing import TYPE_CHECKING, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.ops.cpu import functions, library
from training_code.ops.layers import rotate

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Kernel = Literal["causal SDPA", "banded SDPA", "FlexAttention", "C++"]
Mask: TypeAlias = "Tensor | BlockMask | None"

FLEX_BLOCK = 128


def choose_kernel(runtime: Runtime, window: int | None, seq_len: int, head_size: int) -> Kernel:
    if runtime.cpp_kernels:
        return "C++"
    if window is None:
        return "causal SDPA"
    # Uncompiled, FlexAttention computes every score. On a CPU it has no backward pass.
    supported = runtime.on_gpu and runtime.compiled and runtime.dtype == torch.bfloat16
    suits = seq_len % FLEX_BLOCK == 0 and head_size in (16, 32, 64, 128)
    return "FlexAttention" if supported and suits else "banded SDPA"


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None) -> Tensor:
    """`mask` comes from `window_mask`. None is plain causal attention."""
    if mask is None and all(map(library.serves, (q, k, v))):
        mask = torch.zeros(len(q), q.size(2), dtype=torch.int32)
    if isinstance(mask, Tensor) and mask.dtype == torch.int32:
        return functions.Attention.run(
            q, k, v, mask, q.size(-1) ** -0.5 if scale is None else scale
        )
    if q.is_cpu and {q.dtype, k.dtype, v.dtype} != {torch.float32}:
        # torch's bf16 backward pass takes a CPU about three times as long.
        return attend(q.float(), k.float(), v.float(), mask, scale).to(q.dtype)
    if mask is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if isinstance(mask, Tensor):
        return _attend_in_band(q, k, v, mask, scale)
    from torch.nn.attention.flex_attention import flex_attention  # takes seconds to import

    out = flex_attention(q, k, v, block_mask=mask, scale=scale)
    assert isinstance(out, Tensor)
    return out


def attend_rotated(qkv: Tensor, rope: Tensor | None, mask: Mask) -> Tensor:
    """With RoPE, of `qkv` [B, T, 3, heads, head size], which it may overwrite."""
    if rope is not None and library.serves(qkv):
        first = torch.zeros(qkv.shape[:2], dtype=torch.int32) if mask is None else mask
        return functions.RotatedAttention.run(qkv, rope, first)
    q, k, v = qkv.unbind(2)
    if rope is not None:
        q, k = rotate(q, rope), rotate(k, rope)
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)


def window_mask(kernel: Kernel, documents: Tensor, window: int) -> Mask:
    if kernel == "FlexAttention":
        return block_mask(documents, window)
    return (first_keys if kernel == "C++" else band_mask)(documents, window)


def first_keys(documents: Tensor, window: int) -> Tensor:
    """The position of the earliest key that each query sees."""
    starts = torch.searchsorted(documents, documents)
    return starts.maximum(torch.arange(documents.size(1)) - window).int()


def band_mask(documents: Tensor, window: int) -> Tensor:
    """What each block of queries may see of its own and the previous block of keys.

    A block is a window long. The shape is [B * blocks, 1, block, 2 * block].
    """
    block = min(window, documents.size(1))
    # Padding is a document of its own, so that a padded query sees itself and yields no NaN.
    queries = _blocks(documents[:, None, :, None] + 1, block)
    same = queries.flatten(0, 1) == _with_previous(queries).mT
    offsets = torch.arange(2 * block, device=documents.device)
    distance = offsets[block:, None] - offsets
    return same & (distance >= 0) & (distance <= window)


def block_mask(documents: Tensor, window: int) -> "BlockMask":
    """FlexAttention's mask, worked out from each block's first and last token alone."""
    from torch.nn.attention.flex_attention import BlockMask

    def visible(b: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j <= window) & (documents[b, i] == documents[b, j])

    first = documents[:, None, ::FLEX_BLOCK, None]
    last = documents[:, None, FLEX_BLOCK - 1 :: FLEX_BLOCK, None]
    starts = torch.arange(0, documents.size(1), FLEX_BLOCK, device=documents.device)
    gap = starts[:, None] - starts  # from a block of keys to a block of queries
    touched = (gap >= 0) & (gap - FLEX_BLOCK < window) & (first <= last.mT)
    full = (gap > 0) & (gap + FLEX_BLOCK - 1 <= window) & (last == first.mT)
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK_SIZE=FLEX_BLOCK, mask_mod=visible
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row of a table marks, and their indices first in that row."""
    marks = blocks.int()
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


def _attend_in_band(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    batch, _, tokens, _ = q.shape
    q, k, v = (_blocks(t, mask.size(2)) for t in (q, k, v))
    out = F.scaled_dot_product_attention(
        q.flatten(0, 1), _with_previous(k), _with_previous(v), attn_mask=mask, scale=scale
    )
    return torch.unflatten(out, 0, (batch, -1)).transpose(1, 2).flatten(2, 3)[:, :, :tokens]


def _blocks(x: Tensor, block: int) -> Tensor:
    """[B, heads, T, n] as [B, blocks, heads, block, n], padded with zeros."""
    padded = F.pad(x, (0, 0, 0, -x.size(2) % block))
    return torch.unflatten(padded, 2, (-1, block)).transpose(1, 2)


def _with_previous(blocks: Tensor) -> Tensor:
    """Each block after the one before it, as [B * blocks, heads, 2 * block, n]."""
    previous = torch.cat((torch.zeros_like(blocks[:, :1]), blocks[:, :-1]), dim=1)
    return torch.cat((previous, blocks), dim=3).flatten(0, 1)
