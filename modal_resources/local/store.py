"""A home on this machine's disk."""

import os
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
        with open(self._file(path), "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()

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
                found[path] = sha256_of(Path(self._file(path)))
        return found

    def sizes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, int]:
        found = {}
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                found[path] = os.stat(self.locate(path)).st_size  # noqa: PTH116
        return found

    def fetch(self, paths: Collection[PurePosixPath]) -> list[Path]:
        return [Path(self._file(path)) for path in paths]

    def remove(self, path: PurePosixPath) -> None:
        target = self.home / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def locate(self, path: PurePosixPath) -> str:
        # Text, since pathlib takes longer to join two paths than the system to read a record.
        return os.path.join(self.home, path)  # noqa: PTH118

    def _file(self, path: PurePosixPath) -> str:
        # Not `is_file`, which from Python 3.14 also says no to a file that it may not look at.
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(os.stat(file := self.locate(path)).st_mode):  # noqa: PTH116
                return file
        raise FileNotFoundError(self.locate(path))
