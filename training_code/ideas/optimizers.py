"""The `torch.optim` optimizers of a recipe's code. Every rank steps them whole, and alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from training_code.errors import SpeedrunError
from training_code.families import State
from training_code.ideas import snapshots


class OwnOptimizers:
    def __init__(self, build: Callable[..., Any], parameters: Mapping[str, nn.Parameter]) -> None:
        self._build, self._parameters, self._seed = build, parameters, torch.initial_seed()
        self.rebuild()
        names = {parameter: name for name, parameter in parameters.items()}
        held = [parameter for group in self._groups() for parameter in group["params"]]
        if any(parameter not in names for parameter in held):
            raise SpeedrunError(
                "An optimizer holds a tensor that is none of the model's. Give it the values of "
                "`parameters` themselves, and not copies or views."
            )
        self.names = {names[parameter] for parameter in held}

    def rebuild(self) -> None:
        """As they were before any update. Code that sets the initial weights does so again."""
        storage = {parameter: parameter.data for parameter in self._parameters.values()}
        with self._seeded(-1):
            built = self._build(dict(self._parameters))
        for parameter, data in storage.items():  # which the recipe's own optimizers write to
            parameter.data = data.copy_(parameter.data)
        self._optimizers = list(built) if isinstance(built, list | tuple) else [built]
        for wrong in (each for each in self._optimizers if not isinstance(each, Optimizer)):
            raise SpeedrunError(
                f"optimizers() returned a {type(wrong).__name__}. "
                "Make it return a list of torch.optim.Optimizer."
            )
        self._peaks = [float(group.get("lr") or 0) for group in self._groups()]

    def step(self, step: int, lr_share: float) -> None:
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"] = torch.full_like(group["lr"], peak * lr_share)
            elif peak:
                group["lr"] = peak * lr_share
        with self._seeded(step):
            for optimizer in self._optimizers:
                optimizer.step()

    def state(self) -> State:
        return snapshots.take(self._optimizers, self._parameters)

    def load(self, state: State) -> None:
        snapshots.restore(self._optimizers, self._parameters, state)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """An update's own random state differs by rank, which would let the weights drift apart."""
        device = next(iter(self._parameters.values())).device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(hash((self._seed, step)))
            yield
