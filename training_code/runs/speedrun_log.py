"""The speedrun's `step:10/20 val_loss:3.2 train_time:5ms` logs, written and read."""

import codecs
import hashlib
import math
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self

from training_code.runs import codec
from training_code.runs.events import MEASUREMENTS, Event
from training_code.runs.fingerprint import code_of
from training_code.runs.jobs import Job, TrainJob

RULE = "=" * 100

_SOURCE_CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_SETUP = "speedrun setup: "
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Launchers put tags such as `[rank0]:` in front. A line of source code never starts this way.
_STEP = re.compile(r"\s*(?:\[[^\]]*\]:?\s*)*step: ?(\d{1,12})/(\d{1,12})\s")
_TIME = re.compile(r"\strain_time: ?(\d{1,15}(?:\.\d+)?) ?(ms|s)\b")
_LOSS = re.compile(r"\s(train|val)_loss: ?(-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf))(?!\S)", re.I)
_MEMORY = re.compile(r"peak memory (?:allocated|consumption): (\d{1,12}) MiB", re.I)
_TORCH = re.compile(r"Running PyTorch (\d\S*)", re.I)
_NVIDIA_SMI_GPU = re.compile(r"\|\s+\d+\s+(\S.*?\S)\s+(?:On|Off)\s+\|")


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

    @classmethod
    def of(
        cls, job: Job, *, device: str, ranks: int, torch_version: str, build: str | None
    ) -> Self:
        return cls(
            hardware=f"{ranks} x {device}",
            planned_hardware=job.hardware,
            torch_version=str(torch_version),
            scale=job.scale,
            data=job.data.name,
            data_version=job.data.version,
            val_tokens=job.recipe.need().val_tokens if isinstance(job, TrainJob) else None,
            target_loss=job.target_loss,
            seed=job.seed,
            code_version=job.code_version,
            build=build,
        )


@dataclass(frozen=True, kw_only=True)
class Line:
    step: int
    steps: int
    train_time_s: float
    train_loss: float | None = None
    val_loss: float | None = None


@dataclass
class Log:
    """One run."""

    setup: Setup = field(default_factory=Setup)
    lines: list[Line] = field(default_factory=list)
    peak_memory_mib: float | None = None

    @property
    def validations(self) -> list[Line]:
        return [line for line in self.lines if line.val_loss is not None]

    @property
    def final(self) -> Line | None:
        """The closing validation, or None if the log was cut short."""
        if not self.validations:
            return None
        last = self.validations[-1]
        # A run that stops at the target ends early, but still reports its memory.
        ended = last.step >= last.steps or self.peak_memory_mib is not None
        return last if ended and last.step == self.lines[-1].step else None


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


def header(job: Job, *, device: str, ranks: int, torch_version: str, cuda: str | None) -> str:
    """The environment, as it stands between a record's source and its first step."""
    build = code_of(job.recipe.kind).build if isinstance(job, TrainJob) else None
    setup = Setup.of(job, device=device, ranks=ranks, torch_version=torch_version, build=build)
    return (
        f"Running Python {sys.version}\n"
        f"Running PyTorch {torch_version} compiled for CUDA {cuda}\n"
        f"{_nvidia_smi()}{_SETUP}{codec.dumps(setup, indent=None)}{RULE}\n"
    )


def footer(peak_memory_mib: float) -> str:
    """The last line, which tells a run that stopped at the target from one that was cut short."""
    return f"peak memory allocated: {peak_memory_mib:.0f} MiB\n"


def parse_line(text: str) -> Line | None:
    text = _COLOUR.sub("", text)
    step, time = _STEP.match(text), _TIME.search(text)
    if not (step and time):
        return None
    losses = {kind.lower(): float(value) for kind, value in _LOSS.findall(text)}
    return Line(
        step=int(step[1]),
        steps=int(step[2]),
        train_time_s=float(time[1]) / (1000 if time[2] == "ms" else 1),
        train_loss=losses.get("train"),
        val_loss=losses.get("val"),
    )


def parse(content: bytes, source: object = "the log") -> list[Log]:
    """The runs in a file: usually one, several if a shell loop appended them, or none."""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    lines = content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").splitlines()
    # What precedes the environment is source code, whatever it looks like.
    start = next((index for index, text in enumerate(lines) if _TORCH.match(text)), 0)
    logs = [Log()]
    gpus: Counter[str] = Counter()
    for text in lines[start:]:
        log = logs[-1]
        if line := parse_line(text):
            if log.lines and starts_over(log.lines[-1], line):
                logs.append(Log(log.setup))
            logs[-1].lines.append(line)
        elif match := _MEMORY.match(text):
            log.peak_memory_mib = float(match[1]) if log.lines else None
        elif match := _TORCH.match(text):
            if log.lines:
                logs.append(Log(Setup(torch_version=match[1])))
            elif log.setup.scale is None:  # a script may repeat what our own header has said
                log.setup = Setup(torch_version=match[1])
            gpus.clear()
        elif text.startswith(_SETUP) and text.endswith("}"):  # or it was cut short
            log.setup = codec.loads(Setup, text.removeprefix(_SETUP), source)
        elif (match := _NVIDIA_SMI_GPU.match(text)) and not log.lines and log.setup.scale is None:
            gpus[match[1]] += 1
            hardware = ", ".join(f"{count} x {name}" for name, count in gpus.items())
            log.setup = replace(log.setup, hardware=hardware)
    return [log for log in logs if log.lines or log.setup != Setup()]


def starts_over(previous: Line, line: Line) -> bool:
    """Whether `line` belongs to another run than the line before it."""
    if line.step == previous.step and None not in (line.val_loss, previous.val_loss):
        return not math.isclose(line.train_time_s, previous.train_time_s)  # else it is an echo
    return line.step < previous.step


def _nvidia_smi() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
