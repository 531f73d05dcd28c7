"""A home on this machine's disk."""

import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from modal_resources.backend import Entry
from training_code.files import sha256_of


@dataclass(frozen=True)
class LocalStore:
    home: Path

    def read(self, path: PurePosixPath) -> bytes:
        return self.fetch(path).read_bytes()

    def entries(self, path: PurePosixPath, *, recursive: bool = False) -> list[Entry]:
        try:
            children = sorted((self.home / path).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = []
        for child in children:
            with suppress(FileNotFoundError):  # a running job renames and deletes files
                status = child.stat()
                is_dir = stat.S_ISDIR(status.st_mode)
                size = 0 if is_dir else status.st_size
                found.append(Entry(path / child.name, size, status.st_mtime, is_dir))
                if recursive and is_dir and not child.is_symlink():
                    found += self.entries(path / child.name, recursive=True)
        return found

    def sha256(self, path: PurePosixPath) -> str:
        return sha256_of(self.fetch(path))

    def fetch(self, path: PurePosixPath) -> Path:
        if not (self.home / path).is_file():
            raise FileNotFoundError(self.locate(path))
        return self.home / path

    def remove(self, path: PurePosixPath) -> None:
        target = self.home / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def locate(self, path: PurePosixPath) -> str:
        return str(self.home / path)
