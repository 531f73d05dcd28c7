"""What every reader yields, and how it finds the wanted columns."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from training_code.errors import SpeedrunError


class Row(NamedTuple):
    values: dict[str, Any]
    """By wanted name: text from CSV and TSV, typed values from JSON and parquet."""
    file: str
    number: int
    unit: str = "line"
    fields: tuple[str, ...] = ()
    """What the file calls the wanted columns."""

    def error(self, cause: str) -> SpeedrunError:
        return broken(self.file, self.number, cause, self.unit)


def broken(file: object, number: int, cause: str, unit: str = "line") -> SpeedrunError:
    return SpeedrunError(f"{file}, {unit} {number:,}: {cause}")


class MissingColumnError(SpeedrunError):
    """These names are not the header that is wanted."""


class Found(NamedTuple):
    places: dict[str, int]
    """By wanted name."""
    fields: tuple[str, ...]

    def row(self, cells: Sequence[Any], file: object, number: int, unit: str = "line") -> Row:
        values = {name: cells[place] for name, place in self.places.items()}
        return Row(values, str(file), number, unit, self.fields)


class Columns:
    """Wanted columns, each with its other names. Case, spaces and punctuation do not count.

    A column's own name goes before its other names, and those before the `last_resort`.
    """

    def __init__(
        self,
        aliases: Mapping[str, Sequence[str]],
        last_resort: Sequence[str] = (),
        remedy: str = "",
    ) -> None:
        self.aliases, self._last_resort, self._remedy = aliases, last_resort, remedy
        self.find = functools.lru_cache(maxsize=64)(self._find)

    def are_in(self, names: Iterable[str]) -> bool:
        try:
            return bool(self.find(tuple(names)))
        except MissingColumnError:
            return False

    def _find(self, names: tuple[str, ...]) -> Found:
        keys = [_key(name) for name in names]
        found = {}
        for wanted, aliases in self.aliases.items():
            ranks = ({*map(_key, rank)} for rank in ([wanted], aliases, self._last_resort))
            matches = ([i for i, key in enumerate(keys) if key in rank] for rank in ranks)
            places = next(filter(None, matches), [])
            if len(places) > 1:
                rivals = " and ".join(repr(names[i]) for i in places[:2])
                remedy = self._remedy if len({keys[i] for i in places}) > 1 else ""
                raise SpeedrunError(
                    f"both {rivals} could be the {wanted!r} column. {remedy or 'Rename one.'}"
                )
            if not places:
                seen = ", ".join(f"{name!r:.40}" for name in names[:40]) or "none"
                raise MissingColumnError(
                    f"no column is called {' or '.join(map(repr, (wanted, *aliases)))}. Its "
                    f"columns are: {seen}. {self._remedy or f'Rename the right one to {wanted!r}.'}"
                )
            found[wanted] = places[0]
        return Found(found, tuple(names[place] for place in found.values()))


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name[:200]).casefold()
