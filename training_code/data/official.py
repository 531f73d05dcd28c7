"""The ready-made shards that modded-nanogpt trains on, published by Keller Jordan."""

from dataclasses import dataclass

_FULL_SHARD_TOKENS = 100_000_000


@dataclass(frozen=True)
class Official:
    repo: str
    revision: str
    """A branch is pinned to the commit that it names when a home first asks."""
    folder: str
    prefix: str
    train_shards: int
    last_shard_tokens: int

    @property
    def names(self) -> list[str]:
        train = [f"{self.prefix}_train_{i:06d}.bin" for i in range(1, self.train_shards + 1)]
        return [f"{self.prefix}_val_000000.bin", *train]

    @property
    def sizes(self) -> list[int]:
        """In tokens, the validation shard first."""
        return [_FULL_SHARD_TOKENS] * self.train_shards + [self.last_shard_tokens]


OFFICIAL = {
    "fineweb": Official(
        repo="kjj0/fineweb10B-gpt2",
        revision="889765ea1f903759787add96995d81171b632d0c",
        folder=".",
        prefix="fineweb",
        train_shards=103,
        last_shard_tokens=55_324_043,
    ),
    "fineweb-edu": Official(
        repo="kjj0/finewebedu10B-gpt2",
        revision="main",
        folder="fineweb-edu",
        prefix="finewebedu",
        train_shards=99,
        last_shard_tokens=53_989_344,
    ),
}
