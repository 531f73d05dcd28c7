"""A field's value as text: a string, a list of parts, or a conversation's turns."""

import json
from typing import Any

FIELDS = ("messages", "conversations", "conversation")

_TURNS = ({"role", "content"}, {"from", "value"})
"""Who speaks and what is said, as OpenAI and ShareGPT call them."""
_ROLES = {"human": "user", "gpt": "assistant"}


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(keys <= first.keys() for keys in _TURNS)


def text_of(value: Any) -> str:
    """Raises TypeError with the value that is not text."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas has NaN for what is missing
        return ""
    if not isinstance(value, list):
        raise TypeError(value)
    return "\n\n".join(filter(None, map(_turn_or_part, value)))


def _turn_or_part(item: Any) -> str:
    if not isinstance(item, dict):
        return text_of(item)
    role = _first_of(item, "role", "from", "speaker")
    said = text_of(_first_of(item, "content", "value", "text"))
    if calls := _first_of(item, "tool_calls", "function_call"):
        said = f"{said}\n{json.dumps(calls, default=str)}".lstrip("\n")
    # OpenAI gives each part a type, and those such as images have no text.
    if item.keys().isdisjoint({"content", "value", "text", "type"}) and not said:
        raise TypeError(item)
    return f"{_ROLES.get(str(role), role)}: {said}" if role else said


def _first_of(item: dict[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
