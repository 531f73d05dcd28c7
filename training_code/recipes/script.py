"""The user's own training script with a name: what becomes an asset."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from training_code.data.spec import VOCAB, Need
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe, Scale, parse_value

TRIAL_GPU = "L4"
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SET_BY_US = ("SPEEDRUN_", "DATA_PATH", "MASTER_", "TORCHELASTIC_")


@dataclass(frozen=True, kw_only=True)
class Script:
    name: str
    description: str
    script: str
    """The file that torchrun starts, relative to the working folder."""
    files: dict[str, str]
    """The working folder's contents in base64, by relative path. The script is one of them."""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    """The names of further variables, whose values come from the shell or from Modal's secrets."""
    packages: tuple[str, ...] = ()
    """What pip adds to a cloud image."""
    index_urls: tuple[str, ...] = ()
    cuda: str | None = None
    """The version of CUDA's toolkit that a cloud image has."""
    dockerfile: str | None = None
    """The text of a Dockerfile that replaces the cloud image."""
    train_shards: int = 9
    """How many training shards it finds, if the data has that many. With 0 it gets no data."""
    reports_loss: bool = True
    """Otherwise its exit status alone says that it succeeded."""
    ray_job: bool = False
    """It runs once, as the driver of a Ray cluster, and not on every rank."""
    nodes: int | None = None
    vocab: int | None = None
    """Its shards hold only the first so many of GPT-2's tokens."""
    val_tokens: int | None = None
    """How many it is said to validate on, from the top of the validation shard."""
    gpu: str | None = None
    """What it runs on in the cloud, unless the user names another."""
    minutes: float | None = None
    """How long one run takes there, compilation included, for the cost estimate."""

    def default_gpu(self, scale: Scale) -> str:
        return self.gpu or (Recipe.default_gpu if scale == "full" else TRIAL_GPU)

    def need(self) -> Need:
        return Need(train_shards=self.train_shards, vocab=self.vocab or VOCAB)

    def resolve(self, scale: Scale, overrides: Mapping[str, Any] | None = None) -> Self:
        """A script scales itself, if at all."""
        return self.changed(overrides or {})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """With `args` or some `env.NAME` set. None removes a variable."""
        env, args = dict(self.env), self.args
        for name, value in changes.items():
            if name == "args":
                args = _arguments(value)
            elif name.startswith("env."):
                variable = _variable(name.removeprefix("env."), value)
                env = {k: v for k, v in env.items() if k != variable or value is not None}
                env |= {} if value is None else {variable: str(value)}
            else:
                raise SpeedrunError(
                    f"{self.name} is a script, which has no field {name!r}. "
                    "Set env.NAME=VALUE, or args."
                )
        return replace(self, env=env, args=args)

    def value(self, name: str) -> Any:
        """A variable that holds a number is that number, so that a search can draw it."""
        if name == "args":
            return self.args
        text = self.env.get(name.removeprefix("env."))
        number = text and parse_value(text)
        return number if type(number) in (int, float) and str(number) == text else text


def _variable(name: str, value: object) -> str:
    if not VARIABLE.fullmatch(name):
        raise SpeedrunError(f"env has {name!r}. Name a variable, such as TRAIN_SEED.")
    if name.startswith(_SET_BY_US):
        raise SpeedrunError(f"env.{name} is set by speedrun itself. Leave it out.")
    if (value is not None and type(value) not in (str, int, float)) or "\0" in str(value):
        raise SpeedrunError(f"env.{name} is {value!r:.40}. Give text or a number.")
    return name


def _arguments(value: object) -> tuple[str, ...]:
    """A list, or text as a shell would split it."""
    try:
        words = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
        words = shlex.split(words) if isinstance(words, str) else words
    except ValueError:
        words = None
    if not (isinstance(words, list | tuple) and all(type(w) in (str, int, float) for w in words)):
        raise SpeedrunError(f"args is {value!r:.60}. Give a list, or text like '--lr 0.05'.")
    return tuple(map(str, words))
