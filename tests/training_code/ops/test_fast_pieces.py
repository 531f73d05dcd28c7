"""Each fast piece against its plain form, by the checks that `make gpu-check` runs on a GPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_mask

from tests.support.ladder import CPU, toy
from training_code.engine.runtime import Runtime
from training_code.gpu_check import kernels
from training_code.ops.attention import block_mask
from training_code.ops.loss import FusedLoss, Head
from training_code.ops.softmax import SoftCap, choose_softmax

DTYPES = [torch.float32, torch.bfloat16]


def wrong(deviations):
    return [str(deviation) for deviation in deviations if not deviation.passed]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cap", [None, SoftCap(11.5, 15, 5), SoftCap(15, 15, algebraic=True)])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_fused_loss(compiled, cap, dtype, monkeypatch):
    monkeypatch.setattr("training_code.ops.loss._CPU_CHUNK_LOGITS", 0)
    monkeypatch.setattr("training_code.ops.loss._WORDS", 16)
    runtime = Runtime(device=CPU, dtype=dtype, compiled=compiled)
    # A short last chunk, a row that ends inside a vector, and targets that coincide.
    assert not wrong(kernels.check_loss(runtime, cap, tokens=600, vocab=37, targets_per_token=3))


@pytest.mark.parametrize("cap", [None, SoftCap(11.5, 15, 5), SoftCap(15, 15, algebraic=True)])
def test_the_cpp_softmax_value_by_value_over_several_blocks(cap):
    logits = torch.linspace(-120, 0, 2 * 1024 + 37) + torch.tensor([[-40.0], [0.0], [110.0]])
    exact = cap(logits.double()) if cap else logits.double()
    expected = exact.softmax(-1) * (cap.slope(exact) if cap else 1)

    top, total = choose_softmax(Runtime(device=CPU, compiled=True), cap)(logits)
    torch.testing.assert_close(top + total.log(), exact.logsumexp(-1, keepdim=True).float())
    floor = 1e-9 if cap else 1e-37  # near the cap's limit, 1 - sigmoid has few digits
    torch.testing.assert_close(logits / total, expected.float(), rtol=2e-5, atol=floor)


def test_the_profiler_sees_the_cpp_softmax():
    with torch.profiler.profile() as profile:
        choose_softmax(Runtime(device=CPU, compiled=True), None)(torch.zeros(2, 8))
    assert "speedrun::softmax_slopes" in [event.name for event in profile.events()]


@pytest.mark.parametrize("compiled", [False, True])
def test_huge_logits_do_not_overflow_and_a_nan_is_not_lost(compiled):
    weight = torch.tensor([[1.0], [0.0], [-1.0]])
    loss, head = FusedLoss(Runtime(device=CPU, compiled=compiled)), Head(weight, torch.float32)
    targets = torch.tensor([[0, 1, 2]])
    assert loss.nll(torch.tensor([[500.0]]), head, targets).tolist() == [[0, 500, 1000]]
    head.weight[2] = torch.nan
    assert loss.nll(torch.ones(1, 1), head, targets).isnan().all()


def test_a_row_without_weight_has_no_gradient():
    head = Head(torch.randn(5, 4), torch.float32, torch.zeros(5, 4))
    _, d_hidden = FusedLoss(Runtime(device=CPU)).with_gradients(
        torch.randn(1, 4), head, torch.tensor([[2]]), torch.zeros(1, 1)
    )
    assert not d_hidden.any() and not head.grad.any()


@pytest.mark.parametrize(("length", "window"), [(96, 12), (100, 7), (50, 49), (50, 80), (9, 1)])
def test_banded_attention(length, window):
    assert not wrong(kernels.check_attention(Runtime(device=CPU), length, window))


@pytest.mark.parametrize("window", [1, 127, 128, 129, 254, 255, 256, 257, 2000])
def test_flex_attentions_blocks_are_exactly_those_of_the_dense_mask(window):
    starts = torch.zeros(3, 768, dtype=torch.int32)
    starts[1, [128, 383, 385]] = starts[2, ::50] = 1
    documents = starts.cumsum(1)
    dense, mask = kernels.dense_mask(documents, window), block_mask(documents, window)
    blocks = dense.view(3, 1, 6, 128, 6, 128)
    full = BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(mask.to_dense().bool(), blocks.any(dim=(3, 5)))
    assert torch.equal(full.to_dense().bool(), blocks.all(dim=(3, 5)))
    assert torch.equal(mask.kv_num_blocks + mask.full_kv_num_blocks, mask.to_dense().sum(-1))
    assert torch.equal(create_mask(mask.mask_mod, 3, 1, 768, 768, CPU), dense)


@pytest.mark.parametrize("dtype", DTYPES)
def test_batched_muon(dtype):
    assert not wrong(kernels.check_muon(Runtime(device=CPU, dtype=dtype), width=48))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [1, 3, 6])
def test_a_whole_update(step, dtype, tmp_path):
    recipe = toy(step, vocab=128, micro_batch=4)
    assert not wrong(kernels.check_update(Runtime(device=CPU, dtype=dtype), recipe, tmp_path))
