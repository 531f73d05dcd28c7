"""What track 3's parity case cannot see."""

import math

import numpy as np
import pytest
import torch

from tests.support.ladder import CPU, EXAMPLES, idea, skewed_data, toy_track_3, trainer_for
from tests.support.meta_gpu import meta_gpu
from training_code.data.hub.official import OFFICIAL
from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError
from training_code.recipes.records import TRACK_3
from training_code.track3.model import Track3GPT
from training_code.verify.harness import write_dataset

FULL = TRACK_3.resolve("full")


def test_full_scale_is_the_published_run():
    assert (FULL.parameters, FULL.tokens_after(FULL.steps)) == (162_354_816, 1_703_936_000)
    assert FULL.need().shards_read(OFFICIAL["fineweb"].sizes[1:]) == 18
    assert sum(map(FULL.validates_after, range(FULL.steps + 1))) == 38
    assert [FULL.lr_share(step) for step in (0, 975, 3249)] == [1, 1, 1 / 2275]
    assert (FULL.adam_eps, FULL.reads_in(100_000_000)) == (1e-10, 190)
    assert [FULL.reads_in(2 * 524_288 + spare) for spare in (1, 2)] == [1, 2]


def test_initial_weights_have_the_published_distributions():
    torch.manual_seed(0)
    model = Track3GPT(FULL.changed({"layers": 1, "vocab": 512}), Runtime(device=CPU))
    for name, weight in model.state_dict().items():
        if name.endswith(("bias", ".o.weight", "down.weight", "head.weight", "gain")):
            assert (weight == name.endswith("gain")).all()
        else:
            assert weight.std() == pytest.approx(1 if name == "embed" else 0.02073, rel=0.01)


def test_only_the_head_has_a_gradient_at_first_and_the_rest_survives_that(tmp_path):
    trainer = trainer_for(toy_track_3(), tmp_path)
    assert trainer.update(0)["train_loss"] == pytest.approx(math.log(128))
    moved = [name for name, p in trainer.model.named_parameters() if p.grad.any()]
    assert moved == ["head.weight", "head.bias"]
    assert trainer.update(1)["train_loss"] < math.log(128)


def test_running_out_of_data_is_an_error(tmp_path):
    with pytest.raises(SpeedrunError, match="lasts for 5 updates"):
        trainer_for(toy_track_3(single_pass=True), tmp_path, data=skewed_data(tmp_path))


def test_on_gpus_only_the_embedding_is_bfloat16_and_each_gradient_is_sent_once(tmp_path):
    recipe = FULL.changed({"single_pass": False}).fitted(8, 80)
    tokens = np.zeros(recipe.tokens_after(1) + 2, np.uint16)
    data = write_dataset(tmp_path, np.zeros(recipe.val_tokens + 1, np.uint16), [tokens])
    with meta_gpu(8) as gpu:
        with gpu.runtime.device:
            trainer = trainer_for(recipe, tmp_path, gpu.runtime, data=data)
        trainer.update(0)
        assert len(gpu.graphs) == 2  # a layer, and the softmax
        embed = recipe.vocab * recipe.width
        assert gpu.traffic()["all_reduce"] == (15, 4 * recipe.parameters - 2 * embed + 4)
    halves = [name for name, t in trainer.state().tensors.items() if t.dtype == torch.bfloat16]
    assert halves == ["model.embed", "mean.embed", "square.embed"]
    assert (len(list(trainer.model.parameters())), recipe.micro_batch) == (173, 64)


@pytest.mark.parametrize(
    ("changes", "broken"),
    [
        ({"code": str(EXAMPLES / "lion.py"), "steps": 3000, "muon_lr": 0.1}, None),
        ({"rows_per_step": 1024, "layers": 13}, "fixes layers, rows_per_step"),
        ({"code": str(EXAMPLES / "gated_mlp.py")}, "fixes the architecture"),
        ({"stop_at_target": True}, "its own validation loss"),
        ({"code": idea("from heavyball import SOAP as optimizers")}, "not heavyball"),
    ],
)
def test_the_rules(changes, broken):
    found = TRACK_3.resolve("full", changes).broken_rules("full")
    assert broken in found[0] if broken else found == []
