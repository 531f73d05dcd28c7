"""A corpus that needs no download: the manual's topics and the library that come with Python."""

import dataclasses
import hashlib
import json
import re
import runpy
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from training_code.data import hashes
from training_code.data.spec import Source
from training_code.errors import SpeedrunError
from training_code.files import publish

_TOPICS = "pydoc_data/topics.py"
# Tests, tables, other people's code, and what distributions package apart.
_LEFT_OUT = re.compile(
    r"tests?|(site|dist)-packages|encodings|idlelib|lib2to3|ensurepip|distutils|turtledemo"
    r"|config-.*|__pycache__|_sysconfigdata.*|sitecustomize\.py"
)
_DEFINITION = re.compile(r"\n\n\n(?=class |def |async def |@)")
_INDENT = re.compile(r"(?m)^(?:    )+")


def library_files() -> list[Path]:
    def walk(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if _LEFT_OUT.fullmatch(path.name):
                continue
            if path.suffix == ".py":
                yield path
            elif path.is_dir():
                yield from walk(path)

    library = Path(sysconfig.get_path("stdlib"))
    if not (library / "os.py").is_file():
        raise SpeedrunError(f"This Python has no source in {library}. Choose other data.")
    return list(walk(library))


def as_file(source: Source, root: Path) -> Source:
    """The source as a corpus of one JSONL file, which another machine can tokenize."""
    path = root / hashes.CACHE / f"builtin-{source.version}.jsonl"
    if not path.is_file():
        publish(path, "".join(json.dumps({"text": text}) + "\n" for text in _shuffled()))
    digests = tuple(hashes.content_hashes([path], root))
    return dataclasses.replace(source, type="corpus", files=(str(path),), hashes=digests)


def _shuffled() -> list[str]:
    """Each document once, in the order of its hash, so that every part is the same mix."""
    unique = {text.strip("\n") for text in _documents() if text.strip()}
    return sorted(unique, key=lambda text: hashlib.sha256(text.encode()).digest())


def _documents() -> Iterator[str]:
    for path in library_files():
        if path.match(_TOPICS):
            yield from runpy.run_path(str(path))["topics"].values()
        else:
            code = path.read_text(encoding="utf-8", errors="replace")
            # GPT-2 spends a token on every space of an indent, and a model learns little from them.
            yield from _DEFINITION.split(_INDENT.sub(lambda m: "\t" * (len(m[0]) // 4), code))
