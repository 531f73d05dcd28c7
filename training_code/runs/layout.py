"""Where things are kept, relative to a home: a folder here, three volumes on Modal."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

DATA = PurePosixPath("fineweb-data")
TRACES = PurePosixPath("ddp-traces")
RUNS = PurePosixPath("speedrun-runs")
VOLUMES = (DATA, TRACES, RUNS)

# The files of a run.
JOB = "job.json"
EVENTS = "events.jsonl"
LOG = "train.log"
OUTPUT = "output.log"
SOURCE = "source.zip"
CODE = "code"
FILES = "files"
OWN_LOGS = "logs"
LEDGER = "attempts.json"
CHECKPOINTS = "checkpoints"
MARKER = "complete.json"
WEIGHTS = "model.safetensors"
ENDING = "ending.json"
RESULT = "result.json"

_FOLDER = re.compile(r"([0-9a-f]{16})(?:-([1-9]\d*))?")
_REFERENCE = re.compile(rf"([A-Za-z]\w*)(?:/{_FOLDER.pattern})?")


def asset_named(reference: str | None, folder: Path = Path()) -> str | None:
    """In `ASSET` or `ASSET/FINGERPRINT`. None for a path, as seen from `folder`."""
    found = _REFERENCE.fullmatch(reference or "")
    return found[1] if found and not (folder / found[0] / JOB).exists() else None


@dataclass(frozen=True, order=True)
class RunId:
    """Names a run's folder. Training a fingerprint again makes a new take, and keeps the old."""

    asset: str
    fingerprint: str
    take: int = 1

    @classmethod
    def parse(cls, asset: str, folder: str) -> Self | None:
        match = _FOLDER.fullmatch(folder)
        return cls(asset, match[1], int(match[2] or 1)) if match else None

    @property
    def name(self) -> str:
        return self.fingerprint if self.take == 1 else f"{self.fingerprint}-{self.take}"

    @property
    def path(self) -> PurePosixPath:
        return RUNS / f"{self.asset}/{self.name}"

    @property
    def traces(self) -> PurePosixPath:
        return TRACES / self.asset / self.name

    def __str__(self) -> str:
        return f"{self.asset}/{self.name}"
