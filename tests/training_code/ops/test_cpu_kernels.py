"""Each C++ kernel against its plain form: values and gradients, at awkward sizes."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.modded import CPU, randomize, small_trainer
from training_code.modded import parts
from training_code.modded.rotary import Rotation
from training_code.ops import layers
from training_code.ops.attention import attend, attend_rotated, band_mask, first_keys
from training_code.ops.cpu import library
from training_code.verify.plain.modded import dense_mask

DTYPES = [torch.float32, torch.bfloat16]


def agree(function, *inputs, plain=None):
    """The plain form runs in float32, so a bfloat16 result may be off by its own rounding."""

    def run(function, tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [torch.randn(out.shape).bfloat16().to(out.dtype) for out in outputs]
        return *outputs, *torch.autograd.grad(outputs, leaves, upstream)

    with library.in_use(True):
        got = run(function, inputs)
    assert "Backward0" not in got[0].grad_fn.name().replace("ViewBackward0", ""), "no kernel ran"
    expected = run(plain or function, [t.float() for t in inputs])
    for ours, theirs in zip(got, expected, strict=True):
        rtol = 1e-5 if ours.dtype == torch.float32 else 2**-7
        torch.testing.assert_close(ours.float(), theirs, rtol=rtol, atol=2e-5)


def strided(*shape, dtype=torch.float32):
    """A slice of a wider tensor, as queries are of `qkv`."""
    torch.manual_seed(sum(shape))
    return torch.randn(*shape[:-1], 2 * shape[-1] + 1).to(dtype)[..., 1 : 1 + shape[-1]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [2, 38, 128])
def test_the_layers_functions(width, dtype):
    x = strided(3, 70, 2, width, dtype=dtype)
    angles = torch.randn(70, 1, width // 2)
    agree(lambda x: layers.rms_norm(x, 0.01), x)
    agree(lambda x: layers.rotate(x, torch.stack((angles.cos(), angles.sin()))), x)
    agree(lambda x: layers.relu2(x * 1), x)
    agree(lambda x, y: layers.add_and_norm(x, y, 0.3, 0.01, torch.float32), x.float() * 2, x.sin())
    with library.in_use(True):
        torch.testing.assert_close(layers.row_norms(x), x.float().norm(dim=-1, keepdim=True))


@pytest.mark.parametrize("seed", range(24))
def test_attention_in_any_window_and_documents(seed):
    draw = random.Random(seed)
    length, size = draw.choice([1, 7, 32, 33, 100, 161]), draw.choice([2, 8, 24, 48, 64, 80])
    window, dtype = draw.choice([1, 5, 31, 32, 500]), draw.choice(DTYPES)
    qkv = strided(2, length, 3, 3, size, dtype=dtype).permute(2, 0, 3, 1, 4)
    documents = (torch.rand(2, length) < draw.choice([0, 0.03, 0.5])).cumsum(1)
    agree(
        lambda *qkv: attend(*qkv, first_keys(documents, window), 0.2),
        *qkv,
        plain=lambda *qkv: F.scaled_dot_product_attention(
            *qkv, dense_mask(documents, window), scale=0.2
        ),
    )


@pytest.mark.parametrize("window", [None, 9])
def test_attention_with_rope(window):
    angles, documents = torch.randn(45, 1, 12), (torch.arange(45) // 20).expand(2, -1).contiguous()
    rope = torch.stack((angles.cos(), angles.sin()))
    ours, plain = (window and mask(documents, window) for mask in (first_keys, band_mask))
    agree(
        lambda qkv: attend_rotated(qkv * 1, rope, ours),
        strided(2, 45, 3, 2, 24),
        plain=lambda qkv: attend_rotated(qkv, rope, plain),
    )


def test_attention_without_a_mask_is_causal():
    agree(lambda *qkv: attend(*qkv, None), *strided(3, 2, 2, 45, 16))


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_a_float32_weight_meets_bfloat16_as_its_rounded_copy_would(shape):
    def run(kernels):
        x, weight = (t.requires_grad_() for t in (strided(2, 5, shape[0]), strided(*shape)))
        with library.in_use(kernels):
            out = layers.matmul(x.bfloat16(), weight)
        return out, *torch.autograd.grad(out.float().sin().sum(), (x, weight))

    torch.testing.assert_close(run(True), run(False), rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [8, 20, 64])
def test_the_records_functions(size, dtype):
    x, scales = strided(3, 7, 4, size, dtype=dtype), torch.tensor([1.1, -0.3, 0.0])
    agree(lambda s, *x: parts.weighted_sum(*zip(s / 8, x, strict=True)), scales, x, x.sin(), x * x)
    for per_token in (1, 2):
        agree(Rotation.of(torch.rand(size // 4), 7, per_token, torch.float32).after_norm, x)

    def gated(values, x, weight):
        gate = parts.Gate(4)
        del gate.weight
        gate.weight = weight
        return gate.heads(values, x, gain=2)

    agree(gated, x / 8, strided(3, 7, 4 * size, dtype=dtype), torch.randn(4, 12))


def test_the_records_optimizers_given_the_same_gradients(tmp_path):
    def run(compiled):
        trainer = small_trainer(tmp_path, replace(CPU, compiled=compiled))
        randomize(trainer.model)
        for step in range(4):
            for grad in trainer.gradients().values():
                grad.normal_()
            trainer.optimizer.start_sync(step)
            trainer.optimizer.step(step)
        return trainer.state().tensors

    torch.testing.assert_close(run(True), run(False))


def test_a_lookup_adds_into_the_rows_that_it_used():
    table, tokens = torch.randn(5, 19, requires_grad=True), torch.tensor([[4, 0, 4], [2, 4, 0]])
    table.grad, upstream = torch.ones(5, 19), torch.randn(2, 2, 19)
    (expected,) = torch.autograd.grad(table[tokens[:, 1:]], table, upstream)
    with library.in_use(True):
        layers.lookup(table, tokens[:, 1:]).backward(upstream)
    torch.testing.assert_close(table.grad, 1 + expected)


def test_bfloat16_is_rounded_as_torch_rounds_it():
    ties = (torch.arange(0x3F80, 0x3FA0, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    x = torch.cat((ties, -ties, torch.randn(99), nan, torch.tensor([torch.inf, 3.4e38])))[None]
    table = torch.zeros_like(x, dtype=torch.bfloat16)
    library.call("add_rows", table, torch.tensor([0]), x)
    torch.testing.assert_close(table, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_results_do_not_depend_on_the_number_of_threads():
    def run(threads):
        torch.set_num_threads(threads)
        qkv = strided(3, 4, 3, 200, 32).requires_grad_()
        with library.in_use(True):
            out = layers.rms_norm(attend(*qkv, None), 0.01)
        return torch.autograd.grad(out.sin().sum(), qkv)[0]

    before = torch.get_num_threads()
    try:
        assert torch.equal(run(1), run(3))
    finally:
        torch.set_num_threads(before)


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.setattr(library, "_SOURCES", ())  # an empty one builds at once
    library.load.__wrapped__()
    (built,) = (tmp_path / "a cache" / "speedrun").iterdir()
    whole = built.read_bytes()
    built.unlink()  # writing into it would damage the copy that is loaded
    built.write_bytes(whole[:1000])
    library.load.__wrapped__()
    assert built.read_bytes() == whole
