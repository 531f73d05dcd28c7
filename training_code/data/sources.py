"""From what a user calls data to shards on the disk. `root` is a home's data volume.

Planning imports this, so each preparer and its libraries are imported only when it is called.
"""

import codecs
import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from training_code.data import choosing, listing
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
    asked = Source(
        type="corpus",
        name=data,
        version="",
        folder="",
        shard_tokens=shard_tokens,
        text_columns=tuple(filter(None, map(str.strip, (text_column or "").split(",")))),
        encoding=_codec(encoding) if encoding else None,
    )
    return (_identify_address if data.startswith("hf://") else _identify_files)(asked, root)


def narrowed(source: Source, need: Need, root: Path, on_progress: OnProgress = silent) -> Source:
    """The data as `need` reads it: only the beginnings of the hub's shards for a small run, which
    this fetches, a corpus without the documents that validation has too, for which this tokenizes
    its beginning, and spelled in a small vocabulary if GPT-2's tokens do not fit the run's.
    """
    if source.type == "corpus":
        from training_code.data.text import corpus

        source = corpus.settled(source, root, on_progress)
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
    """How many of the validation tokens that `need` asks for the data has.

    The answer is the same before and after preparing, for which a corpus is tokenized now.
    """
    from training_code.data.text import corpus

    if source.problem or not need.val_tokens:
        return need.val_tokens
    whole, tiny = source.original or source, False
    if _preparer(whole) is corpus:
        whole = builtin.as_file(whole, root) if whole.type == "builtin" else whole
        held, tiny = corpus.val_tokens(whole, root) or need.val_tokens, corpus.is_tiny(whole)
    else:
        held = _preparer(whole).sizes(whole)[0]
    if source.original and (tiny or held < need.val_tokens):  # respelling only adds tokens
        spelled = Need(train_shards=None if tiny else 0, vocab=need.vocab)
        held = prepare(source, spelled, root, silent).val.tokens
    return min(need.val_tokens, held)


def train_shards(source: Source, need: Need, root: Path) -> int | None:
    """How many training shards a run cycles, if known without the network or a tokenizer."""
    from training_code.data.text import corpus

    whole = source.original or source
    if whole.pass_tokens or whole.type.startswith("pairs"):
        return None
    preparer = _preparer(whole)
    sizes = corpus.known_sizes(whole, need, root) if preparer is corpus else preparer.sizes(whole)
    return len(sizes[1:][: need.train_shards]) if sizes else None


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
    from training_code.data.folders import census

    largest = (remembered(census, [Path(file)], root)[0][0] for file in source.files)
    return source.type == "shards" and all(id < vocab for id in largest)


def _identify_files(asked: Source, root: Path) -> Source:
    from training_code.data.text import survey

    data = asked.name
    paths, notes = listing.find(data) if data.strip() else ([], ())
    if not paths:
        nearest = difflib.get_close_matches(data.lower(), NAMES, n=1)
        raise SpeedrunError(
            f"The data {data!r} names no file."
            + (f" Did you mean {nearest[0]!r}?" if nearest else "")
            + f" Give {', '.join(NAMES)}, an hf:// address, or a file, folder or glob."
        )
    on_disk, path = survey.OnDisk(root, asked.text_columns), listing.absolute(data)
    chosen = choosing.choose(paths, data, on_disk, path if path.is_dir() else None)
    hashes = content_hashes(chosen.files, root)
    source = replace(asked, files=tuple(map(str, chosen.files)), hashes=tuple(hashes), notes=notes)
    source = _with_version(source, chosen, hashes, "shards")
    if not chosen.are_shards:
        return source
    version, former_version = _shards_versions(chosen.files, hashes)
    return replace(
        source, version=version, folder=f"shards/{version}", former_version=former_version
    )


def _identify_address(asked: Source, root: Path) -> Source:
    from training_code.data.hub import addresses, corpus

    pinned, pin = addresses.resolve(asked.name, root)
    files = {PurePosixPath(file.path): file for file in pinned.files}
    folder = None if listing.is_glob(asked.name) else addresses.path_in(asked.name)
    chosen = choosing.choose(list(files), asked.name, corpus.OnHub(root, files), folder)
    if chosen.are_shards and listing.repeat_a_name(chosen.files):
        chosen = replace(chosen, kinds=("namesakes",))  # which were once stored over one another
    hub_files = tuple(files[path] for path in chosen.files)
    source = replace(asked, hub_files=hub_files, pin=pin, notes=pinned.notes)
    return _with_version(source, chosen, [file.digest for file in hub_files], "hub-shards")


def _with_version(
    source: Source, chosen: choosing.Choice[Any], hashes: list[str], shards_type: str
) -> Source:
    formats = list(map(listing.format_of, chosen.files))
    if chosen.are_shards:
        _refuse_resharding(source.name, source.shard_tokens)
    unused = set(formats) <= {*listing.TOKEN_FORMATS}
    reading = {
        "text_columns": () if unused or set(formats) == {"text"} else source.text_columns,
        "encoding": None if unused else source.encoding,
        "val_files": chosen.val_files,
    }
    # What came later counts only where it applies, so that adding it moved no other corpus.
    later = {key: value for key, value in (reading | {"kinds": chosen.kinds}).items() if value}
    version = short_hash([_READING, formats, hashes, source.shard_tokens, *filter(None, [later])])
    return replace(
        source,
        type=shards_type if chosen.are_shards else "corpus",
        version=version,
        folder=f"{'shards' if chosen.are_shards else 'corpora'}/{version}",
        val_files=chosen.val_files,
        notes=(*source.notes, *chosen.notes),
    )


def _codec(encoding: str) -> str:
    """Python's one name for it."""
    try:
        "a".encode(encoding)  # which refuses codecs such as zip
    except (LookupError, ValueError):
        raise SpeedrunError(
            f"Unknown encoding {encoding!r}. Give one such as cp1252, latin-1, cp1251 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name


def _refuse_resharding(data: str, shard_tokens: int | None) -> None:
    if shard_tokens is not None:
        raise SpeedrunError(f"{data} is already cut into shards. Leave shard_tokens unset.")


def _shards_versions(paths: Sequence[Path], hashes: list[str]) -> tuple[str, str]:
    """Today's, and that of 0.1.0, which knew a shard over 64 MiB by its time of writing."""
    from training_code.data import shards

    sizes = [shards.shard_tokens(path) for path in paths]
    stats = zip(map(Path.stat, paths), hashes, strict=True)
    former = [stat.st_mtime_ns if stat.st_size > 2**26 else sha256 for stat, sha256 in stats]
    return short_hash([sizes, hashes]), short_hash([sizes, former])
