"""JSON one value at a time, so that memory follows the largest record.

A streaming parser such as ijson would refuse NaN, which Python writes, and garble the half
characters of scraped text. So the standard decoder runs over a window of the file.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from training_code.data.tables import limits
from training_code.data.tables.rows import broken
from training_code.data.tables.text import TextFile
from training_code.errors import SpeedrunError

_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined bring their byte-order marks along
_LONGEST_LITERAL = len(r"\ud83d\ude00")
_TOO_DEEP = f"a record is nested deeper than the limit of {limits.NESTING}. Flatten it."
_CONTAINERS = {"[": ("]", "array"), "{": ("}", "object")}


class Object(dict[str, Any]):
    """Remembers every key and value, so that a repeated key is seen."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


class Scanner:
    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._file = file
        self._chunks = file.chunks()
        self._window, self._at = "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=Object).raw_decode

    def at_container(self) -> bool:
        return self.peek() in _CONTAINERS

    def members(self) -> Iterator[str]:
        """Enter an array or an object. The caller takes a value after each key, which is empty in
        an array.
        """
        (end, kind), line = _CONTAINERS[self.peek()], self.line
        self._at += 1
        while not self._take(end):
            if not self.peek():
                raise self.error(f"the file ends inside its {kind}. Copy it again.")
            key = self.value() if kind == "object" else ""
            if kind == "object" and not (isinstance(key, str) and self._take(":") and self.peek()):
                raise broken(self._file, line, _invalid("Expecting a key and its value", self.line))
            yield key

    def peek(self) -> str:
        """The first character of the next value: none at the end of the file."""
        while True:
            gap = _GAP.match(self._window, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._window) - _LONGEST_LITERAL
                if (near_end or error.msg.startswith("Unterminated")) and self._widen():
                    continue
                line = self.line + self._window.count("\n", self._at, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise self.error(_invalid(cause, line)) from None
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except ValueError:
                raise self.error("a number is too long. Quote it.") from None
            cut_number = end >= len(self._window) - len("e-") and isinstance(value, int | float)
            if cut_number and self._widen():
                continue
            if end - self._at > limits.RECORD_CHARS:
                raise self.error(limits.too_long())
            text = self._window[self._at : end]  # counting is far quicker than walking the value
            if text.count("[") + text.count("{") > limits.NESTING and _is_too_deep(value):
                raise self.error(_TOO_DEEP)
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Double what is left of the window, which keeps a long record's cost linear."""
        left_chars = len(self._window) - self._at
        if left_chars > limits.RECORD_CHARS:
            raise self.error(limits.too_long())
        added, added_chars = [], 0
        for chunk in self._chunks:
            added.append(chunk)
            added_chars += len(chunk)
            if added_chars > min(left_chars, limits.RECORD_CHARS - left_chars):
                break
        if added:
            self._window, self._at = "".join([self._window[self._at :], *added]), 0
        return bool(added)

    def error(self, cause: str) -> SpeedrunError:
        return broken(self._file, self.line, cause)


def _is_too_deep(value: Any) -> bool:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth > limits.NESTING


def _invalid(cause: str, line: int) -> str:
    return f"this is not valid JSON ({cause} on line {line:,}). Fix it."
