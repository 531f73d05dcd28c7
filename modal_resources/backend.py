"""The seam between the resource and a place that runs jobs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Protocol

from modal_resources.hardware.choose import Hardware
from training_code.data.spec import Dataset, Need, OnProgress, Source
from training_code.runs.events import Event
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId
from training_code.runs.results import Ending


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What a job's container holds. The local target uses the Python that it runs in."""

    extras: tuple[str, ...] = ()
    """Named additions that a recipe needs: `transformers`, `flash-attention-3`."""
    packages: tuple[str, ...] = ()
    index_urls: tuple[str, ...] = ()
    """Where packages are looked for, beside PyPI."""
    cuda: str | None = None
    """The version of CUDA's toolkit, if it needs one."""
    dockerfile: str | None = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Jobs that run one after another on the same machines."""

    jobs: tuple[Job, ...]
    hardware: Hardware
    app: str
    environment: Environment = Environment()
    own_environments: dict[str, Environment] = field(default_factory=dict)
    """By asset, what its jobs get on top of `environment` and the other jobs do not."""
    timeout_s: int | None = None
    usd_per_s: float = 0.0
    max_cost_usd: float | None = None
    """For these jobs together, their earlier attempts included."""
    exact_gpu: bool = False
    """Times will be compared, so Modal may not put a faster GPU in place of the one named."""
    ray_dashboard: bool = False
    carry_on: bool = False
    """A job that diverges or runs out of memory ends alone, and the others go on."""
    worker: str | None = None
    """Names a warm worker, whose ranks stay up for later launches of one recipe with that name."""


@dataclass(frozen=True)
class FileEntry:
    path: PurePosixPath
    size: int
    modified_at: float
    is_dir: bool


class Store(Protocol):
    """The files of a home. Paths are relative to it, and start with a volume's name.

    Only what is known not to exist counts as missing. What could not be read raises another error.
    """

    def read(self, path: PurePosixPath) -> bytes:
        """Raises `FileNotFoundError`."""

    def entries(self, path: PurePosixPath, *, recursive: bool = False) -> list[FileEntry]:
        """What a folder holds: nothing, if it does not exist."""

    def hashes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, str]:
        """The SHA-256 of each file as it is now. One that does not exist is left out."""

    def sizes(self, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, int]:
        """Like `hashes`, without reading them."""

    def fetch(self, paths: Collection[PurePosixPath]) -> list[Path]:
        """The files on this machine, downloaded if need be. Raises `FileNotFoundError`."""

    def remove(self, path: PurePosixPath) -> None:
        """Delete a file, or a folder with all that it holds."""

    def locate(self, path: PurePosixPath) -> str:
        """Where a person would look for it."""


class Backend(Protocol):
    @property
    def store(self) -> Store: ...

    def prepare(self, source: Source, need: Need, on_progress: OnProgress) -> Dataset:
        """Put the data in the store, on no GPU's clock. What is there is not made again."""

    def share(self, file: Path, sha256: str) -> PurePosixPath:
        """Where this target's jobs can read a file of this machine, from now on."""

    def submit(self, launch: Launch) -> bool:
        """Start jobs that outlive this process. False if another writer holds one of the runs."""

    def dismiss(self, worker: str, *, wait: bool) -> None:
        """Have a warm worker end after the job that it has, if any."""

    def is_live(self, run: RunId) -> bool:
        """Whether a job holds the run: queued, running or restarting."""

    def follow(self, run: RunId) -> Iterator[Sequence[Event]]:
        """Every event from the first, in batches, until the run has a result or is not live.

        Yields at least every few seconds, if only an empty batch.
        """

    def ending(self, run: RunId) -> Ending:
        """Why a run that is not live has no result."""

    def cancel(self, run: RunId) -> None:
        """Have the job checkpoint and stop, and return once none of its ranks is alive."""

    def job_of(self, run: RunId) -> str | None:
        """The same for live runs that were launched together."""

    def link(self, run: RunId) -> str | None:
        """A web page about the job."""

    def prices(self) -> Mapping[str, float]:
        """What the target charges now, in dollars an hour, by its own keys."""

    def disposable(self, *, everybodys: bool) -> Mapping[PurePosixPath, str]:
        """Folders that can be deleted while no job is live, each with what it holds."""
