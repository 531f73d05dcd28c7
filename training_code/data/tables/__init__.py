"""Rows from a table as people save it: parquet, Arrow, JSON, CSV or TSV, compressed or not."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from training_code.data.tables import delimited, formats, json_rows
from training_code.data.tables.rows import Columns, Row
from training_code.data.tables.text import TextFile

__all__ = ["Row", "read_rows", "rows_of"]


def read_rows(path: Path, columns: Mapping[str, Sequence[str]]) -> Iterator[Row]:
    """Stream the wanted `columns`, each given with its other names, from every row of a file."""
    file = TextFile(path)
    return rows_of(file, formats.detect(file), Columns(columns))


def rows_of(file: TextFile, format: str, columns: Columns) -> Iterator[Row]:
    if format in ("parquet", "arrow"):
        from training_code.data.tables import columnar  # pyarrow is slow to import

        return columnar.read(format, file.path, str(file), file.path.stat().st_size, columns)
    return json_rows.read(file, columns) if format == "json" else delimited.read(file, columns)
