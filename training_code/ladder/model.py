"""The ladder's GPT: no biases, no gains, and one embedding for both the input and the output."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.ideas.hooks import Hooks
from training_code.ideas.running import compile_layer, run_module
from training_code.ops.attention import Mask, attend_rotated, choose_kernel, window_mask
from training_code.ops.layers import add_and_norm, lookup, matmul, relu2, rms_norm
from training_code.ops.mlp import choose_mlp, fused_mlp
from training_code.ops.softmax import SoftCap
from training_code.recipes.ladder import LadderRecipe


class GPT(nn.Module):
    """Weights, norms and the residual stream are float32. Matmuls run in the runtime's dtype.

    Weights are drawn on the CPU and then moved, so that a seed gives the same ones on any device.
    """

    rope: Tensor | None

    def __init__(self, recipe: LadderRecipe, runtime: Runtime) -> None:
        super().__init__()
        self.recipe, self.hooks, self._dtype = recipe, Hooks(recipe, runtime), runtime.dtype
        self.cap = SoftCap(recipe.logit_cap, recipe.logit_cap) if recipe.logit_cap else None
        width, head_size = recipe.width, recipe.width // recipe.heads
        self.attention = choose_kernel(runtime, recipe.window, recipe.seq_len, head_size)
        fusable = recipe.activation == "relu2" and not (recipe.code and "mlp" in recipe.code.hooks)
        fused, self.mlp_choice = choose_mlp(runtime, width) if fusable else (False, {})

        self.embed = _DRAWS[recipe.embed_init](recipe.vocab, width)
        learned = {"learned": True, "rope": False}[recipe.positions]
        self.pos = _normal(recipe.seq_len, width) if learned else None
        self.layers = nn.ModuleList(
            Layer(recipe, runtime.dtype, self.hooks, fused) for _ in range(recipe.layers)
        )
        rope = None if learned else _rope_cos_sin(recipe.seq_len, head_size)
        self.register_buffer("rope", rope, persistent=False)
        self.to(runtime.device)

        # All layers share one graph: it compiles in a fraction of the time, and each layer's
        # gradients can leave for the other ranks while the backward pass goes on.
        self._run_layer: Callable[..., tuple[Tensor, Tensor]] = compile_layer(
            Layer.forward, recipe, runtime
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, T] tokens to the [B, T, width] states that the head reads."""
        length = tokens.size(1)
        x = lookup(self.embed, tokens)
        if self.pos is not None:
            x = x + self.pos[:length]
        # Detached, because a view is slow to trace, even with a warm cache.
        rope = None if self.rope is None else self.rope[:, :length].detach()
        mask, normed = self._mask(tokens), rms_norm(x, self.recipe.norm_eps, self._dtype)
        for layer in self.layers:
            x, normed = self._run_layer(layer, x, normed, rope, mask)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        """The head written plainly, for sampling. Training uses the fused loss."""
        logits = F.linear(hidden, self.embed)
        return self.cap(logits) if self.cap else logits

    def _mask(self, tokens: Tensor) -> Mask:
        if self.recipe.window is None:
            return None
        documents = (tokens == self.recipe.eot_token).cumsum(1, dtype=torch.int32)
        return window_mask(self.attention, documents, self.recipe.window)


class Layer(nn.Module):
    def __init__(self, recipe: LadderRecipe, dtype: torch.dtype, hooks: Hooks, fused: bool) -> None:
        super().__init__()
        self.heads, self.norm_eps, self.dtype = recipe.heads, recipe.norm_eps, dtype
        self.activation, self.fused = _ACTIVATIONS[recipe.activation], fused
        self.attention_scale = 1 / math.sqrt(2 * recipe.layers)
        width = recipe.width
        self.attention = hooks.module("attention", width, recipe.heads)
        self._run_attention = hooks.run_attention
        if self.attention is None:
            self.qkv = _uniform(3 * width, width)
            self.o = _uniform(width, width)
        self.mlp = hooks.module("mlp", width)
        if self.mlp is None:
            self.up = _uniform(4 * width, width)
            # Stored [in, out], so that it has the shape of `up` and Muon takes both in one batch.
            self.down = _uniform(4 * width, width, fan_in=4 * width)

    def forward(
        self, x: Tensor, normed: Tensor, rope: Tensor | None, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """The residual stream travels with its norm, so that one kernel adds and normalizes."""
        x, normed = self._add(x, self._attention(normed, rope, mask), self.attention_scale)
        return self._add(x, self._mlp(normed), 1.0)

    def _attention(self, x: Tensor, rope: Tensor | None, mask: Mask) -> Tensor:
        if self.attention is not None:
            return self._run_attention(self.attention, x)
        qkv = matmul(x, self.qkv.T).unflatten(-1, (3, self.heads, -1))
        mixed = attend_rotated(qkv, rope, mask)  # [B, heads, T, head size]
        return matmul(mixed.transpose(1, 2).flatten(2), self.o.T)

    def _mlp(self, x: Tensor) -> Tensor:
        if self.mlp is not None:
            return run_module(self.mlp, x)
        if self.fused:
            return fused_mlp(x, self.up.to(x.dtype), self.down.to(x.dtype))
        return matmul(self.activation(matmul(x, self.up.T)), self.down)

    def _add(self, x: Tensor, branch: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return add_and_norm(x, branch, scale, self.norm_eps, self.dtype)


def _rope_cos_sin(seq_len: int, head_size: int) -> Tensor:
    """RoPE's cosines and sines, [2, tokens, 1, head size / 2]."""
    frequencies = 1 / 10_000 ** (torch.arange(0, head_size, 2) / head_size)
    angles = torch.outer(torch.arange(seq_len), frequencies)[:, None]
    return torch.stack((angles.cos(), angles.sin()))


def _normal(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).normal_(std=0.02))


def _uniform(rows: int, columns: int, fan_in: int | None = None) -> nn.Parameter:
    bound = 1 / math.sqrt(fan_in or columns)
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu2": relu2}
_DRAWS: dict[str, Callable[[int, int], nn.Parameter]] = {"normal": _normal, "uniform": _uniform}
