"""A home on this machine's disk."""

import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from modal_resources.backend import FileEntry
from training_code.runs.files import sha256_of


@dataclass(frozen=True)
class LocalStore:
    home: Path

    def read(self, path: PurePosixPath) -> bytes:
        return self._file(path).read_bytes()

    def entries(self, path: PurePosixPath, *, recursive: bool = False) -> list[FileEntry]:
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
                found.append(FileEntry(path / child.name, size, status.st_mtime, is_dir))
                if recursive and is_dir and not child.is_symlink():
                    found += self.entries(path / child.name, recursive=True)
        return found

    def hashes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, str]:
        found = {}
        for path in paths:
            with suppress(FileNotFoundError):
                found[path] = sha256_of(self._file(path))
        return found

    def sizes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, int]:
        found = {}
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                found[path] = (self.home / path).stat().st_size
        return found

    def fetch(self, paths: Collection[PurePosixPath]) -> list[Path]:
        return [self._file(path) for path in paths]

    def remove(self, path: PurePosixPath) -> None:
        target = self.home / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def locate(self, path: PurePosixPath) -> str:
        return str(self.home / path)

    def _file(self, path: PurePosixPath) -> Path:
        # Not `is_file`, which from Python 3.14 also says no to a file that it may not look at.
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((file := self.home / path).stat().st_mode):
                return file
        raise FileNotFoundError(self.locate(path))
