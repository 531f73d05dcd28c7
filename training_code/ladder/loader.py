"""The ladder's sequences, in the order of the published runs.

A run is a sequence of reads. Each takes the next tokens of a shard; a tail too short for a read is
dropped, and the first shard follows the last. An update's data follows from its number alone, so
it does not depend on the ranks or the micro-batch, and a resumed run has no position to restore.
"""

import bisect
import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from training_code.data.shards import Tokens, open_shard, read_blocks
from training_code.errors import SpeedrunError
from training_code.recipes.gpt import GPTRecipe


class TrainLoader:
    def __init__(
        self,
        paths: Sequence[Path],
        recipe: GPTRecipe,
        rank: int,
        ranks: int,
        *,
        preload: bool = False,
    ) -> None:
        """`preload` reads the current shard and the next through, in the background.

        A GPU's update is shorter than a network volume takes over tokens that it has yet to fetch.
        """
        self._recipe, self._per_read = recipe, recipe.sequences_per_read
        self._shards = [open_shard(path) for path in paths[: recipe.train_shards]]
        reads, need = (recipe.reads_in(len(shard)) for shard in self._shards), recipe.need()
        self._first_reads = [0, *itertools.accumulate(reads)]
        if self._first_reads[-1] == 0:
            raise SpeedrunError(
                f"No training shard holds the {need.read_tokens:,} tokens of one read. Use more "
                "data or larger shards, or lower rows_per_step or seq_len."
            )
        updates = self._first_reads[-1] * self._per_read // recipe.rows_per_step
        if need.single_pass and updates < recipe.steps:
            raise SpeedrunError(
                f"The data lasts for {updates:,} updates, and this recipe repeats none of it. "
                "Use more data, or lower steps."
            )
        share = recipe.rows_per_step // ranks
        self._own = range(rank * share, (rank + 1) * share)
        self._reader = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[Tokens]] = {}
        self._preloader = ThreadPoolExecutor(1, "preloader")
        self._cold = dict(enumerate(paths[: recipe.train_shards])) if preload else {}

    def sequences(self, step: int) -> Tokens:
        """This rank's [B, seq_len + 1] tokens. The next update's are read in the meantime."""
        tokens = self._ahead[step].result() if step in self._ahead else self._read(step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return tokens

    def _read(self, step: int) -> Tokens:
        first = step * self._recipe.rows_per_step
        return np.stack([self._sequence(first + index) for index in self._own])

    def _sequence(self, number: int) -> Tokens:
        read, index = divmod(number, self._per_read)
        read = self._recipe.read_at(read) % self._first_reads[-1]
        shard = bisect.bisect_right(self._first_reads, read) - 1
        for wanted in (shard, (shard + 1) % len(self._shards)):
            if path := self._cold.pop(wanted, None):
                self._preloader.submit(_read_through, path)
        start = ((read - self._first_reads[shard]) * self._per_read + index) * self._recipe.seq_len
        return self._shards[shard][start : start + self._recipe.seq_len + 1]


def _read_through(path: Path) -> None:
    with path.open("rb") as file:
        for _ in read_blocks(file):
            pass
