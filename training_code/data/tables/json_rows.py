"""JSON as lines, as one array, or as one object that holds a table, such as pandas writes."""

import itertools
from collections.abc import Iterator
from typing import Any

from training_code.data.tables.conversations import is_conversation
from training_code.data.tables.json_scanner import Object, Scanner
from training_code.data.tables.rows import Columns, MissingColumnError, Row, broken
from training_code.data.tables.text import TextFile
from training_code.errors import SpeedrunError

_WRAPPERS = ("data", "rows", "records", "items", "results", "documents", "examples", "texts")
_SAMPLE = 256

Values = Iterator[tuple[int, Any]]
"""Each with its line."""


def read(file: TextFile, columns: Columns) -> Iterator[Row]:
    for line, value in _values(file, columns):
        try:
            yield from _rows(value, columns, file, line)
        except SpeedrunError as error:
            raise broken(file, line, str(error)) from None


def _rows(value: Any, columns: Columns, file: TextFile, line: int) -> Iterator[Row]:
    if isinstance(value, Object):
        try:
            found = columns.find(tuple(key for key, _ in value.pairs))
        except MissingColumnError:
            if (key := _wrapped(value, columns, alone=False)) is None:
                raise
            for item in value[key]:
                yield from _rows(item, columns, file, line)
        else:
            yield found.row([cell for _, cell in value.pairs], file, line)
    elif len(columns.aliases) == 1 and (isinstance(value, str | None) or is_conversation(value)):
        yield Row(dict.fromkeys(columns.aliases, value), str(file), line)
    else:
        raise SpeedrunError(f"{value!r:.40} is not a record. Write each as a JSON object.")


def _values(file: TextFile, columns: Columns) -> Values:
    """The file's records, however they are laid out."""
    scanner = Scanner(file)
    if scanner.peek() == "[":
        yield from _items(scanner)
        if scanner.peek():
            raise scanner.error("more follows the array's end. Keep one array.")
    elif scanner.peek() == "{" and (table := _table(file, columns)):
        yield from table
    else:
        while scanner.peek():
            yield scanner.line, scanner.value()


def _table(file: TextFile, columns: Columns) -> Values | None:
    """The records of a file that is a single object, unless that object is a record itself."""
    scanner = Scanner(file)
    outline = Object(_first((key, _sample(scanner)) for key in scanner.members()))
    if scanner.peek() or not outline:
        return None
    try:
        if columns.are_in(outline):
            fields = columns.find(tuple(outline)).fields
            if len(fields) == 1 and _are_records(outline[fields[0]]):
                return _under(file, fields[0])
            return _zipped(file, fields) if all(_is_column(outline[f]) for f in fields) else None
        if isinstance(names := outline.get("columns"), list) and _is_grid(outline.get("data")):
            names = list(map(str, names))
            return (
                (n, Object([*zip(names, row, strict=False)])) for n, row in _under(file, "data")
            )
        if (key := _wrapped(outline, columns, alone=True)) is not None:
            return _under(file, key)
        by_id = all(isinstance(value, Object) for value in outline.values())
        if by_id and _has_row_labels(outline):
            columns.find(tuple(outline))  # refuses it by its columns, and not by these labels
    except SpeedrunError as error:
        raise broken(file, 1, str(error)) from None
    return _items(Scanner(file)) if by_id or all(map(str.isdigit, outline)) else None


def _wrapped(record: Object, columns: Columns, alone: bool) -> str | None:
    """The key under which an export such as {"data": [...]} keeps its records.

    Beside prose of the object's own, a list is rather of its links or its tags.
    """
    lists = {key: value for key, value in record.items() if value and isinstance(value, list)}
    named = [key for key in lists if key in _WRAPPERS]
    keys = named or [key for key in lists if _are_records(lists[key])]
    prose = max((len(t) for t in _strings([record]) if " " in t or not t.isascii()), default=0)
    longest = max((len(text) for key in keys for text in _strings(lists[key])), default=0)
    # A telling name, or being the whole file, speaks for the list. Both together settle it.
    if not (named and alone) and prose > (longest if named or alone else 0):
        return None
    if len(keys) > 1:
        keys = [k for k in keys if isinstance(lists[k][0], Object) and columns.are_in(lists[k][0])]
    if len(keys) > 1:
        raise SpeedrunError(
            f"it has records under both {keys[0]!r} and {keys[1]!r}. Give each list its own file."
        )
    return next(iter(keys), None)


def _strings(records: list[Any]) -> Iterator[str]:
    values = (v for item in records for v in (item.values() if isinstance(item, dict) else [item]))
    return (value for value in values if isinstance(value, str))


def _has_row_labels(table: Object) -> bool:
    """As pandas writes by default: each column an object, by row number."""
    return all(label.isdigit() for column in table.values() for label in column)


def _are_records(value: Any) -> bool:
    first = value[0] if value and isinstance(value, list) else None
    return isinstance(first, Object) and not is_conversation(value)


def _is_column(value: Any) -> bool:
    return isinstance(value, Object | list) and not is_conversation(value)


def _is_grid(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, list) for row in value)


def _zipped(file: TextFile, fields: tuple[str, ...]) -> Values:
    """Columns that follow one another are read side by side, each by a scanner of its own."""
    for cells in itertools.zip_longest(*(_cells(file, field) for field in fields)):
        if None in cells or len({key for key, _, _ in cells}) > 1:
            raise broken(file, 1, "its columns do not have the same rows. Save it as JSONL.")
        yield cells[0][1], Object([*zip(fields, (value for _, _, value in cells), strict=True)])


def _under(file: TextFile, wanted: str) -> Values:
    return ((line, value) for _, line, value in _cells(file, wanted))


def _cells(file: TextFile, wanted: str) -> Iterator[tuple[str, int, Any]]:
    """The key, line and value of each member of the container under the key `wanted`."""
    scanner = Scanner(file)
    for key in scanner.members():
        if key == wanted and scanner.at_container():
            yield from ((row, scanner.line, scanner.value()) for row in scanner.members())
        else:
            _sample(scanner)


def _items(scanner: Scanner) -> Values:
    return ((scanner.line, scanner.value()) for _ in scanner.members())


def _sample(scanner: Scanner) -> Any:
    """Pass the next value, of any size. Only the first members of a container are kept."""
    if not scanner.at_container():
        return scanner.value()
    is_array = scanner.peek() == "["
    pairs = _first((key, scanner.value()) for key in scanner.members())
    return [value for _, value in pairs] if is_array else Object(pairs)


def _first(pairs: Iterator[tuple[str, Any]]) -> list[tuple[str, Any]]:
    kept = list(itertools.islice(pairs, _SAMPLE))
    for _ in pairs:
        pass
    return kept
