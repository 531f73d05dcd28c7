"""What the ladder and track 3 share: a GPT on fixed batches, which a user's code can change."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from training_code.data.spec import VOCAB, Need
from training_code.errors import SpeedrunError
from training_code.ideas.source import Source
from training_code.ops import LOSS_CHUNK_TOKENS
from training_code.recipes.base import SPRINT_VAL_TOKENS, SPRINT_VOCAB, Recipe, Scale, parse_value
from training_code.runs.codec import encode

_FULL_UPDATE_TOKENS = 524_288
# Larger micro-batches take more memory and run no faster.
_CPU_MICRO_TOKENS = 4096
_GPU_MICRO_TOKENS = 65_536
_USABLE_MEMORY = 0.9


@dataclass(frozen=True, kw_only=True)
class _Size:
    width: int
    context: int
    update_tokens: int
    run_tokens: int
    val_tokens: int
    validations: int
    layers: int = 2
    vocab: int | None = None


# Every step gets the same tokens. A sprint's then takes its own number from `recipes/sprint.py`.
SIZES = {
    "smoke": _Size(
        width=32, context=16, update_tokens=256, run_tokens=2048, val_tokens=512, validations=2
    ),
    "tiny": _Size(
        width=64,
        context=128,
        update_tokens=2048,
        run_tokens=245_760,
        val_tokens=16_384,
        validations=4,
    ),
    "sprint": _Size(
        layers=4,
        width=128,
        vocab=SPRINT_VOCAB,
        context=128,
        update_tokens=2048,
        run_tokens=819_200,
        val_tokens=SPRINT_VAL_TOKENS,
        validations=16,
    ),
}


@dataclass(frozen=True, kw_only=True)
class GPTRecipe(Recipe):
    model_fields: ClassVar[tuple[str, ...]] = ("layers", "heads", "width", "vocab")
    splitting_fields: ClassVar[tuple[str, ...]] = ("micro_batch",)
    schedule_fields: ClassVar[tuple[str, ...]] = (
        *Recipe.schedule_fields,
        *("adam_lr", "adam_beta1", "adam_beta2", "adam_eps", "weight_decay"),
        *("muon_lr", "muon_momentum", "muon_iterations", "clip_norm", "train_shards"),
        *("warmup", "warmdown", "warmup_share", "warmdown_share", "final_lr_share"),
    )
    beyond_fields: ClassVar[str] = 'For an idea of your own, give the recipe code = "FILE".'
    spare_tokens: ClassVar[int] = 1
    """That a shard must hold beyond a read's inputs."""

    layers: int
    heads: int
    width: int
    vocab: int = VOCAB

    seq_len: int
    rows_per_step: int
    """Sequences in an update, over all ranks."""
    micro_batch: int | None = None
    """Sequences that a rank runs at a time. None picks as many as suit the hardware."""
    train_shards: int | None
    """The run reads at most this many training shards. None means all."""
    val_tokens: int

    adam_lr: float
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    """AdamW's."""
    muon_lr: float | None = None
    """Muon trains the layers' matrices. None leaves them to AdamW."""
    muon_momentum: float = 0.95
    muon_iterations: int = 5
    clip_norm: float | None = None
    warmup: int | None = None
    """In updates. None is `warmup_share` of `steps`."""
    warmdown: int | None = None
    """In updates. None is `warmdown_share` of `steps`, or all that the warm-up leaves."""
    warmup_share: float
    warmdown_share: float
    final_lr_share: float = 0.0
    """The share of the peak learning rate that the warm-down heads for."""

    code: Source | None = None
    options: dict[str, Any] | None = None
    """For `code`, which alone knows what they mean."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """Of the built-in model."""

    @property
    @abstractmethod
    def token_weight(self) -> float:
        """Of each token's loss, in the gradient that the optimizers see."""

    def reads_in(self, shard_tokens: int) -> int:
        """The rest of the shard is dropped."""
        return max(shard_tokens - self.spare_tokens, 0) // (self.sequences_per_read * self.seq_len)

    def read_at(self, number: int) -> int:
        """Which of the data's reads a run takes as its `number`th."""
        return number

    @property
    def sequences_per_read(self) -> int:
        return self.rows_per_step

    @property
    def layer_parameters(self) -> int:
        return 12 * self.layers * self.width**2

    @property
    def own_layers(self) -> bool:
        return bool(self.code and {"mlp", "attention"} & set(self.code.hooks))

    @property
    def values(self) -> dict[str, Any]:
        values = super().values | {"code": self.code and str(self.code)}
        del values["options"]
        return values | {f"options.{name}": value for name, value in (self.options or {}).items()}

    @property
    def warmup_steps(self) -> int:
        return round(self.warmup_share * self.steps) if self.warmup is None else self.warmup

    @property
    def warmdown_steps(self) -> int:
        if self.warmdown is not None:
            return self.warmdown
        return min(round(self.warmdown_share * self.steps), self.steps - self.warmup_steps)

    def lr_share(self, step: int) -> float:
        """The share of the peak learning rates that update `step` uses."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        left = min(1.0, max(self.steps - step, 1) / max(self.warmdown_steps, 1))
        return self.final_lr_share + (1 - self.final_lr_share) * left

    def tokens_after(self, steps: int) -> int:
        return steps * self.rows_per_step * self.seq_len

    def flops(self) -> float:
        weights = self.layer_parameters + self.vocab * self.width
        attention = 12 * self.layers * self.width * self._mean_keys
        return (6 * weights + attention) * self.tokens_after(self.steps)

    def need(self) -> Need:
        return Need(
            val_tokens=self.val_tokens + 1,
            val_step=self.seq_len,
            train_shards=self.train_shards,
            train_tokens=self.tokens_after(self.steps) + self.spare_tokens,
            read_tokens=self.sequences_per_read * self.seq_len + self.spare_tokens,
            update_tokens=self.tokens_after(1) + self.spare_tokens,
            vocab=self.vocab,
        )

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """`code` may be a file's path. Options add to those there are, and none removes one."""
        fields, options = {}, dict(self.options or {})
        for name, value in changes.items():
            if name.startswith("options."):
                key = name.removeprefix("options.")
                is_text = isinstance(options.get(key), str)  # and then "none" or "1" is text too
                value = parse_value(value) if isinstance(value, str) and not is_text else value
                stays_float = type(value) is int and type(options.get(key)) is float
                options[key] = float(value) if stays_float and abs(value) < 2**63 else value
            elif name == "options":
                given = Recipe.changed(self, {name: value})
                options = {} if given.options is None else options | given.options
            elif name == "code" and isinstance(value, str) and parse_value(value) is not None:
                fields[name] = encode(Source.read(Path(value).expanduser()))
            else:
                fields[name] = value
        kept = {name: value for name, value in options.items() if value is not None}
        return replace(super().changed(fields), options=kept or None)

    def fitted(self, ranks: int, memory_gib: float | None) -> Self:
        share, spare = divmod(self.rows_per_step, ranks)
        if spare:
            raise SpeedrunError(
                f"rows_per_step is {self.rows_per_step}, which does not divide among {ranks} "
                f"ranks. Use {largest_divisor(self.rows_per_step, ranks)}, or set "
                f"rows_per_step={(share + 1) * ranks}."
            )
        room = share if memory_gib is None else self._sequences_that_fit(memory_gib)
        if self.micro_batch is not None and share % self.micro_batch:
            raise SpeedrunError(
                f"micro_batch is {self.micro_batch}, which does not divide the {share} sequences "
                f"that each rank gets of rows_per_step={self.rows_per_step}. "
                f"Set micro_batch={largest_divisor(share, min(self.micro_batch, room))}."
            )
        if self.micro_batch is None:
            enough = (
                _CPU_MICRO_TOKENS if memory_gib is None else _GPU_MICRO_TOKENS
            ) // self.seq_len
            return replace(self, micro_batch=largest_divisor(share, min(room, enough)))
        if self.micro_batch > room:
            raise SpeedrunError(
                f"micro_batch is {self.micro_batch}, which will not fit a GPU of {memory_gib:g} "
                f"GiB. Set micro_batch={largest_divisor(share, room)}, or choose a larger GPU."
            )
        return self

    def grad_accum(self, ranks: int) -> int:
        return self.rows_per_step // (ranks * (self.micro_batch or 1))

    def peak_memory_gib(self, ranks: int) -> float:
        fixed, per_sequence = self._memory_gib(bfloat16=self.precision != "float32")
        return fixed + per_sequence * (self.micro_batch or 1)

    def least_memory_gib(self, ranks: int) -> float:
        _, per_sequence = self._memory_gib(bfloat16=True)
        return 12 * self.parameters / 2**30 + per_sequence * (self.micro_batch or 1)

    def for_less_data(self) -> Iterator[dict[str, Any]]:
        repeat = {"single_pass": False} if self.need().single_pass else {}
        yield repeat
        for length in (self.seq_len, *halvings(self.seq_len)):
            for rows in halvings(2 * self.rows_per_step):
                sizes = {"rows_per_step": rows, "seq_len": length}
                yield repeat | {k: size for k, size in sizes.items() if size != getattr(self, k)}

    def check(self) -> None:
        try:
            json.dumps(self.options, allow_nan=False)
        except (TypeError, ValueError):
            raise SpeedrunError(
                f"options is {self.options!r:.80}. Use finite numbers, text, true or false, "
                "lists and tables."
            ) from None
        if self.code:
            self.code.check()
        elif self.options:
            raise SpeedrunError(f"Only a recipe's code reads options. {self.beyond_fields}")
        super().check()
        self._require_positive(
            *("layers", "heads", "width", "vocab", "seq_len", "rows_per_step", "micro_batch"),
            *("train_shards", "val_tokens", "clip_norm", "adam_eps", "muon_iterations"),
        )
        for name, value in vars(self).items():
            if type(value) is int and value >= 2**31:
                raise SpeedrunError(f"{name} is too large to train. Set it below 2**31.")
        self._require_multiple("val_tokens", self.seq_len, f"seq_len={self.seq_len}")
        limits = dict.fromkeys(("warmup_share", "warmdown_share", "final_lr_share"), 1)
        limits |= {"warmup": self.steps, "warmdown": self.steps, "muon_iterations": 100}
        for name, limit in limits.items():
            self._require(name, (getattr(self, name) or 0) <= limit, remedy=f"{limit} or less")
        self._require_below_one("adam_beta1", "adam_beta2", "muon_momentum")

    @property
    def _mean_keys(self) -> float:
        return self.seq_len / 2

    def _shrunk(self, scale: Scale, contexts: int = 1) -> Self:
        """To a scale below full, with sequences that many times its context."""
        size = SIZES[scale]
        seq_len = size.context * contexts
        update_tokens = size.update_tokens * self.tokens_after(1) // _FULL_UPDATE_TOKENS
        steps = size.run_tokens // update_tokens
        return replace(
            self,
            layers=size.layers,
            heads=2,
            vocab=size.vocab or self.vocab,
            width=size.width,
            steps=steps,
            seq_len=seq_len,
            rows_per_step=update_tokens // seq_len,
            train_shards=None,
            val_tokens=size.val_tokens,
            val_every=steps // size.validations,
            compile=self.compile and {"smoke": False, "sprint": None, "tiny": True}[scale],
        )

    def _require_multiple(self, name: str, unit: int, because: str, least: int = 1) -> None:
        """`least` is in units."""
        value = getattr(self, name)
        if value % unit or value < least * unit:
            raise SpeedrunError(
                f"{name} is {value}, and must be a multiple of {unit}, from {least * unit}, "
                f"to suit {because}. Set {name}={max(value // unit, least) * unit}."
            )

    def _sequences_that_fit(self, memory_gib: float) -> int:
        # GPUs of 16 GiB or less may be too old for bfloat16.
        bfloat16 = self.precision == "bfloat16" or (self.precision == "auto" and memory_gib > 16)
        fixed, per_sequence = self._memory_gib(bfloat16)
        room = math.floor((_USABLE_MEMORY * memory_gib - fixed) / per_sequence)
        if room < 1:
            lower = "seq_len" if fixed < _USABLE_MEMORY * memory_gib else "width, layers or vocab"
            raise SpeedrunError(
                f"The model and one sequence of seq_len={self.seq_len} need about "
                f"{fixed + per_sequence:,.0f} GiB, too much for a GPU of {memory_gib:g} GiB. "
                f"Choose a larger GPU, or lower {lower}."
            )
        return room

    def _memory_gib(self, bfloat16: bool) -> tuple[float, float]:
        """What a GPU holds whatever the micro-batch, and what each sequence adds."""
        item = 2 if bfloat16 else 4
        # Weights, gradients, two moments and a working copy; the logits and their gradient.
        fixed = 20 * self.parameters + 2 * item * LOSS_CHUNK_TOKENS * self.vocab
        # A layer keeps two float32 residuals and 16 widths of activations for the backward pass.
        per_token = (self.layers + 1) * self.width * (8 + 16 * item) * (1 if self.compile else 2)
        return fixed / 2**30, per_token * self.seq_len / 2**30


def halvings(number: int) -> list[int]:
    return [number >> shift for shift in range(1, number.bit_length())]


def largest_divisor(number: int, at_most: int) -> int:
    """The largest divisor of `number` up to `at_most`, and at least 1."""
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return max((d for s in small for d in (s, number // s) if d <= at_most), default=1)
