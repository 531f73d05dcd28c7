"""The preflight, with a flash kernel that follows FlashAttention's documentation on a CPU."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch.nn import attention as torch_attention

from tests.support.modded import CPU, SMALL, PretendGpu, small_trainer
from training_code.modded import windowed
from training_code.modded.preflight import check_fp8, choose_attention, choose_head
from training_code.modded.trainer import ModdedTrainer
from training_code.modded.windowed import Banded, Flash
from training_code.ops import preflight
from training_code.ops.emulation import EmulatedBfloat16
from training_code.recipes.records import MODDED
from training_code.verify.plain.modded import PlainModdedTrainer

A100, L40S, H100, B200 = (8, 0), (8, 9), (9, 0), (10, 0)


GPU = PretendGpu(device=CPU.device, dtype=torch.bfloat16)


def documented_varlen(q, k, v, offsets, key_offsets, longest, key_longest, *, scale, window_size):
    assert offsets.dtype == torch.int32 and torch.equal(offsets, key_offsets)
    assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest == key_longest
    left, right = window_size
    mixed = []
    for start, stop in pairwise(offsets.tolist()):
        queries, keys, values = (x[start:stop].float().transpose(0, 1) for x in (q, k, v))
        seen = torch.ones(stop - start, stop - start).tril(right).triu(-left)
        mixed.append((scale * queries @ keys.mT + seen.log()).softmax(-1) @ values)
    return torch.cat(mixed, dim=1).transpose(0, 1).contiguous().to(q.dtype)


def one_slot_short(*args, scale, window_size):
    return documented_varlen(*args, scale=scale, window_size=(window_size[0] - 1, 0))


def without_scales(matmul, left, right, *scales, **options):
    return matmul(left, right, *map(torch.ones_like, scales), **options)


@pytest.fixture
def gpu(monkeypatch):
    def install(capability, own=documented_varlen, fa3=None):
        active = []

        def activate(name):
            if fa3 is None:
                raise ModuleNotFoundError("No module named 'flash_attn_interface'")
            active.append(name)

        monkeypatch.setattr(preflight, "capability", lambda device: capability)
        monkeypatch.setattr(
            windowed, "varlen_attn", lambda *a, **k: (fa3 if active else own)(*a, **k)
        )
        monkeypatch.setattr(torch_attention, "activate_flash_attention_impl", activate)
        monkeypatch.setattr(torch_attention, "current_flash_attention_impl", lambda: any(active))
        monkeypatch.setattr(torch_attention, "restore_flash_attention_impl", active.clear)

    return install


@pytest.mark.parametrize(
    ("capability", "attention", "head"),
    [
        (A100, "PyTorch's flash attention", "bfloat16"),
        (L40S, "PyTorch's flash attention", "FP8"),
        (H100, "FlashAttention 3", "FP8"),
        (B200, "PyTorch's flash attention", "FP8"),
    ],
)
def test_each_gpu_gets_what_it_can_run(gpu, capability, attention, head):
    gpu(capability, fa3=documented_varlen)
    assert choose_attention(SMALL, GPU) == (Flash, attention)
    assert choose_head(SMALL, GPU) == (head == "FP8", head)


@pytest.mark.parametrize(("fa3", "why"), [(None, "No module named"), (one_slot_short, "differs")])
def test_a_missing_or_wrong_flash_attention_3_gives_way_and_says_why(gpu, fa3, why):
    gpu(H100, fa3=fa3)
    kernel, name = choose_attention(SMALL, GPU)
    assert kernel is Flash
    assert name.startswith("PyTorch's flash attention (FlashAttention 3 failed")
    assert why in name


def test_without_any_flash_kernel_attention_is_banded(monkeypatch):
    monkeypatch.setattr(preflight, "capability", lambda device: A100)
    kernel, name = choose_attention(SMALL, GPU)  # torch's own has no CPU form
    assert kernel is Banded
    assert "flash attention failed" in name


def test_a_wrong_fp8_matmul_gives_way_and_says_why(gpu, monkeypatch):
    gpu(H100)
    monkeypatch.setattr(torch, "_scaled_mm", partial(without_scales, torch._scaled_mm))
    fp8, name = choose_head(SMALL, GPU)
    assert not fp8
    assert name.startswith("bfloat16 (FP8 failed: it differs")


def test_the_recipe_can_turn_the_fast_kernels_off(gpu):
    gpu(H100)
    assert choose_head(SMALL.changed({"fp8": False}), GPU) == (False, "bfloat16")
    exact = replace(GPU, dtype=torch.float32)
    assert choose_head(SMALL, exact) == (False, "float32")
    assert choose_attention(SMALL, exact) == (Banded, "banded SDPA")


def test_a_gpus_whole_path_learns_as_the_plain_one_does(gpu, tmp_path):
    gpu(H100, fa3=documented_varlen)
    fast, plain = (
        small_trainer(tmp_path, runtime, family, adam_lr=0.05)
        for runtime, family in ((GPU, ModdedTrainer), (CPU, PlainModdedTrainer))
    )
    assert (fast.choices["attention"], fast.choices["head"]) == ("FlashAttention 3", "FP8")
    with EmulatedBfloat16():
        got, expected = (
            [*(t.update(step)["train_loss"].item() for step in range(5)), t.validate(5)["val_loss"]]
            for t in (fast, plain)
        )
    assert expected[4] < expected[0] - 0.04  # so that a stale FP8 weight would show
    assert got == pytest.approx(expected, abs=0.02)


def test_flash_keeps_micro_batches_apart(gpu):
    gpu(A100)
    starts = torch.tensor([[1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 0, 1]], dtype=torch.bool)
    qkv = torch.randn(3, 2, 12, 1, 8)
    flash, banded = (
        kernel(starts, 5, CPU.device)(*qkv, window=7, scale=0.1, per_token=2)
        for kernel in (Flash, Banded)
    )
    torch.testing.assert_close(flash, banded)


@pytest.mark.parametrize("per_token", [1, 2])
def test_flash_attention_3_is_given_no_reason_to_split_the_keys(per_token):
    starts, heads = (torch.arange(16_384) % 2048 == 0)[None], 6 // per_token
    q = torch.empty(1, per_token * 16_384, heads, 128, device="meta")
    with mock.patch.object(windowed, "varlen_attn", return_value=q) as kernel:
        Flash(starts, 2048, q.device)(q, q, q, window=896, scale=0.1, per_token=per_token)
    longest = kernel.call_args.args[5]
    assert heads * (longest // 128) >= 0.8 * 132  # its rule, in hopper/heuristics.h


def test_rounding_alone_passes_the_fp8_check_at_full_width():
    assert 0.03 < check_fp8(MODDED.resolve("full"), GPU) < 0.08
