"""How many shards a run needs, and the refusal of too few tokens. Sizes are in tokens."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from training_code.data.spec import Need
from training_code.errors import SpeedrunError

_SMALLER = "Make updates smaller (rows_per_step and seq_len, or micro_tokens in modded_nanogpt)"


def covers(need: Need, train_sizes: Sequence[int]) -> bool:
    """Whether a run would read nothing beyond these training shards."""
    if need.train_shards is not None and len(train_sizes) >= need.train_shards:
        return True
    # A loader drops the end of each shard, which is less than one read.
    readable = sum(max(0, size - need.read_tokens) for size in train_sizes)
    return need.train_tokens is not None and readable >= max(need.train_tokens, need.update_tokens)


def covering(need: Need, train_sizes: Iterable[int]) -> list[int]:
    """The shards that a run reads. No more of `train_sizes` is consumed than those."""
    chosen: list[int] = []
    sizes = iter(train_sizes)
    while not covers(need, chosen) and (size := next(sizes, None)) is not None:
        chosen.append(size)
    return chosen


def check_validation(need: Need, name: str, val_size: int, remedy: str = "") -> None:
    if val_size < need.val_tokens:
        raise SpeedrunError(
            f"{name} has too little for validation: {val_size:,} tokens, and the run reads "
            f"{need.val_tokens:,}. Set val_tokens to at most {max(val_size - 1, 0):,}, "
            f"or {remedy or 'use a larger validation shard'}."
        )


def one_pass(need: Need, name: str, train_sizes: Sequence[int], remedy: str = "") -> int:
    """Tokens in the training shards that the run cycles. Refuses too few."""
    sizes = train_sizes[: need.train_shards]
    if sizes and max(sizes) < need.read_tokens:
        raise SpeedrunError(
            f"{name} has too little for one update: its largest training shard holds "
            f"{max(sizes):,} tokens, and the run takes {need.read_tokens:,} from a shard at once. "
            f"{_SMALLER}, or {remedy or 'use larger shards'}."
        )
    usable = list(itertools.accumulate(n * (n >= need.read_tokens) for n in (0, *train_sizes)))
    held = usable[len(sizes)]

    def more(tokens: int) -> str:
        enough = bisect.bisect_left(usable, tokens)
        return (
            f"set train_shards to {enough}" if enough < len(usable) else remedy or "use more data"
        )

    if held < need.update_tokens:
        raise SpeedrunError(
            f"{name} has too little for one update: {held:,} training tokens, and an update "
            f"reads {need.update_tokens:,}. {_SMALLER}, or {more(need.update_tokens)}."
        )
    if need.single_pass and held < (wanted := need.train_tokens or 0):
        raise SpeedrunError(
            f"{name} has {held:,} training tokens, and this recipe reads {wanted:,} without "
            f"repeating any. Train for fewer steps, or {more(wanted)}."
        )
    return sum(sizes)
