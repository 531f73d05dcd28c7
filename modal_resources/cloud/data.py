"""Data gets onto its volume: the hub's through a container with no GPU, the user's from here."""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath

from modal_resources.cloud import calls, functions
from modal_resources.cloud.container import DataReceipt, DataRequest
from modal_resources.cloud.faults import patient
from modal_resources.cloud.notes import SharedNotes
from modal_resources.cloud.store import ModalStore
from training_code.data import sources
from training_code.data.hashes import require_unchanged
from training_code.data.spec import Dataset, Need, OnProgress, Source
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout

UPLOADS = layout.DATA / "uploads"


def send(
    store: ModalStore,
    source: Source,
    need: Need,
    on_progress: OnProgress,
    *,
    root: Path,
    folder: PurePosixPath,
) -> Dataset:
    """Check and tokenize it in `root`, on this machine, so that only what a run reads leaves it.

    In `folder` each file is named by its content, and so is sent once.
    """
    here = sources.prepare(source, need, root, on_progress)
    read = (here.val, *here.train[: need.shards_read(f.tokens for f in here.train)])
    val, *train = (replace(file, name=file.sha256 + Path(file.name).suffix) for file in read)
    there = replace(here, folder=str(folder.relative_to(layout.DATA)), val=val, train=tuple(train))

    paths = {file.sha256: (root / here.folder / file.name).resolve() for file in read}
    known = store.known_hashes(there.hashes)
    if missing := {p: sha256 for p, sha256 in there.hashes.items() if known.get(p) != sha256}:
        on_progress(f"Uploading {source.name}", 0, None)
        files = {place: paths[sha256] for place, sha256 in missing.items()}
        store.upload(layout.DATA, files)
        require_unchanged(list(files.values()), list(missing.values()), root)
        store.remember_hashes(missing)
    return there


def download(
    shared: SharedNotes, store: ModalStore, request: DataRequest, on_progress: OnProgress
) -> Dataset:
    def report(note: str) -> None:
        on_progress(*json.loads(note))

    claim = f"data/{request.source.folder}"
    while (dataset := _ready(shared, store, request)) is None:
        other = calls.holder(shared, claim)
        if other and patient(other.poll)() is None:
            on_progress("Waiting for another container that prepares this data", 0, None)
            other.wait(report)
            continue
        on_progress("Starting a container for the data", 0, None)
        call = calls.start(
            shared,
            *functions.for_data(),
            codec.dumps(request),
            claims=[claim],
            last_check=lambda: _ready(shared, store, request) is None,
        )
        if call:
            reply = call.wait_or_stop(report)  # whole shards are kept
            if reply.error:
                raise SpeedrunError(reply.error)
            return codec.loads(Dataset, reply.text, "The container's reply")
    return dataset


@patient
def _ready(shared: SharedNotes, store: ModalStore, request: DataRequest) -> Dataset | None:
    """What a container made earlier, if it is enough and none of its files has changed since."""
    note = shared.get(request.receipt_key)
    if note is None:
        return None
    receipt = codec.loads(DataReceipt, note, "The data's receipt")
    hashes, enough = receipt.dataset.hashes, receipt.request.train_tokens >= request.train_tokens
    return receipt.dataset if enough and store.known_hashes(hashes) == hashes else None
