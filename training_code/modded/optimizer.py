"""The record's optimizer: which rule trains which parameter, when, and in what order."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.modded.model import ROLES, ModdedGPT
from training_code.optim.cautious_adam import CautiousAdam
from training_code.optim.normuon import NorMuon
from training_code.optim.sharding import Bank, JointReduce
from training_code.recipes.modded import ModdedRecipe


class AdamGroup(NamedTuple):
    parameters: str
    """A pattern for the ends of their names."""
    lr: float
    decay: float
    betas: tuple[float, float]
    table: bool = False
    """Large enough to be sharded."""


_VALUE_LAYERS = [index for index, role in enumerate(ROLES) if role and role.value_embedding]

# `lr` and `decay` are multipliers. Small banks come first, because their gradients arrive first.
# A token's embedding is seldom used, so it takes large steps and forgets its momentum soon.
ADAM_GROUPS = {
    "scales": AdamGroup(r"(?<!x0_)scale|skip_logit", 5, 0, (0.9, 0.99)),
    "x0_scales": AdamGroup("x0_scale", 5, 0, (0.65, 0.95)),
    "smear_gate": AdamGroup("smear.gate.weight", 0.01, 0, (0.9, 0.99)),
    "skip_gate": AdamGroup("skip_gate.weight", 0.05, 0, (0.9, 0.99)),
    "attention_gates": AdamGroup("(head|value)_gate.weight", 1, 1, (0.9, 0.99)),
    **{
        f"values_{layer}": AdamGroup(
            rf"\.{layer}.attention.value_table.weight", 75, 5, (0.75, 0.95), table=True
        )
        for layer in _VALUE_LAYERS
    },
    "bigram": AdamGroup("bigram.weight", 75, 5, (0.75, 0.95), table=True),
    "head": AdamGroup("head", 1, 150, (0.5, 0.95), table=True),
    "embed": AdamGroup("embed.weight", 1, 150, (0.5, 0.95), table=True),
}
MUON_GAINS = {"qkv": 1.0, "out": 1.0, "up": 2.0, "down": 4.0}
"""A tall matrix gets √(rows / columns), and `down` twice that."""


class ModdedOptimizer:
    """NorMuon moves the matrices on every step. Adam moves the rest on odd steps only.

    That halves the traffic of the embeddings, which are most weights, and doubles their batch.
    `embed` is tied to `head` at first, when rare tokens need all the gradient that they can get.
    """

    def __init__(
        self,
        model: ModdedGPT,
        recipe: ModdedRecipe,
        runtime: Runtime,
        in_float32: Collection[Tensor] = (),
    ) -> None:
        """The gradients of the tables `in_float32` are rounded only once, as they are reduced."""
        self._runtime, self._schedule = runtime, recipe.schedule

        def bank(group: AdamGroup) -> Bank:
            parameters = list(_matching(model, group.parameters).values())
            grad_dtype = torch.float32 if parameters[0] in set(in_float32) else None
            return Bank(parameters, runtime, sharded=group.table, grad_dtype=grad_dtype)

        self._adams = {
            name: CautiousAdam(
                bank(group),
                runtime,
                lr=recipe.adam_lr * group.lr,
                decay=recipe.weight_decay * group.decay,
                betas=(
                    group.betas[0] if recipe.adam_beta1 is None else recipe.adam_beta1,
                    group.betas[1] if recipe.adam_beta2 is None else recipe.adam_beta2,
                ),
                eps=recipe.adam_eps,
            )
            for name, group in ADAM_GROUPS.items()
        }
        width = recipe.width
        self._muons = {
            "attention": self._normuon(_matching(model, "qkv|out"), (width, width), recipe),
            "mlp": self._normuon(_matching(model, "up|down"), (4 * width, width), recipe),
        }
        self._all: dict[str, CautiousAdam | NorMuon] = self._muons | self._adams
        self.grads = {p: g for each in self._all.values() for p, g in each.bank.slots.items()}
        """Where the backward passes add each parameter's gradient."""

    def _normuon(
        self, parameters: Mapping[str, nn.Parameter], shape: tuple[int, int], recipe: ModdedRecipe
    ) -> NorMuon:
        gains = [
            MUON_GAINS[name.rpartition(".")[2]]
            for name, parameter in parameters.items()
            for _ in range(len(parameter) // shape[0])  # `qkv` is three matrices
        ]
        bank = Bank(list(parameters.values()), self._runtime, shape)
        return NorMuon(
            bank,
            self._runtime,
            lr=recipe.muon_lr,
            decay=recipe.muon_decay,
            iterations=recipe.muon_iterations,
            gains=torch.tensor(gains),
        )

    def start_sync(self, step: int, *metrics: Tensor) -> None:
        """Start all of the step's reductions at once. Each update then waits only for its own.

        After `step`, the `metrics` hold their sums over the ranks.
        """
        if step <= self._schedule.untie_step and self._reduces_adam(step):
            self._adams["head"].bank.absorb(self._adams["embed"].bank)
        self._small = self._reduce_small(metrics, self._reduces_adam(step))
        for optimizer in self._muons.values():
            optimizer.bank.start_reduce()
        for adam in self._synced_adams(step):
            adam.bank.start_reduce()

    def step(self, step: int) -> None:
        """Each bank's gather travels while the next is computed. The matrices take the longest."""
        lr_factor = self._schedule.lr_factor(step)
        self._small.finish()
        for adam in self._synced_adams(step):
            adam.bank.finish_reduce()
            if step % 2:
                adam.step(lr_factor, count=(step + 1) // 2)
                adam.bank.start_gather()
        for muon in self._muons.values():
            muon.bank.finish_reduce()
            muon.step(lr_factor, self._schedule.momentum(step))
            muon.bank.start_gather()
        for optimizer in self._all.values():
            optimizer.bank.finish_gather()

        embed, head = self._adams["embed"], self._adams["head"]
        if step % 2 and step <= self._schedule.untie_step:
            embed.bank.weights.copy_(head.bank.weights)
        if step == self._schedule.untie_step:
            for name, tensor in embed.state.items():
                tensor.copy_(head.state[name])

    def _reduce_small(self, metrics: Sequence[Tensor], with_adam: bool) -> JointReduce:
        small = [self._adams[name] for name, group in ADAM_GROUPS.items() if not group.table]
        grads = [adam.bank.grads for adam in small if with_adam]
        return JointReduce([*metrics, *grads], self._runtime)

    def _reduces_adam(self, step: int) -> bool:
        """GPUs leave an even step's gradient where it is, to travel with the next.

        A checkpoint in between then changes the order of a sum. CPUs, whose runs are repeatable to
        the bit, pay for a reduction on every step to stay so.
        """
        return step % 2 == 1 or not self._runtime.on_gpu

    def _synced_adams(self, step: int) -> list[CautiousAdam]:
        if not self._reduces_adam(step):
            return []
        tied = step <= self._schedule.untie_step
        return [adam for name, adam in self._adams.items() if not (tied and name == "embed")]

    def state(self) -> dict[str, Tensor]:
        """Whole, and the same on every rank. Collective."""
        self._reduce_pending()
        return {
            f"{group}.{name}": optimizer.bank.join(share)
            for group, optimizer in self._all.items()
            for name, share in optimizer.state.items()
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        for group, optimizer in self._all.items():
            optimizer.bank.grads.zero_()
            for name, share in optimizer.state.items():
                optimizer.bank.take_share(share, state[f"{group}.{name}"])

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Puts weights and state back afterwards. Each rank keeps only its share. Collective."""
        self._reduce_pending()
        optimizers = self._all.values()
        live = [t for each in optimizers for t in (each.bank.own_weights, *each.state.values())]
        before = [tensor.to("cpu", copy=True) for tensor in live]
        yield
        for tensor, old in zip(live, before, strict=True):
            tensor.copy_(old)
        for bank in (each.bank for each in optimizers):
            if bank.grads is not bank.own_grad:
                bank.grads.zero_()
            bank.start_gather()
            bank.finish_gather()

    def _reduce_pending(self) -> None:
        self._reduce_small((), with_adam=True).finish()
        for adam in self._adams.values():
            adam.bank.start_reduce()
            adam.bank.finish_reduce()

    def adopt_weights(self) -> None:
        for muon in self._muons.values():
            muon.adopt_weights()


def _matching(model: nn.Module, ending: str) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if re.search(f"({ending})$", name)}
