"""What a file is by its first bytes, which count for more than its name."""

import re
from contextlib import suppress
from pathlib import Path

from xopen import xopen

from training_code.data.listing import TOKEN_FORMATS, format_of
from training_code.data.tables.text import TextFile
from training_code.errors import SpeedrunError

_READABLE = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
_UNPACK = "and name the folder that it gives"
_ZIPPED_DOCUMENT = "If it is a workbook, an e-book or a Word document, save it as text or CSV"
_UNREADABLE = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` beside it",
    rb"[./]*(git/)?annex/objects/": "a git-annex pointer. Run `git annex get` beside it",
    rb"(?s).{257}ustar(  )?\0": f"a tar archive. Unpack it with `tar -xf`, {_UNPACK}",
    rb"PK\x03\x04": f"a zip archive. Unpack it, {_UNPACK}. {_ZIPPED_DOCUMENT}",
    rb"7z\xbc\xaf|Rar!\x1a": f"an archive. Unpack it, {_UNPACK}",
    rb"%PDF-\d": "a PDF. Save its text, for instance with `pdftotext`",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as text or CSV",
    rb"SQLite format 3\0": "a database. Save the table as CSV or JSONL",
}
_SIGNATURES = [(re.compile(signature), what) for signature, what in _UNREADABLE.items()]
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
_HEAD_BYTES = 512


class NoDataError(SpeedrunError):
    """The file only holds the data, or stands in for it."""


def detect(file: TextFile) -> str:
    """One of `listing.format_of`'s names."""
    named, start = format_of(file.path), head(file.path, _HEAD_BYTES)
    for signature, what in _SIGNATURES:
        if signature.match(start):
            raise NoDataError(f"{file} is {what}.")
    if named in TOKEN_FORMATS:  # tokens without a header can start like anything
        return named
    for magic, format in _READABLE.items():
        if start.startswith(magic):
            return format
    if named in (None, "delimited") and _JSON_RECORD.match(next(file.chunks(), "")):
        return "json"
    return named or "text"


def head(path: Path, size_bytes: int) -> bytes:
    """A file's first bytes, unpacked if they can be. If not, its reader will say why."""
    try:
        with suppress(Exception), path.open("rb") as packed, xopen(packed, "rb", threads=0) as file:
            return bytes(file.read(size_bytes))
        with path.open("rb") as file:
            return file.read(size_bytes)
    except OSError as error:
        raise SpeedrunError(f"{path} cannot be read: {error.strerror}.") from None
