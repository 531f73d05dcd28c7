"""Which files are for training, validation and testing, by their names or their folders'."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from training_code.data.listing import P, format_of, is_glob, left_out, relative
from training_code.errors import SpeedrunError

_WORDS = {
    "test": ("test", "testing", "testset"),
    "val": ("val", "valid", "validation", "dev", "valset"),
    "eval": ("eval", "evaluation"),
    "train": ("train", "training", "trainset"),
}
_BEYOND_DOUBT = ("val", "valid", "validation", "test")
"""As a whole name. `dev` may as well be a folder of notes."""


def named(paths: Sequence[P]) -> dict[P, str | None]:
    """Each file's split, by the outermost name that tells. `eval` is `val` if no file is."""

    def split_of(path: PurePath) -> str | None:
        for part in path.parts:
            words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)}
            if found := [split for split, names in _WORDS.items() if words.intersection(names)]:
                return found[0]
        return None

    splits = list(map(split_of, relative(paths)))
    stands_for: dict[str | None, str] = {"eval": "test" if "val" in splits else "val"}
    return {path: stands_for.get(s, s) for path, s in zip(paths, splits, strict=True)}


def of_corpus(paths: Sequence[P]) -> tuple[list[P], list[P], tuple[str, ...]]:
    """The files for validation, those for training, and notes on the others.

    A word in a few names, as in a shelf with "The Night Train" and "A Test", splits nothing.
    """
    splits = named(paths)
    found = [split for split in splits.values() if split]
    if "train" not in found or len(set(found)) < 2 or 2 * len(found) < len(paths):
        for path, name in zip(paths, relative(paths), strict=True):
            certain = name.parts[0].partition(".")[0].lower() in _BEYOND_DOUBT and format_of(path)
            splits[path] = splits[path] if certain else "train"
    val, train, test = ([p for p in paths if splits[p] == s] for s in ("val", "train", "test"))
    if not train:
        if len(paths) > 1 and val and test:
            raise SpeedrunError(
                f"{val[0].name} is for validation and {test[0].name} for testing, and no file is "
                "for training. Add one, or name a single file."
            )
        return [], list(paths), ()
    unnamed = left_out(paths, val + train + test, "not named for training or validation")
    return (
        val,
        train,
        left_out(paths, [p for p in paths if splits[p] != "test"], "test data") + unnamed,
    )


def of_shards(paths: Sequence[P], name: str) -> list[P]:
    """The validation shard, which is the first unless names say otherwise, then the others."""
    splits = named(paths)
    val = [path for path in paths if splits[path] == "val"]
    train = [path for path in paths if splits[path] in ("train", None)]
    if not val and train and not splits[train[0]]:
        val = [train.pop(0)]
    if not val or not train:
        raise SpeedrunError(
            f"{name} has no {'training' if val else 'validation'} shard. Name a folder or a glob "
            "with both kinds, such as fineweb_val_000000.bin and fineweb_train_000001.bin."
        )
    if not is_glob(name):
        _refuse_gaps(train, name)
    return [val[0], *train]


def _refuse_gaps(paths: Sequence[PurePath], name: str) -> None:
    series: dict[str, dict[int, str]] = {}
    for path in paths:
        if numbered := re.fullmatch(r"(.*?)(\d+)", path.stem):
            series.setdefault(numbered[1], {})[int(numbered[2])] = numbered[2]
    for stem, numbers in series.items():
        for number in sorted(numbers)[:-1]:
            if number + 1 not in numbers:
                raise SpeedrunError(
                    f"{stem}{number + 1:0{len(numbers[number])}d}.bin is missing from {name}. "
                    f"Restore it, or train without it by naming the shards as '{name}/*.bin'."
                )
