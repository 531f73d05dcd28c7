"""The ReLU² MLP, whose activation a Hopper GPU computes inside the matmuls.

Apart, ReLU² and its derivative each take a pass over the widest tensors of a layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.ops import preflight
from training_code.ops.layers import matmul, relu2

Mlp = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of `x` [..., width], and `up` and `down`, both [neurons, width]."""


def plain_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return matmul(relu2(matmul(x, up.T)), down)


def fused_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    out: Tensor = _Fused.apply(x.flatten(0, -2), up, down)
    return out.view(x.shape)


def choose_mlp(runtime: Runtime, width: int) -> tuple[bool, dict[str, str]]:
    """Whether to train with `fused_mlp`, and a line for `choices` if it was tried."""
    # The tiles fill a Hopper's shared memory, and its copy engine wants rows of whole 16 bytes.
    suits = preflight.capability(runtime.device) == preflight.HOPPER and width % 8 == 0
    if not (suits and runtime.compiled and runtime.dtype == torch.bfloat16):
        return False, {}
    if fault := preflight.fault(partial(check_fused, width, runtime.device)):
        return False, {"MLP": f"plain (the Triton kernel failed: {fault})"}
    return True, {"MLP": "fused in Triton"}


@torch.enable_grad()
def check_fused(width: int, device: torch.device, tokens: int = 2000) -> float:
    """Its largest error, forward or backward. Raises if that is too large.

    At GPT-2's width, 2,000 tokens give some programs a second tile, and end in a partial one.
    """
    states, weights = (tokens, width), (4 * width, width)
    *operands, upstream = preflight.random_bfloat16(device, states, weights, weights, states)

    def run(mlp: Mlp, dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_() for x in operands]
        out = mlp(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(dtype))]

    fast, plain = run(fused_mlp, torch.bfloat16), run(plain_mlp, torch.float32)
    return preflight.compare(fast, plain, preflight.BFLOAT16_TOLERANCE)


class _Fused(torch.autograd.Function):
    """Keeps only the squares for the backward pass, since the ReLU is their root."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        squares: Tensor = _relu2_matmul(x, up, None)
        ctx.save_for_backward(x, up, down, squares)
        return squares @ down

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, squares = ctx.saved_tensors
        d_neurons = _relu2_matmul(d_out, down, squares)
        return d_neurons @ up, d_neurons.T @ x, squares.T @ d_out


@torch.library.custom_op("speedrun::relu2_matmul", mutates_args=())
def _relu2_matmul(x: Tensor, weight: Tensor, squares: Tensor | None) -> Tensor:
    from training_code.ops.relu2_matmul import relu2_matmul  # only a GPU's torch brings Triton

    return relu2_matmul(x.contiguous(), weight.contiguous(), squares)


@_relu2_matmul.register_fake
def _(x: Tensor, weight: Tensor, squares: Tensor | None) -> Tensor:
    return x.new_empty(len(x), len(weight))
