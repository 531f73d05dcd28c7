"""What the loop asks of a recipe family. Each is the package that its recipe's `kind` names."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime
from training_code.recipes.base import Recipe
from training_code.runs import layout


@dataclass(frozen=True)
class State:
    """All that training needs in order to continue, in a form that suits any number of ranks."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    """JSON values, such as the loader's position."""

    def on_host(self) -> "State":
        """A copy, whose tensors share no memory with the originals or with each other."""
        copies = {k: t.detach().to("cpu", copy=True).contiguous() for k, t in self.tensors.items()}
        return State(copies, copy.deepcopy(self.values))


class Trainer(ABC):
    """A family's model, optimizers, schedules and loader. Every rank makes the same calls.

    It is built as `Family(recipe, dataset, data_dir, runtime)` just after torch is seeded. All
    ranks start from the same weights, which do not depend on how many ranks there are.
    """

    model: nn.Module
    """Never a compiled wrapper: its `state_dict` is what `model.safetensors` holds."""
    choices: Mapping[str, str]
    """The kernels in use, for the result."""
    compiles_on_cpu = False

    @abstractmethod
    def update(self, step: int) -> Mapping[str, Tensor | float]:
        """Run update `step`, counted from 0, in the profiler's regions, `trace_format.REGIONS`.

        Returns `train_loss`, the mean over all ranks, and the family's other metrics. Tensors
        stay on the device, so that the host never waits, and are not written to afterwards.
        """

    @abstractmethod
    def validate(self, step: int) -> Mapping[str, float]:
        """`val_loss` and any other metrics after `step` updates, equal on all ranks."""

    @abstractmethod
    def state(self) -> State:
        """Weights, optimizers and loader. Unless the tensors are the live ones, override `load`."""

    @abstractmethod
    def epochs(self, step: int) -> float:
        """Passes over the training data after `step` updates."""

    def load(self, state: State) -> None:
        """Continue exactly from `state`, copying into the tensors that exist."""
        for name, tensor in self.state().tensors.items():
            tensor.copy_(state.tensors[name])

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take the model's weights alone, and bring any master copies in line."""
        self.model.load_state_dict(weights)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Whatever is trained inside is undone afterwards. Collective."""
        before = self.state().on_host()
        yield
        self.load(before)

    def warm_up(self) -> None:
        """Compile every graph, off the clock. The loop restores the state afterwards."""
        self.update(0)

    def traced_steps(self, count: int) -> Sequence[int]:
        """Consecutive updates that are typical of the run, for the profiler."""
        return range(count)

    def report(self) -> Sequence[str]:
        """Lines for the log at the end of training. Rank 0's are kept."""
        return ()


def build_trainer(recipe: Recipe, data: Dataset, home: Path, runtime: Runtime) -> Trainer:
    # Imported on demand: one family's libraries need not be installed to train another.
    family = importlib.import_module(f"training_code.{recipe.kind}.trainer")
    trainer: Trainer = family.TRAINER(recipe, data, home / layout.DATA / data.folder, runtime)
    return trainer
