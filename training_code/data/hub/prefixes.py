"""The first bytes of shards on the hub, which are all that a small run needs.

The hub has no hash for part of a file. So they are fetched before the data is named, and what
arrived enters its version. Their length is fixed, so that all small runs share that version.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from training_code.data import folders, shards
from training_code.data.hashes import content_hashes, recall
from training_code.data.hub.official import catalog
from training_code.data.hub.shards import describe, is_whole, paths_of, size_of, sizes
from training_code.data.spec import DataFile, HubFile, Need, Source
from training_code.runs import codec
from training_code.runs.files import short_hash

SHARE = 32
"""A prefix is one part in so many of its shard."""


def narrowed(source: Source, need: Need, root: Path) -> Source:
    """The beginnings of the first two shards, if `need` reads no further."""
    if not _suffice(sizes(source), need):  # so that a larger run is planned without the hub
        return source
    with catalog(source.version, root) as known:
        files = list(itertools.islice(describe(source, known), 2))
    if not _suffice(sizes(source, files), need):
        return source
    with folders.writing(root, "prefixes", lambda *_: None):
        placed = zip(files, paths_of(source, files, root), strict=True)
        paths = [_fetch(file, whole, root) for file, whole in placed]
    hashes = content_hashes(paths, root)
    version = short_hash([source.version, hashes])
    return Source(
        type="shards",
        name=source.name,
        version=version,
        former_version=source.former_version or source.version,
        folder=f"shards/{version}",
        files=tuple(map(str, paths)),
        hashes=tuple(hashes),
        pin=source.pin,
        pass_tokens=need.one_pass(source.name, sizes(source, files)),
        notes=(*source.notes, "A run this small reads only the beginnings of two shards."),
    )


def _suffice(shard_sizes: Sequence[int], need: Need) -> bool:
    val, train = (size // SHARE for size in shard_sizes[:2])
    within = dataclasses.replace(need, train_shards=None)
    return 0 < need.val_tokens <= val and within.covers([train])


def _fetch(file: HubFile, whole: Path, root: Path) -> Path:
    """Cut from the whole shard if that is here and verified, even in place of an earlier fetch."""
    path, tokens = root / "prefixes" / file.digest / file.name, size_of(file) // SHARE
    receipt_path = path.with_name(f".{file.name}.json")
    receipt = recall(DataFile, receipt_path)
    intact = receipt and path.is_file() and content_hashes([path], root) == [receipt.sha256]
    if is_whole(file, whole, root):
        prefix = shards.open_shard(whole)[:tokens]
        if intact and np.array_equal(shards.open_shard(path), prefix):
            return path
    elif intact:
        return path
    else:
        from training_code.data.hub import client  # slow to import

        content = client.read_range(file, 0, shards.shard_bytes(tokens))
        shards.parse_header(content[: shards.HEADER_BYTES], file.size_bytes, file.address)
        prefix = np.frombuffer(content, shards.TOKEN, offset=shards.HEADER_BYTES)
    codec.write(receipt_path, shards.write_shard(path, prefix))
    return path
