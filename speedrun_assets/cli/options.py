"""Flags, made from the settings of the same names."""

import dataclasses
import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from modal_resources.runner import Runner
from modal_resources.settings import TYPES, Settings
from training_code.errors import SpeedrunError

Command = Callable[..., object]

_FIELDS = {field.name: field.metadata for field in dataclasses.fields(Settings)}
RUN_FLAGS = [name for name, field in _FIELDS.items() if field.get("flag", name)]


def _option(name: str) -> Any:
    flag, _, metavar = (_FIELDS[name].get("flag") or f"--{name.replace('_', '-')}").partition(" ")
    default = getattr(Settings(), name)
    shown = f" Default: {default}." if default and default != "auto" else ""
    return Option(flag, metavar=metavar or None, help=_FIELDS[name]["description"] + shown)


JsonOption = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
TargetOption = Annotated[str | None, _option("target")]


def open_runner(target: str | None) -> Runner:
    return Runner(Settings.from_env(target=target))


def with_flags(command: Command, *names: str) -> Command:
    """Gives `command` a flag for each of these settings. It takes their values as `options`."""

    @functools.wraps(command)
    def parse(**values: Any) -> None:
        options = {name: values.pop(name) for name in names}
        command(options=options | {"overrides": _assignments(options.get("overrides"))}, **values)

    own = [p for p in signature(command).parameters.values() if p.name != "options"]
    parse.__signature__ = Signature([*own, *map(_flag, names)])  # type: ignore[attr-defined]
    return parse


def _flag(name: str) -> Parameter:
    """One that is left out is None. Choices come as text, so that the settings can suggest one."""
    kind = next((k for k in (bool, int, float) if TYPES[name] in (k, k | None)), str)
    typed: Any = list[str] if name == "overrides" else kind
    annotation: Any = Annotated[typed, _option(name)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _assignments(texts: list[str] | None) -> dict[str, str]:
    assignments = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise SpeedrunError(f"--set takes KEY=VALUE, such as steps=200, not {text!r}.")
        assignments[key.strip()] = value
    return assignments
