"""Logs as people have them: upstream's, llm.c's and ours, with any launcher's prefix."""

import codecs
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from training_code.logs import stalls
from training_code.logs.writing import RULE, SETUP, STALL, STOPPED, Setup
from training_code.runs import codec

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Any prefix goes, but a comment or a string in source code is no step.
_STEP = re.compile(r"""(?<![\w"'])step: ?(\d{1,12}) ?/ ?(\d{1,12})\b""")
_TIME = re.compile(r"\btrain_time: ?(\d{1,15}(?:\.\d+)?) ?(ms|s)\b")
_FIELD = re.compile(rf"(?<![\w/])([a-z][\w/]{{0,63}}): ?({_NUMBER})(?=[\s,;|]|$)", re.I)
_LLMC = re.compile(rf"\bs:(\d{{1,12}}) (tel|trl):({_NUMBER})(?!\S)", re.I)
_MEMORY = re.compile(r"peak memory (?:allocated|consumption): (\d{1,12}) MiB", re.I)
_TORCH = re.compile(r"Running PyTorch (\d\S*)", re.I)
_WORLD = re.compile(r"Running .{0,99}?on (?:device_name=)?(.{1,99}) with world_size[ =](\d{1,6})")
_GPU_ROW = re.compile(r"\|\s+\d+\s+(\S.{0,40}?\S)\s+(?:On|Off)\s+\|")
_SEED = re.compile(r"\bUsing seed\w{0,20}[=: ]+(\d{1,19})\s*$")
_OPENS_SOURCE = re.compile(r'import \w|from [\w.]+ import |"""')
_TRACK_3 = re.compile(r"val_loss:\d+\.\d{5} .*train_time:[\d.]+s\b")


@dataclass(frozen=True, kw_only=True)
class Line:
    step: int
    steps: int | None
    train_time_s: float | None
    """Like `steps`, None in llm.c's logs."""
    train_loss: float | None = None
    val_loss: float | None = None
    others: dict[str, float] = field(default_factory=dict)
    """Further fields that are numbers, such as an averaged model's loss."""

    @property
    def diverged(self) -> bool:
        return not all(math.isfinite(loss or 0) for loss in (self.train_loss, self.val_loss))


@dataclass
class Log:
    """One run."""

    setup: Setup = field(default_factory=Setup)
    lines: list[Line] = field(default_factory=list)
    peak_memory_mib: float | None = None
    stopped: bool = False
    """Our runner saw its script end well."""
    stated_stalls: list[str] = field(default_factory=list)
    in_track_3s_style: bool = False
    """Five decimals, and a clock in seconds."""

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
        ended = last.step >= (last.steps or 1) or self.peak_memory_mib is not None or self.stopped
        return last if ended and last.step == self.lines[-1].step else None

    @property
    def diverged(self) -> bool:
        if self.final:
            return self.final.diverged
        # Earlier on, an average that has not begun may be printed as NaN.
        last = (v for line in self.lines[-2:] for name, v in line.others.items() if "loss" in name)
        return any(line.diverged for line in self.lines) or not all(map(math.isfinite, last))

    @property
    def stalls(self) -> list[str]:
        clock = {n.step: n.train_time_s for n in self.lines if n.train_time_s is not None}
        return self.stated_stalls or stalls.in_updates(clock, warmed_up=bool(self.setup.build))


def parse_line(text: str) -> Line | None:
    text = _COLOUR.sub("", text)
    if text.lstrip().startswith("#"):
        return None
    if llmc := _LLMC.search(text):
        line, loss = Line(step=int(llmc[1]), steps=None, train_time_s=None), float(llmc[3])
        return replace(line, val_loss=loss) if llmc[2] == "tel" else replace(line, train_loss=loss)
    if not (step := _STEP.search(text)):
        return None
    time = _TIME.search(text, step.end())
    fields = {name.lower(): float(value) for name, value in _FIELD.findall(text, step.end())}
    if not (time or any("loss" in name and not math.isfinite(v) for name, v in fields.items())):
        return None
    return Line(
        step=int(step[1]),
        steps=int(step[2]),
        train_time_s=float(time[1]) / (1000 if time[2] == "ms" else 1) if time else None,
        train_loss=fields.pop("train_loss", None),
        val_loss=fields.pop("val_loss", None),
        others={k: v for k, v in fields.items() if k not in ("train_time", "step_avg")},
    )


def parse(content: bytes, source: object = "the log") -> list[Log]:
    """The runs in a file: usually one, several if a shell loop appended them, or none."""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    lines = content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").splitlines()
    logs = [Log()]
    gpus: Counter[str] = Counter()
    for text in _without_source(lines, logs):
        log = logs[-1]
        if line := parse_line(text):
            if log.lines and starts_over(log.lines[-1], line):
                logs.append(log := Log(_for_the_next_run(log.setup)))
            log.lines.append(line)
            log.in_track_3s_style |= bool(_TRACK_3.search(text))
        elif match := _MEMORY.search(text):
            log.peak_memory_mib = float(match[1]) if log.lines else None
        elif text == STOPPED:
            log.stopped = True
        elif text.startswith(STALL):
            log.stated_stalls.append(text.removeprefix(STALL))
        elif text.startswith(SETUP) and text.endswith("}"):  # or it was cut short
            log.setup = codec.loads(Setup, text.removeprefix(SETUP), source)
        elif (stated := _statements(text)) and not text.lstrip().startswith("#"):
            anew = "torch_version" in stated
            if log.lines:
                logs.append(log := Log(Setup() if anew else _for_the_next_run(log.setup)))
            if anew:
                gpus.clear()
            if log.setup.scale is None:  # a script may repeat what our own header has said
                log.setup = replace(log.setup, **stated)
        # nvidia-smi lists the machine's GPUs, which count unless the log has said how many it used.
        elif (gpus or not log.setup.hardware) and not log.lines and (row := _GPU_ROW.search(text)):
            gpus[row[1]] += 1
            hardware = ", ".join(f"{count} x {name}" for name, count in gpus.items())
            log.setup = replace(log.setup, hardware=hardware)
    return _rejoined([log for log in logs if log.lines or log.setup != Setup()])


def _rejoined(logs: list[Log]) -> list[Log]:
    """A run that was started again from a checkpoint is one run, whatever its clock did."""
    joined: list[Log] = []
    for log in logs:
        last = joined[-1] if joined else Log()
        broken_off = last.lines and log.lines and not (last.final or last.diverged)
        if broken_off and (first := log.lines[0]).step > max(last.lines[0].step, 1):
            earlier = [line for line in joined.pop().lines if line.step < first.step]
            log = replace(log, setup=last.setup, lines=earlier + log.lines)
        joined.append(log)
    return joined


def starts_over(previous: Line, line: Line) -> bool:
    """Whether `line` belongs to another run than the line before it."""
    if line.step == previous.step and None not in (line.val_loss, previous.val_loss):
        # Otherwise it is an echo, from a logger or another rank.
        times = line.train_time_s or 0.0, previous.train_time_s or 0.0
        return not math.isclose(*times, rel_tol=0.01, abs_tol=0.005)
    return line.step < previous.step


def _without_source(lines: list[str], logs: list[Log]) -> Iterator[str]:
    """Source code stands between runs and ends at a rule. It may quote anything, even a log."""
    closing = [i for i, text in enumerate(lines) if text.endswith(RULE) or _TORCH.match(text)]
    listing = False
    for index, text in enumerate(lines):
        between_runs = not logs[-1].lines or logs[-1].peak_memory_mib is not None
        ours = text.startswith("# ") and (index == 0 or lines[index - 1] == RULE)
        opens = _OPENS_SOURCE.match(text) or (ours and logs == [Log()])
        if text.endswith(RULE) or _TORCH.match(text):
            listing = False
        elif opens and closing and index < closing[-1] and (between_runs or logs[-1].final):
            listing = True
        if not listing:
            yield text


def _statements(text: str) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    if match := _TORCH.search(text):
        stated["torch_version"] = match[1]
    if match := _WORLD.search(text):
        stated["hardware"] = f"{match[2]} x {match[1]}"
    if match := _SEED.search(text):
        stated["seed"] = int(match[1])
    return stated


def _for_the_next_run(setup: Setup) -> Setup:
    return setup if setup.scale else replace(setup, seed=None)
