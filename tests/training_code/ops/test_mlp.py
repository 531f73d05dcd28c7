"""The Triton kernel without a GPU: run by Triton's interpreter, and built for an H100."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.meta_gpu import meta_gpu
from tests.support.modded import CPU, SMALL, PretendGpu
from training_code.gpu_check import speed
from training_code.ops import preflight
from training_code.ops.mlp import choose_mlp, fused_mlp, plain_mlp

GPU = PretendGpu(device=CPU.device, dtype=torch.bfloat16, compiled=True)
H100_SHARED_BYTES, STATIC_SHARED_BYTES = 227 << 10, 1 << 10


@pytest.fixture
def kernel(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from training_code.ops import relu2_matmul as module

    monkeypatch.setattr(module, "_kernel", interpreter.InterpretedFunction(module._kernel.fn))
    monkeypatch.setattr(module, "_multiprocessors", lambda device: 3)
    return module


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(preflight, "capability", lambda device: preflight.HOPPER)


@pytest.mark.parametrize(
    ("tokens", "width", "neurons"),
    [(1, 8, 32), (128, 64, 256), (150, 136, 544)],  # the last overhangs a tile on every side
)
def test_it_gives_the_plain_values_and_gradients(kernel, tokens, width, neurons):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 2, tokens, width)
    operands = [
        t.clone().requires_grad_() for t in (x, *torch.randn(2, neurons, width) / width**0.5)
    ]

    def run(mlp):
        out = mlp(*operands)
        return out, torch.autograd.grad(out, operands, upstream)

    torch.testing.assert_close(run(fused_mlp), run(plain_mlp), rtol=1e-4, atol=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("width", [768, pytest.param(48, marks=pytest.mark.exhaustive)])
def test_one_build_fits_an_h100_for_any_number_of_tokens(width, backward, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from training_code.ops import relu2_matmul as module

    def build(*args, **options):
        builds.append(jitted.warmup(*args, grid=(1,), **options))

    builds, jitted, driver = [], module._kernel, mock.Mock()
    driver.get_current_target.return_value = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(module, "_kernel", mock.MagicMock(__getitem__=lambda _, grid: build))
    monkeypatch.setattr(module, "_multiprocessors", lambda device: 132)
    for tokens in (1, 2000, 2100):
        shapes = (tokens, width), (4 * width, width), (tokens, 4 * width)
        x, weight, squares = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
        module.relu2_matmul(x, weight, squares if backward else None)

    (built,) = set(builds)
    assert ".target sm_90a" in built.asm["ptx"] and "wgmma" in built.asm["ptx"]
    assert built.metadata.shared + STATIC_SHARED_BYTES <= H100_SHARED_BYTES
    assert built.metadata.global_scratch_size == 0, "it would need `triton.set_allocator`"


def test_a_nan_is_not_lost(kernel):
    x, up = torch.ones(2, 8), torch.ones(32, 8)
    x[0, 0] = torch.nan
    assert fused_mlp(x, up, up).isnan().all(dim=1).tolist() == [True, False]


@pytest.mark.parametrize(("slope", "right"), [(2, True), (2.1, False)])
def test_a_wrong_kernel_gives_way_and_says_why(kernel, hopper, monkeypatch, slope, right):
    def matmul(x, weight, squares):  # the interpreter has no bfloat16
        p = x.float() @ weight.float().T
        return (p.relu() ** 2 if squares is None else slope * squares.float().sqrt() * p).bfloat16()

    monkeypatch.setattr(kernel, "relu2_matmul", matmul)
    fused, choice = choose_mlp(GPU, 8)
    assert fused == right
    assert ("Triton kernel failed: it differs" in choice["MLP"]) != right


def test_a_kernel_that_cannot_run_gives_way_and_says_why(hopper):
    fused, choice = choose_mlp(GPU, 8)
    assert not fused
    assert choice["MLP"].startswith("plain (the Triton kernel failed: ")


def test_the_gpu_check_can_time_it(monkeypatch):
    monkeypatch.setattr(speed, "_MLP_PASSES", 1)
    with meta_gpu(1) as gpu:
        assert speed.mlp_gain(SMALL, gpu.runtime) > 0
    assert ["relu2_matmul" in graph.print_readable(False) for graph in gpu.graphs] == [False, True]


def test_only_a_compiling_hopper_in_bfloat16_tries_it():
    with meta_gpu(1) as gpu:
        hopper = gpu.runtime
    assert choose_mlp(hopper, 768) == (True, {"MLP": "fused in Triton"})
    others = GPU, replace(hopper, compiled=False), replace(hopper, dtype=torch.float32)
    for runtime, width in (*((other, 768) for other in others), (hopper, 36)):
        assert choose_mlp(runtime, width) == (False, {})
