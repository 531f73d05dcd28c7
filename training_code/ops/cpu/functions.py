"""The kernels that have a gradient, as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from training_code.ops.cpu.library import call


class _Function(Function):
    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        result: Tensor = cls.apply(*arguments)
        return result


def _rows(x: Tensor) -> Tensor:
    """Kernels take any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


class RmsNorm(_Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        x, ctx.eps = _rows(x), float(eps)
        ctx.save_for_backward(x)
        call("rms_norm", x, out := x.new_empty(x.shape, dtype=dtype), ctx.eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        call("rms_norm_backward", x, _rows(grad), out := x.new_empty(x.shape), ctx.eps)
        return out, None, None


class AddAndNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, scale: float, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        total, normed = x.new_empty(x.shape), x.new_empty(x.shape, dtype=dtype)
        ctx.numbers, ctx.branch_dtype = (float(scale), float(eps)), branch.dtype
        call("add_and_norm", _rows(x), _rows(branch.expand_as(x)), total, normed, *ctx.numbers)
        ctx.save_for_backward(total)
        return total, normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (total,) = ctx.saved_tensors
        d_x, d_branch = torch.empty_like(total), torch.empty_like(total, dtype=ctx.branch_dtype)
        call("add_and_norm_backward", total, *map(_rows, grads), d_x, d_branch, *ctx.numbers)
        return d_x, d_branch, None, None, None


class Lookup(_Function):
    """It adds straight into the rows of `table.grad` that were used."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> Tensor:
        ctx.table, ctx.tokens = table, tokens
        return torch.embedding(table, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        add_rows(ctx.table.grad, ctx.tokens, grad)
        return None, None


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    call("add_rows", table, ids.long().contiguous().view(-1), _rows(rows.flatten(0, -2)))


class Rotate(_Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rope: Tensor) -> Tensor:
        ctx.tables = rope[:, None].expand(2, *x.shape[:-1], -1).unbind()
        call("rotate", _rows(x), *ctx.tables, out := x.new_empty(x.shape), 1.0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        call("rotate", _rows(grad), *ctx.tables, out := grad.new_empty(grad.shape), -1.0)
        return out, None


class Relu2(_Function):
    """In place, both ways. It lies between two matmuls, which never read their own results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        call("relu2", x := _rows(x).detach(), x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        call("relu2_backward", *ctx.saved_tensors, grad := _rows(grad), grad)
        return grad


class Attention(_Function):
    """`first` is [B, T] in int32: the earliest key that each query sees."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float) -> Tensor:
        q, k, v, ctx.scale = _rows(q), _rows(k), _rows(v), float(scale)
        out, log_totals = by_token(v), q.new_empty(q.shape[:-1], dtype=torch.float32)
        call("attention", q, k, v, first, out, log_totals, ctx.scale)
        ctx.save_for_backward(q, k, v, first, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = [by_token(x) for x in saved[:3]]
        call("attention_backward", *saved, _rows(grad), *grads, ctx.scale)
        return *grads, None, None


class RotatedAttention(_Function):
    """Of `qkv` [B, T, 3, heads, head size], whose queries and keys it rotates in place."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rope: Tensor, first: Tensor) -> Tensor:
        qk = _queries_and_keys(qkv)
        ctx.tables = rope[:, None].expand(2, *qk.shape[:-1], -1).unbind()
        call("rotate", qk, *ctx.tables, qk, 1.0)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return Attention.forward(ctx, q, k, v, first, qkv.size(-1) ** -0.5)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        batch, heads, tokens, size = grad.shape
        d_qkv = grad.new_empty(batch, tokens, 3, heads, size)
        grads = d_qkv.permute(2, 0, 3, 1, 4)
        call("attention_backward", *ctx.saved_tensors, _rows(grad), *grads, ctx.scale)
        call("rotate", d_qk := _queries_and_keys(d_qkv), *ctx.tables, d_qk, -1.0)
        return d_qkv, None, None


def _queries_and_keys(qkv: Tensor) -> Tensor:
    return qkv[:, :, :2].view(*qkv.shape[:2], -1, qkv.size(-1))


def by_token(like: Tensor) -> Tensor:
    """[B, heads, T, head size], stored as the matmuls around attention read it."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype)


class MixedMatmul(_Function):
    """Of bfloat16 and a float32 weight, whose rounded copy is not kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        d_x, x, grad = grad @ weight.to(x.dtype).T, x.flatten(0, -2), grad.flatten(0, -2)
        # torch copies a transposed left side, so the narrower one goes there.
        return d_x, x.T @ grad if x.size(1) <= grad.size(1) else (grad.T @ x).T


class WeightedSum(_Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *terms: Tensor) -> Tensor:
        terms = tuple(map(_rows, terms))
        call("weighted_sum", weights, *terms, out := terms[0].new_empty(terms[0].shape))
        ctx.save_for_backward(weights, *terms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        (weights, *terms), grad = ctx.saved_tensors, _rows(grad)
        by_row = weights.new_empty(len(terms), *grad.shape[:-1], 1)
        grads = [grad.new_empty(grad.shape) for _ in terms]
        for term, *outputs, weight in zip(terms, grads, by_row, weights.tolist(), strict=True):
            call("weighted_sum_backward", term, grad, *outputs, weight)
        return by_row.flatten(1).sum(1), *grads


class Gate(_Function):
    """`values` and `x` are both [B, T, width]."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, x: Tensor, weight: Tensor, gain: float) -> Tensor:
        inputs, ctx.gain = (_rows(values), _rows(x), weight.float()), float(gain)
        call("gate", *inputs, out := values.new_empty(values.shape), ctx.gain)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, x, weight = ctx.saved_tensors
        d_values, d_x = values.new_empty(x.shape), x.new_empty(x.shape)
        each_token = weight.new_empty(*x.shape[:-1], weight.numel())
        call("gate_backward", values, x, weight, _rows(grad), d_values, d_x, each_token, ctx.gain)
        return d_values, d_x, each_token.sum((0, 1)).view_as(weight), None


class NormAndTurn(_Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        inputs, ctx.eps = (_rows(x), cos.float(), sin.float()), eps
        call("norm_and_turn", *inputs, out := x.new_empty(x.shape), eps)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out = grad.new_empty(grad.shape)
        call("norm_and_turn_backward", *ctx.saved_tensors, _rows(grad), out, ctx.eps)
        return out, None, None, None
