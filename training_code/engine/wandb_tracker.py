"""Weights & Biases, kept at arm's length.

The client blocks on the network, hooks the interpreter's exit and can interrupt the main thread.
So it runs in a process of its own, `wandb_uploader`, which follows the run's events.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from training_code.runs import telemetry
from training_code.runs.layout import RunId

GRACE_S = 45
"""How long a job that has ended waits for W&B."""
URL_FILE, NOTE_FILE = "url", "note"


def is_offline() -> bool:
    return os.environ.get("WANDB_MODE") in ("offline", "dryrun")


def is_disabled() -> bool:
    switched_off = os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true")
    return switched_off or os.environ.get("WANDB_MODE") == "disabled"


class Tracker:
    """Mirrors a training run's events and traces in W&B. No call raises, and only `close` waits."""

    url: str | None = None
    """The run's page, known once the tracker is closed."""
    problem: str | None = None
    """Why W&B lacks some or, offline, all of the run, known once the tracker is closed."""

    def __init__(self, run: RunId, home: Path) -> None:
        self._uploader: subprocess.Popen[bytes] | None = None
        if is_disabled() or not (is_offline() or os.environ.get("WANDB_API_KEY")):
            return
        command = [sys.executable, "-m", "training_code.engine.wandb_uploader"]
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="wandb-", ignore_cleanup_errors=True)
            self._uploader = subprocess.Popen(
                [*command, home.absolute(), run.path, self._scratch.name],
                env=os.environ | telemetry.OFF,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
        except OSError as error:
            self.problem = f"W&B did not start: {error}"

    def close(self, summary: Mapping[str, float]) -> None:
        """While an exception is on its way out, this marks the run as failed."""
        if self._uploader is None:
            return
        ending = json.dumps({"done": sys.exception() is None, "summary": summary})
        with self._scratch as scratch, self._uploader as uploader:
            try:
                uploader.communicate(ending.encode(), GRACE_S)
                cause = f"its process ended with status {uploader.returncode}"
            except subprocess.TimeoutExpired:
                uploader.kill()
                cause = "it did not answer in time"
            self.url = _read(Path(scratch, URL_FILE))
            failed, note = uploader.wait(), _read(Path(scratch, NOTE_FILE))
            incomplete = f"W&B is incomplete, but the run is not affected: {note or cause}"
            self.problem = incomplete if failed else note


def _read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8") if path.exists() else None
