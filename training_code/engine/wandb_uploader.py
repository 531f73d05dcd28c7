"""The process that talks to W&B: `python -m training_code.engine.wandb_uploader HOME RUN SCRATCH`.

It follows the run's events until its standard input ends, and answers in files under SCRATCH.
"""

import json
import os
import secrets
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import wandb

from training_code.engine.wandb_tracker import GRACE_S, NOTE_FILE, URL_FILE, is_offline
from training_code.recipes.pairs import PairsRecipe
from training_code.runs import codec, events, layout
from training_code.runs.files import publish
from training_code.runs.jobs import TrainJob
from training_code.runs.trace_format import trace_files

ID_FILE = "wandb/run-id"
_POLL_S = 1.0

# What each family's original project calls our figures. The others keep their names.
_UPSTREAM_NAMES = {
    "ladder": {"train_time_ms": "train_time", "step_avg_ms": "step_avg"},
    "pairs": {"train_loss": "loss"},
}


def upload(job: TrainJob, home: Path, scratch: Path, ending: Future[str]) -> None:
    run_dir = home / job.run.path
    # Online, the client's files are of no later use, and stay off the run's volume.
    folder = Path(os.environ.get("WANDB_DIR") or (run_dir if is_offline() else scratch))
    if not (run_dir / ID_FILE).exists():
        _take_an_id(run_dir, home / (job.continues or job.run).path)
    run = _open(job, home, folder)
    if not is_offline() and run.url:
        publish(scratch / URL_FILE, run.url)
    run.define_metric("*", step_metric="step")

    # Each measurement has a row number of its own, so an attempt knows what W&B still lacks.
    # Offline, the client cannot tell how far it has got.
    bookmark = folder / "wandb" / f"{run.id}.last-row"
    last_row = int(bookmark.read_text()) if is_offline() and bookmark.exists() else run.step - 1
    for event in _measurements(run_dir / layout.EVENTS, ending):
        row = 2 * event.data["step"] + events.MEASUREMENTS.index(event.kind)
        if row > last_row:
            run.log(_metrics(event, job.recipe.kind), step=row, commit=True)
            last_row = row

    ended = json.loads(ending.result() or "{}")  # a job that is killed says nothing
    run.summary.update(ended.get("summary", {}))
    try:
        if ended.get("done") and (traces := trace_files(home / job.run.traces)):
            _log_traces(run, traces)  # raises after 20 s of an outage
    finally:
        run.finish(exit_code=0 if ended.get("done") else 1)  # sends the last rows
    if is_offline():
        publish(bookmark, str(last_row))  # not before, while rows may be in the client's buffer
        earlier = [home / job.continues.path] if job.continues else []
        publish(scratch / NOTE_FILE, _how_to_sync(run.id, [*earlier, folder]))


def _take_an_id(run_dir: Path, earlier: Path) -> None:
    """That of the run which it continues, if any, and how far that got offline."""
    for bookmark in earlier.glob("wandb/*.last-row"):
        publish(run_dir / "wandb" / bookmark.name, bookmark.read_text())
    # Not the fingerprint: team mates share that, and W&B never frees a deleted run's id.
    known = earlier / ID_FILE
    publish(run_dir / ID_FILE, known.read_text() if known.exists() else secrets.token_hex(8))


def _how_to_sync(run_id: str, folders: list[Path]) -> str:
    sessions = f"offline-run-*-{run_id}*"  # W&B numbers those that start in the same second
    found = [f.absolute() / "wandb" for f in folders if any(f.glob(f"wandb/{sessions}"))]
    patterns = " ".join(f"{shlex.quote(str(folder))}/{sessions}" for folder in found)
    return f"W&B is offline. To upload this run's files: wandb sync {patterns}"


def _open(job: TrainJob, home: Path, folder: Path) -> wandb.Run:
    folder.mkdir(parents=True, exist_ok=True)
    return wandb.init(
        project=os.environ.get("WANDB_PROJECT") or job.recipe.wandb_project,
        id=(home / job.run.path / ID_FILE).read_text().strip(),
        resume="allow",
        name=str(job.run),
        notes=job.notes or None,
        config=_config(job),
        dir=folder,
        settings=wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            x_save_requirements=False,
            # Outlast an outage at the start, as the stream does. The job's end stops the wait.
            init_timeout=7 * 86400,
            x_graphql_retry_max=10_000,
            finish_timeout=GRACE_S - 5,
            finish_timeout_raises=True,
            stop_fn=lambda: None,
        ),
    )


def _config(job: TrainJob) -> dict[str, Any]:
    recipe, ranks = job.recipe, int(os.environ.get("WORLD_SIZE", 1))
    config: dict[str, Any] = recipe.values | {
        "scale": job.scale,
        "data": job.data.name,
        "seed": job.seed,
        "hardware": job.hardware,
        "num_gpus": ranks,
    }
    if isinstance(recipe, PairsRecipe):
        batch_size = recipe.rows_per_step // ranks
        config |= {"batch_size": batch_size, "optimizer": "SGD", "learning_rate": recipe.sgd_lr}
    return config


def _measurements(path: Path, ending: Future[str]) -> Iterator[events.Event]:
    """All that the file holds, and all that it gains until the job ends."""
    offset, ended = 0, False
    while not ended:
        ended = bool(wait([ending], _POLL_S).done)
        with path.open("rb") as file:  # each time: a Modal volume cannot reload around an open file
            file.seek(offset)
            stream = file.read()
        offset += stream.rfind(b"\n") + 1
        yield from (event for event in events.parse(stream) if event.kind in events.MEASUREMENTS)


def _metrics(event: events.Event, family: str) -> dict[str, float]:
    metrics, names = dict(event.data), _UPSTREAM_NAMES.get(family, {})
    del metrics["steps"]
    tokens, seconds = metrics.pop("tokens"), metrics.pop("train_time_s")
    metrics |= {
        "tokens_seen": tokens,
        "train_time_ms": 1000 * seconds,
        "step_avg_ms": 1000 * seconds / max(metrics["step"], 1),
        **({"tokens_per_second": tokens / seconds} if seconds else {}),
    }
    return {names.get(name, name): value for name, value in metrics.items()}


def _log_traces(run: wandb.Run, paths: list[Path]) -> None:
    artifact = wandb.Artifact("profiler-traces", type="traces")
    for path in map(str, paths):
        artifact.add_file(path, policy="immutable", skip_cache=True)  # no copies outside the home
    run.log_artifact(artifact)


def _await_the_end(ending: Future[str]) -> None:
    """On a thread, which notices the job's end even while W&B hangs."""
    ending.set_result(sys.stdin.read())
    time.sleep(GRACE_S)
    os._exit(1)


def main(home: Path, run: Path, scratch: Path) -> int:
    for stop in (signal.SIGINT, signal.SIGTERM):  # a job that is told to stop has more to say
        signal.signal(stop, signal.SIG_IGN)
    ending: Future[str] = Future()
    threading.Thread(target=_await_the_end, args=[ending], daemon=True).start()
    try:
        upload(codec.read(TrainJob, home / run / layout.JOB), home, scratch, ending)
    except Exception as error:
        publish(scratch / NOTE_FILE, str(error) or type(error).__name__)
        return 1
    wandb.teardown()
    return 0


if __name__ == "__main__":
    os._exit(main(*map(Path, sys.argv[1:])))  # the client's exit hook can wait for ever
