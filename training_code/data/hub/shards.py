"""Ready-made shards from the hub, each of which counts only once it has the hub's hash."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from training_code.data import folders, shards
from training_code.data.hashes import content_hashes
from training_code.data.hub.official import OFFICIAL, catalog
from training_code.data.listing import repeat_a_name
from training_code.data.spec import Dataset, HubFile, Need, OnProgress, Source

AT_ONCE = 4


def pass_tokens(source: Source, need: Need, root: Path) -> int:
    return need.one_pass(source.name, sizes(source))


def prepare(source: Source, need: Need, root: Path, on_progress: OnProgress) -> Dataset:
    pass_tokens(source, need, root)
    with catalog(source.version, root) as known:
        files = []
        for file in describe(source, known):
            files.append(file)
            if need.covers([size_of(train) for train in files[1:]]):
                break
        total = need.one_pass(source.name, sizes(source, files))
        paths = paths_of(source, files, root)
        with folders.writing(root, source.folder, on_progress):
            content_hashes([path for path in paths if path.is_file()], root)  # faster together
            placed = zip(files, paths, strict=True)
            if missing := {file: path for file, path in placed if not is_whole(file, path, root)}:
                _download(missing, on_progress)
    inspected = folders.inspect(paths, need, root)
    return folders.dataset(source, inspected, total, folders.contents(paths, [files[0].name], root))


def describe(source: Source, known: dict[str, HubFile]) -> Iterator[HubFile]:
    """The shards, validation first. The hub is asked about each only when it is reached."""
    if source.hub_files:
        yield from source.hub_files
        return
    assert source.pin
    for name in OFFICIAL[source.name].names:
        if name not in known:
            from training_code.data.hub import client  # slow to import

            known[name] = client.describe(source.pin.repo, source.pin.commit, name)
        yield known[name]


def sizes(source: Source, described: Sequence[HubFile] = ()) -> list[int]:
    """The hub's own sizes count where it has given them, and the published ones elsewhere."""
    given = [size_of(file) for file in source.hub_files or described]
    return given if source.hub_files else given + OFFICIAL[source.name].sizes[len(given) :]


def size_of(file: HubFile) -> int:
    """In tokens."""
    return max(0, file.size_bytes - shards.HEADER_BYTES) // shards.TOKEN.itemsize


def paths_of(source: Source, files: Sequence[HubFile], root: Path) -> list[Path]:
    """Where its first `files` are kept: under their own names, unless those repeat."""
    if repeat_a_name(source.paths):
        return [root / source.folder / folders.shard_name(index) for index in range(len(files))]
    return [root / source.folder / file.name for file in files]


def is_whole(file: HubFile, path: Path, root: Path) -> bool:
    return file.matches(path, lambda path: content_hashes([path], root)[0])


def _download(files: Mapping[HubFile, Path], on_progress: OnProgress) -> None:
    """Several at once. After a failure, those under way may finish and be kept."""
    from training_code.data.hub import client  # slow to import

    done_bytes, total_bytes = dict.fromkeys(files, 0), sum(file.size_bytes for file in files)
    interrupted = threading.Event()

    def on_bytes(file: HubFile, count: int) -> None:
        if interrupted.is_set():
            raise CancelledError
        done_bytes[file] = count

    pool = ThreadPoolExecutor(AT_ONCE, "download")
    running = {pool.submit(client.fetch, f, to, partial(on_bytes, f)) for f, to in files.items()}
    try:
        while running:
            ended, running = wait(running, 0.2, FIRST_EXCEPTION)
            on_progress("Downloading shards", sum(done_bytes.values()), total_bytes)
            if errors := [error for download in ended if (error := download.exception())]:
                pool.shutdown(cancel_futures=True)
                raise errors[0]
    finally:
        interrupted.set()
        pool.shutdown(cancel_futures=True)
