import dataclasses
import shlex

import pytest

from modal_resources.local import LocalBackend
from modal_resources.planning import request
from modal_resources.planning.request import resolve
from modal_resources.pruning import Pruner
from modal_resources.runs import Runs
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted, open_runner, request_for
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.files import publish

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.fixture
def live(monkeypatch):
    runs = set()
    monkeypatch.setattr(LocalBackend, "is_live", lambda self, run: run in runs)
    return runs


def decide(home, **options):
    runner = open_runner(home, **options)
    (plan,) = runner.plan(resolve(EXPERIMENTS["tyler_step_3"], runner.settings))
    return plan.decision


def outline(decision):
    return decision.action, decision.run.take, decision.from_step


def test_the_one_rule(home, live):
    assert outline(decide(home)) == ("start", 1, 0)
    interrupted(home, step=None)
    assert outline(decide(home)) == ("start", 1, 0)
    live.add(interrupted(home, step=4).run)
    assert outline(decide(home)) == ("attach", 1, 4)
    live.clear()
    assert outline(decide(home)) == ("resume", 1, 4)
    finished(home)
    assert outline(decide(home)) == ("reuse", 1, 0)


def test_force_makes_a_new_take_and_continues_an_interrupted_one(home):
    finished(home)
    assert outline(decide(home, force=True)) == ("start", 2, 0)
    interrupted(home, take=2, step=3)
    assert outline(decide(home, force=True)) == ("resume", 2, 3)
    assert outline(decide(home)) == ("reuse", 1, 0)
    finished(home, take=2)
    assert outline(decide(home)) == ("reuse", 2, 0)


@pytest.mark.parametrize(
    ("harm", "said"),
    [(lambda path: path.unlink(), "deleted"), (lambda path: path.write_text("weighty"), "altered")],
)
def test_a_result_without_its_weights_is_rebuilt_from_its_checkpoints(home, harm, said):
    run = finished(home).id
    assert decide(home).action == "reuse"
    harm(home / run.path / layout.WEIGHTS)

    decision = decide(home)

    assert outline(decision) == ("resume", 2, 4)
    assert decision.continues == run
    assert said in decision.notes[0]


def test_a_damaged_result_is_left_alone_and_a_newer_one_refused(home):
    path = home / finished(home).id.path / layout.RESULT
    path.write_text("{")
    assert decide(home).run.take == 2
    path.write_text('{"format": 99}')
    with pytest.raises(codec.NewerFormatError):
        decide(home)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"seed": 1}, True),
        ({"overrides": {"adam_lr": "0.01"}}, True),
        ({"procs": 2}, True),
        ({"data": "fineweb"}, True),
        ({"scale": "tiny"}, True),
        ({"notes": "hello"}, False),
        ({"profiler": True}, False),
        ({"checkpoint_every": 2}, False),
        ({"max_cost_usd": 5.0}, False),
        ({"num_chunks": 50}, False),
        ({"overrides": {"adam_lr": "3.6e-3"}}, False),
    ],
)
def test_the_fingerprint_holds_what_decides_the_result(home, options, counts):
    assert (
        request_for(home, **options).key.fingerprint != request_for(home).key.fingerprint
    ) == counts


@pytest.mark.parametrize("version", ["torch_version", "code_version_of"])
def test_so_do_the_versions_of_torch_and_of_our_code(home, monkeypatch, version):
    before = request_for(home).key.fingerprint
    monkeypatch.setattr(request, version, lambda *_: "other")
    assert request_for(home).key.fingerprint != before


def test_work_left_on_other_hardware_is_pointed_out_and_can_be_resumed(home):
    earlier = interrupted(home, procs=2).run
    assert f"--resume {earlier.name}" in decide(home).notes[0]

    decision = decide(home, resume=earlier.name)

    assert outline(decision) == ("resume", 1, 4)
    assert decision.continues == earlier != decision.run


def test_a_continuation_that_dies_before_saving_still_knows_its_origin(home):
    earlier = interrupted(home, procs=2).run
    interrupted(home, step=None, continues=earlier)
    assert decide(home).continues == earlier


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"overrides": {"steps": 16}}, "--set steps=16"),
        ({"seed": 3}, "--seed 3"),
        ({"scale": "tiny"}, "--scale tiny"),
        ({"data": "fineweb"}, "other data"),
        ({"step": None}, "no checkpoint"),
    ],
)
def test_resuming_another_experiment_is_refused_with_the_remedy(home, options, remedy):
    earlier = interrupted(home, procs=2, **options).run
    with pytest.raises(SpeedrunError, match=remedy):
        decide(home, resume=earlier.name)


def test_resuming_a_live_or_unknown_run_is_refused(home, live):
    live.add(earlier := interrupted(home, procs=2).run)
    with pytest.raises(SpeedrunError, match="speedrun cancel"):
        decide(home, resume=earlier.name)
    with pytest.raises(SpeedrunError, match=f"Did you mean '{earlier.name}'"):
        decide(home, resume=earlier.name[:-1])


def test_a_measured_time_replaces_the_published_one(home):
    on_modal = {"target": "modal", "scale": "full"}
    runner = open_runner(home, **on_modal)
    runner.backend = LocalBackend(home)
    (published,) = runner.plan([placed := request_for(home, **on_modal)])
    run = finished(home, time_s=600.0, seed=7, **on_modal).id
    half = dataclasses.replace(placed, work=placed.work.changed({"steps": 2900}))

    first, second, shorter = runner.plan([placed, dataclasses.replace(placed, seed=1), half])

    assert "published 16,303 s" in published.basis
    assert str(run) in first.basis
    # That run held its machines for 605 s, as a later one of a series does. This one must start.
    assert (first.seconds, second.seconds, shorter.seconds) == pytest.approx((645, 600, 300))
    assert first.cost_usd == pytest.approx(645 * runner.usd_per_s(placed.hardware))


def test_a_time_that_stalled_is_no_guide(home):
    run = finished(home, seed=7)
    stalled = dataclasses.replace(run.result, stalls=("it shared its cores",))
    codec.write(home / run.id.path / layout.RESULT, stalled)
    (plan,) = open_runner(home).plan([request_for(home)])
    assert "a guess" in plan.basis


def test_resuming_takes_whichever_checkpoint_is_further(home):
    earlier = interrupted(home, procs=2, step=7).run
    interrupted(home, step=1)
    assert f"--resume {earlier.name}" in decide(home).notes[0]
    assert outline(decide(home, resume=earlier.name)) == ("resume", 2, 7)
    interrupted(home, step=8)
    assert outline(decide(home, resume=earlier.name)) == ("resume", 1, 8)
    assert decide(home).notes == ()


def test_an_interrupted_forced_series_keeps_what_it_finished(home):
    def actions():
        runner = open_runner(home, runs=2, force=True)
        return [
            outline(p.decision)
            for p in runner.plan(resolve(EXPERIMENTS["tyler_step_3"], runner.settings))
        ]

    for seed, take in ((0, 1), (1, 1), (0, 2)):
        finished(home, seed=seed, take=take)
    interrupted(home, seed=1, take=2)
    assert actions() == [("reuse", 2, 0), ("resume", 2, 4)]
    finished(home, seed=1, take=2)
    assert actions() == [("start", 3, 0), ("start", 3, 0)]


def test_pruning_spares_what_is_running_resumable_or_a_result(home, live):
    backend = LocalBackend(home)
    done, stopped = finished(home).id, interrupted(home, seed=1).run
    origin = interrupted(home, seed=2, procs=2).run
    live.add(interrupted(home, seed=2, continues=origin).run)
    publish(home / "cache" / "cpu-torch-2" / "triton" / "kernel", "compiled")

    def pruner(**options):
        return Pruner(backend=backend, runs=Runs(backend.store), owner=None, **options)

    def paths(**options):
        return {item.path for item in pruner(**options).find()}

    assert paths(interrupted=False) == {done.path / layout.CHECKPOINTS}
    assert paths(interrupted=True) == {run.path / layout.CHECKPOINTS for run in (done, stopped)}

    agreed = pruner(interrupted=True).find()
    live.add(stopped)  # while the user was being asked
    pruner(interrupted=True).remove(agreed)
    assert not (home / done.path / layout.CHECKPOINTS).exists()
    assert (home / stopped.path / layout.CHECKPOINTS).exists()
    assert decide(home).action == "reuse"

    live.clear()
    assert "cache/cpu-torch-2/triton" in map(str, paths(interrupted=False))


@pytest.mark.parametrize(
    ("asset", "overrides"),
    [
        ("modded_nanogpt", {"lr_peaks": [1, 1, 2], "single_pass": True, "train_shards": 1}),
        ("tyler_step_3", {"muon_lr": None, "positions": "learned", "adam_lr": 1e-5}),
    ],
)
def test_the_flags_that_a_refused_resume_suggests_are_accepted(home, asset, overrides):
    earlier = interrupted(home, asset, procs=2, overrides=overrides).run
    command = ("plan", asset, "--resume", earlier.name, "--json")
    flags = invoke(*command, home=home).refusal.partition(" Add ")[2].strip().removesuffix(".")
    assert invoke(*command, *shlex.split(flags), home=home).json["action"] == "resume"
