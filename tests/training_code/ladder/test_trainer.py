import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch
import torch.multiprocessing

from tests.support.ladder import (
    CPU,
    EXAMPLES,
    full,
    skewed_data,
    toy,
    toy_track_3,
    train,
    train_as_rank,
    trainer_for,
)
from training_code.engine.runtime import Runtime
from training_code.ladder.model import GPT
from training_code.runs import layout
from training_code.verify.plain.ladder import PlainTrainer


def copy_of(trainer):
    return trainer.state().on_host()


def same(first, second):
    return first.tensors.keys() == second.tensors.keys() and all(
        torch.equal(tensor, second.tensors[name]) for name, tensor in first.tensors.items()
    )


@pytest.mark.parametrize("step", [1, 2])
def test_initial_weights_have_the_published_distributions(step):
    torch.manual_seed(0)
    model = GPT(full(step, layers=1, vocab=2048), Runtime(device=CPU))
    assert (model.pos is not None) == (step == 1)
    for name, weight in model.state_dict().items():
        if step == 1 and name in ("embed", "pos"):
            assert weight.std() == pytest.approx(0.02, rel=0.01) and weight.max() > 0.08
        else:
            bound = 1 / math.sqrt(4 * 768 if name.endswith("down") else 768)
            assert weight.abs().max() == pytest.approx(bound, rel=1e-4)
            assert weight.std() == pytest.approx(bound / math.sqrt(3), rel=0.01)
        assert weight.mean().abs() < 1e-4


def test_adamw_sees_step_2s_gradient_factor_and_an_epsilon_of_1e_8(tmp_path):
    norms = [
        trainer_for(recipe, tmp_path).update(0)["grad_norm"]
        for recipe in (toy(2), toy(2, grad_factor=1))
    ]
    assert norms[0] == pytest.approx(8 * norms[1])

    # With a gradient as small as ε, the first step is about half of the rate.
    trainer = trainer_for(toy(2, grad_factor=1e-5, weight_decay=0), tmp_path)
    weight = trainer.model.layers[0].up
    before = weight.detach().clone()
    lr = trainer.update(0)["lr"]
    expected = -lr * weight.grad / (weight.grad.abs() + 1e-8)
    assert 0.1 < expected.abs().median() / lr < 0.9
    torch.testing.assert_close(weight.detach() - before, expected, rtol=0, atol=1e-4 * lr)


CONSTANTS = {
    "adam_beta1": 0.7,
    "adam_beta2": 0.9,
    "adam_eps": 1e-4,
    "muon_momentum": 0.8,
    "muon_iterations": 3,
}
RECIPES = {
    **{f"step {step}": toy(step) for step in (1, 4, 5, 6)},
    "other constants": toy(3, **CONSTANTS),
    "track 3": toy_track_3(
        adam_eps=1e-3, embed_lr=0.1
    ),  # some of its gradients are nothing but rounding
    "an MLP": toy(5, code=str(EXAMPLES / "gated_mlp.py"), adam_eps=1e-4),
    "attention": toy(6, code=str(EXAMPLES / "smeared_keys.py"), options={"share": 0.2}),
}


@pytest.mark.parametrize("field", CONSTANTS)
def test_each_constant_is_a_field_that_changes_the_run(field, tmp_path):
    recipes = toy(3), toy(3, **{field: CONSTANTS[field]})
    usual, changed = (train(trainer_for(recipe, tmp_path), range(3)) for recipe in recipes)
    assert usual[-1] != changed[-1]


def test_a_choice_that_the_model_does_not_know_trains_nothing(tmp_path):
    with pytest.raises(KeyError, match="silu"):
        trainer_for(replace(toy(3), activation="silu"), tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_the_plain_baseline_trains_alike(name, tmp_path):
    recipe, data = RECIPES[name], skewed_data(tmp_path)
    fast = trainer_for(recipe, tmp_path)
    torch.manual_seed(0)
    plain = PlainTrainer(recipe, data, tmp_path / layout.DATA / data.folder, fast.runtime)
    for update in range(recipe.steps):
        torch.testing.assert_close(*(t.update(update)["train_loss"] for t in (fast, plain)))
    torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict())


def test_the_seed_decides_the_run(tmp_path):
    first, again, other = (trainer_for(toy(3), tmp_path, seed=seed) for seed in (1, 1, 2))
    assert train(first, range(3)) == train(again, range(3)) != train(other, range(3))


@pytest.mark.parametrize("step", range(1, 7))
def test_a_resumed_trainer_continues_bit_for_bit(step, tmp_path):
    whole, resumed = (trainer_for(toy(step), tmp_path, seed=seed) for seed in (0, 1))
    train(whole, range(3))
    resumed.load(copy_of(whole))
    assert train(resumed, range(3, 8)) == train(whole, range(3, 8))
    assert same(copy_of(resumed), copy_of(whole))


def test_the_kernels_resume_bit_for_bit(tmp_path):
    recipe, runtime = toy(6, micro_batch=2), Runtime(device=CPU, compiled=True)
    whole, resumed = (trainer_for(recipe, tmp_path, runtime, seed=seed) for seed in (0, 1))
    train(whole, range(2))
    resumed.load(copy_of(whole))
    assert train(resumed, range(2, 5)) == train(whole, range(2, 5))
    assert same(copy_of(resumed), copy_of(whole))


def test_a_finished_trainer_frees_its_memory(tmp_path):
    trainer = trainer_for(toy(3), tmp_path)
    trainer.update(0)
    weight = weakref.ref(trainer.model.embed)
    del trainer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("step", [1, 4, 6])
def test_the_micro_batch_changes_only_rounding(step, tmp_path):
    runs = [
        train(trainer_for(toy(step, micro_batch=rows), tmp_path), range(8)) for rows in (None, 1, 4)
    ]
    assert runs[1] == pytest.approx(runs[0], rel=2e-6)
    assert runs[2] == pytest.approx(runs[0], rel=2e-6)


@pytest.mark.exhaustive
def test_the_number_of_ranks_changes_only_rounding(tmp_path):
    # Three ranks leave Muon's batches and the validation rows unevenly shared.
    splits = [(2, toy(1, micro_batch=2)), (2, toy(6)), (3, toy(4, rows_per_step=24, layers=1))]
    data = skewed_data(tmp_path)
    torch.multiprocessing.spawn(train_as_rank, (splits, tmp_path, data), nprocs=3)

    for number, (ranks, recipe) in enumerate(splits):
        alone = trainer_for(recipe, tmp_path)
        expected = train(alone, range(8))
        outcomes = [torch.load(tmp_path / f"{number}-{rank}.pt") for rank in range(ranks)]
        for figures, tensors in outcomes:
            assert figures == outcomes[0][0] == pytest.approx(expected, rel=2e-6)
            torch.testing.assert_close(tensors, outcomes[0][1], rtol=0, atol=0)
            torch.testing.assert_close(tensors, alone.state().tensors)
