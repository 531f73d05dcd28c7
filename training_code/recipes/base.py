"""What every recipe can say about itself without torch."""

import dataclasses
import json
import math
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from training_code.data.spec import EOT, Need
from training_code.errors import SpeedrunError, unknown
from training_code.ideas.source import Source
from training_code.runs.codec import Tagged, decode, encode, hints_of

Scale = Literal["smoke", "tiny", "sprint", "full"]
SCALES: tuple[Scale, ...] = typing.get_args(Scale)

TARGET_LOSS = 3.28
SPRINT_VOCAB = 2048
SPRINT_VAL_TOKENS = 16_384


@dataclass(frozen=True, kw_only=True)
class Recipe(Tagged, ABC):
    """Fixes the tokens and the gradient of every update. `kind` names its family's package."""

    app: ClassVar[str]
    """The Modal app that its jobs run under."""
    wandb_project: ClassVar[str]
    track: ClassVar[int] = 1
    """Of the contest. Track 1 counts seconds, and track 3 updates."""
    default_gpu: ClassVar[str] = "H100:8"
    default_cpu_ranks: ClassVar[int] = 1
    language_model: ClassVar[bool] = True
    """It trains on token shards, and not on sentence pairs."""
    always_profiled: ClassVar[bool] = False
    extras: ClassVar[tuple[str, ...]] = ()
    """What a cloud image must add for it."""
    cold_compile_s: ClassVar[float] = 120.0
    """On a GPU, for the cost estimate."""
    eot_field: ClassVar[str | None] = None
    """The field that holds the id between documents."""
    model_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that weights cannot be carried across."""
    splitting_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that only divide the work, and so may change when a run moves to other hardware."""
    schedule_fields: ClassVar[tuple[str, ...]] = ("steps", "val_every", "stop_at_target")
    """Fields that no compiled graph depends on."""
    beyond_fields: ClassVar[str] = (
        "For an idea of your own, give `code` to a step of the ladder or to track_3."
    )

    steps: int
    val_every: int
    """Updates between validations. The first and the last always take place."""
    stop_at_target: bool = False
    compile: bool | None = True
    """None suits a short run: it builds a CPU's kernels, which takes seconds, and nothing else."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the matmuls. `auto` is bfloat16 where the hardware is fast at it."""
    init_from: str | None = None
    """The run whose weights and sizes it starts from: ASSET, ASSET/FINGERPRINT or a folder."""

    @property
    def values(self) -> dict[str, Any]:
        """By the names that `--set` takes, to show and to compare."""
        values: dict[str, Any] = encode(self)
        return values

    @property
    def sizes(self) -> dict[str, Any]:
        """What a recipe that starts from this one's weights must have too."""
        return {name: getattr(self, name) for name in self.model_fields}

    @property
    def own_code(self) -> Source | None:
        return getattr(self, "code", None)

    def value(self, name: str) -> Any:
        """Of anything that `--set` takes. None for an option that is not set."""
        return self.values.get(name) if "." in name else getattr(self, name)

    @property
    def shape(self) -> str:
        """Recipes that share it compile once between them."""
        return json.dumps({k: v for k, v in self.values.items() if k not in self.schedule_fields})

    @abstractmethod
    def tokens_after(self, steps: int) -> int:
        """Tokens trained on in the first `steps` updates."""

    @abstractmethod
    def flops(self) -> float:
        """The model's FLOPs over the whole run, forward and backward."""

    @abstractmethod
    def need(self) -> Need: ...

    @abstractmethod
    def at_scale(self, scale: Scale) -> Self:
        """This full-size recipe, shrunk with every technique still at work."""

    @abstractmethod
    def fitted(self, ranks: int, memory_gib: float | None) -> Self:
        """With its work split over `ranks` GPUs of that memory (None: CPUs), or refused."""

    def least_memory_gib(self, ranks: int) -> float:
        """That one rank needs on any device, once fitted."""
        return 0.0

    def validating_on(self, tokens: int) -> dict[str, Any]:
        """Changes that make it validate on as much as it can of so many tokens."""
        step = self.need().val_step
        return {"val_tokens": max(tokens // step, 1) * step}

    def for_less_data(self) -> Iterator[dict[str, Any]]:
        """Changes that make it ask less of its training data, the mildest first."""
        yield from ()

    @abstractmethod
    def grad_accum(self, ranks: int) -> int:
        """Micro-batches that each rank runs per update, once fitted."""

    @abstractmethod
    def peak_memory_gib(self, ranks: int) -> float:
        """An estimate for one GPU, once fitted."""

    def validates_after(self, step: int) -> bool:
        return step == self.steps or step % self.val_every == 0

    def broken_rules(self, scale: Scale) -> list[str]:
        """Those of its track that only the recipe can know of."""
        return ["it starts from trained weights"] if self.init_from else []

    def check(self) -> None:
        """Refuse values that cannot train. Families add their own rules."""
        for name, value in encode(self).items():
            if type(value) in (int, float):
                self._require(name, 0 <= value < math.inf, remedy="a finite number, 0 or more")
        self._require_positive("steps", "val_every")
        if self.init_from and not self.language_model:
            raise SpeedrunError("init_from is for language models. Here, set model instead.")

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """With some fields set, to JSON values or to text as typed after `--set`."""
        hints = hints_of(type(self))
        names = [field.name for field in dataclasses.fields(self)]
        values = {}
        for name, value in changes.items():
            if name not in names:
                raise SpeedrunError(
                    f"{unknown('recipe field', name, names, 60)} {self.beyond_fields}"
                )
            if isinstance(value, str) and hints[name] is not str:
                parsed = parse_value(value)
                value = value if hints[name] == str | None and parsed is not None else parsed
            try:
                values[name] = decode(hints[name], value, name)
            except SpeedrunError as error:
                is_a_choice = typing.get_origin(hints[name]) is Literal
                raise SpeedrunError(f"{error} {self.beyond_fields * is_a_choice}".strip()) from None
        eot = self.eot_field
        if eot and "vocab" in values and EOT > getattr(self, eot) == vars(self)["vocab"] - 1:
            values.setdefault(eot, min(values["vocab"] - 1, EOT))  # it stays a small one's last
        return dataclasses.replace(self, **values)

    def difference(self, other: "Recipe") -> dict[str, tuple[Any, Any]]:
        """The fields that differ, each with `other`'s value and then this one's."""
        ours, theirs = self.values, other.values
        options = [name for name in theirs if "." in name]
        pairs = {name: (theirs.get(name), ours.get(name)) for name in (*ours, *options)}
        return {name: (old, new) for name, (old, new) in pairs.items() if old != new}

    def _require(self, name: str, holds: bool, *, remedy: str) -> None:
        if not holds:
            raise SpeedrunError(f"{name} is {getattr(self, name)}. Set it to {remedy}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise SpeedrunError(f"{name} is {value}. Set it above 0.")

    def _require_below_one(self, *names: str) -> None:
        for name in names:
            self._require(name, (getattr(self, name) or 0) < 1, remedy="less than 1")


def parse_value(text: str) -> Any:
    """A value as people type it: 3e-4, .5, 1_000, True, none, [1, 2], or a bare word."""
    word = text.strip()
    if word.lower() in ("true", "false", "none", "null"):
        return {"true": True, "false": False}.get(word.lower())
    for parse in (int, float, json.loads):
        try:
            return parse(word)
        except (ValueError, RecursionError):
            continue
    return text
