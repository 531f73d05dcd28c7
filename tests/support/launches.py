"""Launches of stand-in jobs, and ways to watch their processes."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from modal_resources.backend import Launch
from modal_resources.hardware.choose import Hardware
from training_code.data.spec import DataFile, Dataset
from training_code.recipes.ladder_steps import LADDER
from training_code.runs.jobs import ScriptJob, TrainJob
from training_code.runs.layout import RunId

_SHARD = DataFile("shard.bin", 1, "0" * 64)
_DATA = Dataset(name="none", version="0", folder="none", val=_SHARD, train=(), pass_tokens=0)


def install_stand_in(folder: Path) -> str:
    """A PYTHONPATH under which `stand_in` is torchrun."""
    package = folder / "torch" / "distributed"
    errors = package / "elastic" / "multiprocessing" / "errors.py"
    errors.parent.mkdir(parents=True)
    errors.write_text("from torch.distributed.run import ChildFailedError")
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("def TCPStore(*args, **options): pass")
    shutil.copy(Path(__file__).with_name("stand_in.py"), package / "run.py")
    return str(folder)


def job(asset, actions="describe finish", *, script=False):
    """`actions` are every rank's, or a table of them by rank."""
    common = {
        "run": RunId(asset, "0123456789abcdef"),
        "scale": "smoke",
        "data": _DATA,
        "hardware": "a test",
        "code_version": "0",
        "notes": json.dumps(actions if isinstance(actions, dict) else {"*": actions}),
    }
    if script:
        return ScriptJob(**common, script="train.py", files={})
    return TrainJob(**common, recipe=LADDER[0].resolve("smoke"))


def launch(*jobs, procs=1, nodes=1, launcher="torchrun", **settings):
    hardware = Hardware(target="local", device="CPU", procs=procs, nodes=nodes, launcher=launcher)
    return Launch(jobs=jobs, hardware=hardware, app="test", **settings)


def eventually(condition, *, unless=None, within_s=300):
    """Wait for `condition`, unless that process ends first."""
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert unless is None or unless.poll() is None, "the command ended first"
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def process_named_in(path: Path) -> psutil.Process:
    eventually(path.exists)
    return psutil.Process(int(path.read_text()))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
