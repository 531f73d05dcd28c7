import pytest

from speedrun_assets import checks
from speedrun_assets.assets.check_results import check_results
from speedrun_assets.reports.figures import mfu, record_obstacles, summarize
from tests.support.homes import finished, open_runner
from training_code.data.shards import write_shard
from training_code.data.spec import Dataset
from training_code.recipes import EXPERIMENTS
from training_code.runs import layout

pytestmark = pytest.mark.usefixtures("no_hub")

FULL = {"target": "modal", "scale": "full"}


def apply(check, run, home):
    return check(run, EXPERIMENTS[run.id.asset], open_runner(home).runs)


def published(asset, **moved):
    """Its curve, with the losses at some steps moved: `at_128=0.5`."""
    curve = EXPERIMENTS[asset].published.curve
    return {step: loss + moved.get(f"at_{step}", 0) for step, loss in curve}


@pytest.mark.parametrize(
    ("losses", "passed"), [({0: 11, 8: 9}, True), ({0: 11, 8: 12}, False), ({8: 9}, None)]
)
def test_loss_fell(home, losses, passed):
    assert apply(checks.loss_fell, finished(home, losses=losses), home).passed is passed


def test_checkpoint_loads(home):
    run = finished(home)
    assert apply(checks.checkpoint_loads, run, home).passed
    (home / run.id.path / layout.WEIGHTS).write_text("other")
    assert apply(checks.checkpoint_loads, run, home).passed is False
    run = finished(home, result={"reloaded_val_loss": 7.001})
    assert apply(checks.checkpoint_loads, run, home).passed is False


@pytest.mark.parametrize(
    ("asset", "moved", "options", "passed"),
    [
        ("tyler_step_3", {"at_5800": 0.009}, {}, True),
        ("tyler_step_3", {"at_5800": 0.011}, {}, False),
        ("tyler_step_3", {"at_5800": -0.011}, {}, False),
        ("tyler_step_3", {"at_1024": 0.2}, {}, False),
        ("tyler_step_3", {}, {"gpu": "L40S:2"}, True),
        ("tyler_step_3", {}, {"overrides": {"muon_lr": 0.001}}, None),
        ("tyler_step_3", {}, {"data": "fineweb-edu"}, None),
        ("tyler_step_1", {"at_24576": 0.05}, {}, None),
        ("modded_nanogpt", {}, {}, True),
    ],
)
def test_matches_published(home, asset, moved, options, passed):
    run = finished(home, asset, losses=published(asset, **moved), **FULL, **options)
    finding = apply(checks.matches_published, run, home)
    assert finding.passed is passed
    assert ("+0.0500" in finding.description) == (asset == "tyler_step_1")


@pytest.mark.parametrize(
    ("moved", "options", "passed"),
    [
        (0.04, {}, True),
        (0.06, {}, False),
        (0, {"overrides": {"precision": "float32"}}, True),
        (0, {"overrides": {"muon_lr": None}}, None),
        (0, {"data": "builtin"}, None),
    ],
)
def test_a_sprint_is_held_to_its_stored_curve(home, moved, options, passed):
    losses = {step: loss + moved for step, loss in EXPERIMENTS["tyler_step_3"].sprint.curve}
    run = finished(home, losses=losses, scale="sprint", **options)
    assert apply(checks.matches_published, run, home).passed is passed


def test_a_check_that_does_not_apply_is_not_evaluated(home):
    finding = apply(checks.matches_published, finished(home), home)
    assert check_results({checks.matches_published: [finding]}) == []
    series = [checks.Finding(True, "near"), finding, checks.Finding(False, "far")]
    (worst,) = check_results({checks.matches_published: series})
    assert (worst.passed, worst.description) == (False, "far")


def test_files_intact(home):
    path = home / layout.DATA / "val.bin"
    file = write_shard(path, [1, 2, 3])
    data = Dataset(name="", version="", folder=".", val=file, train=(), pass_tokens=0)
    assert checks.files_intact(data, open_runner(home).runs).passed
    write_shard(path, [1, 2, 4])
    finding = checks.files_intact(data, open_runner(home).runs)
    assert finding.passed is False
    assert "val.bin" in finding.description


def test_drift_is_measured_against_the_same_setup_only(home):
    history = [finished(home, time_s=10.0), finished(home, seed=1, time_s=99.0)]
    assert checks.drift(history[1], history) is None
    assert checks.drift(finished(home, take=2, time_s=10.5), history) == []
    drifted = finished(home, take=3, time_s=12.0, losses={0: 11, 8: 7.02})
    assert checks.drift(drifted, [*history, drifted]) == [
        "The time drifted to 12.0 s from 10.0 s.",
        "The loss drifted to 7.0200 from 7.0000.",
    ]


@pytest.mark.parametrize(
    ("asset", "options", "obstacle"),
    [
        ("tyler_step_3", FULL, None),
        ("modded_nanogpt", FULL, None),
        ("tyler_step_3", {"data": "fineweb"}, "reduced to smoke scale"),
        ("tyler_step_3", FULL | {"result": {"resumed_from_step": 5}}, "resumed"),
        ("tyler_step_3", FULL | {"overrides": {"val_tokens": 8192}}, "validated on other tokens"),
        ("ddp_basic", FULL, "profiled"),
    ],
)
def test_what_stands_between_a_run_and_a_record(home, asset, options, obstacle):
    obstacles = record_obstacles(finished(home, asset, **options))
    assert obstacle in obstacles if obstacle else obstacles == []


def test_only_the_two_races_have_a_target(home):
    store, losses = open_runner(home).store, {0: 11, 4: 3.2, 8: 3.1}
    assert summarize(finished(home, losses=losses), store)["target_step"] is None
    assert summarize(finished(home, losses=losses, **FULL), store)["target_step"] == 4

    def sprint(**options):
        run = finished(home, losses={0: 7.6, 4: 3.94, 8: 3.92}, scale="sprint", **options)
        return summarize(run, store)["target_loss"], summarize(run, store)["target_step"]

    assert sprint() == (3.93, 8)
    assert sprint(data="builtin") == (None, None)
    assert sprint(overrides={"vocab": 4096}) == (None, None)
    assert sprint(overrides={"val_tokens": 2048}) == (None, None)


def test_mfu_of_the_published_step_3(home):
    on_4090s = {"device": "NVIDIA GeForce RTX 4090", "ranks": 2}
    run = finished(home, time_s=16_303.0, result=on_4090s, **FULL)
    # 6 x 123.6M weights and 56.6M for attention, 3.04B tokens, 2 x 165 TFLOP/s
    assert mfu(run) == pytest.approx(0.451, abs=0.001)
    assert mfu(finished(home)) is None
