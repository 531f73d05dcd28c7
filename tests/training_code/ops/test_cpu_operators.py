"""However a user's layer calls torch's attention, it gets torch's result."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from training_code.ideas.hooks import run_module
from training_code.ops.cpu import library


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return causal(x.bfloat16())


LAYERS = {
    "plain": causal,
    "by keyword": lambda x: F.scaled_dot_product_attention(query=x, key=x, value=x),
    "without autocast": without_autocast,
    "checkpointed": lambda x: checkpoint(causal, x, use_reentrant=False),
    "mapped": lambda x: torch.vmap(causal)(x[None])[0],
    "compiled": lambda x: torch.compile(causal, backend="eager", fullgraph=True)(x),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_its_result_and_gradient_are_torchs(name, dtype):
    torch.manual_seed(0)
    layer, x = LAYERS[name], torch.randn(1, 2, 9, 16).to(dtype).requires_grad_()
    with library.in_use(True):
        ours = run_module(layer, x)
        (our_slope,) = torch.autograd.grad(ours.sum(), x)
    theirs = layer(x)
    (their_slope,) = torch.autograd.grad(theirs.sum(), x)

    error = 4 * torch.finfo(theirs.dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=error, atol=max(error, 1e-5))
    torch.testing.assert_close(our_slope, their_slope, rtol=error, atol=max(error, 1e-5))
