"""Half-truncated rotary positions, stretched by YaRN as the windows grow."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from training_code.modded.parts import NORM_EPS, rms
from training_code.ops.cpu import functions, library


def frequencies(head_dim: int, growths: Iterable[tuple[int, int]]) -> Tensor:
    """Radians per position, for each of the d/4 channel pairs that turn.

    YaRN: a pair that turns less than once in the old window would meet new angles in a wider one,
    so it slows down in proportion. One that turns 32 times has seen them all, and is left alone.
    """
    radians = (1 / 1024) ** torch.linspace(0, 1, head_dim // 4)
    for old, new in growths:
        kept = ((old * radians / (2 * math.pi) - 1) / 31).clamp(0, 1)
        radians = radians * (kept + (1 - kept) * old / new)
    return radians


@dataclass(frozen=True)
class Rotation:
    """Only half of a head's channels turn. The rest match on content, at any distance."""

    cos: Tensor  # [T, 1, P, d]: head h is at position P·t + h mod P
    sin: Tensor

    @classmethod
    def of(cls, radians: Tensor, tokens: int, per_token: int, dtype: torch.dtype) -> Self:
        positions = torch.arange(tokens * per_token, device=radians.device, dtype=torch.float32)
        angles = positions.view(tokens, 1, per_token, 1) * F.pad(radians, (0, len(radians)))
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(
            cos=torch.stack((cos, cos), dim=-1).flatten(-2),
            sin=torch.stack((sin, -sin), dim=-1).flatten(-2),
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Turn the neighbouring channels of [B, T, H, d]."""
        x = torch.unflatten(x, 2, (-1, self.cos.size(2)))
        swapped = torch.unflatten(x, -1, (-1, 2)).flip(-1).flatten(-2)
        return (x * self.cos + swapped * self.sin).flatten(2, 3)

    def after_norm(self, x: Tensor) -> Tensor:
        if library.serves(x):
            return functions.NormAndTurn.run(x, self.cos, self.sin, NORM_EPS)
        return self(rms(x))
