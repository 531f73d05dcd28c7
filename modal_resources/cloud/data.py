"""Data gets onto its volume through a container that has no GPU."""

from dataclasses import replace
from pathlib import Path

from modal_resources.cloud import calls, functions
from modal_resources.cloud.account import patient
from modal_resources.cloud.board import Board
from modal_resources.cloud.data_messages import Progress, Receipt, Request
from modal_resources.cloud.store import ModalStore
from training_code import layout, records
from training_code.data.hashes import content_hashes
from training_code.data.sources import portable
from training_code.data.spec import Dataset, OnProgress, Source
from training_code.errors import SpeedrunError

UPLOADS = layout.DATA / "uploads"


def upload(store: ModalStore, source: Source, root: Path, on_progress: OnProgress) -> Source:
    """The source with its files on the volume, each sent once. `root` is the local data folder."""
    source = portable(source, root)
    files = [Path(file) for file in source.files]
    hashes = content_hashes(files, root)
    places = [UPLOADS / sha256 / file.name for file, sha256 in zip(files, hashes, strict=True)]
    present = {entry.path for entry in store.entries(UPLOADS, recursive=True)}
    if missing := {p: file for p, file in zip(places, files, strict=True) if p not in present}:
        on_progress(f"Uploading {source.name}", 0, None)
        store.upload(layout.DATA, missing)
    return replace(source, files=tuple(str(place.relative_to(layout.DATA)) for place in places))


def prepare(board: Board, store: ModalStore, request: Request, on_progress: OnProgress) -> Dataset:
    def report(note: str) -> None:
        progress = records.loads(Progress, note, "The container's progress")
        on_progress(progress.task, progress.done, progress.total)

    claim = f"data/{request.source.folder}"
    while (dataset := _ready(board, store, request)) is None:
        other = calls.holder(board, claim)
        if other and patient(other.poll)() is None:
            on_progress("Waiting for another container that prepares this data", 0, None)
            other.wait(report)
            continue
        on_progress("Starting a container for the data", 0, None)
        call = calls.start(
            board,
            *functions.for_data(),
            records.dumps(request),
            claims=[claim],
            last_check=lambda: _ready(board, store, request) is None,
        )
        if call:
            try:
                reply = call.wait(report)
            finally:  # an interruption must not leave it running unseen. Whole shards are kept.
                call.stop(grace_s=0)
            if reply.error:
                raise SpeedrunError(reply.error)
            return records.loads(Dataset, reply.text, "The container's reply")
    return dataset


@patient
def _ready(board: Board, store: ModalStore, request: Request) -> Dataset | None:
    """What a container made earlier, if it is enough and none of its files has changed since."""
    note = board.get(request.receipt_key)
    if note is None:
        return None
    receipt = records.loads(Receipt, note, "The data's receipt")
    dataset, folder = receipt.dataset, layout.DATA / receipt.dataset.folder
    entries = {entry.path: entry for entry in store.entries(folder)}
    for file in (dataset.val, *dataset.train):
        entry = entries.get(folder / file.name)
        if entry is None or store.known_sha256(entry) != file.sha256:
            return None
    return dataset if receipt.request.train_tokens >= request.train_tokens else None
