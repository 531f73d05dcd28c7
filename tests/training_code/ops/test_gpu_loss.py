"""The fused loss on a GPU's path, with a CPU's values."""

import pytest
import torch

from tests.support.modded import CPU, PretendGpu
from training_code.gpu_check import kernels
from training_code.ops.loss import FusedLoss, Head
from training_code.ops.softmax import SoftCap


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cap", [None, SoftCap(11.5, 15, 5), SoftCap(15, 15, algebraic=True)])
def test_it_matches_the_plain_form(cap, dtype):
    runtime = PretendGpu(device=CPU.device, dtype=dtype)
    deviations = kernels.check_loss(runtime, cap, tokens=70, vocab=37, targets_per_token=3)
    assert [str(deviation) for deviation in deviations if not deviation.passed] == []


@pytest.mark.parametrize("limit", [40, 100])
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_near_either_end_of_any_cap_keep_their_loss_and_gradient(limit, sign):
    cap, targets = SoftCap(limit, limit), torch.tensor([[7]])
    weight = (limit * torch.linspace(1.5, 2.5, 50_000)[:, None]).requires_grad_()
    hidden, token_weight = torch.tensor([[float(sign)]]), torch.tensor([[1e-6]])
    expected = -cap(hidden @ weight.T).log_softmax(-1).gather(1, targets)
    (expected_grad,) = torch.autograd.grad(expected, weight, token_weight)

    head = Head(weight, torch.float32, torch.zeros_like(weight))
    loss = FusedLoss(PretendGpu(device=CPU.device), cap)
    nll, _ = loss.with_gradients(hidden, head, targets, token_weight)
    torch.testing.assert_close(nll, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(head.grad, expected_grad, rtol=1e-3, atol=0)
