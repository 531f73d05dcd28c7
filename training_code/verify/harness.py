"""What all checks share: data, a run of the real loop, and comparisons."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from training_code import loop
from training_code.data.shards import write_shard
from training_code.data.spec import EOT, Dataset
from training_code.engine.runtime import Runtime
from training_code.recipes.base import Recipe
from training_code.runs import events, layout
from training_code.runs.jobs import TrainJob

RUN = layout.RunId("verify", "0" * 16)
_MEAN_DOCUMENT_TOKENS = 700  # about FineWeb's

T = TypeVar("T")
Case = Mapping[str, Any]
Losses = dict[str, list[float]]
"""Under `train` and `val`."""


@dataclass(frozen=True)
class Deviation:
    name: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2g}, and may be by {self.bound:.2g}"


def deviations(
    name: str, got: Any, expected: Any, *, absolute: float = 0.0, relative: float = 0.0
) -> Iterator[Deviation]:
    """One for each number in `expected`, which may be a list or a table of them."""
    if isinstance(expected, list):
        got, expected = dict(enumerate(got)), dict(enumerate(expected))
    if isinstance(expected, Mapping):
        for key, value in expected.items():
            yield from deviations(
                f"{name}[{key}]", got[key], value, absolute=absolute, relative=relative
            )
    else:
        yield Deviation(name, abs(float(got) - expected), absolute + relative * abs(expected))


def write_dataset(home: Path, val: npt.ArrayLike, train: Sequence[npt.ArrayLike]) -> Dataset:
    folder = home / layout.DATA / "synthetic"
    val_file, *train_files = (
        write_shard(folder / f"{number:06}.bin", tokens)
        for number, tokens in enumerate((val, *train))
    )
    return Dataset(
        name=folder.name,
        version="1",
        folder=folder.name,
        val=val_file,
        train=tuple(train_files),
        pass_tokens=sum(file.tokens for file in train_files),
    )


def synthetic_data(home: Path, recipe: Recipe) -> Dataset:
    """A few updates' worth of documents, whose tokens are as skewed as those of real text."""
    need, random = recipe.need(), np.random.default_rng(0)
    eot = min(EOT, need.vocab - 1)
    sizes = (need.val_tokens, 4 * need.update_tokens + 10 * _MEAN_DOCUMENT_TOKENS)
    val, train = (
        np.where(random.random(n) < 1 / _MEAN_DOCUMENT_TOKENS, eot, random.zipf(1.1, n) % eot)
        for n in sizes
    )
    return write_dataset(home, val, [train])


def synthetic_trainer(family: Callable[..., T], recipe: Recipe, home: Path, runtime: Runtime) -> T:
    """Any two of one recipe get the same tokens and the same seed."""
    data = synthetic_data(home, recipe)
    torch.manual_seed(0)
    return family(recipe, data, home / layout.DATA / data.folder, runtime)


def losses_of(recipe: Recipe, data: Dataset, home: Path, runtime: Runtime) -> Losses:
    """Train `RUN` with the real loop."""
    job = TrainJob(run=RUN, scale="smoke", data=data, hardware="", code_version="", recipe=recipe)
    loop.train(job, home, runtime)
    runtime.sum_over_ranks(torch.zeros((), device=runtime.device)).item()  # waits for rank 0
    stream = events.parse((home / RUN.path / layout.EVENTS).read_bytes())
    return {
        kind: [event.data[f"{kind}_loss"] for event in stream if event.kind == kind]
        for kind in events.MEASUREMENTS
    }
