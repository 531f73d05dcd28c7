"""One side of a comparison: its runs, taken from log files or from a store."""

import dataclasses
import functools
import io
import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from modal_resources.backend import Store
from modal_resources.identity import RunKey, pool
from modal_resources.runs import FinishedRun, Runs
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout, speedrun_log
from training_code.runs.jobs import Job, ScriptJob, TrainJob
from training_code.runs.results import TrainResult
from training_code.runs.speedrun_log import Setup

_LOG_SUFFIXES = (".txt", ".log", ".out")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one run ended."""

    name: str
    steps: int
    val_loss: float
    train_time_s: float
    setup: Setup


@dataclass(frozen=True, kw_only=True)
class Side:
    name: str
    outcomes: tuple[Outcome, ...]
    caveats: tuple[str, ...] = ()
    """Everything that was found and is not counted, and why."""
    logs: dict[str, Callable[[], bytes]] = dataclasses.field(default_factory=dict)
    """By name, each read only when a submission is written."""


def side_of_logs(path: Path) -> Side:
    """From a log, or a folder of them."""
    try:
        files, unread = _find_logs(path) if path.is_dir() else ([path], [])
        runs = {file: speedrun_log.parse(file.read_bytes(), file) for file in files}
    except OSError as error:
        raise SpeedrunError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not any(log.lines for found in runs.values() for log in found):
        raise SpeedrunError(
            f"{path} has no line like `step:20/20 val_loss:3.2791 train_time:77933ms`. "
            f"Name a training log, or a folder of {', '.join(_LOG_SUFFIXES)} files."
        )
    names = {file: str(file.relative_to(path)) if path.is_dir() else file.name for file in files}
    outcomes, caveats = [], []
    originals: dict[tuple[Setup, tuple[speedrun_log.Line, ...]], str] = {}
    for file, found in runs.items():
        for number, log in enumerate(found or [speedrun_log.Log()], 1):
            name = names[file] + (f" (run {number})" if len(found) > 1 else "")
            final = log.final
            if final is None or final.val_loss is None:
                at = f"at step {log.lines[-1].step}" if log.lines else "before its first step"
                caveats.append(f"{name} was cut short {at}, so it is not counted.")
            elif (original := originals.setdefault((log.setup, tuple(log.lines)), name)) != name:
                caveats.append(f"{name} is a copy of {original}, so it is not counted again.")
            else:
                outcomes.append(
                    Outcome(
                        name=name,
                        steps=final.step,
                        val_loss=final.val_loss,
                        train_time_s=final.train_time_s,
                        setup=log.setup,
                    )
                )
    if unread:
        caveats.append(
            f"Not read: {', '.join(entry.name for entry in unread)}. Logs stand side by side, "
            f"with names that end in {', '.join(_LOG_SUFFIXES)}."
        )
    return Side(
        name=str(path),
        outcomes=tuple(outcomes),
        caveats=tuple(caveats),
        logs={names[file]: functools.partial(_publishable, file) for file in files},
    )


def _publishable(log: Path) -> bytes:
    spec = log.with_name(layout.JOB)
    job = codec.read(Job, spec) if spec.exists() else None
    return (
        _listed_anew(log.read_bytes(), job.contents)
        if isinstance(job, ScriptJob)
        else log.read_bytes()
    )


def _find_logs(folder: Path) -> tuple[list[Path], list[Path]]:
    """The logs nearest the top, and what else might have been one."""
    if (folder / layout.JOB).exists():  # a run's own folder, which may have no log yet
        return ([folder / layout.LOG], []) if (folder / layout.LOG).exists() else ([], [folder])
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [e for e in entries if e.suffix.lower() in _LOG_SUFFIXES and not e.is_dir()]
    others = [e for e in entries if e not in files and e.suffix not in (".md", ".py", ".png")]
    if files:
        return files, others
    below = [_find_logs(entry) if entry.is_dir() else ([], [entry]) for entry in others]
    return [f for found, _ in below for f in found], [e for _, unread in below for e in unread]


def side_of_runs(name: str, trained: Sequence[FinishedRun], store: Store) -> Side:
    """From exactly these runs."""
    outcomes = tuple(
        Outcome(
            name=run.id.name,
            steps=run.result.final.step,
            val_loss=run.result.final.val_loss,
            train_time_s=run.result.final.train_time_s,
            setup=Setup.of(
                run.job,
                device=run.result.device,
                ranks=run.result.ranks,
                torch_version=run.result.torch_version,
                build=run.result.build,
            ),
        )
        for run in trained
    )
    return Side(
        name=name,
        outcomes=outcomes,
        caveats=tuple(
            f"{run.id.name} was resumed with changes: {'; '.join(run.result.resume_changes)}."
            for run in trained
            if run.result.resume_changes
        ),
        logs={run.id.name: functools.partial(_full_log, run, store) for run in trained},
    )


def with_siblings(runs: Runs, model: FinishedRun) -> Side:
    """From every finished take and seed of the experiment that `model` ran. None is picked."""
    siblings, caveats, unrelated = [], [], 0
    for run in runs.all(model.id.asset):
        if run.job and RunKey.of(run.job).experiment != model.key.experiment:
            unrelated += 1
        elif not (run.job and isinstance(run.result, TrainResult)):
            ending = None if run.problem else runs.ending(run.id)
            why = run.problem or (ending.message if ending else "It has not finished.")
            caveats.append(f"{run.id.name} has no result, so it is not counted. {why}")
        elif pool(run.job, run.result) != pool(model.job, model.result):
            unrelated += 1
        else:
            siblings.append(FinishedRun(run.id, run.job, run.result))
    if unrelated:
        caveats.append(
            f"Not counted: {unrelated} with other settings, code, build or hardware than "
            f"{model.id.name}. To compare those, name one of them as ASSET/FINGERPRINT."
        )
    siblings.sort(key=lambda run: (run.job.seed, run.id))
    side = side_of_runs(model.id.asset, siblings, runs.store)
    return dataclasses.replace(side, caveats=(*side.caveats, *caveats))


def _full_log(run: FinishedRun, store: Store) -> bytes:
    """A script's log opens with its source. A recipe's gets the run's snapshot in front."""
    try:
        log = store.read(run.id.path / layout.LOG)
        if isinstance(run.job, ScriptJob):
            return _listed_anew(log, run.job.contents)
        with zipfile.ZipFile(io.BytesIO(store.read(run.id.path / layout.SOURCE))) as snapshot:
            source = {name: snapshot.read(name) for name in sorted(snapshot.namelist())}
    except (FileNotFoundError, zipfile.BadZipFile) as error:
        raise SpeedrunError(
            f"The log or the source of {run.id} is missing or damaged ({error}). "
            f"Restore {store.locate(run.id.path)}."
        ) from None
    assert isinstance(run.job, TrainJob)
    recipe, code = json.dumps(run.job.recipe.values, indent=2).encode(), run.job.recipe.own_code
    own = {f"{layout.CODE}/{code.name.removesuffix('.py')}.py": code.text.encode()} if code else {}
    return speedrun_log.listing({"The recipe": recipe, **own, **source}).encode() + log


def _listed_anew(log: bytes, files: dict[str, bytes]) -> bytes:
    """A log of 0.1.0 opens with every text file in full, keys included."""
    texts = (
        speedrun_log.listed(name, content)
        for name, content in files.items()
        if b"\0" not in content
    )
    rest = log.removeprefix("".join(texts).encode() + b"Running Python")
    return log if rest == log else speedrun_log.listing(files).encode() + b"Running Python" + rest
