"""How many shards a run needs, and the refusal of too few tokens. Sizes are in tokens."""

from collections.abc import Iterable, Sequence

from training_code.data.spec import Need
from training_code.errors import SpeedrunError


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
    usable = sum(size for size in sizes if size >= need.read_tokens)
    more = remedy or "use more data"
    if len(sizes) < len(train_sizes):
        more = f"raise train_shards, up to {len(train_sizes):,}"
    if sizes and max(sizes) < need.read_tokens:
        raise SpeedrunError(
            f"{name} has too little for one update: its largest training shard holds "
            f"{max(sizes):,} tokens, and the run takes {need.read_tokens:,} from a shard at once. "
            f"Make updates smaller (rows_per_step, seq_len), or {remedy or 'use larger shards'}."
        )
    if usable < need.update_tokens:
        raise SpeedrunError(
            f"{name} has too little for one update: {usable:,} training tokens, and an update "
            f"reads {need.update_tokens:,}. Make updates smaller (rows_per_step, seq_len), "
            f"or {more}."
        )
    if need.single_pass and usable < (need.train_tokens or 0):
        raise SpeedrunError(
            f"{name} has {usable:,} training tokens, and this recipe reads {need.train_tokens:,} "
            f"without repeating any. Lower steps, or {more}."
        )
    return sum(sizes)
