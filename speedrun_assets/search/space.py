"""The values that a search may give a recipe's fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import Recipe
from training_code.recipes.script import Script
from training_code.runs.codec import decode

Point = dict[str, Any]

_EDGE = 0.1
"""A value within this share of a range's end lies at its edge."""
_MAX_CHOICES = 1000


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.low, self.high

    def __contains__(self, value: object) -> bool:
        return is_number(value) and self.low <= value <= self.high

    def rounded(self, value: float) -> float:
        """To the three digits that tell it from its neighbours, so that it can be typed."""
        if self.whole:
            return round(value)
        span = self.high - self.low
        digits = 2 - math.floor(math.log10(min(value, span) if self.log else span))
        return min(max(round(value, digits), self.low), self.high)

    def distance(self, a: float, b: float) -> float:
        """As a share of the range."""
        low, high, a, b = (math.log(x) if self.log else x for x in (self.low, self.high, a, b))
        return abs(a - b) / (high - low)

    def edge(self, value: float) -> str | None:
        share = self.distance(self.low, value)
        return "low" if share <= _EDGE else "high" if share >= 1 - _EDGE else None


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]
    """In order, if all are numbers."""

    @property
    def ordered(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.values[0], self.values[-1]

    def __contains__(self, value: object) -> bool:
        return value in self.values

    def distance(self, a: object, b: object) -> float:
        steps = abs(self.values.index(a) - self.values.index(b))
        return steps / len(self.values) if self.ordered else min(steps, 1)

    def edge(self, value: object) -> str | None:
        if not self.ordered or len(self.values) == 1:
            return None
        return {self.values[0]: "low", self.values[-1]: "high"}.get(value)


Space = dict[str, Range | Choices]


def is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def holds(space: Space, point: Point) -> bool:
    return all(point[name] in values for name, values in space.items())


def size_of(space: Space) -> float:
    return math.prod(len(v.values) if isinstance(v, Choices) else math.inf for v in space.values())


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads the keys `options.beta` and `env.LR` as tables within a table."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        nested = name in ("options", "env") and isinstance(value, dict)
        flat |= {f"{name}.{key}": each for key, each in value.items()} if nested else {name: value}
    return flat


def parse_space(table: Mapping[str, Any], recipe: Recipe | Script) -> Space:
    space: Space = {}
    for name, values in dotted(table).items():
        try:
            parse = _range if isinstance(values, dict) else _choices
            space[name] = parse(name, values, recipe)
        except SpeedrunError as error:
            raise SpeedrunError(f"space.{name}: {error}") from None
    return space


def _range(name: str, table: dict[str, Any], recipe: Recipe | Script) -> Range:
    for key in table.keys() - {"low", "high", "log"}:
        raise unknown("key", key, ("low", "high", "log"))
    ends = [_value(name, table[key], recipe) for key in ("low", "high") if key in table]
    if len(ends) < 2 or not all(map(is_number, ends)):
        raise SpeedrunError("A range needs two numbers, as in { low = 0.001, high = 0.1 }.")
    low, high, log = *ends, decode(bool, table.get("log", False), "log")
    if low >= high:
        raise SpeedrunError(f"The range from {low} to {high} is empty. Set low below high.")
    if log and low <= 0:
        raise SpeedrunError("A log range cannot start at 0. Raise low, or leave out log.")
    return Range(low, high, log)


def _choices(name: str, listed: object, recipe: Recipe | Script) -> Choices:
    if not (isinstance(listed, list) and 0 < len(listed) <= _MAX_CHOICES):
        raise SpeedrunError(
            f"Give a list of 1 to {_MAX_CHOICES:,} values, or a range such as "
            f"{{ low = 0.001, high = 0.1 }}, not {listed!r:.40}."
        )
    values = [_value(name, value, recipe) for value in listed]
    choices = Choices(tuple(v for index, v in enumerate(values) if v not in values[:index]))
    return Choices(tuple(sorted(choices.values))) if choices.ordered else choices


def _value(name: str, written: object, recipe: Recipe | Script) -> Any:
    """As the recipe would hold it. Whether it suits the other fields is for each trial to find."""
    value = recipe.changed({name: written}).value(name)
    if is_number(value) and not (-(2**31) if "." in name else 0) <= value < 2**31:
        raise SpeedrunError(f"{value} is out of bounds. Give a number from 0 to below 2**31.")
    return value
