"""The user's own training script with a name: what becomes an asset."""

from dataclasses import dataclass

from training_code.data.spec import Need


@dataclass(frozen=True, kw_only=True)
class Script:
    name: str
    description: str
    script: str
    """The file that torchrun starts, relative to the working folder."""
    files: dict[str, str]
    """The working folder's contents in base64, by relative path. The script is one of them."""
    args: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    """What pip adds to a cloud image."""
    dockerfile: str | None = None
    """The text of a Dockerfile that replaces the cloud image."""
    train_shards: int = 9
    """How many training shards it finds, if the data has that many."""
    gpu: str = "H100:8"
    """What it runs on in the cloud, unless the user names another."""
    minutes: float | None = None
    """How long one run takes there, compilation included, for the cost estimate."""

    def need(self) -> Need:
        return Need(train_shards=self.train_shards)
