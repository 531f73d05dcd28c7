"""The recipe family of Tyler Romero's ladder: one GPT, trained by AdamW and optionally Muon."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from training_code.data.spec import EOT, Need
from training_code.recipes.base import Scale
from training_code.recipes.gpt import SIZES, GPTRecipe, largest_divisor


@dataclass(frozen=True, kw_only=True)
class LadderRecipe(GPTRecipe):
    kind: ClassVar[str] = "ladder"
    app: ClassVar[str] = "tyler-nanogpt-speedrun"
    wandb_project: ClassVar[str] = "tyler-nanogpt-run"
    eot_field: ClassVar[str] = "eot_token"
    model_fields: ClassVar[tuple[str, ...]] = (
        *GPTRecipe.model_fields,
        *("eot_token", "positions", "activation"),
    )
    schedule_fields: ClassVar[tuple[str, ...]] = (*GPTRecipe.schedule_fields, "grad_factor")

    eot_token: int = EOT
    positions: Literal["learned", "rope"]
    activation: Literal["gelu", "relu2"]
    embed_init: Literal["normal", "uniform"]
    norm_eps: float
    logit_cap: float | None = None
    window: int | None = None
    """A token sees this far back, and only within its document. None is plain causal attention."""

    reads_per_step: int = 1
    """An update's sequences come in this many reads, and may change shard between two of them."""
    repeat_first_read: bool = False
    grad_factor: float = 1.0
    """The optimizers see this multiple of the mean gradient."""

    @property
    def parameters(self) -> int:
        embeddings = self.vocab + self.seq_len * (self.positions == "learned")
        return self.layer_parameters + embeddings * self.width

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | ({"seq_len": self.seq_len} if self.positions == "learned" else {})

    @property
    def token_weight(self) -> float:
        return self.grad_factor / self.tokens_after(1)

    @property
    def sequences_per_read(self) -> int:
        return largest_divisor(self.rows_per_step, self.rows_per_step // self.reads_per_step)

    def read_at(self, number: int) -> int:
        return max(number - 1, 0) if self.repeat_first_read else number

    def need(self) -> Need:
        return replace(super().need(), eot=None if self.window is None else self.eot_token)

    def at_scale(self, scale: Scale) -> Self:
        if scale == "full":
            return self
        size = SIZES[scale]
        return replace(
            self._shrunk(scale, contexts=1 if self.window is None else 2),
            eot_token=size.vocab - 1 if size.vocab else self.eot_token,
            window=None if self.window is None else size.context,
        )

    def check(self) -> None:
        super().check()
        self._require_positive("norm_eps", "logit_cap", "window", "reads_per_step", "grad_factor")
        # RoPE turns a head's features in pairs.
        unit = self.heads * (2 if self.positions == "rope" else 1)
        self._require_multiple("width", unit, f"heads={self.heads}")

    @property
    def _mean_keys(self) -> float:
        return min(self.seq_len / 2, self.window or math.inf)
