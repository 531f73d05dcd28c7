import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from training_code.errors import SpeedrunError
from training_code.recipes.base import SCALES, Recipe
from training_code.recipes.records import MODDED
from training_code.runs import codec

FULL = MODDED.resolve("full")


def test_the_full_recipe_is_the_published_run():
    schedule = FULL.schedule
    assert (FULL.steps, FULL.tokens_after(1575)) == (1575, 417_988_608)
    assert [stage.start for stage in schedule.stages] == [0, 512, 1024, 1535]
    assert (schedule.momentum_warmup, schedule.momentum_cooldown) == (300, 50)
    assert schedule.untie_step == 1025
    assert MODDED.published.curve[-1] == (1575, 3.2784)


def test_one_pass_needs_six_shards_because_tails_are_dropped():
    need = FULL.need()
    assert need.single_pass
    assert math.ceil(need.train_tokens / 100_000_000) == 6


def test_the_final_validation_widens_the_long_window_and_nothing_else():
    last, final = FULL.schedule.windows(1574), FULL.schedule.windows(1575)
    assert (last.long, final.long) == (13 * 128, 20 * 128)
    assert (final.short, final.growths) == (last.short, last.growths)


@pytest.mark.parametrize("scale", SCALES)
def test_every_scale_uses_every_technique(scale):
    recipe = MODDED.resolve(scale)
    schedule = recipe.schedule
    assert all(schedule.stages)
    assert schedule.untie_step + 2 < recipe.steps
    assert schedule.windows(recipe.steps - 1).long < min(recipe.max_doc, recipe.micro_tokens[2])
    assert recipe.padded_vocab == (2048 if scale == "sprint" else 50304)
    assert codec.decode(Recipe, codec.encode(recipe), "recipe") == recipe


@given(st.integers(1, 400))
def test_any_length_has_a_sound_schedule(steps):
    recipe = MODDED.resolve("tiny", {"steps": str(steps)})
    schedule = recipe.schedule
    assert schedule.steps == steps
    stages = [index for index, stage in enumerate(schedule.stages) for _ in stage]
    assert stages == [schedule.stage(step) for step in range(steps)]
    assert recipe.tokens_after(steps) == sum(8 * schedule.micro_tokens(s) for s in range(steps))
    for step in range(steps):
        assert 0.1 <= schedule.lr_factor(step) <= 1.73
        assert 0.85 <= schedule.momentum(step) <= 0.95
        assert all(0 < weight <= 1 for weight in schedule.look_ahead(step))


def test_lengths_follow_steps_unless_set():
    schedule = MODDED.resolve("full", {"steps": 3150, "momentum_warmup": 7}).schedule
    assert (schedule.extension_steps, schedule.momentum_cooldown) == (80, 100)
    assert schedule.momentum_warmup == 7


@pytest.mark.parametrize(("ranks", "passes"), [(1, 8), (2, 4), (4, 2), (8, 1)])
def test_ranks_share_the_eight_micro_batches(ranks, passes):
    assert FULL.fitted(ranks, 40).grad_accum(ranks) == passes


@pytest.mark.parametrize("ranks", [3, 6, 16])
def test_another_world_size_is_refused_with_those_that_work(ranks):
    with pytest.raises(SpeedrunError, match=rf"cannot use {ranks}\..*1, 2, 4 or 8"):
        FULL.fitted(ranks, None)


def test_a_small_gpu_is_refused():
    with pytest.raises(SpeedrunError, match=r"needs about \d+ GiB.*has 16"):
        FULL.fitted(8, 16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("heads", 3),
        ("head_dim", 6),
        ("bos", 50257),
        ("bigram_rows", 1),
        ("max_doc", 0),
        ("micro_tokens", [16, 24, 32]),
        ("micro_tokens", [-16, 16, 32]),
        ("val_tokens", 1000),
        ("val_micro_tokens", 0),
        ("extension_steps", 1575),
        ("split_docs", 0),
        ("muon_lr", -1),
    ],
)
def test_a_value_that_cannot_train_is_refused_by_name(name, value):
    with pytest.raises(SpeedrunError, match=rf"^{name} is .* Set it"):
        MODDED.resolve("full", {name: value})
