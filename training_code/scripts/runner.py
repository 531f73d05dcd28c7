"""Runs the user's own training script, unchanged, as a child of each rank."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from training_code.engine.loopback import host_store
from training_code.errors import SpeedrunError, killed_by
from training_code.runs import layout
from training_code.runs.jobs import NO_DATA, ScriptJob
from training_code.runs.results import Result
from training_code.scripts import ray_job
from training_code.scripts.environment import inherited
from training_code.scripts.report import report_on

_SHARDS = Path("data", "fineweb10B")
_POLL_S = 0.25
# Ranks wait for a script of any length. If one of them fails, the launcher ends the others.
_PATIENCE = timedelta(days=7)


def run_script(job: ScriptJob, home: Path) -> Result | None:
    """Rank 0 returns the result, once the script has ended well on every rank."""
    ranks = _Ranks(job)
    count = job.placement["procs"] * job.placement["nodes"] if job.ray_job else ranks.count
    report = report_on(job, home, count) if ranks.rank == 0 else None
    # The launcher's store may hold an earlier script's keys, so each script meets at a new one.
    store = host_store(os.environ["MASTER_ADDR"]) if ranks.rank == 0 else None
    # One folder a node, as under a plain torchrun. It is in the run's, so no kill loses a file.
    node = int(os.environ.get("GROUP_RANK", 0))
    folder = home / job.run.path / (f"{layout.FILES}-node{node}" if node else layout.FILES)
    links = _shard_links(job, home, folder) if ranks.rank == ranks.first_on_node else {}
    ranks.take_from(ranks.first_on_node, "folder", lambda: _fill(folder, job, links))
    ours = {"DATA_PATH": str(folder), "SPEEDRUN_SEED": str(job.seed), "SPEEDRUN_SCALE": job.scale}
    command = [sys.executable, "-u", job.script, *job.args]
    if job.ray_job:  # whose cluster has only what a script may inherit
        runtime_env = {
            "env_vars": job.env | ours,
            "working_dir": ".",
            "excludes": [f"**/{_SHARDS}"],
        }
        command = [sys.executable, "-Pum", ray_job.__name__, json.dumps(runtime_env), *command]
        environment = os.environ | ours
    else:
        port = ranks.take_from(0, "port", lambda: store and store.port)
        meeting = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": port}
        environment = inherited(job.secrets) | job.env | ours | meeting
    try:
        _run(job, command, folder, environment, report.add if report else None)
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
    if job.data == NO_DATA:
        return {}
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
    command: list[str],
    folder: Path,
    environment: dict[str, str],
    hear: Callable[[str, int], None] | None,
) -> None:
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
        how = f"exited with status {code}" if code > 0 else killed_by(-code)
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
