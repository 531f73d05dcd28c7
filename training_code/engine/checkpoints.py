"""Checkpoints: safetensors and JSON, which count only once a marker holds both hashes."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.families import State, Trainer
from training_code.runs import codec, events, layout
from training_code.runs.files import Digest, publishing
from training_code.runs.fingerprint import code_of
from training_code.runs.jobs import TrainJob
from training_code.runs.results import UNRECORDED_BUILD, Point

_TENSORS = "state.safetensors"
_VALUES = "state.json"

Emit = Callable[..., None]


@dataclass
class LoopState:
    """The loop's own share of a checkpoint."""

    step: int = 0
    train_time_s: float = 0.0
    peak_memory_mib: float = 0.0
    curve: tuple[Point, ...] = ()
    resume_changes: tuple[str, ...] = ()
    builds: tuple[str, ...] = ()
    queued_s: float = 0.0


@dataclass(frozen=True)
class _Values:
    progress: LoopState
    trainer: dict[str, Any]


@dataclass(frozen=True)
class _Marker:
    files: dict[str, Digest]


def write_weights(path: Path, tensors: dict[str, Tensor]) -> Digest:
    with publishing(path) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, metadata={"format": "pt"})
        except SafetensorError as error:  # how the library reports a full disk
            raise OSError(f"{error}: {path}") from error
    return Digest.of(path)


def read_weights(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)


def save(run_dir: Path, state: State, progress: LoopState) -> None:
    """Write a checkpoint, and only then drop all others but the one before it."""
    folder = run_dir / layout.CHECKPOINTS / str(progress.step)
    shutil.rmtree(folder, ignore_errors=True)
    tensors = write_weights(folder / _TENSORS, state.tensors)
    codec.write(folder / _VALUES, _Values(progress, state.values))
    marker = _Marker({_TENSORS: tensors, _VALUES: Digest.of(folder / _VALUES)})
    codec.write(folder / layout.MARKER, marker)

    kept = [f for f in _marked(run_dir) if int(f.name) <= progress.step][:2]
    for other in folder.parent.iterdir():
        if other not in kept:
            shutil.rmtree(other, ignore_errors=True)


def restore(trainer: Trainer, job: TrainJob, home: Path, runtime: Runtime, emit: Emit) -> LoopState:
    """Load the job's newest intact checkpoint, or that of the run it continues. Collective."""
    chosen = [_newest_intact(job, home, emit) if runtime.rank == 0 else None]
    if runtime.ranks > 1:
        dist.broadcast_object_list(chosen)
    build = code_of(job.recipe.kind).build
    if chosen[0] is None:
        return LoopState(builds=(build,))

    folder = home / chosen[0]
    values = codec.read(_Values, folder / _VALUES)
    trainer.load(State(read_weights(folder / _TENSORS), values.trainer))
    progress = values.progress
    if not folder.is_relative_to(home / job.run.path):
        _inherit(folder.parents[1], job, progress, emit)
    progress.builds = progress.builds or (UNRECORDED_BUILD,)
    if progress.builds[-1] != build:
        progress.resume_changes += (f"build: {progress.builds[-1]} -> {build}",)
        progress.builds += (build,)
    return progress


def _newest_intact(job: TrainJob, home: Path, emit: Emit) -> Path | None:
    for run in filter(None, (job.run, job.continues)):
        for folder in _marked(home / run.path):
            if _is_intact(folder):
                return folder.relative_to(home)
            message = f"The checkpoint at step {folder.name} is damaged. Going back to before it."
            emit("warning", message=message)
    return None


def _inherit(earlier_dir: Path, job: TrainJob, progress: LoopState, emit: Emit) -> None:
    """Take over another run's history up to its checkpoint, and record what has changed."""
    path = earlier_dir / layout.EVENTS
    for event in events.parse(path.read_bytes(), path) if path.exists() else ():
        if event.kind in events.MEASUREMENTS and event.data["step"] <= progress.step:
            emit(event.kind, **event.data)

    earlier = codec.read(TrainJob, earlier_dir / layout.JOB)
    progress.resume_changes += (f"continues {earlier.run} from step {progress.step}",)
    for name in ("hardware", "code_version"):
        before, after = getattr(earlier, name), getattr(job, name)
        if before != after:
            progress.resume_changes += (f"{name}: {before} -> {after}",)


def _marked(run_dir: Path) -> list[Path]:
    """Folders that have a marker, newest first."""
    folders = (m.parent for m in run_dir.glob(f"{layout.CHECKPOINTS}/*/{layout.MARKER}"))
    return sorted((f for f in folders if f.name.isdecimal()), key=lambda f: -int(f.name))


def _is_intact(folder: Path) -> bool:
    try:
        files = codec.read(_Marker, folder / layout.MARKER).files
    except codec.DamagedError:
        return False
    return all(name in files and files[name].matches(folder / name) for name in (_TENSORS, _VALUES))
