"""Parquet and Arrow, a few rows at a time, reading only the wanted columns."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from training_code.data.tables import limits
from training_code.data.tables.rows import Columns, Row
from training_code.errors import SpeedrunError

_BATCH_ROWS = 256

Find = Callable[[pa.Schema], list[str]]
Batches = Iterator[tuple[pa.RecordBatch, int, int]]
"""As `limits.within_expansion` takes them."""


def read(
    format: str, source: Path | BinaryIO, name: str, file_bytes: int, columns: Columns
) -> Iterator[Row]:
    def find(schema: pa.Schema) -> list[str]:
        try:
            return list(columns.find(tuple(schema.names)).fields)
        except SpeedrunError as error:
            raise SpeedrunError(f"{name}: {error}") from None

    number, reader = 0, _parquet if format == "parquet" else _arrow
    try:
        # Away from the disk, looking ahead would mean fetching twice.
        batches = functools.partial(reader, source, find, file_bytes)
        for batch in limits.within_expansion(batches, name, look_ahead=isinstance(source, Path)):
            for record in batch.to_pylist():
                number += 1
                cells = [_decoded(cell) for cell in record.values()]
                row = columns.find(tuple(record)).row(cells, name, number, "row")
                if any(len(cell) > limits.RECORD_CHARS for cell in cells if type(cell) is str):
                    raise row.error(limits.too_long())
                yield row
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        place = f"{name}, row {number + 1:,}" if number else name
        raise SpeedrunError(
            f"{place}: it is not a whole {format} file ({str(error).strip()!r:.160}). "
            "Copy it again."
        ) from None


def _arrow(source: Path | BinaryIO, find: Find, file_bytes: int) -> Batches:
    """The stream that `datasets` saves, or Feather's file."""
    with pa.OSFile(str(source)) as file:
        is_feather = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if is_feather else pa.ipc.open_stream(file)
        fields = find(reader.schema)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
        for batch in batches:
            batch.validate(full=True)  # or a damaged offset is followed
            for start in range(0, len(batch), _BATCH_ROWS):
                part = batch.select(fields).slice(start, _BATCH_ROWS)
                yield part, part.nbytes, file_bytes if is_feather else file.tell()


def _parquet(source: Path | BinaryIO, find: Find, file_bytes: int) -> Batches:
    file = pq.ParquetFile(
        source, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True
    )
    columns, rows_left = find(file.schema_arrow), file.metadata.num_rows
    # Sizes by row group only: asking for a damaged column's metadata aborts the process.
    sizes = [max(1, file.metadata.row_group(i).total_byte_size) for i in range(file.num_row_groups)]
    packing, read_bytes = file_bytes / max(1, sum(sizes)), 0
    for index, size_bytes in enumerate(sizes):
        read_bytes += math.ceil(size_bytes * packing)
        # Declared first, so that too much is refused before it is in memory.
        yield pa.record_batch([]), size_bytes, read_bytes
        # With a dictionary, every row can be as large as the whole group is declared to be.
        rows = max(1, min(_BATCH_ROWS, 4 * limits.UNPACKED_BYTES // size_bytes))
        for batch in file.iter_batches(rows, [index], columns, use_threads=False):
            yield batch, max(0, batch.nbytes - size_bytes), read_bytes
            size_bytes = max(0, size_bytes - batch.nbytes)
            rows_left -= len(batch)
    if rows_left:
        raise ValueError(f"its footer counts {file.metadata.num_rows:,} rows")


def _decoded(value: Any) -> Any:
    """Some writers store text as plain bytes."""
    return value.decode() if isinstance(value, bytes) else value
