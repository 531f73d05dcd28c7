"""The functions that layers are made of. A GPU compiles their plain forms. A CPU has kernels."""

import torch
from torch import Tensor

from training_code.ops.cpu import functions, library


def rms_norm(x: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
    if library.serves(x):
        return functions.RmsNorm.run(x, eps, dtype or x.dtype)
    # Not `F.rms_norm`: tracing a Python function of that module reads its whole source.
    return torch.rms_norm(x, x.shape[-1:], eps=eps).to(dtype or x.dtype)


def add_and_norm(
    x: Tensor, branch: Tensor, scale: float, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The residual stream with a branch added, and its norm for the next branch to read."""
    if library.serves(x) and library.serves(branch):
        x, normed = functions.AddAndNorm.apply(x, branch, scale, eps, dtype)
        return x, normed
    x = x + (branch if scale == 1 else scale * branch)
    return x, rms_norm(x, eps, dtype)


def lookup(table: Tensor, tokens: Tensor) -> Tensor:
    """A dense gradient would cost a CPU three passes over the table. No form uses atomics."""
    if library.serves(table):
        return functions.Lookup.run(table, tokens)
    return torch.embedding(table, tokens, sparse=table.is_cpu and not torch.compiler.is_compiling())


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    if library.serves(table):
        functions.add_rows(table, ids, rows)
    else:
        table.index_add_(0, ids.flatten(), rows.flatten(0, -2).to(table.dtype))


def row_norms(x: Tensor) -> Tensor:
    """[..., 1] in float32. Norms are taken row by row, since one long sum loses digits on a CPU."""
    if library.serves(x):
        library.call("row_norms", x.contiguous(), out := torch.empty(*x.shape[:-1], 1))
        return out
    norms: Tensor = x.norm(dim=-1, keepdim=True).float()
    return norms


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on [B, T, heads, head size], by cosines and sines [2, T, 1, head size / 2]."""
    if library.serves(x):
        return functions.Rotate.run(x, rope)
    (cos, sin), (a, b) = rope.unbind(), x.chunk(2, dim=-1)
    return torch.cat((a * cos + b * sin, b * cos - a * sin), dim=-1).to(x.dtype)


def relu2(x: Tensor) -> Tensor:
    """It may overwrite `x`, and the gradient that it is given."""
    return functions.Relu2.run(x) if library.serves(x) else x.relu().square()


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, in the dtype of `x`."""
    if library.serves(x) and x.dtype != weight.dtype:
        return functions.MixedMatmul.run(x, weight)
    return x @ weight.to(x.dtype)
