"""Whole runs of `speedrun run tyler_step_3`: the wait before training, and a busy machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.ratios import report
from training_code.runs import events, layout

_ROUNDS = 3
_STOCK_SPIN = "300000"
"""libgomp's own GOMP_SPINCOUNT."""


def startup() -> None:
    """A cold home has no tokens, no kernels and no database of Dagster's."""
    cold_s: list[float] = []
    warm_s: list[float] = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as home:
            for seconds in (cold_s, warm_s):
                began = time.time()
                seconds.append(_updates(home, steps=2)[0].at - began)
    print(f"Seconds to the first update: {median(cold_s):.1f} cold, {median(warm_s):.1f} warm")


def busy() -> None:
    quiet_s, stock_s, busy_s = [], [], []
    with tempfile.TemporaryDirectory() as home:
        for _ in range(_ROUNDS):
            quiet_s.append(_training_s(home))
            stock_s.append(_training_s(home, GOMP_SPINCOUNT=_STOCK_SPIN))
            with _busy_process():
                busy_s.append(_training_s(home))
    quiet, stock, beside = map(median, (quiet_s, stock_s, busy_s))
    report("A run beside one busy process, against a quiet one", beside, quiet, "s", at_most=2.5)
    report("A quiet run, against threads that spin as usual", quiet, stock, "s", at_most=1.05)


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _training_s(home: str, **variables: str) -> float:
    return float(_updates(home, steps=120, **variables)[-1].data["train_time_s"])


def _updates(home: str, steps: int, **variables: str) -> list[events.Event]:
    """Of a new run, at the default scale."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("SPEEDRUN_", "DAGSTER_"))}
    command = [sys.executable, "-m", "speedrun_assets", "run", "tyler_step_3", "--json", "--force"]
    done = subprocess.run(
        [*command, "--set", f"steps={steps}"],
        cwd=home,
        env=clean | variables | {"SPEEDRUN_HOME": home},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    run_dir = Path(json.loads(done.stdout.splitlines()[-1])["run_dir"])
    stream = events.parse((run_dir / layout.EVENTS).read_bytes())
    return [event for event in stream if event.kind == "train"]
