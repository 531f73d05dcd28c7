"""A corpus file as pieces of text that can be tokenized apart without changing any token."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from training_code.data import tables
from training_code.data.listing import TOKEN_FORMATS, format_of
from training_code.data.tables import conversations, formats, limits
from training_code.data.tables.rows import Columns
from training_code.data.tables.text import EncodingError, TextFile
from training_code.errors import SpeedrunError

COLUMNS = {"text": ("content", "contents", "document", "body")}

_NAME_A_COLUMN = "Name the one with the text by --text-column, or several to join: a,b."
_PIECE_CHARS = 2**16
# GPT-2's pattern always ends a token before the white space that follows a word.
_TOKEN_END = re.compile(r"\S[ \n\t]|[a-zA-Z][!-@]")
_MARKER = "<|endoftext|>"
_MARKER_LINE = re.compile(rf"\n[ \t]{{0,16}}{re.escape(_MARKER)}[ \t]{{0,16}}(?=\n)")
_MARKER_LINE_CHARS = 33 + len(_MARKER)


class Piece(NamedTuple):
    text: str | bytes
    """Bytes are tokens that another program made."""
    opens: bool
    """It is the first of its document. An empty document is one empty piece."""
    fields: tuple[str, ...] = ()


def columns(names: Sequence[str] = ()) -> Columns:
    if names:
        return Columns(dict.fromkeys(names, ()), remedy=_NAME_A_COLUMN)
    return Columns(COLUMNS, conversations.FIELDS, _NAME_A_COLUMN)


def read(path: Path, names: Sequence[str] = (), encoding: str | None = None) -> Iterator[Piece]:
    """A table holds a document in each row, and a text file one, or one between two markers."""
    try:
        is_binary = format_of(path) in ("parquet", "arrow", *TOKEN_FORMATS)
        file = TextFile(path).or_in(None if is_binary else encoding)
        format = formats.detect(file)
        if format in TOKEN_FORMATS:
            from training_code.data.text import bare_tokens  # numpy is slow to import

            yield from (Piece(block.tobytes(), False) for block in bare_tokens.read(path, format))
        elif format == "text":
            yield from _of_text(file)
        else:
            yield from of_rows(tables.rows_of(file, format, columns(names)))
    except EncodingError as error:
        example = "utf-16-le" if "NUL" in str(error) else "cp1252"
        hint = "." if encoding else f", as in --encoding {example}."
        raise SpeedrunError(
            f"{error} Or, if you know the encoding that it is in, name it with --encoding{hint}"
        ) from None


def is_of_turns(row: tables.Row) -> bool:
    """Whether it has no text, so that its conversation was taken."""
    return (
        len(row.fields) == 1
        and row.fields[0].lower() in conversations.FIELDS
        and "text" in row.values
    )


def of_rows(rows: Iterable[tables.Row]) -> Iterator[Piece]:
    for row in rows:
        # Such a string may be the conversation's id, or its turns as a spreadsheet spells them.
        if is_of_turns(row) and isinstance(value := row.values["text"], str):
            raise row.error(
                f"{row.fields[0]!r} is {value!r:.40}, not a list of turns. Save it as JSONL, "
                f"or take it as it is with --text-column {row.fields[0]}."
            )
        try:
            texts = map(conversations.text_of, row.values.values())
            document = "\n\n".join([text for text in texts if text and not text.isspace()])
        except TypeError as error:
            cause = f"its text is {error.args[0]!r:.40}, not a string"
            raise row.error(f"{cause}. Fix it, or name another column by --text-column.") from None
        start = 0
        while end := _TOKEN_END.search(document, start + _PIECE_CHARS):
            yield Piece(document[start : end.start() + 1], start == 0, row.fields)
            start = end.start() + 1
        yield Piece(document[start:], start == 0, row.fields)


def sections(file: TextFile) -> Iterator[tuple[str, bool]]:
    """The text in parts, after one more line break. True says that a marker's line follows."""
    held = "\n"
    for chunk in itertools.chain(file.chunks(), ["\n"]):
        text = held + chunk
        *ended, text = _MARKER_LINE.split(text) if _MARKER in text else [text]
        yield from ((part, True) for part in ended)
        last_line = text.rfind("\n", -_MARKER_LINE_CHARS)  # which may yet turn out to be a marker's
        text, held = (text[:last_line], text[last_line:]) if last_line >= 0 else (text, "")
        yield text, False


def _of_text(file: TextFile) -> Iterator[Piece]:
    """Documents lose the line breaks at their two ends, which editors add and remove at will."""
    held: list[str] = []
    held_chars, line, opens, marked = 0, 0, True, False
    for part, ends in itertools.chain(sections(file), [("", None)]):
        if opens and not held:
            line += len(part) - len(part := part.lstrip("\n"))
        # A cut is made only before more text, so a document's last line breaks are still held.
        if ends is False and held and (end := _TOKEN_END.search(part.rstrip("\n"))):
            piece = "".join([*held, part[: end.start() + 1]])
            yield Piece(piece, opens)
            part, held, held_chars = part[end.start() + 1 :], [], 0
            line, opens = line + piece.count("\n"), False
        if part:
            held.append(part)
        held_chars += len(part)
        if held_chars > limits.RECORD_CHARS:
            raise SpeedrunError(
                f"{file}, line {line:,}: it goes on without a word's end for more than the limit "
                f"of {limits.RECORD_CHARS:,} characters. Leave it out."
            )
        if ends is not False:
            rest, marked = "".join(held), marked or bool(ends)
            if not opens or rest.strip():
                yield Piece(rest.rstrip("\n"), opens)
            elif not marked:  # a marker may as well start or end a document
                yield Piece("", opens)
            held, held_chars, line, opens = [], 0, line + rest.count("\n") + 1, True
