"""Our logs, in upstream's form: the source, the environment, and a line for each step."""

import hashlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from training_code.runs import codec
from training_code.runs.events import MEASUREMENTS, Event
from training_code.runs.fingerprint import code_of
from training_code.runs.jobs import Job, ScriptJob, TrainJob

RULE = "=" * 100
SETUP, STALL = "speedrun setup: ", "speedrun stall: "
STOPPED = "speedrun: the script ended well, before its last step"

_SOURCE_CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The conditions of a run, which decide what it can be compared with. None: not stated."""

    hardware: str | None = None
    planned_hardware: str | None = None
    """Also tells the number of nodes, and of cores."""
    torch_version: str | None = None
    scale: str | None = None
    data: str | None = None
    data_version: str | None = None
    val_tokens: int | None = None
    target_loss: float | None = None
    seed: int | None = None
    code_version: str | None = None
    build: str | None = None
    compiled: bool | None = None
    track: int | None = None
    broken_rules: tuple[str, ...] = ()
    series: str | None = None
    """The comparison or search that it ran in."""

    @classmethod
    def of(
        cls,
        job: Job,
        *,
        device: str,
        ranks: int,
        torch_version: str,
        build: str | None,
        compiled: bool | None,
    ) -> Self:
        recipe = job.recipe if isinstance(job, TrainJob) else None
        declared = job.val_tokens if isinstance(job, ScriptJob) else None
        return cls(
            hardware=f"{ranks} x {device}",
            planned_hardware=job.hardware,
            torch_version=str(torch_version),
            scale=job.scale,
            data=job.data.name,
            data_version=job.data.version,
            val_tokens=recipe.need().val_tokens if recipe else declared and declared + 1,
            target_loss=job.target_loss,
            seed=job.seed,
            code_version=job.code_version,
            build=build,
            compiled=compiled,
            track=recipe.track if recipe else None,
            broken_rules=tuple(recipe.broken_rules(job.scale)) if recipe else (),
            series=job.part_of,
        )


def format_line(event: Event) -> str | None:
    """A measurement as a line of the log, without its newline. None for any other event."""
    if event.kind not in MEASUREMENTS:
        return None
    step, time_ms = event.data["step"], 1000 * event.data["train_time_s"]
    name = f"{event.kind}_loss"
    loss = "" if event.data.get(name) is None else f" {name}:{event.data[name]:.4f}"
    timing = f"train_time:{time_ms:.0f}ms step_avg:{time_ms / max(step, 1):.2f}ms"
    return f"step:{step}/{event.data['steps']}{loss} {timing}"


def listing(files: Mapping[str, bytes]) -> str:
    """How a record's log opens: the first file, and any other source code, in full.

    Logs are made to be published, so the rest appear only by name and hash.
    """
    return "".join(
        listed(name, content)
        if index == 0 or PurePosixPath(name).suffix.lower() in _SOURCE_CODE
        else f"# {name} (SHA-256 {hashlib.sha256(content).hexdigest()})\n{RULE}\n"
        for index, (name, content) in enumerate(files.items())
    )


def listed(name: str, content: bytes) -> str:
    return f"# {name}\n{content.decode(errors='replace').rstrip()}\n{RULE}\n"


def header(
    job: Job,
    *,
    device: str,
    ranks: int,
    torch_version: str,
    cuda: str | None,
    compiled: bool | None = None,
) -> str:
    """The environment, as it stands between a record's source and its first step."""
    build = code_of(job.recipe.kind).build if isinstance(job, TrainJob) else None
    setup = Setup.of(
        job, device=device, ranks=ranks, torch_version=torch_version, build=build, compiled=compiled
    )
    command = ""
    if isinstance(job, ScriptJob):
        words = [*map("=".join, job.env.items()), "torchrun", job.script, *job.args]
        command = f"# Started as: {' '.join(shlex.join(words).splitlines())}\n"
    return (
        f"Running Python {sys.version}\n"
        f"Running PyTorch {torch_version} compiled for CUDA {cuda}\n"
        f"{_nvidia_smi()}{command}{SETUP}{codec.dumps(setup, indent=None)}{RULE}\n"
    )


def footer(peak_memory_mib: float) -> str:
    """The last line, which tells a run that stopped at the target from one that was cut short."""
    return f"peak memory allocated: {peak_memory_mib:.0f} MiB\n"


def _nvidia_smi() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
