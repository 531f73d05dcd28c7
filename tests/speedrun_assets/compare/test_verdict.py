import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from speedrun_assets.compare.judge import judge
from speedrun_assets.compare.rules import Rules
from speedrun_assets.compare.sides import Outcome, Side
from training_code.logs.writing import Setup

FULL = Setup(
    hardware="8 x H100",
    planned_hardware="8 x H100",
    torch_version="2.13.0",
    scale="full",
    data="fineweb",
    data_version="1",
    val_tokens=10_485_761,
)
TINY = replace(FULL, scale="tiny")


def side(losses, times, setup=FULL, seeds=None):
    runs = zip(losses, times, seeds or range(len(losses)), strict=True)
    outcomes = (
        Outcome(
            name=f"run{n}",
            steps=9,
            val_loss=float(loss),
            train_time_s=float(time),
            setup=replace(setup, seed=seed),
        )
        for n, (loss, time, seed) in enumerate(runs)
    )
    return Side(name="a|b <i>", outcomes=tuple(outcomes))


SLOW, FAST = [80.1, 80.4, 80.2, 80.3], [77.1, 77.5, 77.2, 77.3]
GOOD, LOWER = [3.2771, 3.2775, 3.2768, 3.2773], [3.2701, 3.2705, 3.2708, 3.2703]
MARGINAL = [3.2772, 3.2756, 3.2784, 3.2783]


def test_a_win_needs_both_tests():
    baseline = side(GOOD, SLOW)
    won = judge(baseline, side(GOOD, FAST))
    assert (won.verdict, won.caveats, won.runs_needed) == ("win", (), None)
    for candidate in (side(LOWER, SLOW[::-1]), side([x + 0.01 for x in GOOD], FAST)):
        lost = judge(baseline, candidate)
        assert (lost.verdict, lost.runs_needed) == ("no_win", None)


def test_a_sprint_races_to_its_target_if_the_baseline_does():
    sprint = replace(FULL, scale="sprint", data="speeches", target_loss=3.93)

    def verdict(baseline_above, candidate_above):
        old, new = ([x + above for x in GOOD] for above in (baseline_above, candidate_above))
        found = judge(side(old, SLOW, sprint), side(new, FAST, sprint))
        return found.verdict, found.target_loss

    assert verdict(0.60, 0.64) == ("win", 3.93)
    assert verdict(0.60, 0.66) == ("no_win", 3.93)
    assert verdict(0.90, 0.80) == ("win", None)
    assert verdict(0.80, 0.90) == ("no_win", None)


def test_four_losses_below_the_target_may_be_no_record():
    verdict = judge(side(GOOD, SLOW), side(MARGINAL, FAST))
    assert (verdict.verdict, round(verdict.candidate.p_target, 4)) == ("no_win", 0.0137)
    assert verdict.summary.startswith("No record")
    assert f"about {verdict.runs_needed} runs a side" in verdict.summary


def test_the_advised_series_wins_four_times_in_five_and_a_shorter_one_does_not():
    needed = judge(side(GOOD, SLOW), side(MARGINAL, FAST)).runs_needed
    random = np.random.default_rng(0)

    def share_won(runs):
        losses = random.normal(np.mean(MARGINAL), np.std(MARGINAL, ddof=1), (20_000, runs))
        return np.mean(stats.ttest_1samp(losses, 3.28, axis=1, alternative="less").pvalue < 0.01)

    assert share_won(needed - 1) < 0.8 < share_won(needed)


@pytest.mark.parametrize("setup", [FULL, TINY], ids=["full", "tiny"])
@pytest.mark.parametrize("runs", [2, 5])
def test_equal_recipes_win_about_once_in_a_hundred_at_most(setup, runs):
    random = np.random.default_rng(runs)

    def draw():  # well below the target, so that the time alone must hold the line
        return side(random.normal(3.25, 0.0014, runs), random.normal(80, 0.2, runs), setup)

    assert sum(judge(draw(), draw()).verdict == "win" for _ in range(1000)) <= 15


SAMPLES = st.lists(st.integers(1, 400), min_size=2, max_size=9, unique=True)


@given(SAMPLES, SAMPLES)
def test_the_p_values_are_scipys(old, new):
    old, new = (3.25 + np.array(values) / 500 for values in (old, new))
    verdict = judge(side(old, old * 9), side(new, new * 9))
    welch = stats.ttest_ind(new, old, equal_var=False, alternative="less").pvalue
    student = stats.ttest_1samp(new, 3.28, alternative="less").pvalue
    found = verdict.p_faster, verdict.p_lower_loss, verdict.candidate.p_target
    assert found == pytest.approx((welch, welch, student))


@pytest.mark.parametrize(
    "setup", [TINY, replace(FULL, data="mine"), replace(FULL, val_tokens=1025)], ids=str
)
def test_where_the_target_does_not_apply_the_losses_meet_each_other(setup):
    high, low = ([loss + 3 for loss in losses] for losses in (GOOD, LOWER))
    won = judge(side(high, SLOW, setup), side(low, FAST, setup))
    assert (won.verdict, won.candidate.p_target) == ("win", None)
    assert "3.28" not in won.markdown()
    assert judge(side(GOOD, SLOW, setup), side(GOOD, FAST, setup)).verdict == "no_win"


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("hardware", "hardware"),
        ("planned_hardware", "set of machines"),
        ("torch_version", "torch version"),
        ("scale", "scale"),
        ("data_version", "data"),
    ],
)
def test_different_conditions_are_not_comparable(field, words):
    verdict = judge(side(GOOD, SLOW), side(GOOD, FAST, replace(FULL, **{field: "other"})))
    assert (verdict.verdict, verdict.p_faster) == ("not_comparable", None)
    assert f"the {words} differs" in verdict.summary


@pytest.mark.parametrize(
    ("tokens", "verdict", "said"),
    [
        (513, "win", ""),
        (9, "not_comparable", "validation tokens differs (512 and 8)"),
        (None, "not_comparable", "declare that as val_tokens"),
    ],
)
def test_a_script_wins_only_on_the_same_validation(tokens, verdict, said):
    recipe, script = (replace(TINY, val_tokens=count) for count in (513, tokens))
    found = judge(side(GOOD, SLOW, recipe), side(LOWER, FAST, script))
    assert found.verdict == verdict and said in found.text()


def test_compiled_and_uncompiled_times_are_not_pooled():
    compiled, plain = (side(GOOD, FAST, replace(FULL, compiled=c)) for c in (True, False))
    mixed = replace(plain, outcomes=compiled.outcomes[:2] + plain.outcomes[2:])
    assert judge(side(GOOD, SLOW), mixed).verdict == "not_comparable"
    assert "Compiled runs meet uncompiled ones" in judge(plain, compiled).text()


def test_the_same_maths_needs_only_to_be_faster():
    above = side([x + 0.01 for x in GOOD], FAST)
    waived = judge(side(GOOD, SLOW), above, Rules(same_maths=True))
    assert waived.verdict == "win" and "waived" in waived.summary
    assert waived.caveats == ("The candidate's loss is 0.0100 higher. Is the maths the same?",)
    assert judge(side(GOOD, FAST), above, Rules(same_maths=True)).verdict == "no_win"


def test_track_2_has_its_own_target_and_is_recognized():
    old, near, far = ([x - below for x in GOOD] for below in (0.36, 0.36, 0.33))
    assert judge(side(old, SLOW), side(near, FAST), Rules(track=2)).verdict == "win"
    assert judge(side(old, SLOW), side(far, FAST), Rules(track=2)).verdict == "no_win"
    unasked = judge(side(old, SLOW), side(far, FAST))
    assert unasked.verdict == "not_comparable" and "--track 2" in unasked.caveats[0]


def test_unstated_conditions_are_compared_with_a_caveat():
    verdict = judge(side(GOOD, SLOW), side(GOOD, FAST, Setup(torch_version="2.13.0")))
    assert verdict.verdict == "win"
    assert "its hardware, scale, data." in verdict.caveats[0]


@pytest.mark.parametrize("runs", [0, 1])
def test_one_run_gives_no_verdict(runs):
    verdict = judge(side(GOOD, SLOW), side(GOOD[:runs], FAST[:runs]))
    assert (verdict.verdict, verdict.as_json()["candidate"]["n"]) == ("too_few_runs", runs)


def test_takes_of_one_seed_are_no_further_evidence_about_the_loss():
    retaken = side(MARGINAL * 3, FAST * 3, seeds=[0, 1, 2, 3] * 3)
    verdict = judge(side(GOOD, SLOW), retaken)
    assert (verdict.verdict, round(verdict.candidate.p_target, 4)) == ("no_win", 0.0137)
    assert judge(side(GOOD, SLOW), side(GOOD, FAST, seeds=[7] * 4)).verdict == "too_few_runs"


def test_runs_that_ignore_the_seed_are_one_piece_of_evidence():
    same = side([3.28] * 3, [80] * 3)
    verdict = judge(same, same)
    assert (verdict.verdict, verdict.candidate.p_target) == ("too_few_runs", None)
    assert "same loss" in verdict.caveats[0] and "SPEEDRUN_SEED" in verdict.summary
    assert judge(same, same, Rules(same_maths=True)).p_faster == 0.5


@pytest.mark.parametrize("loss", [float("nan"), float("inf")])
def test_a_diverged_run_is_not_dropped(loss):
    diverged = side([*GOOD, loss], [*FAST, 77.0])
    verdict = judge(side(GOOD, SLOW), diverged)
    assert (verdict.verdict, "diverged in run4" in verdict.summary) == ("no_win", True)
    assert json.dumps(verdict.as_json(), allow_nan=False)
    assert judge(diverged, side(GOOD, FAST)).verdict == "not_comparable"


def test_names_stay_text_in_markdown():
    assert r"| a\|b \<i> | 4 | 3.2772 ± 0.0003 |" in judge(*[side(GOOD, SLOW)] * 2).markdown()
