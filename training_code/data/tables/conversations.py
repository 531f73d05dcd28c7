"""A field's value as text: a string, a list of parts, or a conversation's turns."""

import json
from typing import Any

FIELDS = ("messages", "conversations", "conversation")

_TURNS = {"role": "content", "from": "value"}
"""Who speaks and what is said, as OpenAI and ShareGPT call them."""
_ROLES = {"human": "user", "gpt": "assistant"}


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(set(keys) <= first.keys() for keys in _TURNS.items())


def text_of(value: Any) -> str:
    """Raises TypeError with the value that is not text."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas has NaN for what is missing
        return ""
    if not isinstance(value, list):
        raise TypeError(value)
    return "\n\n".join(filter(None, map(_turn if is_conversation(value) else _part, value)))


def _turn(turn: Any) -> str:
    for who, what in _TURNS.items():
        if isinstance(turn, dict) and isinstance(role := turn.get(who), str):
            calls = turn.get("tool_calls") or turn.get("function_call")
            said = text_of(turn.get(what)), calls and json.dumps(calls, default=str)
            return f"{_ROLES.get(role, role)}: " + "\n".join(filter(None, said))
    raise TypeError(turn)


def _part(part: Any) -> str:
    """OpenAI gives each part a type, and those such as images have no text."""
    has_parts = isinstance(part, dict) and ("text" in part or "type" in part)
    return text_of(part.get("text") if has_parts else part)
