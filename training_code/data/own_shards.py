"""A user's .bin shards, used where they lie through a folder of links."""

import dataclasses
import uuid
from pathlib import Path

from training_code.data import folders, shards
from training_code.data.hashes import require_unchanged
from training_code.data.spec import Dataset, Need, OnProgress, Source


def sizes(source: Source) -> list[int]:
    return [shards.shard_tokens(Path(file)) for file in source.files]


def pass_tokens(source: Source, need: Need, root: Path) -> int:
    total = need.one_pass(source.name, sizes(source))
    return source.pass_tokens or total


def prepare(source: Source, need: Need, root: Path, on_progress: OnProgress) -> Dataset:
    total = pass_tokens(source, need, root)
    paths = [Path(file) for file in source.files]
    paths = paths[: 1 + need.shards_read(map(shards.shard_tokens, paths[1:]))]
    on_progress(f"Checking {source.name}", 0, None)
    files = [
        dataclasses.replace(file, name=folders.shard_name(index))
        for index, file in enumerate(folders.inspect(paths, need, root))
    ]
    require_unchanged(paths, source.hashes[: len(paths)], root)
    with folders.writing(root, source.folder, on_progress) as folder:
        for file, path in zip(files, paths, strict=True):
            _link(folder / file.name, path)
    return folders.dataset(source, files, total, folders.contents(paths, [paths[0].name], root))


def _link(link: Path, target: Path) -> None:
    if not (link.is_symlink() and link.readlink() == target):
        scratch = link.with_name(f".{uuid.uuid4().hex}.partial")
        scratch.symlink_to(target)
        scratch.replace(link)
