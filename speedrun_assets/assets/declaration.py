"""An asset by its plain name, and the names that it gets in a graph."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from speedrun_assets.catalog import SHARDS
from speedrun_assets.checks import Finding
from training_code.errors import SpeedrunError
from training_code.runs.codec import FORMAT

SETTINGS, SESSION, OUTPUTS = "speedrun", "speedrun_session", "speedrun_io_manager"
"""The resources."""


@dataclass(frozen=True, kw_only=True)
class Asset:
    name: str
    work: Callable[[Any], Iterator[Any]]
    """Takes the `AssetSession`, and yields Dagster's events."""
    description: str
    group: str
    kinds: set[str]
    code_version: str = str(FORMAT)
    deps: Sequence[str] = ()
    checks: Sequence[Callable[..., Finding]] = ()
    automation_condition: dg.AutomationCondition[Any] | None = None

    @property
    def reads_shards(self) -> bool:
        return SHARDS in (self.name, *self.deps)


@dataclass(frozen=True)
class Namespace:
    """How the assets sit in a graph that may hold others."""

    prefix: tuple[str, ...] = ()
    corpus: dg.AssetKey | None = None
    retry_policy: dg.RetryPolicy | None = None

    @classmethod
    def of(
        cls, prefix: str | Sequence[str] | None, corpus: Any, retry_policy: dg.RetryPolicy | None
    ) -> Self:
        parts = tuple(prefix.split("/") if isinstance(prefix, str) and prefix else prefix or ())
        if not all(re.fullmatch(r"[A-Za-z]\w*", part, re.ASCII) for part in parts):
            raise SpeedrunError(
                f"key_prefix is {prefix!r}. Use letters, digits and underscores, from a letter on."
            )
        return cls(parts, corpus and dg.AssetKey.from_coercible_or_definition(corpus), retry_policy)

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, asset])

    def name(self, name: str) -> str:
        """Of a group, job, schedule, sensor or resource."""
        return "_".join([*self.prefix, name])
