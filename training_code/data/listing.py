"""Which files a path, a folder or a glob means, and in what order."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from training_code.data.spec import listed
from training_code.errors import SpeedrunError

_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".bin": "shard",
    ".npy": "npy",
}
TOKEN_FORMATS = ("shard", "npy")
_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|7z|rar)", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)

P = TypeVar("P", bound=PurePath)


def format_of(path: PurePath) -> str | None:
    """What the extension says that a file holds, once it is unpacked."""
    return _FORMATS.get(_split(unpacked_name(path.name))[1])


def unpacked_name(name: str) -> str:
    stem, suffix = _split(name)
    return stem if suffix in _PACKED else name


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def absolute(data: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(data)))  # noqa: PTH100, PTH111


def relative(paths: Sequence[PurePath]) -> list[PurePath]:
    """Without the folders that all share."""
    shared = len(PurePath(os.path.commonpath([str(p.parent) for p in paths] or [""])).parts)
    return [PurePath(*path.parts[shared:]) for path in paths]


def repeat_a_name(paths: Sequence[PurePath]) -> bool:
    """As val/0.bin and train/0.bin do."""
    return len({path.name for path in paths}) < len(paths)


def find(data: str) -> tuple[list[Path], tuple[str, ...]]:
    """The files that `data` names on this machine, if any, by absolute path, and notes."""
    path = absolute(data)
    try:
        if path.is_dir():
            return in_folder(_walk(path), path, data)
        if path.exists():
            if not path.is_file():
                raise SpeedrunError(f"{data} is not a regular file. Save the data to one.")
            return [path], ()
        # Brackets in the name of a folder that exists are not a pattern.
        base = next(parent for parent in path.parents if parent.is_dir())
        matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
        return sorted({base / match for match in matches if not (base / match).is_dir()}), ()
    except OSError as error:
        raise SpeedrunError(f"{error.filename} cannot be read: {error.strerror}.") from None


def in_folder(paths: Iterable[P], folder: P, name: str) -> tuple[list[P], tuple[str, ...]]:
    """Those of a folder's files whose names say that they may be data."""
    visible = sorted(p for p in paths if not any(map(_hidden, p.relative_to(folder).parts)))
    files = [p for p in visible if format_of(p) and not _ABOUT_THE_DATA.fullmatch(p.name)]
    if files:
        return files, left_out(visible, files)
    for path in visible:
        if _ARCHIVE.fullmatch(unpacked_name(path.name)):
            raise SpeedrunError(f"{name} holds its data in the archive {path.name}. Unpack it.")
    suffixes = Counter(p.suffix for p in visible if not _ABOUT_THE_DATA.fullmatch(p.name))
    remedy = "Add some"
    for suffix, _ in suffixes.most_common(1):
        remedy = f"Convert its files or, if they are plain text, use a glob: '{name}/**/*{suffix}'"
    raise SpeedrunError(
        f"{name} holds no text, JSON, CSV, TSV, parquet, Arrow or token files. {remedy}."
    )


def left_out(
    found: Sequence[P], taken: Sequence[P], why: str = "not part of the data"
) -> tuple[str, ...]:
    """A note on the files that were not taken, if there are any."""
    if not (others := set(found) - set(taken)):
        return ()
    names = [str(name) for path, name in zip(found, relative(found), strict=True) if path in others]
    return (f"Left out, as {why}: {listed(names)}.",)


def _split(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122, as a path costs several times as much
    return stem, suffix.lower()


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(name for name in folders if not _hidden(name))
        if real not in seen:
            paths += [Path(parent, name) for name in names]
        seen.add(real)
    return paths
