"""A home on Modal: three volumes, as a client sees them."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import modal
from modal.types import FileEntryType

from modal_resources.backend import Entry
from modal_resources.cloud.account import patient
from modal_resources.cloud.board import Board
from training_code import layout
from training_code.files import publishing

# A missing volume gives the SDK's error. A missing file gives either, by the request.
_MISSING = (modal.exception.NotFoundError, FileNotFoundError)


def writable_volume(name: PurePosixPath) -> modal.Volume:
    return modal.Volume.from_name(str(name), create_if_missing=True)


@patient
def has_volume(name: PurePosixPath) -> bool:
    try:
        modal.Volume.from_name(str(name)).hydrate()
    except modal.exception.NotFoundError:
        return False
    return True


class ModalStore:
    """Reading creates no volume. A file's size and time of change stand for its content."""

    def __init__(self, downloads: Path, board: Board) -> None:
        self._downloads = downloads
        self._digests = board / "sha256"
        self._volumes = {str(name): modal.Volume.from_name(str(name)) for name in layout.VOLUMES}

    @patient
    def read(self, path: PurePosixPath) -> bytes:
        return b"".join(self._blocks(path))

    @patient
    def entries(self, path: PurePosixPath, *, recursive: bool = False) -> list[Entry]:
        return [entry for entry in self._list(path, recursive) if entry.path != path]

    @patient
    def stat(self, path: PurePosixPath) -> Entry | None:
        """None, unless it is a file."""
        return next((e for e in self._list(path, recursive=False) if e.path == path), None)

    @patient
    def sha256(self, path: PurePosixPath) -> str:
        entry = self._require(path)
        if known := self.known_sha256(entry):
            return known
        digest = hashlib.sha256()
        for block in self._blocks(path):
            digest.update(block)
        self.vouch(entry, digest.hexdigest())
        return digest.hexdigest()

    @patient
    def known_sha256(self, entry: Entry) -> str | None:
        return self._digests.get(_stamp(entry))

    def vouch(self, entry: Entry, sha256: str) -> None:
        """Spare every client the download, for as long as the file stays as it is."""
        self._digests.put(_stamp(entry), sha256)

    @patient
    def fetch(self, path: PurePosixPath) -> Path:
        entry, copy = self._require(path), self._downloads / path
        stamp = (entry.size, entry.modified_at)
        if not copy.is_file() or (copy.stat().st_size, copy.stat().st_mtime) != stamp:
            with publishing(copy) as scratch:
                with scratch.open("wb") as file:
                    file.writelines(self._blocks(path))
                os.utime(scratch, (entry.modified_at, entry.modified_at))
        return copy

    @patient
    def upload(self, volume: PurePosixPath, files: Mapping[PurePosixPath, Path | bytes]) -> None:
        with writable_volume(volume).batch_upload(force=True) as batch:
            for path, content in files.items():
                source = io.BytesIO(content) if isinstance(content, bytes) else content
                batch.put_file(source, path.relative_to(volume))

    @patient
    def remove(self, path: PurePosixPath) -> None:
        volume, inside = self._split(path)
        with suppress(*_MISSING):
            volume.remove_file(inside, recursive=True)

    def locate(self, path: PurePosixPath) -> str:
        return f"modal://{path}"

    def _split(self, path: PurePosixPath) -> tuple[modal.Volume, str]:
        name, *inside = path.parts
        if name not in self._volumes or ".." in inside:
            raise FileNotFoundError(self.locate(path))
        return self._volumes[name], "/".join(inside) or "/"

    def _require(self, path: PurePosixPath) -> Entry:
        if entry := self.stat(path):
            return entry
        raise FileNotFoundError(self.locate(path))

    def _list(self, path: PurePosixPath, recursive: bool) -> list[Entry]:
        """Of a folder, what it holds. Of a file, itself."""
        try:
            volume, inside = self._split(path)
            listing = volume.listdir(inside, recursive=recursive)
        except _MISSING:
            return []
        top, entries = PurePosixPath(path.parts[0]), []
        for found in sorted(listing, key=lambda found: found.path):
            is_dir = found.type == FileEntryType.DIRECTORY
            size = 0 if is_dir else found.size
            entries.append(Entry(top / found.path.lstrip("/"), size, found.mtime, is_dir))
        return entries

    def _blocks(self, path: PurePosixPath) -> Iterable[bytes]:
        try:
            volume, inside = self._split(path)
            yield from volume.read_file(inside)
        except _MISSING:
            raise FileNotFoundError(self.locate(path)) from None


def _stamp(entry: Entry) -> str:
    return f"{entry.path}/{entry.size}/{entry.modified_at}"
