"""CSV and TSV. The header tells the separator, and the rows tell how quotes are meant."""

import csv
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from training_code.data.spec import counted
from training_code.data.tables import limits
from training_code.data.tables.rows import Columns, Found, MissingColumnError, Row, broken
from training_code.data.tables.text import TextFile
from training_code.errors import SpeedrunError

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # for a single column; text never holds it
_TITLE_LINES = 20
_HEADER_CHARS = 2**20


@dataclass(frozen=True)
class _Layout:
    header_line: int
    width: int
    found: Found
    separator: str
    spaced: bool
    quoted_header: bool
    bare: bool = False
    """Quotes are characters like any other."""


class _QuotingError(SpeedrunError):
    """A record that cannot have been quoted by a spreadsheet."""


def read(file: TextFile, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.RECORD_CHARS))
    layout = _find_header(file, columns)
    if layout is None:
        return
    single_tsv = layout.width == 1 and ".csv" not in file.path.name.lower()
    if (layout.separator == "\t" or single_tsv) and not layout.quoted_header:
        layout = dataclasses.replace(layout, bare=_has_bare_quotes(file, layout))
    for line, fields, _ in _records(file, layout):
        if not _fits(fields, layout):
            cause = f"it has {counted(len(fields), 'field')}, and the header has {layout.width}"
            remedy = "Fix the row, and quote any text that holds the separator or a line break."
            raise broken(file, line, f"{cause}. {remedy}")
        yield layout.found.row(fields, file, line)


def _find_header(file: TextFile, columns: Columns) -> _Layout | None:
    """The first line that names the wanted columns. A title may stand above it.

    A title is narrower than a table of several columns, which tells it from a header with the
    wrong names.
    """
    filled = ((n, line) for n, line in enumerate(file.lines(), 1) if line.strip())
    refusal, title_width = None, 0
    for number, line in itertools.islice(filled, _TITLE_LINES):
        line = line[:_HEADER_CHARS].rstrip("\n")
        present = sorted((s for s in _SEPARATORS if s in line), key=line.count, reverse=True)
        readings = {separator: _names(line, separator) for separator in present or _NO_SEPARATOR}
        for separator, names in readings.items():
            if 1 != len(names) <= title_width:
                continue
            try:
                found = columns.find(names)
            except MissingColumnError as error:
                refusal = refusal or broken(file, number, str(error))
                continue
            except SpeedrunError as error:
                raise broken(file, number, str(error)) from None
            spaced = line.count(separator + " ") == line.count(separator) > 0
            return _Layout(number, len(names), found, separator, spaced, '"' in line)
        title_width = max(title_width, *map(len, readings.values()))
    if refusal:
        raise refusal
    return None


def _names(line: str, separator: str) -> tuple[str, ...]:
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    while names and not names[-1].strip():
        names.pop()
    return tuple(names)


def _records(file: TextFile, layout: _Layout) -> Iterator[tuple[int, list[str], str]]:
    """Each record that is not blank: its first line's number, its fields, and its text."""
    line, raw, raw_chars = layout.header_line + 1, [], 0

    def lines() -> Iterator[str]:
        nonlocal raw_chars
        for part in itertools.islice(file.lines(), layout.header_line, None):
            raw.append(part)
            raw_chars += len(part)
            if raw_chars > limits.RECORD_CHARS:
                raise broken(file, line, limits.too_long())
            yield part

    reader = csv.reader(
        lines(),
        delimiter=layout.separator,
        quoting=csv.QUOTE_NONE if layout.bare else csv.QUOTE_MINIMAL,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    try:
        for fields in reader:
            if fields == [""] or any(field.strip() for field in fields):
                yield line, fields, "".join(raw)
            line, raw_chars = line + len(raw), 0
            raw.clear()
    except csv.Error as error:
        ended = "end of data" in str(error)
        cause = "a quote is never closed" if ended else "text follows a closing quote"
        remedy = 'Put the field in quotes, and double those inside it: "a ""b"" c".'
        raise _QuotingError(*broken(file, line, f"{cause}. {remedy}").args) from None


def _fits(fields: list[str], layout: _Layout) -> bool:
    return len(fields) >= layout.width and not "".join(fields[layout.width :]).strip()


def _has_bare_quotes(file: TextFile, layout: _Layout) -> bool:
    """Whether a TSV file's quotes belong to its text, as MRPC's do. The first proof decides.

    A spreadsheet quotes a field only if it holds a quote, a tab or a line break; Excel also if it
    holds a comma. It doubles the quotes inside.
    """
    needless = for_comma = None
    unquoted_comma = False
    try:
        for line, fields, raw in _records(file, dataclasses.replace(layout, spaced=False)):
            if not _fits(fields, layout):
                if '"' in raw:
                    return True
                continue
            at = 0
            for field in fields:
                quoted = raw.startswith('"', at)
                if '"' in field:
                    return not quoted
                at += len(field) + 1 + 2 * quoted
                if not quoted:
                    unquoted_comma |= "," in field
                elif "\t" in field or "\n" in field or not field:
                    continue
                elif "," in field:
                    for_comma = for_comma or line
                else:
                    needless = needless or line
    except _QuotingError:
        return True
    if doubtful := needless or (unquoted_comma and for_comma):
        raise broken(
            file,
            doubtful,
            "a field's quotes could be part of its text or a spreadsheet's wrapping, and no other "
            "line tells which. Save the file as CSV or JSONL.",
        )
    return False
