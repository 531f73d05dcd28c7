import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe
from training_code.recipes.ladder import LadderRecipe, largest_divisor
from training_code.recipes.ladder_steps import LADDER
from training_code.runs import codec

# updates, warm-up, warm-down, tokens, row length, tokens a read, gradient factor, final loss
PUBLISHED = [
    (24_576, 256, 24_320, 6_442_450_944, 1024, 262_144, 4, 3.2780),
    (9664, 256, 2048, 5_066_719_232, 1024, 524_288, 8, 3.2826),
    (5800, 0, 1450, 3_040_870_400, 1024, 524_288, 1, 3.2844),
    (6312, 0, 1450, 3_309_305_856, 1024, 65_536, 1, 3.2801),
    (6120, 0, 1450, 3_208_642_560, 1024, 65_536, 1, 3.2745),
    (3584, 0, 938, 1_879_048_192, 32_768, 65_536, 1, 3.2714),
]


def resolve(step, scale="full", **changes):
    return LADDER[step - 1].resolve(scale, changes)


@pytest.mark.parametrize("step", range(1, 7))
def test_full_scale_is_the_published_run(step):
    recipe, published = resolve(step), LADDER[step - 1].published
    assert PUBLISHED[step - 1] == (
        recipe.steps,
        recipe.warmup_steps,
        recipe.warmdown_steps,
        recipe.tokens_after(recipe.steps),
        recipe.seq_len,
        recipe.sequences_per_read * recipe.seq_len,
        recipe.grad_factor,
        published.val_loss,
    )
    assert published.curve[-1][0] == recipe.steps
    assert (recipe.layers, recipe.heads, recipe.width, recipe.vocab) == (12, 12, 768, 50_304)
    assert recipe.parameters == (124_354_560 if step == 1 else 123_568_128)
    assert recipe.window == (1024 if step == 6 else None)
    assert (recipe.val_tokens, recipe.val_every, recipe.train_shards) == (10_485_760, 128, 12)
    assert codec.loads(Recipe, codec.dumps(recipe), "a job") == recipe


def test_the_schedules_turn_at_the_published_updates():
    first, second = resolve(1).lr_share, resolve(2).lr_share
    assert [first(t) for t in (0, 255, 256)] == pytest.approx([1 / 256, 1, 1])
    assert first(24_575) == pytest.approx((1.1 - 24_319 / 24_320) / 1.1)
    assert [second(t) for t in (255, 7616, 7617, 9663)] == [1, 1, 2047 / 2048, 1 / 2048]


def test_warmup_and_warmdown_follow_the_steps_unless_set():
    halved = resolve(2, steps=4832)
    assert (halved.warmup_steps, halved.warmdown_steps) == (128, 1024)
    flat = resolve(2, steps=4832, warmup=0, warmdown=0)
    assert {flat.lr_share(step) for step in range(4832)} == {1}


@pytest.mark.parametrize("scale", ["smoke", "tiny"])
def test_small_scales_keep_every_technique_and_suit_up_to_eight_ranks(scale):
    sizes = {"layers", "heads", "width", "window", "steps", "seq_len", "rows_per_step"}
    sizes |= {"train_shards", "val_tokens", "val_every"}
    recipes = [resolve(step, scale) for step in range(1, 7)]
    for step, recipe in enumerate(recipes, start=1):
        assert set(recipe.difference(resolve(step))) - sizes <= {"compile"}
        assert recipe.compile == (scale == "tiny")
        assert recipe.steps >= 6 and recipe.warmdown_steps > 0
        for ranks in (1, 2, 4, 8):
            recipe.fitted(ranks, None)
    assert len({recipe.tokens_after(recipe.steps) for recipe in recipes}) == 1
    assert recipes[5].window < recipes[5].seq_len
    assert recipes[3].sequences_per_read < recipes[2].sequences_per_read


@pytest.mark.parametrize("step", LADDER[1:], ids=lambda step: step.name)
def test_the_manual_explains_every_field_that_a_step_changes(step):
    explained = [name for technique in step.techniques for name in technique.fields]
    assert sorted(explained) == sorted(step.recipe.difference(step.parent.recipe))
    manual = (Path(__file__).parents[3] / "docs" / "ladder.md").read_text()
    section = manual.partition(f"### Step {step.name[-1]}")[2].partition("\n#")[0]
    assert [name for name in explained if f"`{name}`" not in section] == []


@pytest.mark.parametrize(("rows", "read_rows"), [(512, 64), (20, 2), (36, 4), (7, 1), (1, 1)])
def test_a_read_shrinks_to_fit_any_number_of_rows(rows, read_rows):
    assert resolve(4, rows_per_step=rows).sequences_per_read == read_rows
    assert resolve(3, rows_per_step=rows).sequences_per_read == rows


@pytest.mark.parametrize(
    ("step", "ranks", "memory_gib", "micro_batch", "grad_accum"),
    [
        (3, 8, 80, 64, 1),
        (3, 1, 80, 64, 8),
        (3, 2, 24, 32, 8),  # as published
        (6, 2, 24, 1, 8),
        (6, 16, 80, 1, 1),
        (3, 1, 16, 8, 64),
        (3, 2, None, 4, 64),
    ],
)
def test_the_micro_batch_suits_the_hardware(step, ranks, memory_gib, micro_batch, grad_accum):
    recipe = resolve(step).fitted(ranks, memory_gib)
    assert (recipe.micro_batch, recipe.grad_accum(ranks)) == (micro_batch, grad_accum)
    assert recipe.fitted(ranks, memory_gib) == recipe
    assert recipe.peak_memory_gib(ranks) < (memory_gib or 8)


@pytest.mark.parametrize(
    ("changes", "ranks", "memory_gib"),
    [
        ({"micro_batch": 48}, 2, None),
        ({"micro_batch": 512}, 2, None),
        ({"micro_batch": 256}, 2, 24),
        ({}, 3, None),
        ({"rows_per_step": 1}, 2, None),
        ({"width": 100}, 1, None),
        ({"heads": 256}, 1, None),
        ({"seq_len": 1000}, 1, None),
    ],
)
def test_a_refusal_names_a_setting_that_works(changes, ranks, memory_gib):
    with pytest.raises(SpeedrunError) as refusal:
        resolve(3, **changes).fitted(ranks, memory_gib)
    name, value = re.search(r"[Ss]et (\w+)=(\d+)", str(refusal.value)).groups()
    resolve(3, **changes | {name: value}).fitted(ranks, memory_gib)


def test_a_row_too_long_for_the_gpu_is_refused():
    with pytest.raises(SpeedrunError, match=r"seq_len=32768 need about \d+ GiB.*larger GPU"):
        resolve(6).fitted(1, 16)


@pytest.mark.parametrize(
    "setting",
    ["steps=0", "heads=0", "window=0", "adam_lr=-1", "warmup=9999", "final_lr_share=2", "vocab=0"],
)
def test_values_that_cannot_train_are_refused_by_name(setting):
    name, value = setting.split("=")
    with pytest.raises(SpeedrunError, match=f"^{name} is"):
        resolve(3, **{name: value})


@given(
    st.integers(1, 6),
    st.dictionaries(
        st.sampled_from([field.name for field in dataclasses.fields(LadderRecipe)]),
        st.integers(-1, 70) | st.floats() | st.sampled_from([None, 10**30, 10**400]),
        max_size=2,
    ),
    st.sampled_from([None, 24]),
)
def test_any_settings_are_refused_or_make_a_sound_plan(step, changes, memory_gib):
    try:
        recipe = resolve(step, "smoke", **changes).fitted(2, memory_gib)
    except SpeedrunError:
        return
    assert 2 * recipe.grad_accum(2) * recipe.micro_batch == recipe.rows_per_step
    assert recipe.rows_per_step % recipe.sequences_per_read == 0
    assert all(0 < recipe.lr_share(t) <= 1 for t in (0, recipe.steps // 2, recipe.steps - 1))
    assert recipe.flops() > 0


@given(st.integers(1, 500), st.integers(0, 600))
def test_largest_divisor(number, at_most):
    divisors = [d for d in range(1, max(at_most, 1) + 1) if number % d == 0]
    assert largest_divisor(number, at_most) == divisors[-1]
