"""Text on the hub, read one file at a time so that it never all lies on the disk."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fsspec.spec import AbstractBufferedFile

from training_code.data.hashes import CACHE
from training_code.data.hub import client
from training_code.data.listing import format_of, unpacked_name
from training_code.data.spec import HubFile, OnProgress, Source
from training_code.data.tables import columnar, formats
from training_code.data.text import documents, survey
from training_code.data.text.documents import Piece
from training_code.runs.files import publish

_PARQUET_BYTES_PER_TOKEN = 3  # FineWeb's 10B-token sample takes 30.6 GB
_HEAD_BYTES = 2**20
_KINDS: dict[str | None, str] = {
    "shard": "shard",
    "npy": "tokens",
    **dict.fromkeys(("parquet", "arrow", "delimited"), "plain"),
}


def read(
    source: Source, index: int, folder: Path, tokens: float, on_progress: OnProgress
) -> Iterator[Piece]:
    """The pieces of a file, of which about `tokens` are wanted."""
    file, delivered = source.hub_files[index], 0
    # No hash covers a range, so a file is fetched whole unless ranges save at least half.
    is_parquet = format_of(PurePosixPath(file.path)) == "parquet"
    if is_parquet and 2 * tokens * _PARQUET_BYTES_PER_TOKEN < file.size_bytes:
        ranged, columns = _RangedFile(file), documents.columns(source.text_columns)
        with suppress(client.RangeIgnoredError):
            rows = columnar.read("parquet", ranged, file.address, file.size_bytes, columns)
            for piece in documents.of_rows(rows):
                delivered += 1
                yield piece
            return
    copy = folder / f".download-{file.name}"
    client.fetch(file, copy, lambda n: on_progress(f"Downloading {file.path}", n, file.size_bytes))
    pieces = documents.read(copy, source.text_columns, source.encoding)
    yield from itertools.islice(pieces, delivered, None)
    copy.unlink(missing_ok=True)


@dataclass(frozen=True)
class OnHub:
    """The `choosing.Survey` of files on the hub, which fetches the beginning of few of them."""

    root: Path
    files: Mapping[PurePosixPath, HubFile]

    def kinds(self, paths: Sequence[PurePosixPath]) -> list[str]:
        """The last file of a format stands for the others, if its name leaves any doubt."""
        samples = {format_of(path): self.files[path] for path in paths}
        kinds = {format: _KINDS.get(format) or self._kind(file) for format, file in samples.items()}
        return [kinds[format_of(path)] for path in paths]

    def is_copy(self, packed: PurePosixPath, original: PurePosixPath) -> bool:
        return True  # only fetching both would tell

    def _kind(self, file: HubFile) -> str:
        kept = self.root / CACHE / f"kind-{file.digest}"
        if not kept.exists():
            size = min(file.size_bytes, _HEAD_BYTES)
            with tempfile.TemporaryDirectory() as folder:
                packed, start = Path(folder, file.name), Path(folder, unpacked_name(file.name))
                packed.write_bytes(client.read_range(file, 0, size) if size else b"")
                start.write_bytes(formats.head(packed, _HEAD_BYTES))
                publish(kept, survey.kind_of(start).replace("settings", "plain"))
        return kept.read_text()


class _RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, file: HubFile) -> None:
        # The cache saves fetching the footer again, of which pyarrow first reads 64 KiB.
        super().__init__(None, file.address, "rb", 2**16, cache_type="bytes", size=file.size_bytes)
        self._file = file

    def _fetch_range(self, start: int, end: int) -> bytes:
        return client.read_range(self._file, start, end)
