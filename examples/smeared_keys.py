"""Attention whose keys and values blend in the token before, by a share that each feature learns.

One layer can then find what followed a token last time, which otherwise takes two (Olsson and
colleagues, 2022). The module gets no positions, so it brings its own RoPE.
"""

import torch
import torch.nn.functional as F
from torch import nn


def rotate(x):
    half = x.size(-1) // 2
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.size(-2), device=x.device)[:, None] * frequencies
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat((a * cos + b * sin, b * cos - a * sin), dim=-1).type_as(x)


class SmearedAttention(nn.Module):
    def __init__(self, width, heads, share):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.shares = nn.Parameter(torch.full((2, 1, 1, width), share))

    def forward(self, x):
        before = F.pad(x, (0, 0, 1, -1))
        for_keys, for_values = x + self.shares.type_as(x) * (before - x)
        parts = self.q(x), self.k(for_keys), self.v(for_values)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


def attention(width, heads, options):
    return SmearedAttention(width, heads, float(options.get("share", 0.5)))
