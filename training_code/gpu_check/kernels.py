"""Each fast piece against its plain form. Errors are relative, in norm.

The ladder's pieces meet float32 references. The record's compiled pieces meet the same code
uncompiled, which the parity cases cover.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.ladder.trainer import LadderTrainer
from training_code.modded.trainer import ModdedTrainer
from training_code.ops import attention
from training_code.ops.loss import FusedLoss, Head
from training_code.ops.preflight import random_bfloat16
from training_code.ops.softmax import SoftCap
from training_code.optim import muon
from training_code.optim.cautious_adam import CautiousAdam
from training_code.optim.gradients import grad_of
from training_code.optim.normuon import NorMuon
from training_code.optim.sharding import Bank
from training_code.recipes.ladder import LadderRecipe
from training_code.recipes.ladder_steps import MUON
from training_code.recipes.modded import ModdedRecipe
from training_code.verify.harness import Deviation, synthetic_trainer
from training_code.verify.plain import ladder as plain
from training_code.verify.plain.modded import dense_mask

# Each a learning rate's factor and a momentum. They change, to catch a graph that has frozen them.
_STEPS = ((1.0, 0.85), (0.3, 0.95))


def check_loss(
    runtime: Runtime, cap: SoftCap | None, tokens: int, vocab: int, targets_per_token: int = 1
) -> Iterator[Deviation]:
    hidden, weight, weights = _normal(runtime, (tokens, 32), (vocab, 32), (tokens, 3))
    weights = weights[:, :targets_per_token].detach().abs()
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(vocab, weights.shape, generator=generator).to(runtime.device)

    logits = hidden @ weight.T
    nll = -(cap(logits) if cap else logits).log_softmax(-1).gather(1, targets)
    d_hidden, d_weight = torch.autograd.grad(nll, (hidden, weight), weights)

    loss, grad = FusedLoss(runtime, cap), torch.zeros_like(weight)
    head = Head(weight, runtime.dtype, grad)
    got_nll, got_d_hidden = loss.with_gradients(hidden, head, targets, weights)
    yield _compare("loss", got_nll, nll, runtime)
    yield _compare("validation loss", loss.nll(hidden, head, targets), nll, runtime)
    yield _compare("the hidden states' gradient", got_d_hidden, d_hidden, runtime)
    yield _compare("the head's gradient", grad, d_weight, runtime)


def check_attention(runtime: Runtime, length: int, window: int) -> Iterator[Deviation]:
    *qkv, upstream = _normal(runtime, *[(2, 2, length, 64)] * 4)
    positions = torch.arange(length, device=runtime.device)
    documents = torch.stack((positions // 700, (positions + 20) // 37)).int()

    q, k, v = qkv
    expected = F.scaled_dot_product_attention(q, k, v, dense_mask(documents, window))
    kernel = attention.choose_kernel(runtime, window, length, 64)
    mask = attention.window_mask(kernel, documents, window)
    q, k, v = (x.to(runtime.dtype) for x in qkv)
    got = runtime.compile(attention.attend)(q, k, v, mask).float()

    yield _compare(kernel, got, expected, runtime)
    grads = (torch.autograd.grad(out, qkv, upstream) for out in (got, expected))
    for name, ours, theirs in zip("qkv", *grads, strict=True):
        yield _compare(f"{kernel}'s gradient for {name}", ours, theirs, runtime)


def check_muon(runtime: Runtime, width: int) -> Iterator[Deviation]:
    script = plain.plain_form(MUON, replace(runtime, dtype=torch.float32, compiled=False))
    rule = muon.ladder_rule(MUON.muon_momentum, MUON.muon_iterations)
    for rows, columns in ((width, width), (4 * width, width), (width, 4 * width)):
        (batch,) = _normal(runtime, (3, rows, columns))
        # Real gradients have a few large singular values and many small ones.
        batch = batch.detach() * torch.logspace(0, -2, columns, device=runtime.device)
        expected = torch.stack([script.orthogonalize(matrix) for matrix in batch])
        got = muon.orthogonalize(batch, runtime.dtype, rule)
        yield _compare(f"Muon on {rows} x {columns}", got, expected, runtime, looser=3)


def check_update(runtime: Runtime, recipe: LadderRecipe, home: Path) -> Iterator[Deviation]:
    """All the pieces together: the gradient of each weight in the first update."""
    exact = replace(runtime, dtype=torch.float32, compiled=False)
    fast = synthetic_trainer(LadderTrainer, recipe, home / "fast", runtime)
    slow = synthetic_trainer(plain.PlainTrainer, recipe, home / "plain", exact)

    got, expected = (torch.as_tensor(t.update(0)["train_loss"]) for t in (fast, slow))
    yield _compare("loss", got, expected, runtime)
    for name, weight in slow.model.named_parameters():
        ours = grad_of(fast.model.get_parameter(name))
        yield _compare(f"the gradient of {name}", ours, grad_of(weight), runtime)


def check_normuon(runtime: Runtime, width: int) -> Iterator[Deviation]:
    def run(runtime: Runtime, rows: int) -> dict[str, Tensor]:
        start, *grads = _values(runtime, (2, rows, width))
        start /= rows**0.5  # as large as a step, so that both the step and the decay show
        bank = Bank([nn.Parameter(start.clone())], runtime, (rows, width))
        optimizer = NorMuon(
            bank, runtime, lr=0.2, decay=1.2, iterations=5, gains=torch.tensor((1.0, 4.0))
        )
        for grad, (lr_factor, momentum) in zip(grads, _STEPS, strict=True):
            bank.grads.add_(grad)
            optimizer.step(lr_factor, momentum)
        moved = {"weights": bank.weights.float(), "master": optimizer.state["master"]}
        return optimizer.state | {name: tensor - start for name, tensor in moved.items()}

    for rows in (width, 4 * width):
        yield from _both_ways(partial(run, rows=rows), runtime, looser=3)


def check_adam(runtime: Runtime) -> Iterator[Deviation]:
    def run(runtime: Runtime) -> dict[str, Tensor]:
        start, *grads = _values(runtime, (2**16 + 3,))
        bank = Bank([nn.Parameter(start.clone())], runtime)
        optimizer = CautiousAdam(bank, runtime, lr=0.5, decay=0.75, betas=(0.5, 0.95), eps=1e-10)
        for count, (grad, (lr_factor, _)) in enumerate(zip(grads, _STEPS, strict=True), 1):
            bank.grads.add_(grad)
            optimizer.step(lr_factor, count)
        moments = {name: optimizer.state[name] for name in ("mean", "power")}
        return moments | {"weights": bank.weights.float() - start}

    return _both_ways(run, runtime)


def check_gradients(runtime: Runtime, recipe: ModdedRecipe, home: Path) -> Iterator[Deviation]:
    def run(runtime: Runtime) -> dict[str, Tensor]:
        trainer = synthetic_trainer(ModdedTrainer, recipe, home, runtime)
        for weight in trainer.model.state_dict().values():  # so that no branch hides behind a zero
            weight.add_(torch.randn_like(weight), alpha=0.3 / recipe.width**0.5)
        losses = trainer.backward(0)
        grads = trainer.gradients()
        # A scalar's or a gate's gradient is a sum that may nearly cancel, so these count as one.
        small = [grads.pop(name) for name in list(grads) if "gate" in name or not grads[name].ndim]
        grads["the scalars and gates"] = torch.cat([grad.float().flatten() for grad in small])
        return {"losses": losses} | {f"the gradient of {name}": g for name, g in grads.items()}

    return _both_ways(run, runtime, looser=3)


def _values(runtime: Runtime, shape: tuple[int, ...]) -> list[Tensor]:
    """The first weights, and a gradient for each step."""
    return [x.detach().to(runtime.dtype) for x in _normal(runtime, *[shape] * (1 + len(_STEPS)))]


def _both_ways(
    run: Callable[[Runtime], dict[str, Tensor]], runtime: Runtime, looser: float = 1
) -> Iterator[Deviation]:
    got, expected = run(runtime), run(replace(runtime, compiled=False))
    for name, tensor in expected.items():
        yield _compare(name, got[name], tensor, runtime, looser)


def _normal(runtime: Runtime, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Values that bfloat16 holds exactly, so that both forms start from the same ones."""
    return [x.float().requires_grad_() for x in random_bfloat16(runtime.device, *shapes)]


def _compare(
    name: str, got: Tensor, expected: Tensor, runtime: Runtime, looser: float = 1
) -> Deviation:
    error = (got.detach().double() - expected.detach()).norm() / expected.detach().norm()
    return Deviation(
        name, float(error), looser * (2e-5 if runtime.dtype == torch.float32 else 3e-2)
    )
