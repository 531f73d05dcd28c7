"""The full-size recipes on the GPU path, as far as a machine without a GPU can follow it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.ladder import full, toy, trainer_for
from tests.support.meta_gpu import meta_gpu
from training_code.ops import LOSS_CHUNK_TOKENS, preflight
from training_code.verify.harness import write_dataset
from training_code.verify.plain.ladder import plain_form

H100_GIB = 80
WIDTH, LAYERS = 768, 12
USUAL = [(1, 8), (3, 8), (6, 16)]


def build(recipe, gpu, home):
    tokens = np.zeros(recipe.tokens_after(1) + 1, np.uint16)
    data = write_dataset(home, np.zeros(recipe.val_tokens + 1, np.uint16), [tokens])
    with gpu.runtime.device:  # draws no weights
        return trainer_for(recipe, home, gpu.runtime, data=data)


@pytest.mark.parametrize(
    ("step", "ranks"),
    [
        pytest.param(*case, marks=() if case in USUAL else pytest.mark.exhaustive)
        for case in itertools.product(range(1, 7), (8, 16))
    ],
)
def test_an_update_sends_each_gradient_once_and_compiles_nothing_new(step, ranks, tmp_path):
    recipe = full(step).fitted(ranks, H100_GIB)
    with meta_gpu(ranks, rank=ranks - 1) as gpu:
        trainer = build(recipe, gpu, tmp_path)
        trainer.update(0)
        assert len(gpu.graphs) == 2  # a layer, and the softmax
        gpu.traffic()
        metrics = trainer.update(recipe.steps - 1)  # at another learning rate
        assert len(gpu.graphs) == 2

        # One for each layer, one for the embeddings, and one for the loss.
        expected = {"all_reduce": (LAYERS + 2, 4 * recipe.parameters + 4)}
        if recipe.muon_lr:
            squares, longs = (ranks * math.ceil(n * LAYERS / ranks) for n in (4, 2))
            expected["all_gather"] = (2, 2 * (squares + 4 * longs) * WIDTH**2)
        assert gpu.traffic() == expected

    assert trainer.model.attention == ("FlexAttention" if step == 6 else "causal SDPA")
    assert sum(p.numel() for p in trainer.model.parameters()) == recipe.parameters
    for tensor in (*trainer.state().tensors.values(), metrics["train_loss"], metrics["grad_norm"]):
        assert tensor.is_meta and tensor.dtype == torch.float32
    assert metrics["train_loss"].shape == metrics["grad_norm"].shape == ()


def test_accumulating_sends_nothing_more_and_layers_leave_during_the_backward_pass(tmp_path):
    recipe = full(3, micro_batch=32)
    with meta_gpu(8) as gpu:
        trainer = build(recipe, gpu, tmp_path)
        sent_before_the_first_layer = []
        trainer.model.layers[0].down.register_hook(
            lambda _: sent_before_the_first_layer.append(len(gpu.collectives))
        )
        trainer.update(0)
        assert sent_before_the_first_layer == [0, LAYERS - 1]
        assert gpu.traffic()["all_reduce"] == (LAYERS + 2, 4 * recipe.parameters + 4)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.matmul_dtypes = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, tensor.numel())
            if op.overloadpacket.__name__ in ("mm", "addmm", "baddbmm"):
                self.matmul_dtypes.add(tensor.dtype)
        return result


def test_long_sequences_hold_neither_a_dense_mask_nor_all_logits_and_multiply_in_bf16(tmp_path):
    recipe = full(6, layers=1)
    with meta_gpu(16, compiled=False) as gpu:
        trainer = build(recipe, gpu, tmp_path)
        with Watch() as watch:
            trainer.model.attention = "FlexAttention"
            trainer.model._mask(torch.zeros(1, recipe.seq_len, dtype=torch.int64, device="meta"))
            assert watch.largest <= 4 * recipe.seq_len
            trainer.model.attention = "banded SDPA"
            trainer.update(0)
    # The meta device writes out the scores that a fused attention kernel would not.
    band_scores = recipe.heads * recipe.seq_len * 2 * recipe.window
    assert watch.largest == max(band_scores, LOSS_CHUNK_TOKENS * recipe.vocab) < recipe.seq_len**2
    assert watch.matmul_dtypes == {torch.bfloat16}


def test_the_memory_estimate_covers_what_a_sequence_keeps_for_the_backward_pass(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(preflight, "capability", lambda device: (8, 0))  # a fused MLP keeps less
    recipe, kept = full(6, micro_batch=1), {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        kept[storage._cdata] = storage
        return tensor

    with meta_gpu(16) as gpu:
        model = build(recipe, gpu, tmp_path).model
        tokens = torch.zeros(1, recipe.seq_len, dtype=torch.int64, device="meta")
        model(tokens)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(tokens)

    measured_gib = sum(storage.nbytes() for storage in kept.values()) / 2**30
    sequence_gib = full(6, micro_batch=2).peak_memory_gib(8) - recipe.peak_memory_gib(8)
    assert measured_gib < sequence_gib < 1.3 * measured_gib


def test_the_plain_baseline_of_long_sequences_is_one_graph_with_flex_attention():
    recipe = full(6, layers=1)
    tokens = torch.zeros(1, recipe.seq_len, dtype=torch.int64, device="meta")
    with meta_gpu(1) as gpu:
        with gpu.runtime.device:
            model = plain_form(recipe, gpu.runtime).GPT()
        model(tokens, tokens).backward()
    (graph,) = gpu.graphs
    assert "flex_attention" in graph.code and model.embed.grad is not None


def test_a_sweep_of_the_schedule_compiles_once_as_it_is_priced(tmp_path):
    recipe = toy(3)
    rescheduled = replace(recipe, **dict.fromkeys(recipe.schedule_fields, 1))
    assert rescheduled.shape == recipe.shape
    with meta_gpu(1) as gpu:
        build(recipe, gpu, tmp_path).update(0)
        graphs = len(gpu.graphs)
        build(rescheduled, gpu, tmp_path).update(0)
    assert len(gpu.graphs) == graphs > 0
