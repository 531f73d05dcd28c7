"""SwiGLU (Shazeer, 2020): one projection gates another, with as many weights as the plain MLP."""

import torch.nn.functional as F
from torch import nn


class GatedMLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def mlp(width, options):
    hidden = 16 * round(options.get("expansion", 8 / 3) * width / 16)
    return GatedMLP(width, hidden)
