"""Data as a job names it: where it comes from, how much a run needs, and what is on disk."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath

from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.files import sha256_of

EOT = 50256
VOCAB = 50304
"""GPT-2's 50,257 tokens, padded to a multiple of 128."""
SMALL_VOCABS = range(257, EOT + 1)
"""Sizes that GPT-2's vocabulary can be cut to: its 256 bytes, some merges and the end of text."""
MAX_SHARD_TOKENS = 2**31 - 1

OnProgress = Callable[[str, int, int | None], None]
"""Called with what is being done, how much of it is done, and the total if it is known."""


def silent(*_: object) -> None:
    """An `OnProgress` that tells nobody."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], total: int = 0) -> str:
    more = (total or len(names)) - len(names[:5])
    return ", ".join(map(repr, names[:5])) + (f" and {more:,} more" if more else "")


@dataclass(frozen=True)
class HubFile:
    """A file of a data set on the hub, at one commit."""

    repo: str
    revision: str
    path: str
    size_bytes: int
    digest: str
    """Its SHA-256, or for a small file its git blob's SHA-1."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def address(self) -> str:
        return f"hf://datasets/{self.repo}@{self.revision}/{self.path}"

    def matches(self, path: Path, sha256: Callable[[Path], str] = sha256_of) -> bool:
        if not path.is_file() or path.stat().st_size != self.size_bytes:
            return False
        if len(self.digest) == 64:
            return sha256(path) == self.digest
        with path.open("rb") as content:
            blob = hashlib.sha1(b"blob %d\0" % self.size_bytes)
            return hashlib.file_digest(content, lambda: blob).hexdigest() == self.digest


@dataclass(frozen=True)
class Pin:
    """The commit that a home takes for a branch on the hub."""

    repo: str
    branch: str
    commit: str


@dataclass(frozen=True, kw_only=True)
class Source:
    """Data before it is prepared. Naming it downloads and tokenizes nothing."""

    type: str
    """Which preparer handles it."""
    name: str
    """What people call it: `builtin`, `fineweb`, a path or an address."""
    version: str
    """Changes exactly when the tokens would. Fetching more shards leaves it alone."""
    former_version: str | None = None
    """The version that an earlier release gave it by a rule that has since been corrected."""
    folder: str
    """Its prepared files' folder, relative to the data volume."""
    files: tuple[str, ...] = ()
    """Inputs on the user's disk."""
    hashes: tuple[str, ...] = ()
    """The SHA-256 of each of `files`, as they were when `version` was taken."""
    hub_files: tuple[HubFile, ...] = ()
    pin: Pin | None = None
    shard_tokens: int | None = None
    text_columns: tuple[str, ...] = ()
    encoding: str | None = None
    """Of the files that are not Unicode."""
    val_files: int = 0
    """So many of the first files are named as validation. With none, it is cut from the text."""
    pass_tokens: int | None = None
    """Of all the training data, if `files` hold only its beginning."""
    notes: tuple[str, ...] = ()
    """What the user should hear, such as the files of a folder that were left out."""
    problem: str | None = None
    """Why the hub did not tell its version. It can then be planned with, and not prepared."""
    vocab: int | None = None
    original: "Source | None" = None
    """If it is other data, spelled in the first `vocab` of GPT-2's tokens."""

    @property
    def on_hub(self) -> bool:
        """Whether a machine that has none of the user's files can prepare it."""
        from_hub = bool(self.hub_files) or self.type in ("hub-shards", "pairs-mrpc")
        return from_hub and not self.problem

    @functools.cached_property
    def paths(self) -> list[PurePath]:
        """Of its inputs, wherever they are."""
        return [*map(PurePath, self.files), *(PurePosixPath(file.path) for file in self.hub_files)]

    def unresolved(self, error: Exception) -> "Source":
        return replace(self, version="unknown", problem=str(error))


@dataclass(frozen=True, kw_only=True)
class Need:
    """What a run will read, so that no more is fetched and too little is refused."""

    val_tokens: int = 0
    """From the top of the validation shard, the last target included."""
    val_step: int = 1
    """What the recipe's `val_tokens` must be a multiple of."""
    train_shards: int | None = None
    """The run cycles at most this many training shards. None means all."""
    train_tokens: int | None = None
    """The run reads no further than this into the training data. None means to its end."""
    read_tokens: int = 0
    """The most that it takes from one shard at a time. Shorter shards are passed over."""
    update_tokens: int = 0
    """The training data must hold at least this."""
    single_pass: bool = False
    """The data must hold all of `train_tokens`, because the run may not cycle."""
    vocab: int = VOCAB
    eot: int | None = None
    """The id by which it tells documents apart, if it does."""

    def covers(self, train_sizes: Sequence[int]) -> bool:
        """Whether a run would read nothing beyond training shards of so many tokens."""
        if self.train_shards is not None and len(train_sizes) >= self.train_shards:
            return True
        # A loader drops the end of each shard, which is less than one read.
        held = sum(max(0, size - self.read_tokens) for size in train_sizes)
        return self.train_tokens is not None and held >= max(self.train_tokens, self.update_tokens)

    def shards_read(self, train_sizes: Iterable[int]) -> int:
        """How many of the training shards a run reads."""
        chosen: list[int] = []
        for size in train_sizes:
            if self.covers(chosen):
                break
            chosen.append(size)
        return len(chosen)

    @property
    def least_train_tokens(self) -> int:
        whole_run = self.train_tokens or 0 if self.single_pass else 0
        return max(self.read_tokens, self.update_tokens, whole_run)

    def one_pass(self, name: str, sizes: Sequence[int], remedy: str = "") -> int:
        """Tokens in the training shards that a run cycles. `sizes` starts with validation's.

        Refuses too few once, for all that they lack. `remedy` names other data that would do.
        """
        val_size, *train_sizes = sizes
        cycled, least = train_sizes[: self.train_shards], self.least_train_tokens
        usable = list(itertools.accumulate(n * (n >= self.read_tokens) for n in (0, *train_sizes)))
        held, lacks = usable[len(cycled)], []
        if val_size < self.val_tokens:
            lacks.append(f"validation ({val_size:,} tokens, and the run reads {self.val_tokens:,})")
        if held < least:
            purpose = "a single pass" if self.single_pass else "one update"
            size = f"{held:,} tokens" if held else f"{max(cycled, default=0):,} tokens in a shard"
            lacks.append(f"{purpose} ({size}, and it needs {least:,})")
        if not lacks:
            return sum(cycled)
        if val_size >= self.val_tokens and usable[-1] >= least:
            remedy = f"Set train_shards to {bisect.bisect_left(usable, least)}"
        raise SpeedrunError(
            f"{name} has too little for {' and for '.join(lacks)}, so it is too small. "
            f"{remedy or f'Use shards of at least {max(self.val_tokens, least):,} tokens'}."
        )


@dataclass(frozen=True)
class DataFile:
    name: str
    tokens: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What was found in the data, so that a misreading shows."""

    fields: tuple[str, ...]
    """That the text came from. Plain text and ready-made tokens have none."""
    documents: int
    """As far as the data was prepared, validation's included."""
    val_documents: int
    val_files: tuple[str, ...]
    """The first few of `val_file_count`."""
    val_file_count: int

    def __str__(self) -> str:
        fields = f"from the field{'s' * (len(self.fields) > 1)} {listed(self.fields)}"
        return (
            f"Read {counted(self.documents, 'document')} "
            f"{fields if self.fields else 'from files that have no fields'}. Validation comes from "
            f"{listed(self.val_files, self.val_file_count)} "
            f"({counted(self.val_documents, 'document')})."
        )


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Prepared data: the files that a run reads, in order."""

    name: str
    version: str
    folder: str
    """Relative to the data volume."""
    val: DataFile
    train: tuple[DataFile, ...]
    pass_tokens: int
    """Tokens in one pass over the training data, also those that no run needed to fetch."""
    notes: tuple[str, ...] = ()
    """What the user should hear, such as a count of empty documents."""
    vocab: int | None = None
    """Set if its tokens are only the first so many of GPT-2's."""
    val_bytes: int | None = None
    """Of the text that the run is validated on. None if the shards came ready-made."""
    contents: Contents | None = None

    @property
    def hashes(self) -> dict[PurePosixPath, str]:
        """Each file's SHA-256, by its path in a home."""
        folder = layout.DATA / self.folder
        return {folder / file.name: file.sha256 for file in (self.val, *self.train)}
