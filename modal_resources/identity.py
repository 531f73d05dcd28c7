"""When two runs are the same: for reuse, for pooling, for ranking, and as reruns of each other."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from training_code.recipes.base import SCALES, Scale
from training_code.runs.codec import encode
from training_code.runs.files import short_hash
from training_code.runs.fingerprint import identifying_fields
from training_code.runs.jobs import Job, TrainJob
from training_code.runs.results import TrainResult

RECORD_VAL_TOKENS = 10_485_760


@dataclass(frozen=True, kw_only=True)
class RunKey:
    """What decides a result. The hardware does, because time is a result.

    Stored runs are found by its hash, so its fields and their values' forms must stay as they are.
    """

    work: dict[str, Any] | None
    """A recipe's fields, with hashes for the weights that they name. A script is all code."""
    code: str
    scale: Scale
    seed: int
    data: str
    torch: str | None
    image: str | None = None
    hardware: tuple[Any, ...]

    @classmethod
    def of(cls, job: Job) -> Self:
        """As far as its spec tells, which leaves out a Dockerfile."""
        work = None
        if isinstance(job, TrainJob):
            work = identifying_fields(job.recipe)
            work |= {"init_from": job.origin.sha256} if job.origin else {}
        return cls(
            work=work,
            code=job.code_version,
            scale=job.scale,
            seed=job.seed,
            data=job.data.version,
            torch=job.torch_version,
            hardware=tuple(job.placement.get(name) for name in ("device", "procs", "nodes")),
        )

    @property
    def fingerprint(self) -> str:
        """Runs that share it stand in for each other."""
        return short_hash(encode(self))

    @property
    def experiment(self) -> str:
        """Runs that share it were asked to differ only in their seeds."""
        return replace(self, seed=0, torch=None).fingerprint

    @property
    def rerun(self) -> str:
        """Without our code's version and torch's, whose effects a rerun is there to catch."""
        return replace(self, code="" if self.work else self.code, torch=None).fingerprint


def pool(job: Job, result: TrainResult) -> Hashable:
    """Runs that share it may be averaged: one experiment, on the same software and device."""
    software = result.torch_version, result.build, result.choices.get("graphs")
    return RunKey.of(job).experiment, software, result.device


class Conditions(NamedTuple):
    """Runs that share them may be ranked against each other. The largest scale sorts first."""

    scale_rank: int
    track: int
    data_version: str
    hardware: str
    device: str
    val_tokens: int

    @classmethod
    def of(cls, job: Job, result: TrainResult) -> Self:
        # A script chooses its own validation tokens, and at full scale is taken to keep the rules.
        val_tokens = RECORD_VAL_TOKENS * (job.scale == "full")
        track = 1
        if isinstance(job, TrainJob):
            val_tokens, track = job.recipe.need().val_tokens - 1, job.recipe.track
        machine = ("", "") if track == 3 else (job.hardware, result.device)  # it counts updates
        return cls(-SCALES.index(job.scale), track, job.data.version, *machine, val_tokens)
