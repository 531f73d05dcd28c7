"""The tops of shards on the hub, kept apart from whole shards so that neither passes for the other.

Each size of run has a folder of its own, so what it reads never depends on what was fetched before.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from training_code import records
from training_code.data import folders, shards
from training_code.data.downloads import fetch_whole, is_whole, name_of, size_of
from training_code.data.hashes import content_hashes
from training_code.data.spec import DataFile, HubFile, OnProgress, Source
from training_code.errors import SpeedrunError

_NOTE = "Only the tops of the shards are used. The hub has hashes for whole shards alone."


def prepare(
    source: Source,
    files: Sequence[HubFile],
    sizes: Sequence[int],
    root: Path,
    on_progress: OnProgress,
) -> tuple[str, tuple[str, ...]]:
    """The folder that holds the first `sizes` tokens of `files`, and notes on it."""
    name = f"prefixes/{source.version}/{'-'.join(map(str, sizes))}"
    with folders.writing(root, name, on_progress) as folder:
        for file, tokens in zip(files, sizes, strict=True):
            path = folder / name_of(file)
            if not _is_intact(path, root):
                on_progress(f"Fetching the top of {path.name}", 0, None)
                top = _top(file, tokens, source, folder.parent, root, on_progress)
                records.write(_receipt(path), shards.write_shard(path, top))
    return name, (_NOTE,)


def _top(
    file: HubFile, tokens: int, source: Source, others: Path, root: Path, on_progress: OnProgress
) -> shards.Tokens:
    """From the whole shard if it is here, else from the longest top here and then the hub."""
    from training_code.data import hub  # slow to import

    whole = root / source.folder
    if 2 * tokens >= size_of(file):  # a range is read twice, so the whole costs no more
        with folders.writing(root, source.folder, on_progress):
            fetch_whole([file], whole, root, on_progress)
    if is_whole(file, whole, root):
        return shards.open_shard(whole / name_of(file))[:tokens]
    tops = [shards.open_shard(p) for p in others.glob(f"*/{name_of(file)}") if _is_intact(p, root)]
    have = max(tops, key=len, default=np.empty(0, shards.TOKEN))[:tokens]
    start = shards.shard_bytes(len(have)) if tops else 0
    rest = hub.read_range(file, start, shards.shard_bytes(tokens))
    if not tops:
        shards.parse_header(rest[: shards.HEADER_BYTES], file.size_bytes, file.address)
        rest = rest[shards.HEADER_BYTES :]
    return np.concatenate([have, np.frombuffer(rest, shards.TOKEN)])


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")


def _is_intact(path: Path, root: Path) -> bool:
    try:
        return records.read(DataFile, _receipt(path)).sha256 == content_hashes([path], root)[0]
    except (OSError, SpeedrunError):
        return False
