"""A side from log files. No run in them is left out in silence."""

import functools
from collections import defaultdict
from pathlib import Path

from speedrun_assets.compare.sides import VAL_LOSS, Outcome, Side
from training_code.errors import SpeedrunError
from training_code.logs import reading, writing
from training_code.runs import codec, layout
from training_code.runs.jobs import Job, ScriptJob

_LOG_SUFFIXES = (".txt", ".log", ".out")
_PACKED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz")
_MAX_MIB = 256


def side_of_logs(path: Path, metric: str = VAL_LOSS) -> Side:
    """From a log, or a folder of them."""
    files, unread = _find_logs(path) if path.is_dir() else ([path], [])
    names = {file: str(file.relative_to(path)) if path.is_dir() else file.name for file in files}
    logs = {}
    for file in files:
        found = reading.parse(_read(file), file) or [reading.Log()]
        for number, log in enumerate(found, 1):
            logs[names[file] + (f" (run {number})" if len(found) > 1 else "")] = log
    if not any(log.lines for log in logs.values()):
        raise SpeedrunError(
            f"{path} has no line like `step:20/20 val_loss:3.2791 train_time:77933ms`. "
            f"Name a training log, or a folder of {', '.join(_LOG_SUFFIXES)} files."
        )

    copies = _copies(logs)
    caveats = [f"{a} is a copy of {b}, so it is not counted again." for a, b in copies.items()]
    runs = {n: Outcome.of_log(n, log, metric) for n, log in logs.items() if n not in copies}
    short = [run for n, run in runs.items() if not (logs[n].final or logs[n].diverged)]
    step = max(run.steps for run in runs.values())
    furthest = [run for run in short if run.steps == step and step in run.curve]
    if len(short) == len(runs) and len(furthest) > 1 and step:
        caveats.append(f"{len(furthest)} runs stop at step {step}. That is taken to be on purpose.")
        short = [run for run in short if run not in furthest]
    if unread:
        caveats.append(
            f"Not read: {', '.join(entry.name for entry in unread)}. Logs stand side by side, "
            f"with names that end in {', '.join(_LOG_SUFFIXES)}."
        )
    left_out = {run.name for run in short}
    originals = [file for file in files if names[file] not in copies]
    return Side(
        name=str(path),
        outcomes=tuple(run for run in runs.values() if run.name not in left_out),
        cut_short=tuple(short),
        caveats=tuple(caveats),
        logs={names[file]: functools.partial(_publishable, file) for file in originals},
    )


def without_other_files(log: bytes, files: dict[str, bytes]) -> bytes:
    """A script's log of 0.1.0 opens with every text file in full, keys included."""
    texts = (writing.listed(name, data) for name, data in files.items() if b"\0" not in data)
    rest = log.removeprefix("".join(texts).encode() + b"Running Python")
    return log if rest == log else writing.listing(files).encode() + b"Running Python" + rest


def _copies(logs: dict[str, reading.Log]) -> dict[str, str]:
    """Each with its original. Captured output lacks the header, and may be only a part."""
    readings = {
        name: [repr((n.step, n.val_loss, n.train_time_s)) for n in log.validations if n.step]
        for name, log in logs.items()
    }

    def how_much_it_says(name: str) -> tuple[int, int]:
        stated = (value is not None for value in vars(logs[name].setup).values())
        return len(readings[name]), sum(stated)

    def repeats(name: str, original: str) -> bool:
        ours, theirs = logs[name], logs[original]
        seeds = {ours.setup.seed, theirs.setup.seed} - {None}
        same = set(readings[name]) <= set(readings[original])
        return same and len(seeds) < 2 and ours.diverged <= theirs.diverged

    copies, originals = {}, defaultdict[str, list[str]](list)
    for name in sorted(filter(readings.get, logs), key=how_much_it_says, reverse=True):
        if original := next((o for o in originals[readings[name][0]] if repeats(name, o)), None):
            copies[name] = original
        else:
            for each in readings[name]:
                originals[each].append(name)
    return copies


def _read(file: Path) -> bytes:
    from xopen import xopen

    try:
        with xopen(file, "rb", threads=0) as stream:
            content: bytes = stream.read(_MAX_MIB * 2**20 + 1)
    except Exception as error:  # each kind of compression has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise SpeedrunError(f"Cannot read {file}: {cause}.") from None
    if len(content) > _MAX_MIB * 2**20:
        raise SpeedrunError(f"{file} holds over {_MAX_MIB} MiB. Keep only its lines with `step:`.")
    return content


def _publishable(log: Path) -> bytes:
    spec = log.with_name(layout.JOB)
    job = codec.read(Job, spec) if spec.exists() else None
    content = _read(log)
    return without_other_files(content, job.contents) if isinstance(job, ScriptJob) else content


def _find_logs(folder: Path) -> tuple[list[Path], list[Path]]:
    """The logs nearest the top, and what else might have been one."""
    if (folder / layout.JOB).exists():  # a run's own folder, which may have no log yet
        return ([folder / layout.LOG], []) if (folder / layout.LOG).exists() else ([], [folder])
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if _is_a_log(entry)]
    others = [e for e in entries if e not in files and e.suffix not in (".md", ".py", ".png")]
    if files:
        return files, others
    below = [_find_logs(entry) if entry.is_dir() else ([], [entry]) for entry in others]
    return [f for found, _ in below for f in found], [e for _, unread in below for e in unread]


def _is_a_log(path: Path) -> bool:
    unpacked = path.with_suffix("") if path.suffix.lower() in _PACKED_SUFFIXES else path
    return unpacked.suffix.lower() in _LOG_SUFFIXES and not path.is_dir()
