"""A script's `requirements.txt`, and the indexes that its packages come from."""

import codecs
import re
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from training_code.errors import SpeedrunError

_OPTION = re.compile(r"(-i|--index-url|--extra-index-url|-r|--requirement)[ =]*(\S+)")
_MAX_DEPTH = 8


def read_requirements(path: Path, depth: int = 0) -> tuple[list[str], list[str]]:
    """Its packages and its indexes, with those of the files that it includes."""
    if depth > _MAX_DEPTH:
        raise SpeedrunError(f"{path} is included over {_MAX_DEPTH} files deep. Break the circle.")
    content = path.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    text = content.decode("utf-16" if utf16 else "utf-8-sig")
    packages, indexes = list[str](), list[str]()
    for written in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", written).strip()
        if (option := _OPTION.fullmatch(line)) and option[1] in ("-r", "--requirement"):
            included = read_requirements(path.parent / option[2], depth + 1)
            packages, indexes = packages + included[0], indexes + included[1]
        elif option:
            indexes.append(option[2])
        elif line:
            packages.append(_requirement(line, path))
    return packages, indexes


def refuse_passwords(address: str) -> None:
    if re.search(r"https?://[^/\s]*@", address):
        raise SpeedrunError(
            "The address of a package or an index holds a password, which a submission would "
            "publish. Leave it out, and install private packages in a Dockerfile."
        )


def check_index(url: str) -> None:
    refuse_passwords(url)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc or not re.fullmatch(r"\S+", url):
        raise SpeedrunError(
            f"{url!r} is not an index. Give one like https://download.pytorch.org/whl/cu128."
        )


def _requirement(line: str, path: Path) -> str:
    try:
        return line if line.startswith(("git+", "https://")) else str(Requirement(line))
    except InvalidRequirement:
        raise SpeedrunError(
            f"{path.name} has {line!r:.80}, which is not a package, an index or -r FILE. "
            "Remove it, or install that in a Dockerfile."
        ) from None
