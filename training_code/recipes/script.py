"""The user's own training script with a name: what becomes an asset."""

from dataclasses import dataclass, field

from training_code.data.spec import VOCAB, Need
from training_code.recipes.base import Recipe, Scale

TRIAL_GPU = "L4"


@dataclass(frozen=True, kw_only=True)
class Script:
    name: str
    description: str
    script: str
    """The file that torchrun starts, relative to the working folder."""
    files: dict[str, str]
    """The working folder's contents in base64, by relative path. The script is one of them."""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    """The names of further variables, whose values come from the shell or from Modal's secrets."""
    packages: tuple[str, ...] = ()
    """What pip adds to a cloud image."""
    dockerfile: str | None = None
    """The text of a Dockerfile that replaces the cloud image."""
    train_shards: int = 9
    """How many training shards it finds, if the data has that many."""
    vocab: int | None = None
    """Its shards hold only the first so many of GPT-2's tokens."""
    gpu: str | None = None
    """What it runs on in the cloud, unless the user names another."""
    minutes: float | None = None
    """How long one run takes there, compilation included, for the cost estimate."""

    def default_gpu(self, scale: Scale) -> str:
        return self.gpu or (Recipe.default_gpu if scale == "full" else TRIAL_GPU)

    def need(self) -> Need:
        return Need(train_shards=self.train_shards, vocab=self.vocab or VOCAB)
