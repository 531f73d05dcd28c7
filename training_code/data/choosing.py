"""Which of the files that a name gives are the data, and how they are to be read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from training_code.data import splits
from training_code.data.listing import TOKEN_FORMATS, P, format_of, left_out, unpacked_name
from training_code.errors import SpeedrunError

_SIDECARS = re.compile(
    r"""(\w*_)?config\.json | meta(data)?\.(json|csv) | requirements\.txt
    | (state|dataset_dict)\.json | cache-\w+\.arrow  # datasets' save_to_disk
    | (vocab|added_tokens|special_tokens_map)\.json | (vocab|merges)\.txt
    | (\w*_)?tokenizer\.(bin|json) | (pytorch_|adapter_)?model(-\d+-of-\d+)?\.bin""",
    re.IGNORECASE | re.VERBOSE,
)
_FEW_SETTINGS = 5
_MISREAD_BY_FIRST_RELEASE = ("marked", "conversations")

_P = TypeVar("_P", contravariant=True)


class Survey(Protocol[_P]):
    """Looks into files, on the disk or on the hub."""

    def kinds(self, paths: Sequence[_P]) -> list[str]:
        """For each file one of:

        - `shard`, with llm.c's header; `tokens`, without; `foreign`, a .bin or .npy of other things
        - `marked`, text with a marker's line; `conversations`; `settings`, JSON without any text
        - `plain`, any other text or table
        """

    def is_copy(self, packed: _P, original: _P) -> bool: ...


@dataclass(frozen=True)
class Choice(Generic[P]):
    files: list[P]
    """Those for validation first."""
    notes: tuple[str, ...]
    are_shards: bool = False
    val_files: int = 0
    kinds: tuple[str, ...] = ()
    """Those among them that the data's version must tell of."""


def choose(found: list[P], name: str, survey: Survey[P], folder: P | None) -> Choice[P]:
    """Outside a folder, as for a glob, all that was found is data, but copies and test data."""
    paths = found if folder is None else _data_among(found, folder, survey)
    notes = left_out(found, paths)
    tokens = [path for path in paths if format_of(path) in TOKEN_FORMATS]
    if text := tokens and [path for path in paths if format_of(path) not in TOKEN_FORMATS]:
        raise SpeedrunError(
            f"{name} holds both token files such as {tokens[0].name} and text such as "
            f"{text[0].name}. Name one kind, with a subfolder or a glob."
        )
    if "shard" in survey.kinds(tokens):
        shards = splits.of_shards(paths, name)
        return Choice(shards, notes + left_out(paths, shards, "held out"), are_shards=True)
    single = _without_copies(paths, survey)
    val, train, split_notes = splits.of_corpus(single)
    kinds = set(survey.kinds(val + train))
    return Choice(
        files=val + train,
        notes=notes + left_out(paths, single, "a packed copy") + split_notes,
        val_files=len(val),
        kinds=tuple(kind for kind in _MISREAD_BY_FIRST_RELEASE if kind in kinds),
    )


def _data_among(paths: list[P], folder: P, survey: Survey[P]) -> list[P]:
    """Without what lies beside the data. Tokens at the top stand for the text they came from."""
    paths = [path for path in paths if not _SIDECARS.fullmatch(path.name)] or paths
    text = [path for path in paths if format_of(path) not in TOKEN_FORMATS]
    tokens = _token_files([path for path in paths if format_of(path) in TOKEN_FORMATS], survey)
    # Any array of small numbers passes for bare tokens, so beside text it must be named as a split.
    if text and "shard" not in survey.kinds(tokens) and not any(splits.named(tokens).values()):
        tokens = []
    if on_top := [path for path in tokens if path.parent == folder]:
        return on_top
    kinds = zip(text, survey.kinds(text), strict=True)
    data = tokens + [path for path, kind in kinds if kind != "settings"]
    # Objects that far outnumber the rest are records, whose field has yet to be named.
    return data if data and len(text) <= 2 * len(data) + _FEW_SETTINGS else tokens + text or paths


def _token_files(paths: list[P], survey: Survey[P]) -> list[P]:
    """llm.c's shards, or else bare tokens. A damaged one among them stays, to be refused."""
    kinds = dict(zip(paths, survey.kinds(paths), strict=True))
    best = "shard" if "shard" in kinds.values() else "tokens"

    def series(path: P) -> str:
        return re.sub(r"\d+|train(ing)?|val(id(ation)?)?|dev|test", "", path.name.lower())

    wanted = {series(path) for path in paths if kinds[path] == best}
    return [path for path in paths if series(path) in wanted]


def _without_copies(paths: list[P], survey: Survey[P]) -> list[P]:
    """Of a.jsonl, a.jsonl.gz and a.jsonl.zst, the first."""
    firsts: dict[tuple[str, ...], P] = {}
    originals = [firsts.setdefault((*p.parts[:-1], unpacked_name(p.name)), p) for p in paths]
    return [p for p, o in zip(paths, originals, strict=True) if p is o or not survey.is_copy(p, o)]
