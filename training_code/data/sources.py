"""From what a user calls data to shards on the disk. `root` is a home's data volume.

Planning imports this, so each preparer and its libraries are imported only when it is called.
"""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath, PurePosixPath
from types import ModuleType

from training_code.data import listing
from training_code.data.hashes import content_hashes, remembered
from training_code.data.hub import official
from training_code.data.hub.official import OFFICIAL
from training_code.data.pairs.prepare import prepare_pairs
from training_code.data.spec import (
    MAX_SHARD_TOKENS,
    SMALL_VOCABS,
    Dataset,
    Need,
    OnProgress,
    Source,
    silent,
)
from training_code.data.text import builtin
from training_code.errors import SpeedrunError
from training_code.runs.files import short_hash

NAMES = ("speeches", "builtin", *OFFICIAL)
MIN_SHARD_TOKENS = 100

_READING = 1
"""Part of every corpus's version. Raise it when the same text would give other shards or pieces."""


def identify(
    data: str,
    root: Path,
    *,
    shard_tokens: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
) -> Source:
    """Name the data without preparing it. Only a branch not seen before needs the network."""
    if shard_tokens is not None and not MIN_SHARD_TOKENS <= shard_tokens <= MAX_SHARD_TOKENS:
        raise SpeedrunError(
            f"shard_tokens is {shard_tokens}. "
            f"Set it between {MIN_SHARD_TOKENS} and {MAX_SHARD_TOKENS:,}."
        )
    if data in OFFICIAL:
        _refuse_resharding(data, shard_tokens)
        return official.identify(data, root)
    if data == "speeches":
        from training_code.data.text.speeches import VERSION

        _refuse_resharding(data, shard_tokens)
        return Source(type=data, name=data, version=VERSION, folder=f"corpora/{VERSION}")
    if data == "builtin":
        contents = content_hashes(builtin.library_files(), root)
        version = short_hash(["builtin", _READING, contents, shard_tokens])
        folder = f"corpora/{version}"
        return Source(
            type="builtin", name=data, version=version, folder=folder, shard_tokens=shard_tokens
        )
    if data.startswith("hf://"):
        return _identify_address(data, root, shard_tokens)
    return _identify_files(data, root, shard_tokens)


def narrowed(source: Source, need: Need, root: Path, on_progress: OnProgress = silent) -> Source:
    """The data as `need` reads it: only the beginnings of the hub's shards for a small run, which
    this fetches, and spelled in a small vocabulary if GPT-2's tokens do not fit the run's.
    """
    if source.type == "hub-shards" and not source.problem:
        from training_code.data.hub import prefixes

        try:
            source = prefixes.narrowed(source, need, root)
        except SpeedrunError as error:
            return source.unresolved(error)
    if source.problem or need.vocab not in SMALL_VOCABS or _fits(source, need.vocab, root):
        return source
    if need.eot not in (None, need.vocab - 1):
        raise SpeedrunError(
            f"In a vocabulary of {need.vocab:,}, the documents of {source.name} start with the id "
            f"{need.vocab - 1}, not {need.eot}. Set eot_token to that, or bos in modded_nanogpt."
        )
    version = short_hash([source.version, need.vocab])
    respelled = replace(source, version=version, folder=f"small-vocab/{version}")
    return replace(respelled, former_version=None, vocab=need.vocab, original=source)


def pass_tokens(source: Source, need: Need, root: Path) -> int | None:
    """Tokens in one pass, if known without the network or a tokenizer. Refuses too few."""
    if source.original:
        from training_code.data import small_vocab

        whole = pass_tokens(source.original, small_vocab.of_the_original(need), root)
        return whole and small_vocab.pass_tokens(source, need, root, whole)
    tokens: int | None = _preparer(source).pass_tokens(source, need, root)
    return tokens


def val_tokens(source: Source, need: Need, root: Path) -> int:
    """How many of the validation tokens that `need` asks for the data has."""
    if source.problem or source.type.startswith("pairs") or source.hub_files:
        return need.val_tokens
    if source.type == "hub-shards":
        return need.val_tokens
    data = prepare(source, Need(train_shards=1, vocab=need.vocab), root, silent)
    return min(need.val_tokens, data.val.tokens)


def train_shards(source: Source, need: Need, root: Path) -> int | None:
    """How many training shards a run cycles, if known without the network or a tokenizer."""
    return None


def prepare(source: Source, need: Need, root: Path, on_progress: OnProgress) -> Dataset:
    """Fetch or tokenize what `need` calls for and is missing or damaged."""
    from training_code.data import small_vocab, val_bytes

    if source.problem:
        raise SpeedrunError(source.problem)
    if source.type.startswith("pairs"):
        return prepare_pairs(source, need, root, on_progress)
    if source.original:
        whole = prepare(source.original, small_vocab.of_the_original(need), root, on_progress)
        dataset = small_vocab.prepare(source, need, root, on_progress, whole)
    else:
        source = builtin.as_file(source, root) if source.type == "builtin" else source
        dataset = _preparer(source).prepare(source, need, root, on_progress)
    if need.val_tokens and (source.original or not source.type.endswith("shards")):
        return replace(dataset, val_bytes=val_bytes.count(dataset, need.val_tokens, root))
    return dataset


def _preparer(source: Source) -> ModuleType:
    from training_code.data import own_shards
    from training_code.data.hub import shards as hub_shards
    from training_code.data.text import corpus, speeches

    preparers = {"shards": own_shards, "hub-shards": hub_shards, "speeches": speeches}
    return preparers.get(source.type, corpus)


def _fits(source: Source, vocab: int, root: Path) -> bool:
    """Only a user's shards can, which another tokenizer may have made."""
    from training_code.data.folders import largest_id

    largest = (remembered(largest_id, [Path(file)], root)[0] for file in source.files)
    return source.type == "shards" and all(id < vocab for id in largest)


def _identify_files(data: str, root: Path, shard_tokens: int | None) -> Source:
    paths, notes = listing.find(data) if data.strip() else ([], ())
    if not paths:
        nearest = difflib.get_close_matches(data.lower(), NAMES, n=1)
        raise SpeedrunError(
            f"The data {data!r} names no file."
            + (f" Did you mean {nearest[0]!r}?" if nearest else "")
            + f" Give {', '.join(NAMES)}, an hf:// address, or a file, folder or glob."
        )
    if are_shards := _are_shards(paths, data, shard_tokens):
        paths = listing.in_shard_order(paths, data)
    hashes = content_hashes(paths, root)
    if are_shards:
        version, former_version = _shards_versions(paths, hashes)
    else:
        version, former_version = _corpus_version(paths, hashes, shard_tokens), None
    return Source(
        type="shards" if are_shards else "corpus",
        name=data,
        version=version,
        folder=f"{'shards' if are_shards else 'corpora'}/{version}",
        former_version=former_version,
        files=tuple(map(str, paths)),
        hashes=tuple(hashes),
        shard_tokens=shard_tokens,
        notes=notes,
    )


def _identify_address(data: str, root: Path, shard_tokens: int | None) -> Source:
    from training_code.data.hub import addresses

    pinned, pin = addresses.resolve(data, root)
    files = {PurePosixPath(file.path): file for file in pinned.files}
    paths = list(files)
    if are_shards := _are_shards(paths, data, shard_tokens):
        paths = listing.in_shard_order(paths, data)
    version = _corpus_version(paths, [files[path].digest for path in paths], shard_tokens)
    return Source(
        type="hub-shards" if are_shards else "corpus",
        name=data,
        version=version,
        folder=f"{'shards' if are_shards else 'corpora'}/{version}",
        hub_files=tuple(files[path] for path in paths),
        pin=pin,
        shard_tokens=shard_tokens,
        notes=pinned.notes,
    )


def _are_shards(paths: Sequence[PurePath], data: str, shard_tokens: int | None) -> bool:
    others = [path for path in paths if listing.format_of(path) != "shard"]
    if 0 < len(others) < len(paths):
        raise SpeedrunError(
            f"{data} holds both .bin shards and text such as {others[0].name}. "
            "Name one kind, with a subfolder or a glob."
        )
    if not others:
        _refuse_resharding(data, shard_tokens)
    return not others


def _refuse_resharding(data: str, shard_tokens: int | None) -> None:
    if shard_tokens is not None:
        raise SpeedrunError(f"{data} is already cut into shards. Leave shard_tokens unset.")


def _corpus_version(paths: Sequence[PurePath], hashes: list[str], shard_tokens: int | None) -> str:
    return short_hash([_READING, list(map(listing.format_of, paths)), hashes, shard_tokens])


def _shards_versions(paths: Sequence[Path], hashes: list[str]) -> tuple[str, str]:
    """Today's, and that of 0.1.0, which knew a shard over 64 MiB by its time of writing."""
    from training_code.data import shards

    sizes = [shards.shard_tokens(path) for path in paths]
    stats = zip(map(Path.stat, paths), hashes, strict=True)
    former = [stat.st_mtime_ns if stat.st_size > 2**26 else sha256 for stat, sha256 in stats]
    return short_hash([sizes, hashes]), short_hash([sizes, former])
