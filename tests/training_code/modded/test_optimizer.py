"""What the parity case is too coarse to see."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.support.modded import CPU, SMALL
from training_code.modded.model import ModdedGPT
from training_code.modded.optimizer import ModdedOptimizer
from training_code.optim.normuon import NorMuon
from training_code.optim.sharding import Bank


def test_every_parameter_has_exactly_one_rule():
    model = ModdedGPT(SMALL)
    state = ModdedOptimizer(model, SMALL, CPU).state()
    updated = sum(t.numel() for name, t in state.items() if name.endswith((".mean", ".master")))
    assert updated == sum(parameter.numel() for parameter in model.parameters())
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        ("layers.0.attention.head_gate.weight", 1),
        ("layers.0.attention.value_gate.weight", 1),
        ("head", 150),
        ("skip_gate.weight", 0),
    ],
)
def test_adam_decays_only_what_its_step_shrinks(name, decay):
    recipe = SMALL.changed({"adam_lr": 0.5})  # large enough to lift the decay above rounding
    model = ModdedGPT(recipe)
    optimizer = ModdedOptimizer(model, recipe, CPU)
    parameter = model.get_parameter(name)
    weights = parameter.detach().view(-1)[:3].fill_(2)
    parameter.grad.view(-1)[:3] = torch.tensor([1.0, -1.0, 0.0])
    optimizer.start_sync(1)
    optimizer.step(1)
    shrunk, grown, untouched = (weights - 2).tolist()
    assert -shrunk - grown == pytest.approx(0.5**2 * 0.005 * decay * 2, abs=1e-6)
    assert grown > 0
    assert untouched == 0


def test_the_model_takes_the_top_bits_of_a_master_that_keeps_small_updates():
    torch.manual_seed(0)
    matrix = nn.Parameter(torch.randn(16, 16).bfloat16())
    start = matrix.detach().float()
    runtime = replace(CPU, dtype=torch.bfloat16)
    muon = NorMuon(
        Bank([matrix], runtime, (16, 16)),
        runtime,
        lr=1e-4,
        decay=1.2,
        iterations=5,
        gains=torch.ones(1),
    )
    master = muon.state["master"][0]
    assert torch.equal(master, start)

    grad = torch.randn(16, 16)
    for _ in range(20):
        matrix.grad.copy_(grad)
        muon.step(lr_factor=1, momentum=0.9)
    # Each step is far below bfloat16's resolution, and all twenty are there.
    assert (master - start).norm() == pytest.approx(20 * 1e-4 * 4, rel=0.2)
    assert torch.equal(matrix.view(torch.int16), (master.view(torch.int32) >> 16).short())
    assert not torch.equal(matrix, master.bfloat16())
