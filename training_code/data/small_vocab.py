"""GPT-2's tokens, spelled out in a vocabulary of only its first ones.

BPE merges in the order of the ranks, and never across two of its final tokens. So replacing each
token by its pieces gives exactly what the small vocabulary would make of the text itself.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from training_code.data import folders, shards
from training_code.data.hashes import content_hashes, recall, require_unchanged
from training_code.data.shards import TOKEN, Tokens
from training_code.data.spec import EOT, DataFile, Dataset, Need, OnProgress, Source
from training_code.data.text import corpus
from training_code.runs import codec


@dataclass(frozen=True)
class Receipt:
    original: DataFile
    shard: DataFile


def of_the_original(need: Need) -> Need:
    """Each of its tokens gives one or more, so only the result shows whether there are too few."""
    return Need(train_shards=need.train_shards, train_tokens=need.train_tokens, vocab=EOT + 1)


def pass_tokens(source: Source, need: Need, root: Path, original_tokens: int) -> int | None:
    """Once a training shard has been spelled out. The others are taken to stretch as it did."""
    val, train = (recall(Receipt, folders.receipt_path(root / source.folder, i)) for i in (0, 1))
    if not (val and train):
        return None
    if train.original.tokens == original_tokens:
        return need.one_pass(
            source.name, [val.shard.tokens, train.shard.tokens], _enough(source, need)
        )
    stretch = train.shard.tokens / max(train.original.tokens, 1)
    return round(original_tokens * stretch)


def prepare(
    source: Source, need: Need, root: Path, on_progress: OnProgress, original: Dataset
) -> Dataset:
    assert source.vocab
    receipts = []
    with folders.writing(root, source.folder, on_progress) as folder:
        for index, file in enumerate(files := (original.val, *original.train)):
            path = folder / folders.shard_name(index)
            receipt = recall(Receipt, folders.receipt_path(folder, index))
            held = content_hashes([path], root) if path.is_file() else []
            if not (receipt and receipt.original == file and held == [receipt.shard.sha256]):
                on_progress(f"Spelling {source.name} in {source.vocab:,} tokens", index, len(files))
                whole = root / original.folder / file.name
                spelled = map(speller(source.vocab), shards.blocks_of(whole))
                receipt = Receipt(file, shards.write_blocks(path, spelled))
                require_unchanged([whole], [file.sha256], root)
                codec.write(folders.receipt_path(folder, index), receipt)
            receipts.append(receipt)
    val, *train = (receipt.shard for receipt in receipts)
    need.one_pass(source.name, [file.tokens for file in (val, *train)], _enough(source, need))
    stretch = sum(file.tokens for file in train) / max(sum(f.tokens for f in original.train), 1)
    return replace(
        original,
        version=source.version,
        folder=source.folder,
        vocab=source.vocab,
        val=val,
        train=tuple(train),
        pass_tokens=round(original.pass_tokens * stretch),
    )


@functools.cache
def speller(vocab: int) -> Callable[[Tokens], Tokens]:
    from training_code.data.text.tokenizer import gpt2  # slow to import

    whole, small = gpt2(), gpt2(vocab)
    spellings = [
        *(small._encode_single_piece(whole.decode_single_token_bytes(id)) for id in range(EOT)),
        [small.eot_token],
    ]
    pieces, lengths = np.concatenate(spellings).astype(TOKEN), np.array([*map(len, spellings)])
    ends = lengths.cumsum()

    def spell(tokens: Tokens) -> Tokens:
        counts = lengths[tokens]
        shifts = np.repeat(ends[tokens] - counts.cumsum(), counts)
        spelled: Tokens = pieces[np.arange(len(shifts)) + shifts]
        return spelled

    return spell


def _enough(source: Source, need: Need) -> str:
    assert source.original
    return "" if source.original.type.endswith("shards") else corpus.enough(source, need)
