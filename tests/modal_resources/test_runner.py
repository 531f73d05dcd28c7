"""The cap, and what else keeps a Dagster run from spending. A local store stands in for Modal's."""

from unittest import mock

import pytest

from modal_resources import runner as runner_module
from modal_resources.dispatch import see_through
from modal_resources.local import LocalBackend
from modal_resources.planning.request import resolve
from modal_resources.supervisor.protocol import STOPPED
from speedrun_assets.catalog import Catalog
from speedrun_assets.selection import Selection
from tests.support.homes import finished, interrupted, open_runner
from tests.support.launches import job
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.results import Attempt, Ending, Ledger

FULL = {"target": "modal", "scale": "full"}


class Cloud(LocalBackend):
    """Its jobs end at once, without a result."""

    def __init__(self, home):
        super().__init__(home)
        self.launches, self.live = [], set()

    def prepare(self, source, need, on_progress):
        return job("any").data

    def submit(self, launch):
        self.launches.append(launch)
        return True

    def is_live(self, run):
        return run in self.live

    def follow(self, run):
        self.live.discard(run)
        yield []


def cloud_runner(home, **options):
    home.mkdir(exist_ok=True)
    runner = open_runner(home, **FULL | options)
    runner.backend = Cloud(home)
    return runner


def train(runner, asset):
    return runner.carry_out(runner.plan(resolve(EXPERIMENTS[asset], runner.settings)), mock.Mock())


def spend(home, run, usd):
    codec.write(home / run.path / layout.LEDGER, Ledger((Attempt(0.0, usd, 1.0),)))


def test_earlier_attempts_count_and_the_refusal_says_so(home):
    spend(home, interrupted(home, "tyler_step_1", **FULL).run, 9.4)
    runner = cloud_runner(home)
    with pytest.raises(SpeedrunError, match=r"\$17.3\d on top of the \$9.40 already spent"):
        train(runner, "tyler_step_1")
    assert runner.backend.launches == []


def test_a_running_job_counts_but_watching_it_is_never_refused(home):
    runner, catalog = cloud_runner(home, max_cost_usd=17.0), Catalog.load(home)
    runner.backend.live.add(interrupted(home, "tyler_step_1", **FULL).run)
    Selection(catalog, runner, ["tyler_step_1"]).require_budget()
    with pytest.raises(SpeedrunError, match="over the cap"):
        Selection(catalog, runner, ["tyler_step_1", "tyler_step_6"]).require_budget()


def test_a_job_gets_what_an_attached_one_left_of_the_cap(home):
    runner = cloud_runner(home)
    runner.backend.live.add(run := interrupted(home, "tyler_step_1", **FULL).run)
    plans = runner.plan(resolve(EXPERIMENTS["tyler_step_1"], runner.settings))
    finished(home, "tyler_step_1", **FULL)
    spend(home, run, 12.0)
    runner.carry_out(plans, mock.Mock())

    with pytest.raises(SpeedrunError, match="no result"):
        train(runner, "tyler_step_6")
    assert runner.backend.launches[0].max_cost_usd == pytest.approx(8.0)


def test_nothing_is_launched_after_a_job_that_was_cancelled_or_failed(home):
    runner = cloud_runner(home, max_cost_usd=100.0)
    with pytest.raises(SpeedrunError, match="no result"):
        train(runner, "tyler_step_4")
    with pytest.raises(SpeedrunError, match="Nothing more was launched, because tyler_step_4"):
        train(runner, "tyler_step_5")
    assert len(runner.backend.launches) == 1


def test_a_killed_job_may_be_launched_again_and_its_error_holds_the_log(home):
    runner = cloud_runner(home, max_cost_usd=100.0)
    run = interrupted(home, "tyler_step_4", **FULL).run
    (home / run.path / layout.OUTPUT).write_text("early\n" * 5000 + "last words")
    for _ in range(2):
        with pytest.raises(SpeedrunError, match="was killed") as raised:
            train(runner, "tyler_step_4")
    facts = raised.value.facts
    assert (raised.value.passing, facts["cause"], len(runner.backend.launches)) == (
        True,
        "killed",
        2,
    )
    assert facts["log_tail"].endswith("last words") and len(facts["log_tail"]) < 5000

    with pytest.raises(SpeedrunError, match="over the cap") as raised:
        train(cloud_runner(home, max_cost_usd=0.01), "tyler_step_4")
    assert (raised.value.passing, raised.value.facts) == (False, {"cause": "over_budget"})


@pytest.mark.parametrize(("ending", "launches"), [(STOPPED, 1), (Ending("failed", "A bug."), 2)])
def test_here_a_cancelled_job_ends_the_selection_and_a_failed_one_does_not(home, ending, launches):
    runner = cloud_runner(home, target="local", scale="smoke")
    runner.backend.ending = lambda run: ending
    for asset in ("tyler_step_4", "tyler_step_5"):
        with pytest.raises(SpeedrunError):
            train(runner, asset)
    assert len(runner.backend.launches) == launches


def test_another_runner_goes_on_from_a_tally(home):
    first, second = cloud_runner(home, max_cost_usd=100.0), cloud_runner(home, max_cost_usd=100.0)
    first.budget.spent_usd = 3.0
    with pytest.raises(SpeedrunError, match="no result"):
        train(first, "tyler_step_4")
    second.tally = first.tally
    assert second.budget.left_usd == 97
    with pytest.raises(SpeedrunError, match="Nothing more was launched"):
        train(second, "tyler_step_5")


def test_a_month_counts_what_runs_at_its_estimate_and_what_ended_at_its_cost(home, monkeypatch):
    def runner(live=()):
        made = cloud_runner(home, monthly_budget_usd=20.0)
        made.backend.live.update(live)
        return made

    spend(home, run := interrupted(home, "tyler_step_6", **FULL).run, 1.0)  # before this month
    estimate_usd = (
        runner().plan(resolve(EXPERIMENTS["tyler_step_6"], runner().settings))[0].cost_usd
    )
    with pytest.raises(SpeedrunError, match="no result"):
        train(cloud_runner(home), "tyler_step_6")  # it counts, though no budget was set then
    assert runner([run]).budget.month_left_usd == pytest.approx(20 - estimate_usd)

    spend(home, run, 9.0)
    last = runner()
    with pytest.raises(SpeedrunError, match=r"\$12.00 is left of this month's") as raised:
        train(last, "tyler_step_1")
    assert not (raised.value.passing or last.backend.launches)
    with pytest.raises(SpeedrunError, match="no result"):
        train(last, "tyler_step_3")
    assert last.backend.launches[0].max_cost_usd == pytest.approx(12.0)

    monkeypatch.setattr("time.strftime", lambda _: "2100-01")
    assert runner().budget.month_left_usd == 20


@pytest.mark.parametrize(
    ("running", "refused"),
    [
        ({"owner": "ann"}, False),
        ({"seed": 1}, False),
        ({"seed": 1, "owner": "ann"}, False),
        ({}, True),
    ],
)
def test_only_ones_own_job_on_the_same_seed_is_taken_for_a_repeat(home, running, refused):
    runner = cloud_runner(home, max_cloud_jobs=1 if "owner" in running else 2)
    theirs = interrupted(home, "tyler_step_6", overrides={"muon_lr": 0.1}, **FULL, **running)
    runner.backend.live.add(theirs.run)
    with pytest.raises(SpeedrunError, match="already has a job" if refused else "no result"):
        train(runner, "tyler_step_6")
    assert len(runner.backend.launches) == (not refused)


def test_the_log_of_a_resumed_run_starts_where_the_run_does(home):
    runner, reporter = cloud_runner(home), mock.Mock()
    run = interrupted(home, "tyler_step_6", **FULL).run
    events = EventWriter(home / run.path / layout.EVENTS)
    for kind, step in [("start", 0), ("val", 0), ("train", 4), ("checkpoint", 4)]:
        events.emit(kind, step=step)

    def follow(_):
        for kind, step in [("note", None), ("train", 3), ("start", 4), ("train", 5)]:
            events.emit(kind, step=step)
        yield events.history

    runner.backend.follow = follow
    with pytest.raises(SpeedrunError, match="no result"):
        runner.carry_out(
            runner.plan(resolve(EXPERIMENTS["tyler_step_6"], runner.settings)), reporter
        )
    told = [(call.args[1].kind, call.args[1].data["step"]) for call in reporter.event.mock_calls]
    assert told == [("note", None), ("start", 4), ("train", 5)]


def test_a_second_ctrl_c_says_that_the_job_may_not_have_stopped():
    backend, reporter, run = mock.Mock(), mock.Mock(), layout.RunId("tyler_step_3", "ab" * 8)
    backend.store.read.side_effect = FileNotFoundError
    backend.follow.side_effect = backend.cancel.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        see_through(backend, [run], mock.Mock(), reporter, usd_per_s=0.01, owner="me")
    last = reporter.say.call_args.args[0]
    assert "may still be running" in last
    assert f"`speedrun cancel {run.name} --target modal`" in last


def test_code_edited_after_planning_is_not_run_under_the_old_fingerprint(home, monkeypatch):
    runner = cloud_runner(home)
    monkeypatch.setattr(runner_module, "read_code", lambda family: "edited")
    with pytest.raises(SpeedrunError, match="code has changed"):
        train(runner, "tyler_step_6")
    assert runner.backend.launches == []


def test_traces_are_priced_on_the_machines_that_will_make_them(home):
    finished(home, "modded_nanogpt", **FULL)
    catalog, selection = Catalog.load(home), ["modded_nanogpt_traces"]
    assert Selection(catalog, cloud_runner(home, gpu="L40S:1"), selection).cost_usd > 4
    with pytest.raises(SpeedrunError, match="no finished run at smoke scale"):
        Selection(catalog, cloud_runner(home, scale="smoke"), selection).require_budget()


def test_downstream_assets_take_the_run_that_training_reuses(home):
    intact = finished(home)
    (home / finished(home, take=2).id.path / layout.WEIGHTS).unlink()
    selection = Selection(Catalog.load(home), open_runner(home), ["tyler_step_3_eval"])
    assert selection.finished("tyler_step_3").id == intact.id


def test_an_old_runs_damaged_ledger_does_not_block_a_new_run(home):
    (home / finished(home, seed=1, **FULL).id.path / layout.LEDGER).write_text("")
    runner = cloud_runner(home)
    assert (
        "published" in runner.plan(resolve(EXPERIMENTS["tyler_step_3"], runner.settings))[0].basis
    )
