"""The full-size record on the GPU path, as far as a machine without a GPU can follow it."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.meta_gpu import meta_gpu
from training_code.families import build_trainer
from training_code.modded.windowed import Flash
from training_code.ops import preflight
from training_code.recipes.records import MODDED
from training_code.verify.harness import write_dataset

FULL = MODDED.resolve("full")
WIDTH, VOCAB = 768, 50304
TABLE_BYTES = 2 * VOCAB * WIDTH
MATRIX_BYTES = 2 * (40 + 24 * 4) * WIDTH**2  # 22 MLP matrices are padded to 24
SMALL_BYTES = 4 * (45 + 11 + 12 + 12 + 15 * 6 * 12)  # the scalars and gates, in float32


@pytest.fixture(autouse=True)
def fp8_matmul_into_a_buffer():
    """PyTorch has a meta kernel for the form that allocates, and none for this one."""

    def into(*args, out, **options):
        result = torch.ops.aten._scaled_mm(*args, **options)
        assert (result.shape, result.dtype) == (out.shape, out.dtype)
        return out

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_mm.out", into, "Meta")
        yield


def build(gpu, home):
    random = np.random.RandomState(0)
    tokens = np.where(random.random_sample(4_000_000) < 1 / 700, FULL.bos, 0)
    data = write_dataset(home, np.zeros(FULL.val_tokens + 1, np.uint16), [tokens])
    return build_trainer(FULL, data, home, gpu.runtime)


def test_flash_attention_is_one_graph_for_any_number_of_documents():
    def layer(q, attend):
        return attend(q, q, q, window=8, scale=0.1, per_token=1)

    q = torch.empty(1, 256, 2, 64, device="meta", dtype=torch.bfloat16)
    with meta_gpu(1) as gpu:
        compiled = gpu.runtime.compile(layer)
        for length in (50, 7, 256):
            compiled(q, Flash((torch.arange(256) % length == 0)[None], 256, q.device))
    assert len(gpu.graphs) == 1


@pytest.mark.exhaustive
def test_a_stage_is_one_graph_whatever_its_rates_and_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "capability", lambda device: (8, 9))  # a fused MLP keeps less
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with meta_gpu(8, rank=7) as gpu:
        trainer = build(gpu, tmp_path)
        trainer.update(1025)
        compiled = len(gpu.graphs)
        trainer.update(1026)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.update(1533)
    assert len(gpu.graphs) == compiled
    flash_calls = (graph.code.count("torch.ops.torch_attn._varlen_attn") for graph in gpu.graphs)
    assert list(filter(None, flash_calls)) == [10]

    # The estimate must cover what the backward pass was handed, and not by too much.
    kept_gib = sum(storage.nbytes() for storage in kept.values()) / 2**30
    doubled = FULL.changed({"micro_tokens": [16, 16, 2 * 49_152]})
    activations_gib = doubled.peak_memory_gib(8) - FULL.peak_memory_gib(8)
    assert kept_gib < activations_gib < 1.4 * kept_gib


@pytest.mark.parametrize(("step", "tables"), [(0, None), (1, 11), (1026, None), (1027, 12)])
def test_tables_travel_on_odd_steps_only_and_embed_not_while_tied(step, tables, tmp_path):
    banks, size_bytes = 2, MATRIX_BYTES
    if tables:  # the bigram table is one bank, as large as five others
        banks, size_bytes = banks + tables - 4, size_bytes + tables * TABLE_BYTES
    with meta_gpu(8, compiled=False) as gpu:
        trainer = build(gpu, tmp_path)
        trainer.backward = lambda step: torch.zeros(2, device="meta")
        trainer.update(step)
        assert gpu.traffic() == {
            "all_reduce": (1, 8 + SMALL_BYTES if tables else 8),  # with the two losses
            "reduce_scatter": (banks, size_bytes),
            "all_gather": (banks, size_bytes),
        }


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.plain, self.fp8, self.largest = set(), set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in ("mm", "bmm", "baddbmm"):
            self.plain.add(result.dtype)
        if name == "_scaled_mm":
            left, right = args[:2]
            assert left.is_contiguous() and right.T.is_contiguous(), "as cuBLAS wants them"
            assert all(size % 16 == 0 for size in (*left.shape, *right.shape))
            self.fp8.add((left.dtype, right.dtype, result.dtype))
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.numel())
        return result


def test_dtypes_are_the_published_ones_and_all_logits_never_exist(tmp_path):
    with meta_gpu(8, rank=7, compiled=False) as gpu:
        trainer = build(gpu, tmp_path)
        with Matmuls() as matmuls:
            metrics = trainer.update(1027)
        assert gpu.traffic()["all_reduce"] == (1, 8 + SMALL_BYTES)  # backward sends nothing
        state = trainer.state().tensors

    assert trainer.choices["head"] == "FP8"
    assert "flash" in trainer.choices["attention"].lower()
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    assert matmuls.plain == {torch.bfloat16}
    assert matmuls.fp8 == {
        (e4m3, e4m3, torch.bfloat16),
        (e5m2, e4m3, torch.bfloat16),
        (e5m2, e4m3, torch.float32),
    }
    assert matmuls.largest == 16_384 * VOCAB  # a third of the logits
    assert (metrics["train_loss"].shape, metrics["train_loss"].dtype) == ((), torch.float32)
    assert {trainer.gradients()[name].dtype for name in ("head", "bigram.weight")} == {
        torch.float32
    }
    assert sum(p.numel() for p in trainer.model.parameters()) // 10**6 == 539
    assert (state["mlp.master"].shape, state["mlp.master"].dtype) == (
        (22, 4 * WIDTH, WIDTH),
        torch.float32,
    )
    assert (state["bigram.mean"].dtype, state["bigram.grad"].dtype) == (
        torch.float32,
        torch.bfloat16,
    )


def test_a_lone_rank_takes_all_eight_micro_batches_and_sends_nothing(tmp_path):
    with meta_gpu(1, compiled=False) as gpu:
        trainer = build(gpu, tmp_path)
        trainer._forward = forward = mock.Mock(wraps=trainer._forward)
        loss = trainer.update(1)["train_loss"]
        assert gpu.traffic() == {}
    assert [call.args[0].shape for call in forward.call_args_list] == [(1, 16_384)] * 8
    assert (loss.shape, loss.dtype) == ((), torch.float32)


@pytest.mark.exhaustive
def test_the_warm_up_leaves_nothing_to_compile(tmp_path):
    torch.compiler.reset()  # another test's graphs would hide a missing one
    with meta_gpu(8, rank=7) as gpu:
        trainer = build(gpu, tmp_path)
        trainer.warm_up()
        compiled = len(gpu.graphs)
        for step in (2, 513, 1025, 1027, 1536):
            trainer.update(step)
            assert len(gpu.graphs) == compiled > 0, f"step {step} compiled"
