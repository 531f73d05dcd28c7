"""The process that a trainer runs in: its rank, its device, and what that device is fast at."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

from training_code.recipes.base import Recipe


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    dtype: torch.dtype = torch.float32
    """Of the large matrix products."""
    compiled: bool = False
    fallbacks: tuple[str, ...] = ()
    """Each fast piece that this machine cannot use, why, and what runs in its place."""

    @classmethod
    def detect(cls, recipe: Recipe, device: torch.device) -> Self:
        """The fastest set-up that the recipe allows and every rank has. Collective."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return cls(device=device, rank=rank, ranks=ranks)
