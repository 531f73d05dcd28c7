"""A home on Modal: three volumes, as a client sees them."""

import hashlib
import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import modal
from modal import exception
from modal.types import FileEntryType

from modal_resources.backend import FileEntry
from modal_resources.cloud.faults import patient
from modal_resources.cloud.notes import SharedNotes
from training_code.runs import layout
from training_code.runs.files import publishing


def writable_volume(name: PurePosixPath) -> modal.Volume:
    return modal.Volume.from_name(str(name), create_if_missing=True)


@patient
def has_volume(name: PurePosixPath) -> bool:
    try:
        modal.Volume.from_name(str(name)).hydrate()
    except exception.NotFoundError:
        return False
    return True


class ModalStore:
    """Reading creates no volume. A file's size and time of change stand for its content.

    Modal limits how often a workspace may list, so files are looked up a folder at a time.
    """

    def __init__(
        self,
        downloads: Path,
        shared: SharedNotes,
        volumes: Iterable[PurePosixPath] = layout.VOLUMES,
    ) -> None:
        self._downloads = downloads
        self._digests = shared / "sha256"
        self._volumes = {str(name): modal.Volume.from_name(str(name)) for name in volumes}

    @patient
    def read(self, path: PurePosixPath) -> bytes:
        return b"".join(self._blocks(path))

    def exists(self, path: PurePosixPath) -> bool:
        """For a small file, which is read so as to save a listing."""
        try:
            self.read(path)
        except FileNotFoundError:
            return False
        return True

    @patient
    def entries(self, path: PurePosixPath, *, recursive: bool = False) -> list[FileEntry]:
        try:
            with self._opened(path) as (volume, inside):
                listing = volume.listdir(inside, recursive=recursive)
        except FileNotFoundError:
            return []
        top, entries = PurePosixPath(path.parts[0]), []
        for found in sorted(listing, key=lambda found: found.path):
            is_dir = found.type == FileEntryType.DIRECTORY
            size = 0 if is_dir else found.size
            entries.append(FileEntry(top / found.path.lstrip("/"), size, found.mtime, is_dir))
        return [entry for entry in entries if entry.path != path]  # a file lists itself

    def files(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, FileEntry]:
        """Those of `paths` that exist."""
        folders = dict.fromkeys(path.parent for path in paths)
        listed = {e.path: e for folder in folders for e in self.entries(folder) if not e.is_dir}
        return {path: listed[path] for path in paths if path in listed}

    def hashes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, str]:
        files = self.files(paths).items()
        return {
            path: self._known_sha256(entry) or self._download_sha256(entry) for path, entry in files
        }

    def sizes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, int]:
        return {path: entry.size for path, entry in self.files(paths).items()}

    def known_hashes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, str | None]:
        """Like `hashes`, with None where it would take a download."""
        return {path: self._known_sha256(entry) for path, entry in self.files(paths).items()}

    def remember_hashes(self, hashes: Mapping[PurePosixPath, str]) -> None:
        """Spare every client the download of these files, for as long as they stay as they are."""
        for path, entry in self.files(hashes).items():
            self._digests.put(_stamp(entry), hashes[path])

    def fetch(self, paths: Collection[PurePosixPath]) -> list[Path]:
        entries = self.files(paths)
        if missing := [path for path in paths if path not in entries]:
            raise FileNotFoundError(self.locate(missing[0]))
        return [self._download(entries[path]) for path in paths]

    @patient
    def upload(self, volume: PurePosixPath, files: Mapping[PurePosixPath, Path | bytes]) -> None:
        with writable_volume(volume).batch_upload(force=True) as batch:
            for path, content in files.items():
                source = io.BytesIO(content) if isinstance(content, bytes) else content
                batch.put_file(source, path.relative_to(volume))

    @patient
    def remove(self, path: PurePosixPath) -> None:
        with suppress(FileNotFoundError), self._opened(path) as (volume, inside):
            volume.remove_file(inside, recursive=True)

    def locate(self, path: PurePosixPath) -> str:
        return f"modal://{path}"

    @patient
    def _known_sha256(self, entry: FileEntry) -> str | None:
        return self._digests.get(_stamp(entry))

    @patient
    def _download_sha256(self, entry: FileEntry) -> str:
        digest = hashlib.sha256()
        for block in self._blocks(entry.path):
            digest.update(block)
        self._digests.put(_stamp(entry), digest.hexdigest())
        return digest.hexdigest()

    @patient
    def _download(self, entry: FileEntry) -> Path:
        copy, stamp = self._downloads / entry.path, (entry.size, entry.modified_at)
        if not copy.is_file() or (copy.stat().st_size, copy.stat().st_mtime) != stamp:
            with publishing(copy) as scratch:
                with scratch.open("wb") as file:
                    file.writelines(self._blocks(entry.path))
                os.utime(scratch, (entry.modified_at, entry.modified_at))
        return copy

    def _blocks(self, path: PurePosixPath) -> Iterator[bytes]:
        with self._opened(path) as (volume, inside):
            yield from volume.read_file(inside)

    @contextmanager
    def _opened(self, path: PurePosixPath) -> Iterator[tuple[modal.Volume, str]]:
        """The volume and the path within it. Each of Modal's ways to say "missing" becomes one."""
        name, *inside = path.parts
        if name not in self._volumes or ".." in inside:
            raise FileNotFoundError(self.locate(path))
        try:
            yield self._volumes[name], "/".join(inside) or "/"
        except (exception.NotFoundError, FileNotFoundError):
            raise FileNotFoundError(self.locate(path)) from None
        except exception.InvalidError as error:
            if "no such file" not in str(error).lower():
                raise
            raise FileNotFoundError(self.locate(path)) from None


def _stamp(entry: FileEntry) -> str:
    return f"{entry.path}/{entry.size}/{entry.modified_at}"
