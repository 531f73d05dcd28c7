"""Parquet, a few rows at a time, reading only the wanted columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from training_code.data.formats import limits
from training_code.data.formats.limits import Unpacked
from training_code.data.formats.rows import Columns, Row
from training_code.errors import SpeedrunError

_BATCH_ROWS = 256


def read(source: Path | BinaryIO, name: str, columns: Columns) -> Iterator[Row]:
    number = 0
    try:
        file = pq.ParquetFile(
            source, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names
        try:
            wanted = {key: names[place] for key, place in columns.find(tuple(names)).items()}
        except SpeedrunError as error:
            raise SpeedrunError(f"{name}: {error}") from None
        stored = list(wanted.values())
        on_disk = isinstance(source, Path)  # elsewhere, looking ahead means fetching twice
        for batch in limits.within_expansion(lambda: _batches(file, stored), name, on_disk):
            for record in batch.to_pylist():
                number += 1
                values = {key: _decoded(record[column]) for key, column in wanted.items()}
                row = Row(values, name, number, "row")
                if any(len(v) > limits.RECORD_CHARS for v in values.values() if type(v) is str):
                    raise row.error(limits.too_long())
                yield row
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        place = f"{name}, row {number + 1:,}" if number else name
        raise SpeedrunError(
            f"{place}: it is not a whole parquet file ({str(error).strip()!r:.160}). Copy it again."
        ) from None


def _batches(file: pq.ParquetFile, columns: list[str]) -> Iterator[Unpacked[pa.RecordBatch]]:
    from_bytes = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        chunks = [group.column(i) for i in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns]
        from_bytes += sum(chunk.total_compressed_size for chunk in chunks)
        size_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
        # Declared first, so that too much is refused before it is in memory.
        yield Unpacked(pa.record_batch([]), size_bytes, from_bytes)
        # With a dictionary, every row can be as large as the whole group is declared to be.
        rows = max(1, min(_BATCH_ROWS, 4 * limits.UNPACKED_BYTES // max(size_bytes, 1)))
        for batch in file.iter_batches(rows, [index], columns, use_threads=False):
            yield Unpacked(batch, max(0, batch.nbytes - size_bytes), from_bytes)
            size_bytes = max(0, size_bytes - batch.nbytes)


def _decoded(value: Any) -> Any:
    """Some writers store text as plain bytes."""
    return value.decode() if isinstance(value, bytes) else value
