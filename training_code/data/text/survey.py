"""What kind of data a file on the disk holds, which its name does not tell."""

import hashlib
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from xopen import xopen

from training_code.data import tables
from training_code.data.hashes import remembered
from training_code.data.listing import TOKEN_FORMATS, format_of
from training_code.data.tables import formats
from training_code.data.tables.text import TextFile
from training_code.data.text import documents
from training_code.errors import SpeedrunError

_LLM_C_MAGICS = (20240520, 20240801)  # GPT-2's and Llama 3's. Importing `shards` would load numpy.
_SETTINGS_BYTES = 2**16


@dataclass(frozen=True)
class OnDisk:
    """The `choosing.Survey` of a user's files, each of which is looked into once."""

    root: Path
    text_columns: tuple[str, ...]

    def kinds(self, paths: Sequence[Path]) -> list[str]:
        kinds = zip(paths, remembered(kind_of, paths, self.root), strict=True)
        return ["plain" if k == "settings" and self._has_text(path) else k for path, k in kinds]

    def is_copy(self, packed: Path, original: Path) -> bool:
        return len(set(remembered(unpacked_sha256, [packed, original], self.root))) == 1

    def _has_text(self, path: Path) -> bool:
        with suppress(SpeedrunError):
            return bool(self.text_columns and next(documents.read(path, self.text_columns), None))
        return False


def kind_of(path: Path) -> str:
    """One of `choosing.Survey`'s kinds. A fault is left to the reader, if the file gets there."""
    is_binary = format_of(path) in TOKEN_FORMATS
    try:
        return _kind(TextFile(path))
    except SpeedrunError as error:
        # torch saves a zip archive as .bin, and a pointer is never so large.
        if isinstance(error, formats.NoDataError) and not (
            is_binary and path.stat().st_size > 1024
        ):
            raise
        return "foreign" if is_binary else "settings" if _is_object(path) else "plain"


def _kind(file: TextFile) -> str:
    format = formats.detect(file)
    if format == "shard" and int.from_bytes(formats.head(file.path, 4), "little") in _LLM_C_MAGICS:
        return "shard"
    if format in TOKEN_FORMATS:
        from training_code.data.text import bare_tokens  # numpy is slow to import

        ids = next(bare_tokens.read(file.path, format), None)
        return "tokens" if ids is not None and ids.max() >= 256 else "foreign"
    if format == "text" and any(ends for _, ends in documents.sections(file)):
        return "marked"
    if format == "json" and (row := next(tables.rows_of(file, format, documents.columns()), None)):
        return "conversations" if documents.is_of_turns(row) else "plain"
    return "plain"


def unpacked_sha256(path: Path) -> str:
    """Its path, which no other file has, if it cannot be unpacked."""
    with suppress(Exception), xopen(path, "rb", threads=0) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
    return str(path)


def _is_object(path: Path) -> bool:
    if path.suffix.lower() == ".json" and path.stat().st_size <= _SETTINGS_BYTES:
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(path.read_bytes()), dict)
    return False
