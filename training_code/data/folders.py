"""What all prepared data has in common: shard names, one writer, and the last checks."""

import contextlib
import errno
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from training_code.data import shards
from training_code.data.hashes import CACHE, content_hashes, remembered
from training_code.data.spec import EOT, Contents, DataFile, Dataset, Need, OnProgress, Source
from training_code.errors import SpeedrunError
from training_code.runs.files import short_hash

_NAMES_KEPT = 20


def shard_name(index: int) -> str:
    """As llm.c names them, so that upstream's scripts find them. Shard 0 is for validation."""
    return f"fineweb_{'train' if index else 'val'}_{index:06d}.bin"


def receipt_path(folder: Path, index: int) -> Path:
    return folder / f".{index:06d}.json"


@contextlib.contextmanager
def writing(root: Path, folder: str, on_progress: OnProgress) -> Iterator[Path]:
    """Yield the folder once no other process is filling it.

    The lock only saves work. Two writers would publish the same bytes, a whole file at a time.
    """
    path = root / folder
    lock = filelock.FileLock(root / CACHE / f"{short_hash(folder)}.lock", fallback_to_soft=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if _acquire(lock, on_progress):
            for left_by_a_kill in path.glob(".*.partial"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)  # a download's is a folder
                left_by_a_kill.unlink(missing_ok=True)
        yield path
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space (`speedrun prune`)" if full else "Check SPEEDRUN_HOME"
        raise SpeedrunError(
            f"Cannot write the data to {path}: {error.strerror or error}. {remedy}, then run this "
            "again. Finished shards are kept."
        ) from None
    finally:
        lock.release()


def _acquire(lock: filelock.BaseFileLock, on_progress: OnProgress) -> bool:
    while True:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            on_progress("Waiting for another process that prepares this data", 0, None)
        except (OSError, NotImplementedError):  # a volume without locks
            return False
        else:
            return True


def inspect(paths: Sequence[Path], need: Need, root: Path) -> list[DataFile]:
    """Describe shards, refusing any that is damaged or holds an id beyond the vocabulary."""
    sizes = [shards.shard_tokens(path) for path in paths]
    for path, (top, _) in zip(paths, remembered(census, paths, root), strict=True):
        if top >= need.vocab:
            raise SpeedrunError(
                f"{path} holds the token id {top:,}, beyond the vocabulary of {need.vocab:,}. "
                f"Use shards of GPT-2 tokens, or set vocab to at least {top + 1:,}."
            )
    hashes = content_hashes(paths, root)
    return [DataFile(p.name, n, h) for p, n, h in zip(paths, sizes, hashes, strict=True)]


def contents(paths: Sequence[Path], val_files: Sequence[str], root: Path) -> Contents:
    """Of shards that were inspected. Tokens with no end of text among them are one document."""
    val, *train = (documents for _, documents in remembered(census, paths, root))
    val = max(val, min(shards.shard_tokens(paths[0]), 1))
    return Contents(
        fields=(),
        documents=val + sum(train),
        val_documents=val,
        val_files=tuple(val_files[:_NAMES_KEPT]),
        val_file_count=len(val_files),
    )


def dataset(
    source: Source, files: Sequence[DataFile], pass_tokens: int, found: Contents, *notes: str
) -> Dataset:
    return Dataset(
        name=source.name,
        version=source.version,
        folder=source.folder,
        val=files[0],
        train=tuple(files[1:]),
        pass_tokens=pass_tokens,
        notes=(*source.notes, *notes),
        contents=found,
    )


def census(path: Path) -> tuple[int, int]:
    """A shard's largest id, and how many documents start in it."""
    largest = documents = 0
    for block in shards.blocks_of(path):
        largest = max(largest, int(block.max()))
        documents += int(np.count_nonzero(block == EOT))
    return largest, documents
