"""Our kernels in the place of torch's own operators, for any code that calls those.

They stand beneath autograd, so they serve a user's layer in both passes, whether it is compiled,
checkpointed or mapped. What they do not suit goes on to torch's kernel.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from training_code.ops.cpu import library
from training_code.ops.cpu.functions import by_token
from training_code.ops.emulation import CPU_ATTENTION, in_float32
from training_code.runs.machine import processor_name

F = TypeVar("F", bound=Callable[..., Any])
Kernel = Callable[..., Any]


def with_kernels(method: F) -> F:
    """For a trainer's method, which then uses the kernels if its `runtime` has them."""

    @functools.wraps(method)
    def wrapped(self: Any, *arguments: Any) -> Any:
        if wanted := self.runtime.cpp_kernels:
            replace_attention()
            # MKL, torch's own library for float32, is slow on AMD's processors.
            if self.runtime.dtype == torch.float32 and "AMD" in processor_name():
                replace_matmuls()
        with library.in_use(wanted):
            return method(self, *arguments)

    return cast(F, wrapped)


@functools.cache
def replace_matmuls() -> torch.library.Library:
    return _replace(dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out"), _matmul))


@functools.cache
def replace_attention() -> torch.library.Library:
    return _replace(dict(zip(CPU_ATTENTION, (_attention, _attention_backward), strict=True)))


def _replace(kernels: Mapping[str, Kernel]) -> torch.library.Library:
    """For as long as the result lives. Each kernel gets torch's as its first argument."""
    replaced = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            replaced.impl(
                name, functools.partial(_dispatch, kernel, stock), "CPU", with_keyset=True
            )
    return replaced


def _dispatch(ours: Kernel, stock: Kernel, keys: Any, *arguments: Any, **options: Any) -> Any:
    stock = functools.partial(stock, keys)
    if library.serves(arguments[0]) and arguments[0].numel():
        return ours(stock, *arguments, **options)
    return stock(*arguments, **options)


def _matmul(stock: Kernel, *operands: Tensor, **options: Any) -> Any:
    *bias, a, b = operands
    shape = (*a.shape[:1], *b.shape[1:])
    out = options["out"] if "out" in options else a.new_empty(shape)
    if not (
        options.keys() <= {"out"}
        and {x.dtype for x in (*operands, out)} == {torch.float32}
        and a.ndim == b.ndim == 2
        and a.size(1) == len(b) > 0
        and b.size(1) % 16 == 0 < out.numel()
        and out.shape == shape
        and out.stride(1) == 1
        and out.stride(0) >= b.size(1)
    ):
        return stock(*operands, **options)
    library.call("matmul", a, b, out.copy_(bias[0]) if bias else out, bool(bias))
    return out


def _attention(stock: Kernel, q: Tensor, k: Tensor, v: Tensor, *flags: Any, **options: Any) -> Any:
    if not (scale := _causal_scale(q, k, v, flags, options)):
        return stock(q, k, v, *flags, **options)
    out, log_totals = torch.empty_like(q), torch.empty(q.shape[:-1])
    library.call("attention", q, k, v, _first_keys(q), out, log_totals, scale)
    return out, log_totals.mT.contiguous().mT  # the strides that compiled code expects


def _attention_backward(stock: Kernel, *arguments: Any, **options: Any) -> Any:
    grad, q, k, v, _, log_totals, *flags = arguments
    if not (scale := _causal_scale(q, k, v, tuple(flags), options)):
        return in_float32(stock, *arguments, **options)  # three times as fast as in bfloat16
    saved, grads = (
        (q, k, v, _first_keys(q), log_totals.contiguous()),
        tuple(map(by_token, (q, k, v))),
    )
    grad = grad if grad.stride(-1) == 1 else grad.contiguous()
    library.call("attention_backward", *saved, grad, *grads, scale)
    return grads


def _causal_scale(
    q: Tensor, k: Tensor, v: Tensor, flags: tuple[Any, ...], options: Mapping[str, Any]
) -> float | None:
    """The scale of the scores, if this is plain causal attention. `flags` are dropout and that."""
    plain = flags == (0, True) and options.get("attn_mask") is None
    alike = all((x.shape, x.dtype, x.stride(-1)) == (q.shape, q.dtype, 1) for x in (q, k, v))
    return float(options.get("scale", q.size(-1) ** -0.5)) if plain and alike else None


def _first_keys(q: Tensor) -> Tensor:
    return torch.zeros(len(q), q.size(2), dtype=torch.int32)
