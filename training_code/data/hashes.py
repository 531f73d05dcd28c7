"""Facts about files that are slow to learn, remembered for as long as a file is untouched."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from training_code.errors import SpeedrunError
from training_code.runs import codec
from training_code.runs.files import publish, sha256_of

CACHE = ".cache"
"""The folder of the data volume whose files only save time."""

# A file written within one tick of the file system's clock could change again unnoticed.
_SETTLED_NS = 50_000_000
_THREADED_BYTES = 2**18

T = TypeVar("T")


def content_hashes(paths: Sequence[Path], root: Path) -> list[str]:
    """Each file's SHA-256. `root` is the data volume, which keeps the cache."""
    return remembered(sha256_of, paths, root)


def require_unchanged(paths: Sequence[Path], hashes: Sequence[str], root: Path) -> None:
    """Tokens must never be kept under the version of other data."""
    for path, now, then in zip(paths, content_hashes(paths, root), hashes, strict=True):
        if now != then:
            raise SpeedrunError(f"{path} changed while it was being read. Run this again.")


def recall(kind: type[T], path: Path) -> T | None:
    """A record that can be made again, and so may be missing or damaged."""
    with contextlib.suppress(FileNotFoundError, codec.DamagedError):
        return codec.read(kind, path)
    return None


def remembered(learn: Callable[[Path], T], paths: Sequence[Path], root: Path) -> list[T]:
    if not paths:
        return []
    cache = root / CACHE / f"{learn.__name__}.json"
    try:
        known = dict(json.loads(cache.read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    try:
        settled_ns = time.time_ns() - _SETTLED_NS
        stats = [path.stat() for path in paths]
        keys = [
            f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino} {path.absolute()}"
            for path, stat in zip(paths, stats, strict=True)
        ]
        new = [i for i, key in enumerate(keys) if key not in known]
        with ThreadPoolExecutor(4) as pool:  # for small files, threads would only take turns
            large = [i for i in new if stats[i].st_size >= _THREADED_BYTES]
            futures = {i: pool.submit(learn, paths[i]) for i in large}
            learned = {
                keys[i]: futures[i].result() if i in futures else learn(paths[i]) for i in new
            }
    except OSError as error:
        raise SpeedrunError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if lasting := {keys[i]: learned[keys[i]] for i in new if stats[i].st_ctime_ns < settled_ns}:
        newest = {key.split(" ", 4)[-1]: (key, fact) for key, fact in (known | lasting).items()}
        with contextlib.suppress(OSError):  # a read-only home only costs time
            publish(cache, json.dumps(dict(newest.values())))
    return [learned[key] if key in learned else known[key] for key in keys]
