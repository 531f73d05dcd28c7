"""Runs the user's own training script, unchanged, as a child of each rank."""

import itertools
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

import torch
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from training_code.data.guard import DataGuard
from training_code.engine.loopback import host_store
from training_code.engine.writer import log_header
from training_code.errors import DIVERGED, SpeedrunError
from training_code.logs import reading, stalls, writing
from training_code.runs import layout, machine
from training_code.runs.events import EventWriter
from training_code.runs.files import Digest, publish
from training_code.runs.jobs import ScriptJob
from training_code.runs.results import Point, TrainResult, read_ledger
from training_code.scripts.environment import inherited

_SHARDS = Path("data", "fineweb10B")
_POLL_S = 0.25
# Ranks wait for a script of any length. If one of them fails, the launcher ends the others.
_PATIENCE = timedelta(days=7)


def run_script(job: ScriptJob, home: Path) -> TrainResult | None:
    """Rank 0 returns the result, once the script has ended well on every rank."""
    ranks = _Ranks(job)
    report = _Report(job, home, ranks.count) if ranks.rank == 0 else None
    # The launcher's store may hold an earlier script's keys, so each script meets at a new one.
    store = host_store(os.environ["MASTER_ADDR"]) if ranks.rank == 0 else None
    # One folder a node, as under a plain torchrun. It is in the run's, so no kill loses a file.
    node = int(os.environ.get("GROUP_RANK", 0))
    folder = home / job.run.path / (f"{layout.FILES}-node{node}" if node else layout.FILES)
    links = _shard_links(job, home, folder) if ranks.rank == ranks.first_on_node else {}
    ranks.take_from(ranks.first_on_node, "folder", lambda: _fill(folder, job, links))
    environment = {
        **inherited(job.secrets),
        **job.env,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_PORT": ranks.take_from(0, "port", lambda: store and store.port),
        "DATA_PATH": str(folder),
        "SPEEDRUN_SEED": str(job.seed),
        "SPEEDRUN_SCALE": job.scale,
    }
    try:
        _run(job, folder, environment, report.add if report else None)
    finally:
        if report and (folder / layout.OWN_LOGS).is_dir():
            kept = home / job.run.path / layout.OWN_LOGS
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(folder / layout.OWN_LOGS, kept, ignore_dangling_symlinks=True)
    ranks.wait_for_all()
    for link in filter(Path.is_symlink, links):  # they lead nowhere once the folder is downloaded
        link.unlink()
    return report.result() if report else None


class _Ranks:
    """They talk through the launcher's store, since nodes share no files."""

    def __init__(self, job: ScriptJob) -> None:
        self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.first_on_node = self.rank - int(os.environ["LOCAL_RANK"])
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        prefix = f"speedrun/{job.run}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._store = PrefixStore(prefix, TCPStore(address, port, timeout=_PATIENCE))

    def take_from(self, rank: int, name: str, make: Callable[[], object]) -> str:
        """What `make` returns on `rank`."""
        if self.rank == rank:
            self._store.set(f"{name}/{rank}", str(make()))
        return self._store.get(f"{name}/{rank}").decode()

    def wait_for_all(self) -> None:
        self._store.set(f"done/{self.rank}", "")
        self._store.wait([f"done/{rank}" for rank in range(self.count)])


def _shard_links(job: ScriptJob, home: Path, folder: Path) -> dict[Path, Path]:
    shards = {f"fineweb_train_{n:06d}.bin": shard for n, shard in enumerate(job.data.train, 1)}
    shards["fineweb_val_000000.bin"] = job.data.val
    # modded-nanogpt looks below the working folder, and Tyler Romero's steps beside the script.
    return {
        place / _SHARDS / name: home / layout.DATA / job.data.folder / shard.name
        for place in (folder, (folder / job.script).parent)
        for name, shard in shards.items()
    }


def _fill(folder: Path, job: ScriptJob, links: dict[Path, Path]) -> None:
    """An earlier attempt's files are set aside, or a script might continue from them unseen."""
    if folder.exists():
        spare = (folder.with_name(f"{folder.name}-attempt{n}") for n in itertools.count(1))
        folder.rename(next(path for path in spare if not path.exists()))
    folder.with_name(".env").touch()  # or `load_dotenv()` would climb to the project's own
    for name, content in job.contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for link, shard in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(shard)


def _run(
    job: ScriptJob,
    folder: Path,
    environment: dict[str, str],
    hear: Callable[[str, int], None] | None,
) -> None:
    command = [sys.executable, "-u", job.script, *job.args]
    complaints: deque[str] = deque(maxlen=6)
    # Not pipes, which would stall a timed script whenever this process is slow to read. And two
    # files, so that a progress bar cannot land in the middle of a step's line.
    with (
        tempfile.TemporaryFile("a+b") as out,
        tempfile.TemporaryFile("a+b") as err,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err) as child,
    ):
        printed, complained = _Tail(out), _Tail(err)
        try:
            ended = False
            while not ended:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_S)
                ended = child.returncode is not None
                errors = complained.read(ended)
                complaints.extend(errors.splitlines())
                if text := printed.read(ended) + errors:
                    print(text, end="", flush=True)
                    if hear:
                        hear(text, child.pid)
        finally:
            child.kill()
    if code := child.returncode:
        how = f"exited with status {code}" if code > 0 else f"ended: {signal.strsignal(-code)},"
        raise SpeedrunError(
            f"{job.script} {how} on rank {environment['RANK']}. Fix it and run the same command; "
            f"{layout.OUTPUT} has all that it printed.\n" + "\n".join(complaints)
        )


class _Tail:
    """Reads a growing file in whole lines."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._offset = file.fileno(), 0

    def read(self, ended: bool) -> str:
        unread = os.fstat(self._descriptor).st_size - self._offset
        content = os.pread(self._descriptor, unread, self._offset)
        whole = content if ended else content[: content.rfind(b"\n") + 1]
        self._offset += len(whole)
        return "".join(f"{line}\n" for line in whole.decode(errors="replace").splitlines())


class _Report:
    """Rank 0's account of the script: its log, its events, and in the end its result."""

    def __init__(self, job: ScriptJob, home: Path, ranks: int) -> None:
        self._job, self._run_dir, self._ranks = job, home / job.run.path, ranks
        on_gpu = os.environ.get("SPEEDRUN_DEVICE") != "cpu" and torch.cuda.is_available()
        self._device = torch.device("cuda:0" if on_gpu else "cpu")
        self._previous: reading.Line | None = None
        self._queued: list[tuple[float, float]] = []
        self._data_guard = DataGuard(job.data, home)
        header = log_header(job, self._device, ranks)
        publish(self._run_dir / layout.LOG, writing.listing(job.contents) + header)
        self._events = EventWriter(self._run_dir / layout.EVENTS)
        again = any(event.kind == "start" for event in self._events.history)
        verb = "A script cannot resume, so starting over with" if again else "Starting"
        self._events.start_over(f"{verb} {job.script} on {job.hardware}.")

    def add(self, text: str, pid: int) -> None:
        with (self._run_dir / layout.LOG).open("a", encoding="utf-8") as log:
            log.write(text)
        lines = filter(None, map(reading.parse_line, text.splitlines()))
        for line in (line for line in lines if line.train_time_s is not None):
            if self._previous and reading.starts_over(self._previous, line):
                self._events.start_over("The script counts its steps anew. Its last run counts.")
            if line != self._previous:
                self._emit(line)
            self._previous = line
        if self._previous and self._previous.step and (queued_s := machine.queued_s(pid)):
            self._queued.append((time.monotonic(), queued_s))

    def _emit(self, line: reading.Line) -> None:
        at = {"step": line.step, "steps": line.steps, "train_time_s": line.train_time_s}
        if line.val_loss is None:
            finite = line.train_loss is not None and math.isfinite(line.train_loss)
            self._events.emit(
                "train", **at, tokens=None, train_loss=line.train_loss if finite else None
            )
        elif math.isfinite(line.val_loss):
            self._events.emit("val", **at, tokens=None, val_loss=line.val_loss)
        else:
            raise SpeedrunError(
                f"{DIVERGED}: val_loss is {line.val_loss} at step {line.step}. "
                f"Lower {self._job.script}'s learning rates, or lengthen its warm-up."
            )

    def result(self) -> TrainResult:
        self._data_guard.check()
        path = self._run_dir / layout.LOG
        runs = reading.parse(path.read_bytes(), path)
        log = next((run for run in reversed(runs) if run.lines), reading.Log())
        if log.lines and not log.final and log.lines[-1].step and log.lines[-1] in log.validations:
            log.stopped = True  # on purpose, as some results of track 3 do
            self.add(f"{writing.STOPPED}\n", 0)
        if log.final is None or log.final.train_time_s is None:
            raise SpeedrunError(
                f"{self._job.script} printed no final loss. On rank 0, make its last step print "
                "a line like `step:20/20 val_loss:3.2791 train_time:77933ms`."
            )
        curve = {
            line.step: Point(line.step, None, line.train_time_s or 0.0, line.val_loss)
            for line in log.lines
            if line.val_loss is not None
        }
        found = log.stalls
        if self._queued and machine.has_cores_of_its_own(self._device, self._ranks):
            (began, before_s), (ended, after_s) = self._queued[0], self._queued[-1]
            found += stalls.from_sharing(after_s - before_s, ended - began)
        for stall in found:
            self._events.emit("warning", message=stalls.warning(stall))
            self.add(f"{writing.STALL}{stall}\n", 0)
        return TrainResult(
            files={str(self._job.run.path / layout.LOG): Digest.of(path)},
            device=machine.device_name(self._device),
            ranks=self._ranks,
            torch_version=str(torch.__version__),
            estimated_cost_usd=read_ledger(self._run_dir).spent_usd,
            curve=tuple(curve.values()),
            peak_memory_mib=log.peak_memory_mib,
            stalls=tuple(found),
        )
