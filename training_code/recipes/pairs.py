"""The first project of thefirehacker/ddp-training: a profiled fine-tune on sentence pairs."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

from training_code.data.spec import Need
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe, Scale
from training_code.recipes.experiment import Experiment

STAND_IN = "stand-in"
"""A small untrained transformer, for which nothing is downloaded."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULT_COMMIT = "a10cc1512eabd3dde888204e902eca88bddb4951"

# Planning knows neither the pairs nor a hub model's size, so it assumes MRPC and SmolLM2-360M.
_TYPICAL_PAIR_TOKENS = 56
_PRETRAINED_PARAMETERS = 362e6
_STAND_IN_PARAMETERS = 0.1e6


@dataclass(frozen=True, kw_only=True)
class PairsRecipe(Recipe):
    kind: ClassVar[str] = "pairs"
    app: ClassVar[str] = "ddp-training"
    wandb_project: ClassVar[str] = "ddp-training"
    default_gpu: ClassVar[str] = "L40S:2"
    default_cpu_ranks: ClassVar[int] = 2
    language_model: ClassVar[bool] = False
    always_profiled: ClassVar[bool] = True
    extras: ClassVar[tuple[str, ...]] = ("transformers",)
    cold_compile_s: ClassVar[float] = 0.0

    compile: bool = False
    model: str
    """A model's name on the hub, a folder that holds one, or `stand-in`."""
    revision: str | None = None
    """Of a model on the hub. None is the commit that the home takes when it first meets it."""
    rows_per_step: int
    """Pairs in an update, over all ranks."""
    seq_len: int
    """A longer pair is cut to this many tokens."""
    learning_rate: float | None = None
    """Of plain SGD. None suits it to the model: see `sgd_lr`."""

    @property
    def pretrained(self) -> bool:
        """Whether the model comes from the hub, and so needs the transformers library."""
        return self.model != STAND_IN

    @property
    def commit(self) -> str:
        return self.revision or (_DEFAULT_COMMIT if self.model == DEFAULT_MODEL else "main")

    @property
    def sgd_lr(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-3 if self.pretrained else 0.3

    def tokens_after(self, steps: int) -> int:
        """Nominal, because pairs differ in length."""
        return steps * self.rows_per_step * min(self.seq_len, _TYPICAL_PAIR_TOKENS)

    def flops(self) -> float:
        return 6 * self._parameters * self.tokens_after(self.steps)

    def need(self) -> Need:
        return Need(update_tokens=self.rows_per_step)  # a file of pairs is measured in rows

    def at_scale(self, scale: Scale) -> Self:
        if scale == "full":
            return self
        steps = 21 if scale == "smoke" else 200
        return dataclasses.replace(self, model=STAND_IN, steps=steps)

    def fitted(self, ranks: int, memory_gib: float | None) -> Self:
        pairs = self.rows_per_step
        if pairs % ranks:
            fewer = next(count for count in range(ranks, 0, -1) if pairs % count == 0)
            raise SpeedrunError(
                f"{ranks} ranks cannot share an update of {pairs} pairs equally. "
                f"Use {fewer}, or set rows_per_step={pairs + -pairs % ranks}."
            )
        if memory_gib is not None and (peak_gib := self.peak_memory_gib(ranks)) > memory_gib:
            raise SpeedrunError(
                f"Pairs of {self.seq_len} tokens need about {peak_gib:.0f} GiB on each GPU, and "
                f"this one has {memory_gib:.0f}. Lower seq_len or rows_per_step, or use more GPUs."
            )
        return self

    def grad_accum(self, ranks: int) -> int:
        return 1

    def peak_memory_gib(self, ranks: int) -> float:
        # Weights and gradients in float32, their bfloat16 copies, and each token's activations.
        tokens = self.rows_per_step // ranks * self.seq_len
        return self._parameters * (10 + tokens / 200) / 2**30

    def check(self) -> None:
        super().check()
        self._require_positive("rows_per_step", "learning_rate")
        if self.seq_len < 8:
            raise SpeedrunError(f"seq_len is {self.seq_len}, too short for a pair. Set 8 or more.")
        if not self.model.strip():
            raise SpeedrunError(f"model is empty. Name a model on the hub, or {STAND_IN!r}.")
        if self.compile:
            raise SpeedrunError("compile would hide the operators that this trace shows. Unset it.")
        if self.stop_at_target:
            raise SpeedrunError("stop_at_target is for language models. Set steps instead.")

    @property
    def _parameters(self) -> float:
        return _PRETRAINED_PARAMETERS if self.pretrained else _STAND_IN_PARAMETERS


DDP_BASIC = Experiment(
    name="ddp_basic",
    description=(
        "Data parallelism by hand: SmolLM2-360M-Instruct learns to spot paraphrases, with one "
        "all-reduce per parameter. Below full scale, the model and the pairs are small stand-ins."
    ),
    group="ddp",
    recipe=PairsRecipe(
        model=DEFAULT_MODEL,
        steps=21,
        rows_per_step=16,
        seq_len=512,
        val_every=100,
    ),
)
