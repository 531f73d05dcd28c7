"""modded-nanogpt's track 3: a fixed model on fixed batches, where only the optimizer is free."""

import sys
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from training_code.data.spec import Need
from training_code.recipes.base import Scale
from training_code.recipes.gpt import GPTRecipe

_FIXED = ("layers", "heads", "width", "vocab", "seq_len", "rows_per_step", "single_pass")
_NOT_OPTIMIZERS = {"torch", "triton", "numpy", *sys.stdlib_module_names}
_LATE_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Track3Recipe(GPTRecipe):
    """The defaults are the published baseline."""

    kind: ClassVar[str] = "track3"
    track: ClassVar[int] = 3
    app: ClassVar[str] = "modded-nanogpt"
    wandb_project: ClassVar[str] = "modded-nanogpt-track-3"
    spare_tokens: ClassVar[int] = 2
    schedule_fields: ClassVar[tuple[str, ...]] = (
        *GPTRecipe.schedule_fields,
        *("embed_lr", "head_lr", "muon_decay", "late_val_every"),
    )

    layers: int = 12
    heads: int = 6
    width: int = 768
    steps: int = 3250
    seq_len: int = 1024
    rows_per_step: int = 512
    train_shards: int | None = None
    single_pass: bool = True
    """Refuse to see any token twice."""
    val_tokens: int = 10_485_760
    val_every: int = 125
    late_val_every: int | None = 25
    """In the last tenth of the run, where a result is claimed."""

    embed_lr: float = 0.7
    head_lr: float = 0.004
    adam_lr: float = 0.015
    """For the biases and gains."""
    adam_beta1: float = 0.8
    adam_eps: float = 1e-10
    weight_decay: float = 0.001
    muon_lr: float | None = 0.025
    muon_decay: float = 0.05
    muon_iterations: int = 12
    warmup_share: float = 0.0
    warmdown_share: float = 0.7

    @property
    def parameters(self) -> int:
        vectors = (11 * self.layers + 2) * self.width + self.vocab
        return self.layer_parameters + 2 * self.vocab * self.width + vectors

    @property
    def token_weight(self) -> float:
        return 1.0

    def validates_after(self, step: int) -> bool:
        late = self.late_val_every if step >= _LATE_SHARE * self.steps else None
        return super().validates_after(step) or bool(late and step % late == 0)

    def need(self) -> Need:
        return replace(super().need(), single_pass=self.single_pass)

    def at_scale(self, scale: Scale) -> Self:
        if scale == "full":
            return self
        late = 5 if scale == "sprint" else None
        return replace(self._shrunk(scale), single_pass=False, late_val_every=late)

    def broken_rules(self, scale: Scale) -> list[str]:
        baseline = Track3Recipe().at_scale(scale)
        changed = [name for name in _FIXED if getattr(self, name) != getattr(baseline, name)]
        libraries = sorted(self.code.imports - _NOT_OPTIMIZERS) if self.code else []
        rules = {
            f"track 3 fixes {', '.join(changed)}": changed,
            "track 3 fixes the architecture, and its code replaces a layer": self.own_layers,
            "in track 3 no run may stop on its own validation loss": self.stop_at_target,
            f"in track 3 the log holds all the code, not {', '.join(libraries)}": libraries,
        }
        return super().broken_rules(scale) + [rule for rule, broken in rules.items() if broken]

    def check(self) -> None:
        super().check()
        self._require_positive("late_val_every")
        # RoPE turns half of a head's features, in pairs and at two frequencies or more.
        self._require_multiple("width", 4 * self.heads, f"heads={self.heads}", least=2)
