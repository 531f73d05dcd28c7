"""The record's attention layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from training_code.modded.parts import Gate, Table, previous, scalar, uniform, zeros
from training_code.modded.rotary import Rotation
from training_code.modded.windowed import Windowed
from training_code.ops.layers import matmul
from training_code.recipes.modded import ModdedRecipe

Scaled = tuple[Tensor, Tensor]
"""A layer's `qkv` and `out`, each times its scale."""


@dataclass(frozen=True, kw_only=True)
class Role:
    """Which techniques a layer's attention uses."""

    paired: bool = False
    """Paired heads: two heads share a sequence, so a query can choose among the keys of both."""
    long: bool = False
    """It has the long window, and the key offset. Most layers get by with the cheap short one."""
    value_embedding: bool = False
    """An embedding of its own adds to the values: more parameters for no more FLOPs."""


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How attention looks back at one point of the schedule."""

    short_window: int
    long_window: int
    scale: float
    rotation: Rotation
    paired_rotation: Rotation


class Attention(nn.Module):
    def __init__(self, recipe: ModdedRecipe, role: Role) -> None:
        super().__init__()
        self.role, self.heads = role, recipe.heads
        self.qkv = uniform(3 * recipe.width, recipe.width)
        self.out = zeros(recipe.width, recipe.width)
        # NorMuon moves a matrix by a fixed amount, so these let Adam set how much that matters.
        self.qkv_scale = scalar(0.5)
        self.out_scale = scalar(1.0)
        self.head_gate = Gate(recipe.heads)
        if role.value_embedding:
            self.value_table = Table(recipe.padded_vocab, recipe.width)
            self.value_gate = Gate(recipe.heads)

    def forward(
        self, x: Tensor, scaled: Scaled, tokens: Tensor, reach: Reach, attend: Windowed
    ) -> Tensor:
        role, (qkv_weight, out_weight) = self.role, scaled
        qkv = matmul(x, qkv_weight.T).unflatten(-1, (3 * self.heads, -1))
        qk, v = qkv.split((2 * self.heads, self.heads), dim=2)  # [B, T, 2H, d] and [B, T, H, d]
        rotation = reach.paired_rotation if role.paired else reach.rotation
        q, k = rotation.after_norm(qk).chunk(2, dim=2)  # QK norm: bounded scores allow a higher lr
        if role.long:
            k = _offset_keys(k)
        if role.value_embedding:
            v = v + self.value_gate.heads(self.value_table(tokens).view(v.shape), x, gain=2)

        per_token = 2 if role.paired else 1
        slots = (len(x), -1, self.heads // per_token, v.size(-1))
        mixed = attend(
            q.reshape(slots),
            k.reshape(slots),
            v.reshape(slots),
            window=reach.long_window if role.long else reach.short_window,
            scale=reach.scale,
            per_token=per_token,
        ).reshape(v.shape)
        # Softmax must attend to something. The gate lets a head with nothing to say stay silent.
        mixed = self.head_gate.heads(mixed, x)
        return matmul(mixed.flatten(2), out_weight.T)


def scale_matrices(layers: Sequence[Attention]) -> dict[Attention, Scaled]:
    """The scales multiply the weights, which are far smaller than the activations.

    All layers go at once, because each would take a GPU eight launches of its own.
    """

    def scaled(matrices: list[Tensor], scales: list[Tensor]) -> Sequence[Tensor]:
        product = torch.stack(matrices) * torch.stack(scales)[:, None, None]
        return product.to(matrices[0].dtype).unbind()

    qkv = scaled([layer.qkv for layer in layers], [layer.qkv_scale for layer in layers])
    out = scaled([layer.out for layer in layers], [layer.out_scale for layer in layers])
    return {layer: (qkv[index], out[index]) for index, layer in enumerate(layers)}


def _offset_keys(k: Tensor) -> Tensor:
    """Key offset: the half of a key that does not turn describes the token before.

    One layer can then find what followed a token last time, which otherwise takes two.
    """
    turning, still = k.chunk(2, dim=-1)
    return torch.cat((turning, previous(still, still[:, :1])), dim=-1)
