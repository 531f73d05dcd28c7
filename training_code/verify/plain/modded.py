"""The record written plainly: one compiled graph a micro-batch, full logits and dense masks.

It keeps the fast trainer's optimizer, since upstream's is also batched and compiled. On a GPU it
keeps flash attention too, because no dense mask of that size fits.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime, to_device
from training_code.modded.attention import Reach
from training_code.modded.model import ModdedGPT
from training_code.modded.optimizer import ModdedOptimizer
from training_code.modded.trainer import ModdedTrainer
from training_code.modded.windowed import Banded, Windowed
from training_code.ops.cpu import library
from training_code.recipes.modded import MICRO_BATCHES, ModdedRecipe


def dense_mask(documents: Tensor, window: int) -> Tensor:
    positions = torch.arange(documents.size(1), device=documents.device)
    distance, same = positions[:, None] - positions, documents[:, :, None] == documents[:, None]
    return (same & (distance >= 0) & (distance <= window))[:, None]


class Dense(Banded):
    """Scores every pair of slots, and masks most of them."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int, scale: float, per_token: int
    ) -> Tensor:
        mask = dense_mask(self._documents.repeat_interleave(per_token, dim=1), window)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


class PlainModdedTrainer(ModdedTrainer):
    def __init__(
        self, recipe: ModdedRecipe, data: Dataset, data_dir: Path, runtime: Runtime
    ) -> None:
        super().__init__(recipe, data, data_dir, runtime)
        if not runtime.on_gpu:
            self._attention = Dense
        self._compiled_losses = torch.compile(
            self._losses, fullgraph=True, dynamic=False, disable=not runtime.compiled
        )

    def _build(self) -> tuple[ModdedGPT, ModdedOptimizer]:
        with self.runtime.device:
            model = ModdedGPT(self.recipe, self.runtime.dtype)
        return model, ModdedOptimizer(model, self.recipe, self.runtime)

    @library.in_use(False)
    def backward(self, step: int) -> Tensor:
        tokens = self._schedule.micro_tokens(step)
        reach = self._reach(self._schedule.windows(step), tokens)
        weights = to_device(torch.tensor(self._schedule.look_ahead(step)), self.runtime.device)
        total = torch.zeros(2, device=self.runtime.device)
        for batch in self.loader.next_update(step):
            inputs, targets, attend = self._prepare(batch[None], min(self.recipe.max_doc, tokens))
            next_token, trained = self._compiled_losses(inputs, targets[0], weights, reach, attend)
            (trained / MICRO_BATCHES).backward()
            total += torch.stack((next_token, trained.detach()))
        return total / (MICRO_BATCHES * tokens)

    def _losses(
        self, inputs: Tensor, targets: Tensor, weights: Tensor, reach: Reach, attend: Windowed
    ) -> tuple[Tensor, Tensor]:
        logits = F.linear(self.model(inputs, reach, attend)[0], self.model.head).float()
        capped = 23 * torch.sigmoid((logits + 5) / 7.5)
        ahead = torch.stack([targets.roll(-k) for k in range(len(weights))], dim=1)
        nll = capped.logsumexp(-1, keepdim=True) - capped.gather(1, ahead)
        sums = torch.stack([nll[: len(nll) - k, k].sum() for k in range(len(weights))])
        return sums[0].detach(), (weights * sums).sum()
