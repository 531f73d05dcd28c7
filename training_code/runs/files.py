"""Files that are either whole or absent, and digests that prove it."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def publish(path: Path, content: str | bytes) -> None:
    with publishing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def slug(text: str) -> str:
    """`text` as one folder's name."""
    return re.sub(r"[^\w.]+", "-", text).lstrip(".") or "-"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(value: object) -> str:
    """Sixteen hex digits that name a JSON value, whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Digest:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(path.stat().st_size, sha256_of(path))

    def matches(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size and self == self.of(path)
