"""A GPU's dtypes on any CPU, at the speed of float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

CPU_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
_MATMULS = ("mm", "bmm", "addmm", "baddbmm")


class EmulatedBfloat16(TorchDispatchMode):
    """Multiplies bfloat16 matrices as hardware does, in float32 with the result rounded.

    Some processors' own bfloat16 matmuls are a hundred times slower.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = op.overloadpacket.__name__, dict(kwargs or {})
        if name in CPU_ATTENTION:
            return in_float32(op, *args, **options)
        if name not in _MATMULS or any(x.dtype != torch.bfloat16 for x in args):
            return op(*args, **options)
        out = options.pop("out", None)
        result = getattr(torch, name)(*(x.float() for x in args), **options)
        return result.bfloat16() if out is None else out.copy_(result)


def in_float32(attention: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Either pass of `CPU_ATTENTION`. Its log-sum-exp, which has three axes, is never rounded."""
    dtype = arguments[0].dtype
    results = attention(*map(_widened, arguments), **{k: _widened(v) for k, v in options.items()})
    return tuple(x.to(dtype) if x.ndim == 4 else x for x in results)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
