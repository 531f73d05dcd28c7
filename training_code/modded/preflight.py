"""Which attention and which head the record trains with: the fastest that pass the preflight."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from training_code.engine.runtime import Runtime
from training_code.modded.head import CAP, Fp8Loss
from training_code.modded.windowed import Banded, Flash, InCpp, Windowed
from training_code.ops import preflight
from training_code.ops.loss import FusedLoss, Head
from training_code.recipes.modded import MICRO_BATCHES, ModdedRecipe

_FP8_TOLERANCE = 0.1
"""A relative error. Rounding alone gives about 0.06."""


def choose_attention(recipe: ModdedRecipe, runtime: Runtime) -> tuple[type[Windowed], str]:
    """The kernel, and its name with the reason why no faster one runs."""
    if runtime.cpp_kernels:
        return InCpp, "C++"
    if not runtime.on_gpu or runtime.dtype != torch.bfloat16:
        return Banded, "banded SDPA"
    check = partial(check_flash, recipe, runtime.device)
    why = ""
    if preflight.capability(runtime.device)[0] == 9:
        activate = partial(torch_attention.activate_flash_attention_impl, "FA3")
        if (fault := preflight.fault(activate) or preflight.fault(check)) is None:
            return Flash, "FlashAttention 3"
        why = f" (FlashAttention 3 failed: {fault})"
        if torch_attention.current_flash_attention_impl():
            torch_attention.restore_flash_attention_impl()
    if fault := preflight.fault(check):
        return Banded, f"banded SDPA (flash attention failed: {fault})"
    return Flash, f"PyTorch's flash attention{why}"


def choose_head(recipe: ModdedRecipe, runtime: Runtime) -> tuple[bool, str]:
    """Whether the head trains in FP8, and the name of its precision."""
    wanted = recipe.fp8 and runtime.on_gpu and runtime.dtype == torch.bfloat16
    if not wanted or preflight.capability(runtime.device) < (8, 9):
        return False, runtime.precision
    if fault := preflight.fault(partial(check_fp8, recipe, runtime)):
        return False, f"{runtime.precision} (FP8 failed: {fault})"
    return True, "FP8"


@torch.enable_grad()
def check_flash(recipe: ModdedRecipe, device: torch.device) -> float:
    """The active flash kernel's largest error, forward or backward. Raises if it is too large."""
    tokens, per_token = 256, 2
    shape = (1, per_token * tokens, recipe.heads // per_token, recipe.head_dim)
    *qkv, upstream = preflight.random_bfloat16(device, shape, shape, shape, shape)
    starts = (torch.arange(tokens) % 100 == 0)[None]

    def run(kernel: type[Windowed], dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_() for x in qkv]
        # The window is so short that one slot too many or too few shows.
        out = kernel(starts, 100, device)(*inputs, window=5, scale=0.1, per_token=per_token)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(dtype))]

    fast, plain = run(Flash, torch.bfloat16), run(Banded, torch.float32)
    return preflight.compare(fast, plain, preflight.BFLOAT16_TOLERANCE)


def check_fp8(recipe: ModdedRecipe, runtime: Runtime, vocab: int = 256) -> float:
    """The FP8 loss's largest error, in itself or a gradient. Raises if it is too large."""
    rows, width, device = 64, recipe.width, runtime.device
    x, weight = preflight.random_bfloat16(device, (rows, width), (vocab, width))
    weight /= width**0.5
    targets = torch.arange(2 * rows, device=device).view(rows, 2) * 7 % vocab
    weights = torch.linspace(0.1, 1, 2 * rows, device=device).view(rows, 2) / MICRO_BATCHES

    got, expected = torch.zeros(2, vocab, width, device=device)
    fast = Fp8Loss(weight, got, runtime)(x, targets, weights)
    loss, head = (
        FusedLoss(replace(runtime, compiled=False), CAP),
        Head(weight, torch.float32, expected),
    )
    plain = loss.with_gradients(x, head, targets, weights)
    return preflight.compare([*fast, got], [*plain, expected], _FP8_TOLERANCE)
