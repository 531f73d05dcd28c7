"""Golden runs: small seeded runs of every built-in recipe, which say whether the maths has changed.

Parity cases start from given weights. These also cover the initialization and the shard reader.
As a program, this is `make manifest`: it ships the numerical code as it stands, if the runs agree.
"""

import argparse
import dataclasses
import json
import random
import sys
import tempfile
from pathlib import Path

import torch

from training_code.data.pairs.prepare import identify_pairs, prepare_pairs
from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.files import publish, short_hash
from training_code.runs.fingerprint import MANIFEST, PACKAGE, Family, Manifest, numerical_files
from training_code.verify.harness import Deviation, Losses, deviations, losses_of, write_dataset

EXPECTED = Path(__file__).with_name("golden_losses.json")
TOLERANCE = 1e-5
"""Ten times what other threads or another instruction set do to these losses."""

_STEPS = 24
_EOT = 127
_SMALL_VOCABULARY = {
    "ladder": {"vocab": _EOT + 1, "eot_token": _EOT},
    "track3": {"vocab": _EOT + 1},
    "modded": {"vocab": _EOT + 1, "bos": _EOT},
}


def compare(name: str) -> list[Deviation]:
    expected = json.loads(EXPECTED.read_bytes())[name]
    return list(deviations(name, train(name), expected, absolute=TOLERANCE))


def train(name: str) -> Losses:
    """On the CPU in float32, whatever else this machine could do."""
    experiment = EXPERIMENTS[name]
    changes = {"steps": _STEPS, **_SMALL_VOCABULARY.get(experiment.recipe.kind, {})}
    recipe = experiment.resolve("smoke", changes).fitted(1, None)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        if recipe.language_model:
            data = _documents(home)
        else:
            source = identify_pairs("generated", "smoke", home / layout.DATA)
            data = prepare_pairs(source, recipe.need(), home / layout.DATA, lambda *_: None)
        losses = losses_of(recipe, data, home, Runtime(device=torch.device("cpu")))
    return {kind: [round(loss, 7) for loss in curve] for kind, curve in losses.items()}


def _documents(home: Path) -> Dataset:
    """Tokens that follow from the one before, in shards so short that a run changes shard."""
    draw = random.Random(0).random  # the one method whose sequence Python promises to keep

    def shard(length: int) -> list[int]:
        tokens = [_EOT]
        while len(tokens) < length:
            tokens.append(_EOT if draw() < 0.03 else (7 * tokens[-1] + int(4 * draw() ** 2)) % 61)
        return tokens

    return write_dataset(home, shard(1000), [shard(3000), shard(2500)])


def main() -> int:
    recipes = {experiment.recipe.kind: experiment.recipe for experiment in EXPERIMENTS.values()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--new-maths",
        choices=recipes,
        help="give this family a new id and new golden losses. None of its runs is then reused",
    )
    changed = parser.parse_args().new_maths
    families = codec.read(Manifest, PACKAGE / MANIFEST).families
    losses = json.loads(EXPECTED.read_bytes())

    for name, experiment in EXPERIMENTS.items():
        if (kind := experiment.recipe.kind) == changed or name not in losses:
            losses[name] = train(name)
        elif failure := next((f for f in compare(name) if not f.passed), None):
            print(
                f"The maths has changed, so the manifest was not renewed: {failure}. Undo the "
                f"change, or declare it with `make manifest NEW_MATHS={kind}`.",
                file=sys.stderr,
            )
            return 1

    for kind, recipe in recipes.items():
        files = numerical_files(kind)
        if kind == changed or kind not in families:
            fields = tuple(field.name for field in dataclasses.fields(recipe))
            families[kind] = Family(short_hash(codec.encode(files)), fields, files)
        else:
            families[kind] = dataclasses.replace(families[kind], files=files)
        print(f"{kind}: {families[kind].id}, {len(files)} files")
    rows = (f"  {json.dumps(name)}: {json.dumps(curves)}" for name, curves in losses.items())
    publish(EXPECTED, "{\n" + ",\n".join(rows) + "\n}\n")
    codec.write(PACKAGE / MANIFEST, Manifest(families))
    return 0


if __name__ == "__main__":
    sys.exit(main())
