"""Track 3's GPT: biases, gains and a head of its own, with branches that start at zero."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.ideas.hooks import Hooks
from training_code.ideas.running import compile_layer, run_module
from training_code.ops.attention import attend, choose_kernel
from training_code.ops.layers import lookup, relu2, rms_norm, rotate
from training_code.ops.softmax import SoftCap
from training_code.recipes.track3 import Track3Recipe

_SCORE_FACTOR = 0.12


class Track3GPT(nn.Module):
    """`embed` and the residual stream have the runtime's dtype. Other weights are float32."""

    rope: Tensor
    cap = SoftCap(15.0, 15.0, algebraic=True)

    def __init__(self, recipe: Track3Recipe, runtime: Runtime) -> None:
        super().__init__()
        self.hooks = Hooks(recipe, runtime)
        self.attention = choose_kernel(runtime, None, recipe.seq_len, recipe.width // recipe.heads)
        self.embed = nn.Parameter(torch.randn(recipe.vocab, recipe.width).to(runtime.dtype))
        self.embed_norm = Norm(recipe.width)
        self.layers = nn.ModuleList(Layer(recipe, self.hooks) for _ in range(recipe.layers))
        self.head_norm = Norm(recipe.width)
        self.head = Linear(recipe.width, recipe.vocab, zero=True)
        rope = _rope_cos_sin(recipe.seq_len, recipe.width // recipe.heads)
        self.register_buffer("rope", rope, persistent=False)
        self.to(runtime.device)
        self._run_layer: Callable[..., Tensor] = compile_layer(Layer.forward, recipe, runtime)

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, T] tokens to the [B, T, width] states that the head reads."""
        x = self.embed_norm(lookup(self.embed, tokens))
        rope = self.rope[:, : tokens.size(1)].detach()
        for layer in self.layers:
            x = self._run_layer(layer, x, rope)
        hidden: Tensor = self.head_norm(x)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The head written plainly, for sampling. Training uses the fused loss."""
        return self.cap(self.head(hidden).float())


class Layer(nn.Module):
    def __init__(self, recipe: Track3Recipe, hooks: Hooks) -> None:
        super().__init__()
        width, self.heads = recipe.width, recipe.heads
        self.attn_norm = Norm(width)
        self.attention = hooks.module("attention", width, recipe.heads)
        self._run_attention = hooks.run_attention
        if self.attention is None:
            self.q, self.k, self.v = (Linear(width, width) for _ in range(3))
            self.o = Linear(width, width, zero=True)
        self.mlp_norm = Norm(width)
        self.mlp = hooks.module("mlp", width)
        if self.mlp is None:
            self.up, self.down = Linear(width, 4 * width), Linear(4 * width, width, zero=True)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        x = x + self._attention(self.attn_norm(x), rope).to(x.dtype)
        return x + self._mlp(self.mlp_norm(x)).to(x.dtype)

    def _attention(self, x: Tensor, rope: Tensor) -> Tensor:
        if self.attention is not None:
            return self._run_attention(self.attention, x)
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)) for part in (self.q, self.k, self.v))
        q, k = rotate(_rms(q), rope), rotate(_rms(k), rope)  # [B, T, heads, head size]
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, _SCORE_FACTOR)
        out: Tensor = self.o(mixed.transpose(1, 2).flatten(2))
        return out

    def _mlp(self, x: Tensor) -> Tensor:
        if self.mlp is not None:
            return run_module(self.mlp, x)
        out: Tensor = self.down(relu2(self.up(x)))
        return out


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, zero: bool = False) -> None:
        super().__init__()
        weight = torch.zeros(outputs, inputs)
        self.weight = nn.Parameter(weight if zero else weight.normal_(std=math.sqrt(0.33 / inputs)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return _rms(x) * self.gain.to(x.dtype)


def _rms(x: Tensor) -> Tensor:
    return rms_norm(x, eps=2.0**-23)


def _rope_cos_sin(seq_len: int, head_size: int) -> Tensor:
    """[2, tokens, 1, head size / 2]. Half of the pairs do not turn, and match on content alone."""
    turning = 1024 ** -torch.linspace(0, 1, head_size // 4)
    angles = torch.arange(seq_len)[:, None, None] * F.pad(turning, (0, len(turning)))
    return torch.stack((angles.cos(), angles.sin()))
