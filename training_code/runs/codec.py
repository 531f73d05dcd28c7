"""Frozen dataclasses to JSON and back, checked against their type hints.

Jobs run where only torch, numpy and safetensors are certain to exist, hence no validation library.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

from training_code.errors import SpeedrunError, unknown
from training_code.runs.files import publish

FORMAT = 1

T = TypeVar("T")

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Tagged:
    """A family of records. A subclass that sets `kind` is found again by it when decoding.

    Define each subclass in its base's module, or import it in the `__init__` of its base's package.
    Then whoever can name the base has loaded them all.
    """

    kind: ClassVar[str]

    @classmethod
    def kinds(cls) -> dict[str, type]:
        found: dict[str, type] = {cls.kind: cls} if "kind" in vars(cls) else {}
        for subclass in cls.__subclasses__():
            found |= subclass.kinds()
        return found


def encode(value: Any) -> Any:
    """Plain JSON values for a record."""
    if value is None or type(value) in _TYPE_NAMES:
        return value
    if dataclasses.is_dataclass(value):
        tag: dict[str, str] = {"kind": value.kind} if isinstance(value, Tagged) else {}
        cls: type = type(value)
        return tag | {name: encode(getattr(value, name)) for name in _fields_of(cls)}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return value


def decode(hint: Any, value: Any, name: str) -> Any:
    """`value` as the type that `hint` describes. Errors call it `name`."""
    if hint is Any or hint is type(value):
        return value
    origin, args = _parts_of(hint)
    if origin in (types.UnionType, typing.Union):  # only `X | None` is supported
        return None if value is None else decode(args[0], value, name)
    if origin is Literal:
        if value not in args:
            raise unknown(name, str(value), map(str, args))
        return value
    if origin is tuple:
        items = _expect(value, list, "a list", name)
        hints = args[:1] * len(items) if args[-1] is ... else args
        if len(hints) != len(items):
            raise SpeedrunError(f"{name} must have {len(hints)} items, not {len(items)}.")
        return tuple(decode(h, item, name) for h, item in zip(hints, items, strict=True))
    if origin in (dict, Mapping):
        items = _expect(value, dict, "a table", name).items()
        return {key: decode(args[1], item, f"{name}.{key}") for key, item in items}
    if dataclasses.is_dataclass(hint):
        return _decode_record(hint, _expect(value, dict, "a table", name), name)
    if hint is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if hint is int and type(value) is float and value.is_integer():
        return int(value)
    return _expect(value, hint, _TYPE_NAMES[hint], name)


def _expect(value: Any, expected: type, described: str, name: str) -> Any:
    if type(value) is not expected:
        raise SpeedrunError(f"{name} must be {described}, not {value!r:.60}.")
    return value


# A listing decodes thousands of records, and looking into a type takes longer than using it.
hints_of = functools.cache(typing.get_type_hints)


@functools.cache
def _parts_of(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(hint), typing.get_args(hint)


@functools.cache
def _fields_of(cls: Any) -> dict[str, bool]:
    """Whether each is required."""
    fields = dataclasses.fields(cls)
    return {f.name: f.default is f.default_factory is dataclasses.MISSING for f in fields}


@functools.cache
def _of_kind(base: type[Tagged], kind: str, name: str) -> type:
    if kind not in (kinds := base.kinds()):
        raise unknown(f"kind of {name}", kind, kinds)
    return kinds[kind]


def _decode_record(cls: Any, values: dict[str, Any], name: str) -> Any:
    if issubclass(cls, Tagged):
        cls = _of_kind(cls, str(values.get("kind")), name)
    hints = hints_of(cls)
    arguments = {}
    for field, required in _fields_of(cls).items():
        if field in values:
            hint, value = hints[field], values[field]
            arguments[field] = value if hint is type(value) else decode(hint, value, field)
        elif required:
            raise SpeedrunError(f"{name} has no {field!r}.")
    return cls(**arguments)


class DamagedError(SpeedrunError):
    """A record that was read whole, and makes no sense. One that could not be read is not this."""


class NewerFormatError(SpeedrunError):
    """A record that a later version wrote. It is not damaged, so nothing may replace it."""


def dumps(record: Any, indent: int | None = 2) -> str:
    return json.dumps({"format": FORMAT, **encode(record)}, indent=indent, allow_nan=False) + "\n"


def loads(cls: type[T], text: str | bytes, source: object) -> T:
    """The record in `text`. Errors say that it came from `source`."""
    try:
        values = _expect(json.loads(text), dict, "a table", "it")
        version = _expect(values.get("format"), int, "a whole number", "format")
        if version <= FORMAT:
            return cast(T, decode(cls, values, "it"))
    except (ValueError, RecursionError, SpeedrunError) as error:
        raise DamagedError(
            f"{source} is damaged: {str(error).rstrip('.')}. Restore it, or move it away."
        ) from None
    raise NewerFormatError(
        f"{source} has format {version}, and this version of speedrun reads up to {FORMAT}. "
        "Upgrade speedrun to open it."
    )


def write(path: Path, record: Any) -> None:
    publish(path, dumps(record))


def read(cls: type[T], path: Path) -> T:
    return loads(cls, path.read_bytes(), path)
