"""How a warm worker's ranks learn their next job. Nothing here imports torch.

The supervisor leaves numbered files. Each holds the path of a spec, and an empty one ends them.
"""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from training_code.runs.files import publish

FOLDER = "SPEEDRUN_QUEUE"
"""The variable that names the folder."""
_ORPHANED_S = 120.0
"""A supervisor that lives ends the queue much sooner."""


def put(folder: Path, number: int, spec: Path | None) -> None:
    publish(folder / str(number), str(spec or ""))


def specs() -> Iterator[Path]:
    for number in itertools.count():
        entry, deadline = Path(os.environ[FOLDER], str(number)), time.monotonic() + _ORPHANED_S
        while not entry.exists():
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        if not (spec := entry.read_text(encoding="utf-8")):
            return
        yield Path(spec)
