"""Text to shards. Each shard gets a receipt that says where the next one starts."""

import contextlib
import dataclasses
import functools
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from training_code.data import folders, shards
from training_code.data.hashes import content_hashes, recall, require_unchanged
from training_code.data.listing import TOKEN_FORMATS, format_of, relative
from training_code.data.shards import Tokens
from training_code.data.spec import (
    MAX_SHARD_TOKENS,
    DataFile,
    Dataset,
    Need,
    OnProgress,
    Source,
    counted,
    silent,
)
from training_code.data.text import documents
from training_code.data.text.held_out import HeldOut
from training_code.data.text.token_stream import StreamPosition, TokenStream
from training_code.errors import SpeedrunError
from training_code.runs import codec
from training_code.runs.files import short_hash
from training_code.runs.machine import usable_cores

SHARD_TOKENS = 100_000_000
SMALL_CORPUS_BYTES = 2**30
"""A corpus up to this size is tokenized to its end, however little of it a run reads."""
TINY_CORPUS_BYTES = 2**26
"""One up to this size is tokenized to plan a run, even if it must be fetched for that."""

_BYTES_PER_TOKEN = 5  # a little more than English takes


@dataclass(frozen=True)
class ShardReceipt:
    shard: DataFile
    next: StreamPosition
    last: bool
    files: tuple[int, ...]
    """That the validation shard's tokens came from."""
    repeats: int = 0
    """Documents meant for a training shard that validation has too."""
    dropped: bool = False


def is_tiny(source: Source) -> bool:
    return _size_bytes(source) <= TINY_CORPUS_BYTES


def settled(source: Source, root: Path, on_progress: OnProgress) -> Source:
    """With the version that its tokens have, which only tokenizing its beginning can tell."""
    if source.val_files or not _may_drop_repeats(source):
        return source
    return _versioned(source, _made(source, Need(train_shards=1), root, on_progress))


def val_tokens(source: Source, root: Path) -> int | None:
    """Tokenizes as much as it takes, unless that means fetching a large training shard's text."""
    if source.hub_files and not source.val_files and not is_tiny(source):
        return source.shard_tokens
    need = Need() if is_tiny(source) else Need(train_shards=0)
    return _made(source, need, root, silent)[0].shard.tokens


def known_sizes(source: Source, need: Need, root: Path) -> list[int] | None:
    """Of the shards, once all that a run would cycle have been made."""
    receipts = _receipts(root / source.folder)
    whole_pass = dataclasses.replace(need, train_tokens=None)
    return (
        [receipt.shard.tokens for receipt in receipts] if _suffice(receipts, whole_pass) else None
    )


def pass_tokens(source: Source, need: Need, root: Path) -> int | None:
    if sizes := known_sizes(source, need, root):
        return need.one_pass(source.name, sizes, enough(source, need))
    if (size := source.shard_tokens) and size < max(need.val_tokens, need.read_tokens):
        raise SpeedrunError(
            f"Shards of {size:,} tokens are too small for a run that reads "
            f"{max(need.val_tokens, need.read_tokens):,} from one. {enough(source, need)}."
        )
    return None


def prepare(source: Source, need: Need, root: Path, on_progress: OnProgress) -> Dataset:
    pass_tokens(source, need, root)
    whole = source.files and _size_bytes(source) <= SMALL_CORPUS_BYTES
    wanted = dataclasses.replace(need, train_tokens=None) if whole else need
    receipts = _made(source, wanted, root, on_progress)
    total = need.one_pass(source.name, [r.shard.tokens for r in receipts], enough(source, need))
    paths = [root / source.folder / receipt.shard.name for receipt in receipts]
    files, names = folders.inspect(paths, need, root), relative(source.paths)
    found = folders.contents(paths, [str(names[index]) for index in receipts[0].files], root)
    found = dataclasses.replace(
        found,
        fields=receipts[-1].next.fields,
        documents=found.documents + sum(r.repeats for r in receipts if r.dropped),
    )
    notes = _notes(source, receipts, need)
    return folders.dataset(_versioned(source, receipts), files, total, found, *notes)


def enough(source: Source, need: Need) -> str:
    """What a corpus must be for `need` to be met, as a remedy."""
    val, train, use = need.val_tokens, need.least_train_tokens, "Use"
    total = max(10 * val, math.ceil(train * 10 / 9))
    if source.shard_tokens or val > SHARD_TOKENS // 9:
        share = math.ceil(train / (need.train_shards or math.inf))
        size = max(val, need.read_tokens, share, source.shard_tokens or SHARD_TOKENS)
        train = math.ceil(train / size) * size
        total = size + train
        use = "Use" if size == source.shard_tokens else f"Pass --shard-tokens {size}, with"
    if source.val_files:
        return f"{use} at least {val:,} tokens for validation and {train:,} for training"
    kilobytes = math.ceil(total * _BYTES_PER_TOKEN / 1000)
    return f"{use} at least {total:,} tokens of text (about {kilobytes:,} kB of English)"


def _made(source: Source, need: Need, root: Path, on_progress: OnProgress) -> list[ShardReceipt]:
    with folders.writing(root, source.folder, on_progress) as folder:
        receipts = _intact(_receipts(folder), need, folder, root)
        if not _suffice(receipts, need):
            _Tokenizing(source, root, receipts, on_progress).run(need)
    return receipts


def _size_bytes(source: Source) -> int:
    here = (path.stat().st_size for path in map(Path, source.files) if path.exists())
    return sum(here) + sum(file.size_bytes for file in source.hub_files)


def _may_drop_repeats(source: Source) -> bool:
    """Not from others' tokens or upstream's layout, nor where planning could not learn of it."""
    if format_of(source.paths[0]) in TOKEN_FORMATS:
        return False
    return bool(source.val_files or (not source.shard_tokens and (source.files or is_tiny(source))))


def _versioned(source: Source, receipts: Sequence[ShardReceipt]) -> Source:
    if source.val_files or not any(receipt.dropped for receipt in receipts):
        return source
    return dataclasses.replace(source, version=short_hash([source.folder, "without repeats"]))


class _Tokenizing:
    """Adds shards to `receipts`, from where they end."""

    def __init__(
        self, source: Source, root: Path, receipts: list[ShardReceipt], on_progress: OnProgress
    ) -> None:
        self._source, self._root, self._folder = source, root, root / source.folder
        self._receipts, self._on_progress = receipts, on_progress
        if not (source.val_files or source.shard_tokens) and len(receipts) == 1:
            receipts.clear()  # the first two are made together
        self._tokens = sum(receipt.shard.tokens for receipt in receipts)

    def run(self, need: Need) -> None:
        self._require_unchanged()
        source, receipts = self._source, self._receipts
        if not receipts and source.val_files:
            self._write_named_val()
        if _suffice(receipts, need):
            return
        with self._stream(len(source.paths), _most_tokens(source, need)) as stream:
            if not receipts and source.shard_tokens:
                self._keep(self._write_val(stream, self._take(stream, source.shard_tokens)))
            elif not receipts:
                self._write_first_two(stream)
            held_out = None if _suffice(receipts, need) else self._held_out()
            while held_out and not _suffice(receipts, need):
                # The version says whether repeats are dropped, and the first shard settled it.
                drop = _may_drop_repeats(source) and bool(source.val_files or receipts[1].dropped)
                tokens = self._take(stream, source.shard_tokens or SHARD_TOKENS)
                self._keep(self._write_train(stream, tokens, held_out, drop))

    @contextlib.contextmanager
    def _stream(self, files: int, tokens: float) -> Iterator[TokenStream]:
        """Of the first `files`, from where the shards end. About `tokens` are wanted."""
        start = self._receipts[-1].next if self._receipts else StreamPosition()
        inputs = [functools.partial(self._read, index, tokens) for index in range(files)]
        with contextlib.closing(TokenStream(inputs, start, min(usable_cores(), 32))) as stream:
            if not stream.has_more():
                first = f" in {self._source.paths[start.file].name}" * bool(self._source.val_files)
                empty = stream.position.empty_documents
                only = f", only {counted(empty, 'empty document')}" * bool(empty)
                raise SpeedrunError(
                    f"{self._source.name} holds no text{first}{only}. Choose other data."
                )
            yield stream

    def _write_named_val(self) -> None:
        files, most = self._source.val_files, self._source.shard_tokens or SHARD_TOKENS // 9
        with self._stream(files, most) as stream:
            val = self._write_val(stream, self._take(stream, most))
        training = dataclasses.replace(val.next, file=files, piece=0, tokens=0)
        self._keep(dataclasses.replace(val, next=training, last=False))

    def _write_first_two(self, stream: TokenStream) -> None:
        """Validation takes a tenth of the text up to the end of the first training shard."""
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            spool.writelines(block.data for block in self._take(stream, SHARD_TOKENS * 10 // 9))
            size = self._tokens // 10

            def spooled(start: int, tokens: int = MAX_SHARD_TOKENS) -> Iterator[Tokens]:
                spool.seek(start * shards.TOKEN.itemsize)
                yield from shards.read_blocks(spool, tokens)

            val = self._write_val(stream, spooled(0, size))
            self._keep(dataclasses.replace(val, next=StreamPosition(), last=False))
            held_out = HeldOut(spooled(0, size), spooled(size))
            train = self._write_train(
                stream, spooled(size), held_out, _may_drop_repeats(self._source)
            )
            if train.dropped and train.shard.tokens < size:  # it says the same over and over
                train = self._write_train(stream, spooled(size), held_out, drop=False)
            self._keep(train)

    def _held_out(self) -> HeldOut:
        val, *train = (shards.blocks_of(self._folder / r.shard.name) for r in self._receipts[:2])
        return HeldOut(val, itertools.chain(*train))

    def _write_val(self, stream: TokenStream, tokens: Iterable[Tokens]) -> ShardReceipt:
        shard = self._write(tokens)
        _, documents = folders.census(self._folder / shard.name)
        return ShardReceipt(shard, *_end(stream), stream.files_in(documents, shard.tokens))

    def _write_train(
        self, stream: TokenStream, tokens: Iterable[Tokens], held_out: HeldOut, drop: bool
    ) -> ShardReceipt:
        shard = self._write(held_out.sift(tokens, drop))
        repeats = held_out.repeats
        return ShardReceipt(shard, *_end(stream), (), repeats, drop and repeats > 0)

    def _write(self, blocks: Iterable[Tokens]) -> DataFile:
        return shards.write_blocks(self._folder / folders.shard_name(len(self._receipts)), blocks)

    def _keep(self, receipt: ShardReceipt) -> None:
        self._require_unchanged()
        codec.write(folders.receipt_path(self._folder, len(self._receipts)), receipt)
        self._receipts.append(receipt)

    def _take(self, stream: TokenStream, tokens: int) -> Iterator[Tokens]:
        for block in stream.take(tokens):
            self._tokens += len(block)
            self._on_progress(f"Tokenizing {self._source.name}", self._tokens, None)
            yield block

    def _read(self, index: int, tokens: float) -> Iterator[documents.Piece]:
        source = self._source
        if source.files:
            return documents.read(Path(source.files[index]), source.text_columns, source.encoding)
        from training_code.data.hub import corpus as hub_corpus  # slow to import

        return hub_corpus.read(source, index, self._folder, tokens, self._on_progress)

    def _require_unchanged(self) -> None:
        require_unchanged(list(map(Path, self._source.files)), self._source.hashes, self._root)


def _end(stream: TokenStream) -> tuple[StreamPosition, bool]:
    """Where the next shard starts, and whether there is none."""
    last = not stream.has_more()  # first, as it moves the position past empty documents
    return stream.position, last


def _receipts(folder: Path) -> list[ShardReceipt]:
    receipts: list[ShardReceipt] = []
    # From a missing or damaged one on, the shards are made again.
    while receipt := recall(ShardReceipt, folders.receipt_path(folder, len(receipts))):
        receipts.append(receipt)
    return receipts


def _intact(
    receipts: list[ShardReceipt], need: Need, folder: Path, root: Path
) -> list[ShardReceipt]:
    """The receipts that `need` calls for, as far as their shards are as they were written."""
    receipts = receipts[: 1 + need.shards_read(_train_sizes(receipts))]
    paths = itertools.takewhile(Path.is_file, (folder / r.shard.name for r in receipts))
    pairs = zip(receipts, content_hashes(list(paths), root), strict=False)
    return [pair[0] for pair in itertools.takewhile(lambda p: p[0].shard.sha256 == p[1], pairs)]


def _train_sizes(receipts: Sequence[ShardReceipt]) -> list[int]:
    return [receipt.shard.tokens for receipt in receipts[1:]]


def _suffice(receipts: Sequence[ShardReceipt], need: Need) -> bool:
    return bool(receipts) and (receipts[-1].last or need.covers(_train_sizes(receipts)))


def _most_tokens(source: Source, need: Need) -> float:
    """About how much of the stream `need` calls for."""
    size = source.shard_tokens or SHARD_TOKENS
    if (need.train_shards is None and need.train_tokens is None) or size <= need.read_tokens:
        return math.inf
    return size * (1 + need.shards_read(itertools.repeat(size)))


def _notes(source: Source, receipts: Sequence[ShardReceipt], need: Need) -> Iterator[str]:
    end = receipts[-1]
    if empty := end.next.empty_documents:
        yield f"Skipped {counted(empty, 'empty document')}."
    if dropped := sum(receipt.repeats for receipt in receipts if receipt.dropped):
        yield f"Left out of training, as validation has the same: {counted(dropped, 'document')}."
    if kept := sum(receipt.repeats for receipt in receipts if not receipt.dropped):
        yield (
            f"Training has {counted(kept, 'document')} that validation has too, which flatters the "
            "loss. To keep them apart, put the text in files named train and validation."
        )
    if format_of(source.paths[0]) in TOKEN_FORMATS:
        yield "These files do not name their tokenizer. Their ids are taken to be GPT-2's."
    if end.last and len(receipts) == 1:
        yield "All of the text fits the validation shard. Lower --shard-tokens to train on it."
    if not end.last and len(receipts) - 1 != need.train_shards:
        yield "The corpus goes on beyond these shards. Passes are counted over these alone."
