import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.modded import CPU, SMALL, randomize
from training_code.modded import head
from training_code.modded.embeddings import bigram_rows
from training_code.modded.head import CAP, Fp8Loss, look_ahead
from training_code.modded.model import ModdedGPT
from training_code.modded.parts import Table
from training_code.modded.windowed import Banded
from training_code.ops.loss import FusedLoss, Head
from training_code.optim.gradients import add_gradients
from training_code.verify.plain.modded import Dense

STARTING_VALUES = {
    "resid_scale": 1.1,
    "bigram_scale": 0.1,
    "qkv_scale": 0.5,
    "out_scale": 1.0,
    "backout_scale": 0.5,
    "skip_logit": -1.5,
}


def test_weights_start_as_published():
    torch.manual_seed(0)
    weights = ModdedGPT(SMALL.changed({"heads": 6, "head_dim": 16})).state_dict()
    assert torch.equal(weights.pop("embed.weight"), weights["head"])
    drawn = weights.pop("head")
    assert drawn.std() == pytest.approx(0.005, rel=0.03)
    assert drawn.abs().max() > 3 * 0.005  # normal, and not uniform
    for name, weight in weights.items():
        kind = name.rpartition(".")[2]
        if kind in ("qkv", "up"):
            bound = math.sqrt(3 / 96) * (0.5 if kind == "up" else 1)
            assert weight.max() == pytest.approx(bound, rel=0.01)
            assert weight.min() == pytest.approx(-bound, rel=0.01)
            assert weight.std() == pytest.approx(bound / math.sqrt(3), rel=0.02)
        else:
            assert (weight == STARTING_VALUES.get(kind, 0.0)).all(), name


def test_in_bfloat16_only_the_scalars_are_float32_and_they_promote_nothing():
    model = ModdedGPT(SMALL, torch.bfloat16)
    for name, weight in model.named_parameters():
        is_scalar = name.endswith(("scale", "logit"))
        assert weight.dtype == (torch.float32 if is_scalar else torch.bfloat16), name
    assert model.hidden(torch.arange(5)[None]).dtype == torch.bfloat16


@pytest.mark.parametrize("length", [1, 2, 45])
def test_a_prefix_has_the_same_logits_alone(length):
    model = ModdedGPT(SMALL)
    randomize(model)
    tokens = torch.randint(100, (2, 60), generator=torch.Generator().manual_seed(0))
    whole, prefix = (model.logits(model.hidden(part)) for part in (tokens, tokens[:1, :length]))
    torch.testing.assert_close(prefix, whole[:1, :length], atol=1e-4, rtol=0)


def test_logits_have_the_published_cap():
    model, hidden = ModdedGPT(SMALL), 500 * torch.randn(7, SMALL.width)
    published = 23 * torch.sigmoid((hidden @ model.head.T + 5) / 7.5)
    torch.testing.assert_close(model.logits(hidden), published)


@given(st.lists(st.integers(0, 65535), min_size=1, max_size=8), st.integers(2, 2**31 - 1))
def test_the_bigram_hash_wraps_like_signed_32_bit_integers(tokens, rows):
    words = [rows - 1, *tokens[1:]]
    hashes = ((36313 * words[t]) ^ (27191 * words[t - 1]) for t in range(1, len(words)))
    expected = [rows - 1, *(((h + 2**31) % 2**32 - 2**31) % (rows - 1) for h in hashes)]
    assert bigram_rows(torch.tensor([tokens]), rows).tolist() == [expected]


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([1, 2]), st.integers(0, 99))
def test_banded_attention_is_dense_attention(tokens, window, per_token, seed):
    torch.manual_seed(seed)
    starts = torch.rand(2, tokens) < 0.1
    starts[:, 0] = True
    *qkv, upstream = torch.randn(4, 2, per_token * tokens, 3, 8, requires_grad=True)

    def run(kernel):
        attend = kernel(starts, tokens, CPU.device)
        out = attend(*qkv, window=window, scale=0.12, per_token=per_token)
        return out, torch.autograd.grad(out, qkv, upstream)

    torch.testing.assert_close(run(Banded), run(Dense))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_table_adds_its_gradient_in_place_also_from_a_traced_backward_pass(compiled):
    table, rows, upstream = Table(5, 4), torch.tensor([[1, 3, 1]]), torch.randn(1, 3, 4)
    (expected,) = torch.autograd.grad(table(rows).sin(), table.weight, upstream)

    table.grad = torch.zeros(5, 4)
    run = torch.compile(
        lambda: table(rows).sin(), backend="aot_eager", fullgraph=True, disable=not compiled
    )
    for _ in range(2):
        add_gradients(run(), upstream, {table.weight: table.grad})
    torch.testing.assert_close(table.grad, 2 * expected)


def test_look_ahead_stops_at_the_end_of_each_micro_batch():
    targets, weights = look_ahead(torch.tensor([[5, 0, 7], [8, 9, 1]]), torch.tensor([1, 0.5]))
    assert weights.tolist() == [[1, 0.5], [1, 0.5], [1, 0]] * 2
    assert targets[weights > 0].tolist() == [5, 0, 0, 7, 7, 8, 9, 9, 1, 1]


@pytest.mark.parametrize("chunk_tokens", [16, 32])
def test_the_fp8_loss_multiplies_what_the_published_scales_round_to(chunk_tokens, monkeypatch):
    def rounded(x, scale, dtype):
        return (x.float() / scale).to(dtype).float() * scale

    monkeypatch.setattr(head, "_CHUNK_TOKENS", chunk_tokens)
    torch.manual_seed(0)
    x, weight = torch.randn(32, 16).bfloat16(), (0.2 * torch.randn(48, 16)).bfloat16()
    # From large to so small that e5m2 loses it, which shows the gradient's scale.
    weights = torch.logspace(-1, -9, 32)[:, None] * torch.tensor([1, 0.5, 0.2])
    targets = torch.randint(6, (32, 3))  # some coincide
    x8 = rounded(x, 100 / 448, torch.float8_e4m3fn)
    weight8 = rounded(weight, 1.6 / 448, torch.float8_e4m3fn)
    logits = (x8 @ weight8.T).bfloat16().float().requires_grad_()
    nll = -CAP(logits).log_softmax(-1).gather(1, targets)
    (d_logits,) = torch.autograd.grad(nll, logits, weights)
    grad8 = rounded(8 * d_logits, 0.75 / 448, torch.float8_e5m2) / 8

    loss = Fp8Loss(weight, grad := torch.zeros(48, 16), CPU)
    got_nll, d_x = [loss(x, targets, weights) for _ in range(2)][-1]
    torch.testing.assert_close(got_nll, nll)
    torch.testing.assert_close(d_x, (grad8 @ weight8).bfloat16(), atol=1e-14, rtol=0.016)
    torch.testing.assert_close(grad, 2 * grad8.T @ x8)


def test_the_fp8_loss_saturates_where_e4m3_would_give_nan():
    def nll(largest):
        weight = torch.zeros(16, 16).index_fill_(0, torch.tensor(0), largest)
        loss, ones = Fp8Loss(weight, torch.zeros(16, 16), CPU), torch.ones(16, 1)
        return loss(torch.ones(16, 16).bfloat16(), ones.long(), ones)[0]

    assert torch.equal(nll(9.0), nll(1.6))
    assert (nll(1.6) > nll(1.4)).all()


def test_the_fp8_loss_is_close_to_the_plain_one():
    torch.manual_seed(0)
    hidden, weight = torch.randn(64, 32).bfloat16(), (0.2 * torch.randn(128, 32)).bfloat16()
    targets, weights = look_ahead(torch.randint(128, (2, 32)), torch.tensor([1, 0.5, 0.2]) / 8)
    grads = torch.zeros(2, 128, 32)

    fast = Fp8Loss(weight, grads[0], CPU)(hidden, targets, weights)
    plain_head = Head(weight, torch.float32, grads[1])
    plain = FusedLoss(CPU, CAP).with_gradients(hidden, plain_head, targets, weights)
    pairs = *zip(fast, plain, strict=True), grads
    for (got, expected), bound in zip(pairs, (0.01, 0.08, 0.08), strict=True):
        assert 0 < (got.float() - expected).norm() / expected.norm() < bound
