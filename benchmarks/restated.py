"""The ladder's MLP, attention and AdamW, as a user would write them in a recipe's `code`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(self, width: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(F.relu(self.up(x)).square())


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.heads, size = heads, width // heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        angles = torch.outer(torch.arange(1024), 10_000 ** -(torch.arange(0, size, 2) / size))
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Any:
        parts = self.q(x), self.k(x), self.v(x)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor) -> Tensor:
        (a, b), cos, sin = x.chunk(2, dim=-1), self.cos[: x.size(2)], self.sin[: x.size(2)]
        return torch.cat((a * cos + b * sin, b * cos - a * sin), dim=-1).type_as(x)


def adamw(parameters: dict[str, nn.Parameter], options: dict[str, Any]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters.values(), 0.0036, (0.9, 0.95), weight_decay=0)
