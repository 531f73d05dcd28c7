"""A GPU's dtypes on any CPU, at the speed of float32."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MATMULS = ("mm", "bmm", "addmm", "baddbmm", "addmm_")


class EmulatedBfloat16(TorchDispatchMode):
    """Multiplies bfloat16 matrices as hardware does, in float32 with the result rounded.

    Some processors' own bfloat16 matmuls are a hundred times slower.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = op.overloadpacket.__name__, dict(kwargs or {})
        if name not in _MATMULS or any(x.dtype != torch.bfloat16 for x in args):
            return op(*args, **options)
        out = args[0] if name == "addmm_" else options.pop("out", None)
        result = getattr(torch, name.rstrip("_"))(*(x.float() for x in args), **options)
        return result.bfloat16() if out is None else out.copy_(result)
