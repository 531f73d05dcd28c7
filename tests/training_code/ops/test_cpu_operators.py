"""However a user's layer calls torch's attention and matmuls, it gets torch's result."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from training_code.ideas.running import run_module
from training_code.ops.cpu import library, operators


@pytest.fixture
def called(monkeypatch):
    """The names of our kernels that ran."""
    operators.replace_attention(), operators.replace_matmuls()
    names, call = set(), library.call
    monkeypatch.setattr(library, "call", lambda name, *rest: names.add(name) or call(name, *rest))
    return names


def causal(x):
    return sdpa(x, x, x, is_causal=True)


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return causal(x.bfloat16())


OURS = {
    "plain": causal,
    "scaled": lambda x: sdpa(x, x, x, is_causal=True, scale=0.12),
    "transposed": lambda x: causal(x.transpose(1, 2)),
    "expanded": lambda x: causal(x[:, :1].expand(2, 2, -1, -1)),
    "without autocast": without_autocast,
    "checkpointed": lambda x: checkpoint(causal, x, use_reentrant=False),
    "mapped": lambda x: torch.vmap(causal)(x[None])[0],
    "compiled": lambda x: torch.compile(causal, backend="aot_eager", fullgraph=True)(x),
}
TORCHS = {
    "by keyword": lambda x: sdpa(query=x, key=x, value=x),
    "masked": lambda x: sdpa(x, x, x, torch.ones(9, 9, dtype=torch.bool).tril().triu(-3)),
    "grouped": lambda x: sdpa(x, x[:, :1], x[:, :1], is_causal=True, enable_gqa=True),
    "fewer keys": lambda x: sdpa(x, x[:, :, :5], x[:, :, :5], is_causal=True),
    "empty": lambda x: causal(x[:0]),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OURS | TORCHS)
def test_attentions_result_and_gradient_are_torchs(name, dtype, called):
    torch.manual_seed(0)
    layer, x = (OURS | TORCHS)[name], torch.randn(1, 2, 9, 16).to(dtype).requires_grad_()
    with library.in_use(True):
        ours = run_module(layer, x)
        (our_slope,) = torch.autograd.grad(ours.sum(), x)
    theirs = layer(x)
    (their_slope,) = torch.autograd.grad(theirs.sum(), x)

    assert called == ({"attention", "attention_backward"} if name in OURS else set())
    error = 4 * torch.finfo(theirs.dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=error, atol=max(error, 1e-5))
    torch.testing.assert_close(our_slope, their_slope, rtol=error, atol=max(error, 1e-5))


def test_a_second_derivative_of_attention_is_an_error_and_not_zero(called):
    x = torch.randn(1, 1, 8, 16, requires_grad=True)
    with library.in_use(True):
        (slope,) = torch.autograd.grad(causal(x).square().sum(), x, create_graph=True)
    assert "attention_backward" in called
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        (slope + x).sum().backward()


def second_derivative(x, weight):
    return torch.autograd.grad((x @ weight).sin().sum(), x, create_graph=True)[0]


MATMULS = {
    "plain": torch.matmul,
    "biased": lambda x, weight: F.linear(x, weight.T, weight[0]),
    "expanded": lambda x, weight: x[:1].expand(5, -1) @ weight,
    "second derivative": second_derivative,
    "scaled": lambda x, weight: torch.addmm(weight[0], x, weight, beta=0.5, alpha=2) + x @ weight,
    "odd": lambda x, weight: x[:, :7] @ weight[:7] + (x @ weight[:, :5]).mean(),
    "empty": lambda x, weight: x[:, :0] @ weight[:0] + (x[:0] @ weight).sum() + x @ weight,
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 16, 16), (8, 48, 80), (403, 144, 16), (801, 32, 272)])
@pytest.mark.parametrize("name", MATMULS)
def test_a_matmuls_result_and_gradients_are_torchs(name, shape, transposed, called):
    torch.manual_seed(0)
    rows, depth, columns = shape
    weight = torch.randn(columns, depth).T if transposed else torch.randn(depth, columns)
    operands = torch.randn(rows, 2 * depth + 1)[:, 1 : 1 + depth] / 8, weight / 8

    def run(kernels):
        leaves = [operand.detach().requires_grad_() for operand in operands]
        torch.manual_seed(1)
        with library.in_use(kernels):
            out = MATMULS[name](*leaves)
            return out, *torch.autograd.grad(out, leaves, torch.randn(out.shape))

    torch.testing.assert_close(run(True), run(False), rtol=1e-5, atol=2e-5)
    assert called == {"matmul"}


def test_a_matmul_writes_and_adds_into_a_given_tensor(called):
    torch.manual_seed(0)
    x, weight = torch.randn(40, 48) / 8, torch.randn(48, 32)
    added, written = torch.ones(40, 32), torch.ones(40, 64)[:, :32]
    others = torch.empty(0), torch.empty(32, 40).T
    with library.in_use(True):
        torch.addmm(added, x, weight, out=added)
        for out in (written, *others):
            torch.mm(x, weight, out=out)
    assert called == {"matmul"}
    torch.testing.assert_close([added - 1, written, *others], 4 * [x @ weight])


def test_a_mistake_gets_torchs_error(called):
    with library.in_use(True):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(torch.ones(2, 16), torch.ones(32, 16))
        with pytest.raises(RuntimeError, match="dtype"):
            torch.mm(torch.ones(2, 16), torch.ones(16, 16).double())
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.mm(torch.ones(2, 16), torch.ones(16, 16), out=torch.ones(16).expand(2, -1))
    assert not called
