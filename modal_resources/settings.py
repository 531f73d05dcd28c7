"""Every setting, declared once. Dagster's config, the flags and the variables come from here."""

import dataclasses
import getpass
import json
import math
import os
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_type_hints

from modal_resources.hardware.choose import MAX_NODES, MAX_PROCS, MAX_TIMEOUT_S, Launcher, Target
from training_code.data import sources
from training_code.data.pairs.prepare import PAIRS_NAMES
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import Scale
from training_code.runs import layout
from training_code.runs.codec import decode

MAX_RUNS = 1000

_FROM_VARIABLES = (
    *("target", "scale", "data", "pairs", "home", "owner", "hellaswag"),
    *("max_cost_usd", "monthly_budget_usd", "prices"),
)
_VARIABLES = [
    f"SPEEDRUN_{name.upper()}"
    for name in (*_FROM_VARIABLES, "device", "nightly_cron", "weekly_cron")
]
# With the target, these say which runs an asset stands for.
_OF_A_RUN = (
    *("scale", "overrides", "seed", "runs", "data", "pairs", "shard_tokens"),
    *("text_column", "encoding", "gpu", "procs", "nodes", "launcher", "dockerfile"),
)


def _setting(default: Any, description: str, **more: Any) -> Any:
    """`more` may give a `flag` other than its name (None: no flag), and its `least` and `most`."""
    metadata = {"description": description, **more}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    # What to train
    scale: Literal["auto", "smoke", "tiny", "sprint", "full"] = _setting(
        "auto", "sprint is a race for a laptop, smoke a test. auto: sprint here, full on Modal."
    )
    overrides: dict[str, Any] = _setting({}, "Recipe fields to change.", flag="--set KEY=VALUE")
    seed: int = _setting(0, "Decides the initial weights.", least=0)
    runs: int = _setting(
        1, "Train this many seeds, from `seed` on, in one job.", least=1, most=MAX_RUNS
    )
    notes: str = _setting("", "Kept with the result, and sent to W&B.")
    per_asset: dict[str, Any] = _setting(
        {}, "Settings for single assets, as schedules give them: {NAME: {gpu: L4}}.", flag=None
    )

    # On what
    data: str | None = _setting(
        None,
        "speeches, builtin, fineweb, fineweb-edu, a path, a glob or an hf:// address. "
        "Default: speeches in a sprint, fineweb at full scale, else builtin.",
    )
    text_column: str | None = _setting(
        None, "The field that holds a record's text, or several with commas, to be joined."
    )
    encoding: str | None = _setting(None, "Of a corpus's files that are not UTF-8, such as cp1252.")
    pairs: str | None = _setting(
        None, "Sentence pairs for ddp_basic. Default: MRPC at full scale, else generated pairs."
    )
    shard_tokens: int | None = _setting(None, "Tokens in each shard of a corpus.", least=1)
    num_chunks: int | None = _setting(
        None,
        "Training shards for fineweb_shards to fetch, beyond what runs need.",
        flag=None,
        least=1,
    )

    # Where
    target: Target = _setting("local", "local or modal. Nothing is spent unless this is modal.")
    home: str = _setting(".speedrun", "The folder for data, runs and traces.", flag=None)
    owner: str | None = _setting(
        None, "Whose runs these are. Default: USER, and on Modal USER@HOST.", flag=None
    )
    gpu: str | None = _setting(
        None, "Type and count per node, such as H100:8. Or cheapest, or fastest."
    )
    procs: int | None = _setting(None, "Ranks on each node.", least=1, most=MAX_PROCS)
    nodes: int | None = _setting(
        None, "Machines, or locally groups of processes. Default: 1.", least=1, most=MAX_NODES
    )
    launcher: Launcher = _setting("torchrun", "What starts the ranks: torchrun or ray.")
    ray_dashboard: bool = _setting(
        False, "Give Ray's dashboard a public address. Its token lets anyone run code."
    )
    dockerfile: str | None = _setting(None, "A Dockerfile to build Modal's image from.")

    # At what cost
    max_cost_usd: float = _setting(20.0, "The cap on the whole selection.", flag="--max-cost USD")
    monthly_budget_usd: float | None = _setting(
        None,
        "The cap on all that this home starts in a calendar month.",
        flag="--monthly-budget USD",
    )
    prices: str | None = _setting(None, "A TOML file of prices, in dollars an hour.")
    timeout_s: int | None = _setting(
        None,
        "A job checkpoints and stops after this. Default: never, and on Modal 24 hours.",
        flag="--timeout SECONDS",
        least=1,
    )
    max_cloud_jobs: int = _setting(
        2, "A launch waits while Modal runs this many jobs of yours.", flag=None, least=1
    )

    # Keeping and repeating work
    checkpoint_every: int | None = _setting(
        None, "Steps between checkpoints. Default: 30 s on CPUs, 120 s on GPUs.", least=1
    )
    resume: str | None = _setting(None, "The fingerprint of an interrupted run to continue here.")
    force: bool = _setting(False, "Train again, and keep the earlier result.")

    # Afterwards
    profiler: bool = _setting(False, "Also materialize each trained asset's traces.")
    sample: bool = _setting(False, "Also show what each language model writes.")
    hellaswag: str | None = _setting(None, "A HellaSwag file, in place of the hub's.")
    hellaswag_rows: int | None = _setting(
        None, "Rows to score, or 0 for none. Default: 16, 200 or 1,000, by scale.", least=0
    )

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """From `SPEEDRUN_*` variables, and from `options`, which win unless they are None."""
        given = {name: value for name, value in options.items() if value is not None}
        settings = cls(**_read_variables()).changed(given)
        return dataclasses.replace(settings, home=str(settings.home_path))

    def for_asset(self, name: str) -> Self:
        own = decode(dict[str, Any], self.per_asset.get(name, {}), f"per_asset.{name}")
        for key in own.keys() - set(_OF_A_RUN):
            raise unknown(f"setting in per_asset.{name}", key, _OF_A_RUN)
        return self.changed(own)

    def to_repeat(self) -> dict[str, Any]:
        """An entry of `per_asset` that gives the same runs under any defaults, in any folder."""
        values = {name: getattr(self, name) for name in _OF_A_RUN}
        values |= {"scale": self.chosen_scale, "data": self.chosen_data}
        for name in ("data", "pairs", "dockerfile"):
            values[name] = values[name] and located(values[name], Path.cwd())
        if start := values["overrides"].get("init_from"):
            path = str(start) if layout.asset_named(str(start)) else located(str(start), Path.cwd())
            values["overrides"] = self.overrides | {"init_from": path}
        return values

    def check(self) -> None:
        for field in dataclasses.fields(self):
            least, most = field.metadata.get("least"), field.metadata.get("most", 2**31 - 1)
            value = getattr(self, field.name)
            if None not in (least, value) and not least <= value <= most:
                raise SpeedrunError(f"{field.name} is {value}. Set it from {least} to {most}.")
        for name in ("max_cost_usd", "monthly_budget_usd"):
            if not 0 <= (usd := getattr(self, name) or 0) < math.inf:
                raise SpeedrunError(f"{name} is {usd}. Give dollars, 0 or more.")
        if self.resume and (self.force or self.runs > 1):
            raise SpeedrunError("resume continues one run. Leave out force and runs.")
        if self.target == "modal" and (self.timeout_s or 0) > MAX_TIMEOUT_S:
            raise SpeedrunError(
                f"The timeout must be from 1 to {MAX_TIMEOUT_S} s, not {self.timeout_s}: Modal "
                "runs a job for at most 24 hours. A recipe resumes when you materialize it again."
            )

    @property
    def chosen_scale(self) -> Scale:
        if self.scale != "auto":
            return self.scale
        return "full" if self.target == "modal" else "sprint"

    @property
    def chosen_timeout_s(self) -> int | None:
        return self.timeout_s or (MAX_TIMEOUT_S if self.target == "modal" else None)

    @property
    def chosen_data(self) -> str:
        return self.data or {"sprint": "speeches", "full": "fineweb"}.get(
            self.chosen_scale, "builtin"
        )

    @property
    def chosen_owner(self) -> str:
        """A team shares a workspace, and two of its members may both be `ubuntu`."""
        host = f"@{socket.gethostname().partition('.')[0]}" if self.target == "modal" else ""
        try:
            return self.owner or getpass.getuser() + host
        except (KeyError, OSError):  # a container may run under a number that has no name
            return f"{os.getuid()}{host}"

    @property
    def home_path(self) -> Path:
        return Path(self.home).expanduser().absolute()

    @property
    def data_path(self) -> Path:
        return self.home_path / layout.DATA

    def changed(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **{k: decode(TYPES[k], v, k) for k, v in values.items()})


TYPES = get_type_hints(Settings)


def located(name: str, folder: Path) -> str:
    """A path as seen from `folder`. The names and addresses of data stay as they are."""
    if name in (*sources.NAMES, *PAIRS_NAMES) or name.startswith("hf://"):
        return name
    return str(folder / Path(name).expanduser())


def set_flags(overrides: Mapping[str, Any]) -> str:
    """For a remedy, as a shell and then `--set` take them."""
    texts = (
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in overrides.items()
    )
    return " ".join(f"--set {shlex.quote(text)}" for text in texts)


def _read_variables() -> dict[str, Any]:
    """One that is ignored in silence may be the one that was to save money, so none is."""
    for name in os.environ:
        ours = name.upper().startswith("SPEEDRUN_") and not name.startswith("SPEEDRUN_MARK_")
        if ours and name not in _VARIABLES:
            raise unknown("variable", name, _VARIABLES)
    decode(Literal["cpu", "cuda"], os.environ.get("SPEEDRUN_DEVICE") or "cpu", "SPEEDRUN_DEVICE")
    values: dict[str, Any] = {}
    for name, variable in zip(_FROM_VARIABLES, _VARIABLES, strict=False):
        if text := os.environ.get(variable):
            dollars = name.endswith("_usd")
            values[name] = (
                _dollars(text, variable) if dollars else decode(TYPES[name], text, variable)
            )
    profiler = os.environ.get("ENABLE_PROFILER", "").lower() in ("1", "true", "yes")
    return values | {"profiler": profiler}


def _dollars(text: str, variable: str) -> float:
    try:
        return float(text.strip().removeprefix("$"))
    except ValueError:
        raise SpeedrunError(f"{variable} is {text!r}. Give dollars, as 7.5.") from None
