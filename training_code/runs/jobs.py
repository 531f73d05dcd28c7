"""Job specs: a JSON file goes in, and files come out beside it."""

import base64
from dataclasses import dataclass, field
from typing import Any, ClassVar

from training_code.data.spec import DataFile, Dataset
from training_code.recipes.base import Recipe, Scale
from training_code.recipes.targets import target_loss
from training_code.runs.codec import Tagged
from training_code.runs.layout import RunId

NO_DATA = Dataset(
    name="no data", version="none", folder="none", val=DataFile("", 0, ""), train=(), pass_tokens=0
)


@dataclass(frozen=True, kw_only=True)
class Job(Tagged):
    """Its paths are relative to the home, so the same spec runs anywhere."""

    run: RunId
    scale: Scale
    data: Dataset
    hardware: str
    """What it was planned for, in words."""
    placement: dict[str, Any] = field(default_factory=dict)
    """The same as a record, so that a later job can ask for the same machines."""
    code_version: str
    torch_version: str | None = None
    """The client's, as the fingerprint has it. The result has the one that ran."""
    seed: int = 0
    notes: str = ""
    owner: str | None = None
    """Who launched its latest attempt."""
    part_of: str | None = None
    """The search or comparison that asked for it."""

    @property
    def target_loss(self) -> float | None:
        return target_loss(self.scale, self.data, getattr(self, "recipe", None))


@dataclass(frozen=True)
class Origin:
    """The weights that a run starts from."""

    run: RunId
    path: str
    sha256: str


@dataclass(frozen=True, kw_only=True)
class TrainJob(Job):
    kind: ClassVar[str] = "train"

    recipe: Recipe
    checkpoint_every: int | None = None
    """In updates. None leaves it to the clock."""
    continues: RunId | None = None
    """Another run, whose newest checkpoint this one starts from."""
    origin: Origin | None = None
    """What its recipe's `init_from` named."""
    val_tokens_asked: int | None = None
    """Set if the data has fewer, and `recipe` makes do with those."""

    @property
    def recipe_asked(self) -> Recipe:
        asked = self.val_tokens_asked
        return self.recipe.changed({"val_tokens": asked}) if asked else self.recipe


@dataclass(frozen=True, kw_only=True)
class TraceJob(Job):
    """A few profiled updates from a finished run's weights, into that run's traces folder."""

    kind: ClassVar[str] = "trace"

    recipe: Recipe
    of: RunId


@dataclass(frozen=True, kw_only=True)
class ScriptJob(Job):
    """The user's own training script, run unchanged."""

    kind: ClassVar[str] = "script"

    script: str
    files: dict[str, str]
    """Its folder's contents in base64, by relative path. The script is one of them."""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    """Names only."""
    val_tokens: int | None = None
    """As its table declares."""
    reports_loss: bool = True
    ray_job: bool = False

    @property
    def contents(self) -> dict[str, bytes]:
        """Of its files, the script first."""
        return {name: base64.b64decode(self.files[name]) for name in (self.script, *self.files)}
