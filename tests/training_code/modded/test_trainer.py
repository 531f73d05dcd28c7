import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.language_jobs import language_job
from tests.support.modded import (
    CPU,
    SMALL,
    PretendGpu,
    assert_identical,
    on_two_ranks,
    randomize,
    small_trainer,
    snapshot,
    train_with_checkpoints,
)
from training_code import loop
from training_code.data.shards import open_shard
from training_code.engine import checkpoints
from training_code.errors import SpeedrunError
from training_code.modded.loader import Cursor
from training_code.modded.model import ModdedGPT
from training_code.ops.emulation import EmulatedBfloat16
from training_code.recipes import modded
from training_code.runs import layout
from training_code.verify.plain.modded import PlainModdedTrainer


def gradients(trainer, step):
    randomize(trainer.model)
    losses = trainer.backward(step)
    return losses, trainer.gradients()


@pytest.mark.parametrize(("step", "pass_tokens"), [(1, 8192), (4, 100), (9, 0)])
def test_the_gradient_is_the_plain_one_however_it_is_split(
    tmp_path, monkeypatch, step, pass_tokens
):
    monkeypatch.setattr(modded, "_PASS_TOKENS", pass_tokens)
    fast, plain = small_trainer(tmp_path), small_trainer(tmp_path, family=PlainModdedTrainer)
    torch.testing.assert_close(gradients(fast, step), gradients(plain, step), rtol=1e-3, atol=1e-5)


def test_a_gpu_adds_to_a_tables_gradient_what_bfloat16_would_round_away(tmp_path):
    runtime = PretendGpu(device=CPU.device, dtype=torch.bfloat16)
    trainer = small_trainer(tmp_path, runtime)
    grads = trainer.gradients()
    with EmulatedBfloat16():
        trainer.backward(0)
        alone = {name: grads[name].clone() for name in ("head", "embed.weight")}
        large = 1000 * max(grad.abs().max() for grad in alone.values())
        for name in alone:
            grads[name].fill_(large)
        trainer.loader.seek(Cursor())
        trainer.backward(0)
    for name, expected in alone.items():
        assert (grads[name] - large - expected).norm() < 0.01 * expected.norm()


def test_train_loss_is_the_next_tokens_loss_alone(tmp_path):
    metrics = small_trainer(tmp_path).update(0)
    uniform = math.log(SMALL.padded_vocab)
    assert metrics["train_loss"].item() == pytest.approx(uniform, abs=0.02)
    assert metrics["look_ahead_loss"] > 1.5 * uniform


@pytest.mark.parametrize("compiled", [False, True])
def test_resuming_before_any_step_is_exact(tmp_path, compiled):
    """That covers each change of stage, the untie step, a pending gradient and a shard's end."""
    runtime = replace(CPU, compiled=compiled)
    unbroken = small_trainer(tmp_path, runtime)
    states = [snapshot(unbroken)]
    for step in range(SMALL.steps):
        unbroken.update(step)
        states.append(snapshot(unbroken))
    assert states[-1].values["loader"]["shard"] > 0

    resumed = small_trainer(tmp_path, runtime)
    resumed.warm_up()
    for step in reversed(range(SMALL.steps)):
        resumed.load(states[step])
        resumed.update(step)
        assert_identical(snapshot(resumed), states[step + 1])

    tied = [torch.equal(s.tensors["model.head"], s.tensors["model.embed.weight"]) for s in states]
    assert tied == [True] * 10 + [False]


@pytest.mark.soak
def test_two_ranks_resume_exactly_and_one_rank_continues_their_run(tmp_path):
    ranks = on_two_ranks(train_with_checkpoints, tmp_path / "two")
    for name, state in ranks[0].items():
        assert_identical(state, ranks[1][name])
    states = ranks[0]
    assert_identical(states["resumed"], states["unbroken"])

    alone = small_trainer(tmp_path)
    alone.load(states["midway"])
    for step in range(5, SMALL.steps):
        alone.update(step)
    for state in (snapshot(alone), states["as on GPUs"]):
        assert state.values == states["unbroken"].values
        for name, expected in states["unbroken"].tensors.items():
            assert (state.tensors[name] - expected).norm() <= 2e-3 * expected.norm(), name


def test_loaded_weights_replace_the_master_copies(tmp_path):
    donor, trainer = small_trainer(tmp_path), small_trainer(tmp_path, muon_lr=0)
    randomize(donor.model)
    trainer.load_weights(donor.model.state_dict())
    trainer.update(0)
    torch.testing.assert_close(trainer.model.state_dict(), donor.model.state_dict())


def test_warming_up_at_the_end_of_one_pass_does_not_run_out(tmp_path):
    trainer = small_trainer(tmp_path, single_pass=True)
    with pytest.raises(SpeedrunError, match="too few documents left for update 6"):
        for step in range(SMALL.steps):
            trainer.update(step)
    before = snapshot(trainer)
    assert 0.7 < trainer.epochs(5) <= 1
    loop.warm_up(trainer)
    assert_identical(snapshot(trainer), before)


def test_a_smoke_run_learns_and_its_weights_score_text_alone(tmp_path):
    job = language_job(tmp_path, "modded_nanogpt", val_tokens=64)
    result = loop.train(job, tmp_path, CPU)
    first, middle, last = (point.val_loss for point in result.curve)
    assert first > middle > last == result.reloaded_val_loss
    assert result.choices["attention"] == "banded SDPA"

    model = ModdedGPT(job.recipe)
    model.load_state_dict(checkpoints.read_weights(tmp_path / job.run.path / layout.WEIGHTS))
    tokens = torch.tensor(open_shard(tmp_path / layout.DATA / job.data.val.name)[:65].tolist())
    logits = model.logits(model.hidden(tokens[None, :-1]))[0]
    assert F.cross_entropy(logits, tokens[1:]).item() == pytest.approx(last, abs=1e-5)


def test_each_constant_is_a_field_that_changes_the_run(tmp_path):
    def loss(**changes):
        trainer = small_trainer(tmp_path, steps=6, **changes)
        for step in range(6):
            trainer.update(step)
        return trainer.validate(6)["val_loss"]

    changes = {
        **dict.fromkeys(("adam_beta1", "adam_beta2", "muon_momentum", "cooldown_share"), 0.3),
        **dict.fromkeys(("adam_eps", "weight_decay", "muon_decay", "final_lr_share"), 0.5),
        "short_windows": [2, 2, 2, 2],
        "long_windows": [2, 2, 2, 2],
        "lr_peaks": [1, 1, 1],
        "muon_iterations": 7,
        "final_window": 1,
    }
    usual = loss()
    assert [name for name, value in changes.items() if loss(**{name: value}) == usual] == []
