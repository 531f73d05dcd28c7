import math
import tomllib
from statistics import fmean
from types import SimpleNamespace

import pytest

from speedrun_assets.catalog import Catalog
from speedrun_assets.search.goals import FewestSteps
from speedrun_assets.search.space import Range
from tests.support.searches import RATES, TRIAL_S, Lab, bowl
from training_code.errors import SpeedrunError

BOTH = f"{RATES}, muon_lr = {{ low = 1e-5, high = 0.01, log = true }}"


@pytest.fixture
def lab(home):
    return Lab(home)


def values(requests):
    return [(r.asset, r.seed, r.recipe.adam_lr, r.recipe.steps) for r in requests]


def test_it_finds_the_bottom_and_reports_it_from_fresh_seeds(lab):
    report = lab.search(BOTH, trials=14)
    figures, trials, confirming = report.figures, lab.trained[:14], lab.trained[14:]

    assert (trials[0].recipe.adam_lr, trials[0].recipe.muon_lr) == (0.0036, 0.00036)
    assert 1 / 2 < figures["best"]["adam_lr"] / 0.02 < 2
    assert 1 / 2 < figures["best"]["muon_lr"] / 0.002 < 2
    assert [(r.asset, r.seed) for r in confirming] == [
        (asset, seed) for seed in (1, 2, 3) for asset in ("tune", "tyler_step_3")
    ]
    winner, parent = ([bowl(r.recipe, r.seed) for r in confirming[side::2]] for side in (0, 1))
    assert figures["best_val_loss"] == pytest.approx(fmean(winner))
    assert figures["parent_val_loss"] == pytest.approx(fmean(parent))
    assert figures["best_trial_val_loss"] < figures["best_val_loss"] - 0.03  # seed 0 is lucky
    assert (figures["trials"], figures["ended_by"], figures["at_edge"]) == (14, "trials", [])
    assert 0 < figures["seed_std"] < 0.03 and figures["p_lower_loss"] < 0.01


def test_the_printed_recipe_is_the_winner(home):
    lab = Lab(home, overrides={"clip_norm": "0.5"})
    report = lab.search(f"{RATES}, logit_cap = ['none', 30]", trials=3, confirm=1)
    assert list(tomllib.loads(report.recipe())["recipes"]) == ["tune_best"]

    (home.parent / "speedrun.toml").write_text(report.recipe())
    pasted = Catalog.load(home.parent).experiments["tune_best"].resolve("smoke")
    assert pasted.fitted(1, None) == report.best.run.job.recipe


def test_an_interrupted_search_ends_as_an_unbroken_one(lab, tmp_path):
    unbroken = Lab(tmp_path / "other" / "home")
    unbroken.search(trials=6, confirm=1)

    lab.stop_after = 5
    with pytest.raises(KeyboardInterrupt):
        lab.search(trials=6, confirm=1)
    lab.stop_after = math.inf
    lab.search(trials=6, confirm=1)

    assert values(lab.trained) == values(unbroken.trained)


def test_a_raised_budget_extends_it_and_the_same_one_trains_nothing(lab):
    lab.search(trials=3, confirm=0)
    searcher = lab.searcher(trials=3, confirm=0)
    assert searcher.plan(lab.runner.planner()).decision.action == "reuse"
    lab.search(trials=3, confirm=0)
    assert len(lab.trained) == 3

    report = lab.search(trials=5, confirm=0)
    assert len(set(values(lab.trained))) == len(lab.trained) == 5
    assert report.figures["parent_val_loss"] is None
    assert any("unconfirmed" in finding for finding in report.findings())


@pytest.mark.parametrize("limit", [{"minutes": 1.6}, {"max_cost_usd": 1.6}])
def test_the_first_limit_ends_it_and_covers_the_confirming_runs(lab, limit):
    lab.usd_per_s = 0.01
    report = lab.search(trials=50, confirm=1, **limit)

    seconds = TRIAL_S * len(lab.trained)
    assert 60 <= seconds <= (96 if "minutes" in limit else 160)
    assert report.figures["ended_by"] in limit
    assert len(report.winner) == len(report.parent) == 1
    if "max_cost_usd" in limit:  # the worker is told what is left, in case an estimate is wrong
        assert lab.caps == pytest.approx([1.6 - 0.1 * done for done in range(len(lab.caps))])


def test_money_for_less_than_one_trial_is_refused(lab):
    lab.usd_per_s = 1.0
    with pytest.raises(SpeedrunError, match="Raise its max_cost_usd"):
        lab.search(trials=5, max_cost_usd=0.5)
    assert not lab.trained


def test_money_alone_is_no_limit_where_nothing_costs(lab):
    with pytest.raises(SpeedrunError, match="Add trials or minutes"):
        lab.search(max_cost_usd=5)


def test_it_learns_from_divergence_and_never_pays_for_it_again(home):
    lab = Lab(home, lambda recipe, seed: None if recipe.adam_lr > 0.005 else bowl(recipe, seed))
    space = "adam_lr = { low = 1e-3, high = 1, log = true }"
    report = lab.search(space, trials=12, confirm=0)

    assert 0 < report.figures["failed_trials"] < 8  # three quarters of the range diverge
    wild = [request.recipe.adam_lr for request in lab.trained if request.recipe.adam_lr > 0.005]
    assert wild == sorted(wild, reverse=True), "it went beyond a rate that had diverged"
    assert 0.003 < report.figures["best"]["adam_lr"] <= 0.005
    lab.search(space, trials=12, confirm=0)
    assert len(lab.trained) == 12


def test_a_loss_that_explodes_and_stays_finite_has_diverged(home):
    lab = Lab(home, lambda recipe, seed: 5e10 if recipe.adam_lr == 1 else bowl(recipe, seed))
    assert lab.search("adam_lr = [0.01, 1]", trials=2, confirm=0).figures["failed_trials"] == 1


def test_if_no_trial_reaches_the_target_the_lowest_loss_stands(home):
    report = Lab(home).search("", goal="steps", target_loss=2.0, trials=3, confirm=0)
    assert report.figures["best"] == {"steps": 16}
    assert "space.steps" in " ".join(report.findings())


def test_minutes_that_cannot_hold_one_paid_trial_are_refused(home):
    lab = Lab(home)
    lab.usd_per_s = 0.01
    with pytest.raises(SpeedrunError, match="Raise its minutes"):
        lab.search(minutes=0.01)
    assert lab.trained == []


def test_a_search_in_which_all_diverges_says_so(home):
    with pytest.raises(SpeedrunError, match="None of tune's 5 trials finished: diverged"):
        Lab(home, lambda recipe, seed: None).search(trials=5)


def test_a_winner_that_fails_on_a_fresh_seed_gets_no_mean(home):
    lab = Lab(home, lambda r, seed: None if seed == 2 and r.adam_lr == 0.02 else bowl(r, seed))
    report = lab.search("adam_lr = [0.0036, 0.02]", trials=9)
    assert report.figures["best_val_loss"] is None
    assert "winner: 1 failed on 3 fresh seeds" in report.findings()


def test_a_small_space_is_tried_once_and_an_edge_is_named(lab):
    report = lab.search("adam_lr = [0.001, 0.002, 0.004]", trials=9, confirm=0)

    assert sorted(r.recipe.adam_lr for r in lab.trained) == [0.001, 0.002, 0.004]
    assert (report.figures["ended_by"], report.figures["at_edge"]) == ("space", ["adam_lr"])
    assert any("high edge" in finding for finding in report.findings())


def test_points_that_cannot_train_are_passed_over(lab):
    lab.search("heads = [2, 3, 4]", trials=9, confirm=0)
    assert sorted(r.recipe.heads for r in lab.trained) == [2, 4]
    with pytest.raises(SpeedrunError, match=r"No point .* can train\. width is 32"):
        lab.search("heads = [3, 5]", trials=9)


def test_the_fewest_steps_are_proven_by_a_whole_schedule(home):
    lab = Lab(home, overrides={"muon_lr": 0.002})
    space = f"{RATES}, steps = {{ low = 8, high = 400 }}"
    report = lab.search(space, goal="steps", target_loss=5.0, trials=14, confirm=0)

    assert 91 <= report.figures["best"]["steps"] <= 100  # with seed 0's luck, 91 are needed
    assert report.best.val_loss <= 5.0
    assert not any(r.recipe.stop_at_target for r in lab.trained)


def test_a_short_search_does_not_end_on_near_misses():
    """The loss lies above the line through any two lengths, as that of a real sprint did."""
    space = {"steps": Range(30, 480), "share": Range(0.2, 0.9)}
    goal, trials = FewestSteps(space, {"steps": 240, "share": 0.5}, 0, 3.91), []
    for _ in range(5):
        point = next(goal.candidates(trials))
        saved = math.log(240 / point["steps"])
        loss = 3.81 + 0.68 * saved - 0.24 * saved**2 + (point["share"] - 0.5) ** 2
        trials.append(SimpleNamespace(point=point, val_loss=loss, run=True))

    assert 206 <= goal.best(trials).point["steps"] <= 208  # 206 are needed


def test_steps_need_a_target(lab):
    with pytest.raises(SpeedrunError, match="Add the loss to reach"):
        lab.searcher(goal="steps", trials=3)


def test_runs_of_other_settings_are_not_its_trials(lab):
    lab.search(trials=2, confirm=0)
    lab.options["overrides"] = {"clip_norm": 1}
    lab.search(trials=2, confirm=0)
    assert [r.recipe.clip_norm for r in lab.trained] == [None, None, 1, 1]
