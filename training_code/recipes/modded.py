"""The sizes of the modded-nanogpt record. Its structure is fixed, in `modded/model.py`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from training_code.data.spec import EOT, SMALL_VOCABS, Need
from training_code.errors import SpeedrunError
from training_code.recipes.base import SPRINT_VAL_TOKENS, SPRINT_VOCAB, Recipe, Scale
from training_code.recipes.gpt import halvings
from training_code.recipes.modded_schedule import Schedule

MICRO_BATCHES = 8
"""In every update, however many ranks share them."""
WORLD_SIZES = (1, 2, 4, 8)

_PUBLISHED_STEPS = 1575
_PUBLISHED_LENGTHS = {"extension_steps": 40, "momentum_warmup": 300, "momentum_cooldown": 50}
_KEPT_SHARE = 0.8
"""Of FineWeb, once document tails are dropped. The published logs suggest 0.83."""
_PASS_TOKENS = 8192
"""Micro-batches run side by side up to this many tokens: small ones alone are mostly overhead."""

_SCALES: dict[Scale, dict[str, Any]] = {
    "full": {},
    "sprint": {
        "steps": 260,
        "heads": 2,
        "head_dim": 48,
        "vocab": SPRINT_VOCAB,
        "bos": SPRINT_VOCAB - 1,
        "bigram_rows": 5 * SPRINT_VOCAB,
        "block": 8,
        "micro_tokens": (96, 192, 288),
        "max_doc": 128,
        "split_docs": 128,
        "val_micro_tokens": 2048,
        "val_tokens": SPRINT_VAL_TOKENS,
        "val_every": 25,
        "single_pass": False,
        "compile": None,
    },
    "tiny": {
        "steps": 120,
        "head_dim": 8,
        "bigram_rows": 32_768,
        "block": 8,
        "micro_tokens": (96, 192, 288),
        "max_doc": 128,
        "split_docs": 512,
        "val_micro_tokens": 512,
        "val_tokens": 16_384,
        "val_every": 30,
        "single_pass": False,
    },
    "smoke": {
        "steps": 10,
        "heads": 2,
        "head_dim": 8,
        "bigram_rows": 1024,
        "block": 2,
        "micro_tokens": (16, 32, 48),
        "max_doc": 32,
        "split_docs": 128,
        "val_micro_tokens": 64,
        "val_tokens": 256,
        "val_every": 5,
        "single_pass": False,
        "compile": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class ModdedRecipe(Recipe):
    """The defaults are the published run."""

    kind: ClassVar[str] = "modded"
    app: ClassVar[str] = "modded-nanogpt"
    wandb_project: ClassVar[str] = "modded-nanogpt-run"
    extras: ClassVar[tuple[str, ...]] = ("flash-attention-3",)
    cold_compile_s: ClassVar[float] = 420.0
    eot_field: ClassVar[str] = "bos"
    model_fields: ClassVar[tuple[str, ...]] = ("heads", "head_dim", "vocab", "bos", "bigram_rows")
    schedule_fields: ClassVar[tuple[str, ...]] = (
        *Recipe.schedule_fields,
        *("adam_lr", "muon_lr", "train_shards", *_PUBLISHED_LENGTHS),
        *("adam_beta1", "adam_beta2", "adam_eps", "weight_decay", "muon_decay", "muon_momentum"),
        *("lr_peaks", "cooldown_share", "final_lr_share"),
    )

    heads: int = 6
    head_dim: int = 128
    vocab: int = EOT + 1
    bos: int = EOT
    """The token that starts a document."""
    bigram_rows: int = 251_520
    block: int = 128
    """Attention windows are multiples of this many tokens."""
    short_windows: tuple[int, int, int, int] = (1, 3, 5, 6)
    long_windows: tuple[int, int, int, int] = (3, 7, 11, 13)
    """In blocks, by stage. Early on, a short reach is cheap and loses little."""
    final_window: int = 20
    """The long one of the last validation."""

    steps: int = _PUBLISHED_STEPS
    """The extension included. The next three keep their published share of it unless set."""
    extension_steps: int | None = None
    momentum_warmup: int | None = None
    momentum_cooldown: int | None = None
    adam_lr: float = 0.008
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    """None leaves each group of parameters its own."""
    adam_eps: float = 1e-10
    weight_decay: float = 0.005
    """Adam's, which each group multiplies."""
    muon_lr: float = 0.023
    muon_decay: float = 1.2
    muon_momentum: float = 0.95
    muon_iterations: int = 5
    lr_peaks: tuple[float, float, float] = (1.0, 1.52, 1.73)
    """Multiples of the learning rates, by stage."""
    cooldown_share: float = 0.55
    final_lr_share: float = 0.1
    fp8: bool = True
    """Train the head's matmuls in FP8 where the GPU can."""

    micro_tokens: tuple[int, int, int] = (16_384, 32_768, 49_152)
    """In a micro-batch, by stage."""
    max_doc: int = 2048
    """Training takes at most this many tokens of a document, and drops the rest."""
    split_docs: int | None = None
    """Read a longer document as several of this length, so that a small corpus goes further."""
    train_shards: int | None = None
    """Read at most this many training shards."""
    single_pass: bool = True
    """Refuse to see any document twice."""

    val_every: int = 250
    val_micro_tokens: int = 262_144
    val_tokens: int = 10_485_760

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // 128) * 128

    @property
    def schedule(self) -> Schedule:
        lengths = {name: self._length(name) for name in _PUBLISHED_LENGTHS}
        return Schedule(
            scheduled_steps=self.steps - lengths["extension_steps"],
            stage_micro_tokens=self.micro_tokens,
            block=self.block,
            short_windows=self.short_windows,
            long_windows=self.long_windows,
            final_window=self.final_window,
            lr_peaks=self.lr_peaks,
            final_lr_share=self.final_lr_share,
            cooldown_share=self.cooldown_share,
            peak_momentum=self.muon_momentum,
            starts_tied=not self.init_from,
            **lengths,
        )

    def _length(self, name: str) -> int:
        chosen: int | None = getattr(self, name)
        share = -(-_PUBLISHED_LENGTHS[name] * self.steps // _PUBLISHED_STEPS)
        return min(share, self.steps - 1) if chosen is None else chosen

    def tokens_after(self, steps: int) -> int:
        schedule = self.schedule
        return MICRO_BATCHES * sum(
            max(min(stage.stop, steps) - stage.start, 0) * schedule.micro_tokens(stage.start)
            for stage in schedule.stages
        )

    def flops(self) -> float:
        """Attention is counted at its windows in the third stage, with no document in the way."""
        windows = self.schedule.windows(self.schedule.stages[2].start)
        attention = 2 * self.width * (8 * windows.short + 2 * windows.long)
        per_token = self._matrix_weights + self.padded_vocab * self.width + attention
        return 6.0 * per_token * self.tokens_after(self.steps)

    def need(self) -> Need:
        longest = max(self.micro_tokens) + 1
        if self.split_docs is None:
            update_tokens = MICRO_BATCHES * longest
            train_tokens = math.ceil(self.tokens_after(self.steps) / _KEPT_SHARE) + update_tokens
        else:  # At worst every document is full length, and the last gives a single token.
            documents = longest // min(self.max_doc, self.split_docs) + 1
            update_tokens = MICRO_BATCHES * documents * self.split_docs
            train_tokens = self.steps * update_tokens
        return Need(
            val_tokens=self.val_tokens + 1,
            val_step=self.val_micro_tokens,
            train_shards=self.train_shards,
            train_tokens=train_tokens,
            read_tokens=update_tokens,
            update_tokens=update_tokens,
            single_pass=self.single_pass,
            vocab=self.vocab if self.vocab in SMALL_VOCABS else self.padded_vocab,
            eot=self.bos,
        )

    def validating_on(self, tokens: int) -> dict[str, Any]:
        if tokens >= self.val_micro_tokens:
            return super().validating_on(tokens)
        fitting = max(tokens // self._token_unit, 1) * self._token_unit
        return {"val_tokens": fitting, "val_micro_tokens": fitting}

    def for_less_data(self) -> Iterator[dict[str, Any]]:
        repeat = {"single_pass": False} if self.single_pass else {}
        yield repeat
        unit = self._token_unit
        for units in halvings(max(self.micro_tokens) // (3 * unit)):
            micro_tokens = [stage * units * unit for stage in (1, 2, 3)]
            split_docs = min(self.split_docs or self.max_doc, units * unit)
            yield repeat | {"micro_tokens": micro_tokens, "split_docs": split_docs}

    @property
    def _token_unit(self) -> int:
        return math.lcm(16, self.block)

    def at_scale(self, scale: Scale) -> Self:
        return replace(self, **_SCALES[scale])

    def fitted(self, ranks: int, memory_gib: float | None) -> Self:
        if ranks not in WORLD_SIZES:
            raise SpeedrunError(
                f"The record deals {MICRO_BATCHES} micro-batches evenly to its ranks, so it cannot "
                f"use {ranks}. Run it on 1, 2, 4 or 8 GPUs or processes."
            )
        if memory_gib is not None and (peak_gib := self.peak_memory_gib(ranks)) > memory_gib:
            raise SpeedrunError(
                f"The record needs about {peak_gib:.0f} GiB on each GPU, and this one has "
                f"{memory_gib:.0f}. Its micro-batches cannot be split. Choose a larger GPU, or "
                "--scale sprint."
            )
        return self

    def micro_batches_per_pass(self, ranks: int) -> int:
        """Micro-batches that go through the model together."""
        fitting = (count for count in (2, 4, 8) if count * max(self.micro_tokens) <= _PASS_TOKENS)
        return min(max(fitting, default=1), MICRO_BATCHES // ranks)

    def grad_accum(self, ranks: int) -> int:
        return MICRO_BATCHES // ranks // self.micro_batches_per_pass(ranks)

    def peak_memory_gib(self, ranks: int) -> float:
        return self.least_memory_gib(ranks) + 4  # a chunk of logits, CUDA and NCCL

    def least_memory_gib(self, ranks: int) -> float:
        item = 4 if self.precision == "float32" else 2
        embeddings = (7 * self.padded_vocab + self.bigram_rows) * self.width
        weights = embeddings + self._matrix_weights
        # Every rank holds the weights and their gradient, and a share of two float32 states and
        # of the reduced gradient. The backward pass also builds embeddings' gradients in float32.
        held = weights * (2 * item + (8 + 2 * item) / ranks) + embeddings * (4 + item)
        # Values per token and channel: 11 layers keep about 22 each, and validation keeps none.
        training = 11 * 22 * max(self.micro_tokens) * self.micro_batches_per_pass(ranks)
        activations = max(training, 30 * self.val_micro_tokens) * self.width * item
        return (held + activations) / 2**30

    @property
    def _matrix_weights(self) -> int:
        return (10 * 4 + 11 * 8) * self.width**2

    def check(self) -> None:
        super().check()
        self._require_positive(
            "block", "split_docs", "train_shards", "val_micro_tokens", "val_tokens"
        )
        self._require_positive("final_window", "cooldown_share", "adam_eps", "muon_iterations")
        self._require_below_one("adam_beta1", "adam_beta2", "muon_momentum")
        rules = (
            ("muon_iterations", self.muon_iterations <= 100, "100 or less"),
            ("cooldown_share", self.cooldown_share <= 1, "1 or less"),
            ("lr_peaks", all(0 <= peak < math.inf for peak in self.lr_peaks), "numbers, 0 or more"),
            ("short_windows", min(self.short_windows) > 0, "four numbers of blocks, from 1"),
            (
                "long_windows",
                self.long_windows[0] > 0 and list(self.long_windows) == sorted(self.long_windows),
                "four numbers of blocks, from 1, that never fall",
            ),
            ("heads", self.heads >= 2 and self.heads % 2 == 0, "an even number: heads pair up"),
            ("head_dim", self.head_dim >= 8 and self.head_dim % 4 == 0, "a multiple of 4, from 8"),
            ("bos", self.bos < self.vocab, f"a token below vocab, {self.vocab}"),
            ("bigram_rows", 2 <= self.bigram_rows < 2**31, "at least 2, and below 2**31"),
            ("max_doc", self.max_doc >= 2, "at least 2"),
            (
                "micro_tokens",
                all(tokens > 0 and tokens % 16 == 0 for tokens in self.micro_tokens),
                "three positive multiples of 16",
            ),
            (
                "val_tokens",
                self.val_tokens % self.val_micro_tokens == 0,
                f"a multiple of val_micro_tokens, {self.val_micro_tokens}",
            ),
            (
                "extension_steps",
                self.schedule.scheduled_steps > 0,
                f"less than steps, {self.steps}",
            ),
        )
        for name, holds, remedy in rules:
            self._require(name, holds, remedy=remedy)
