"""The assets as a part of someone else's Dagster."""

import json
import pickle
from pathlib import Path

import dagster as dg
import psutil
import pytest

import speedrun_assets
from speedrun_assets.assets.session import AssetSession
from speedrun_assets.catalog import MISTAKE
from tests.support import cli
from tests.support.homes import finished
from tests.support.modal_server import modal_cloud  # noqa: F401
from training_code.errors import SpeedrunError
from training_code.evaluation import load_model
from training_code.runs import layout

HOW_TO = Path(__file__).parents[2] / "docs" / "dagster.md"
STEP_3 = dg.AssetKey(["gpt", "tyler_step_3"])
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as opened:
        yield opened


@pytest.fixture
def lab(home, instance):
    return Lab(home, instance)


class Lab:
    """Our assets under a prefix, and one of its own that keeps what it receives."""

    def __init__(self, home, instance):
        self.home, self.instance, self.received = home, instance, []

    def definitions(self, **settings):
        @dg.asset(
            ins={"run": dg.AssetIn(STEP_3)}, automation_condition=dg.AutomationCondition.eager()
        )
        def registry(run: speedrun_assets.Run) -> None:
            self.received.append(run)

        settings = {"home": str(self.home), "scale": "smoke"} | settings
        gpt = speedrun_assets.definitions(
            key_prefix="gpt", settings=settings, retry_policy=dg.RetryPolicy(max_retries=1)
        )
        return dg.Definitions.merge(dg.Definitions(assets=[registry]), gpt)

    def materialize(self, *names, **settings):
        keys = [dg.AssetKey(name if name == "registry" else ["gpt", name]) for name in names]
        job = self.definitions(**settings).resolve_implicit_global_asset_job_def()
        return job.execute_in_process(
            QUIET, self.instance, asset_selection=keys, raise_on_error=False
        )

    def page(self, name):
        event = self.instance.get_latest_materialization_event(dg.AssetKey(["gpt", name]))
        return {key: each.value for key, each in event.asset_materialization.metadata.items()}


def retries(result):
    return sum(event.is_step_up_for_retry for event in result.all_events)


def test_it_changes_nothing_outside_its_own_and_can_be_there_twice():
    @dg.asset(group_name="ladder")
    def leaderboard() -> None: ...

    theirs = dg.Definitions(
        assets=[leaderboard],
        jobs=[dg.define_asset_job("everything", [leaderboard])],
        resources={"session": object()},
        executor=dg.multiprocess_executor,
    )
    a, b = (speedrun_assets.definitions(key_prefix=prefix) for prefix in ("a", ["b", "c"]))
    defs = dg.Definitions.merge(theirs, a, b)

    dg.Definitions.validate_loadable(defs)
    assert defs.resolve_job_def("everything").executor_def.name == "multiprocess"
    ours = defs.resolve_job_def("b_c_everything").asset_layer.executable_asset_keys
    assert ours == {asset.key for asset in b.assets}
    assert defs.resolve_asset_graph().asset_keys_for_group("ladder") == {leaderboard.key}
    named = [each.name for each in (*a.jobs, *a.schedules, *a.sensors)]
    assert all(name.startswith("a_") for name in (*named, *a.resources))
    assert speedrun_assets.defs.executor is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"max_cost": 5}}, "Did you mean 'max_cost_usd'"),
        ({"settings": {"max_cost_usd": -1}}, "0 or more"),
        ({"config": "absent.toml"}, "absent.toml does not exist"),
        ({"key_prefix": "my lab"}, "letters, digits and underscores"),
        ({"corpus": "mine", "settings": {"data": "builtin"}}, "Keep one"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(SpeedrunError, match=message):
        speedrun_assets.definitions(**arguments)


def test_a_mistyped_file_leaves_the_built_in_assets_and_shows_its_error(tmp_path, home):
    (config := tmp_path / "lab.toml").write_text("[recipes.wide]\nparent = 'tyler_step3'")
    defs = speedrun_assets.definitions(config=config, settings={"home": str(home)})
    specs = {spec.key.path[0]: spec for spec in defs.resolve_all_asset_specs()}
    assert "tyler_step_3" in specs
    assert "Did you mean 'tyler_step_3'" in specs[MISTAKE].description


def test_downstream_gets_the_run_that_is_shown_and_a_reused_one_sets_nothing_off(lab, home):
    first, other = finished(home), finished(home, seed=1, losses={0: 11.0, 8: 6.0})
    cursor = None

    def requested():
        nonlocal cursor
        tick = dg.evaluate_automation_conditions(lab.definitions(), lab.instance, cursor=cursor)
        cursor = tick.cursor
        return tick.get_num_requested(dg.AssetKey("registry"))

    assert "Materialize it first" in str(lab.materialize("registry").get_step_failure_events())
    assert lab.materialize("tyler_step_3", "registry").success
    requested()
    assert lab.materialize("tyler_step_3").success
    assert requested() == 0
    assert lab.materialize("tyler_step_3", "registry").success  # which is still not skipped
    assert requested() == 0
    assert lab.materialize("tyler_step_3", seed=1).success
    assert requested() == 1
    assert lab.materialize("registry").success

    shown = [(run.fingerprint, run.val_loss) for run in pickle.loads(pickle.dumps(lab.received))]
    assert shown == [(first.id.fingerprint, 7.0)] * 2 + [(other.id.fingerprint, 6.0)]


def test_checks_that_do_not_apply_are_left_out_and_drift_is_one(lab, home):
    def evaluated():
        result = lab.materialize("tyler_step_3")
        assert result.success
        return {check.check_name: check.passed for check in result.get_asset_check_evaluations()}

    finished(home)
    assert evaluated() == {"loss_fell": True, "checkpoint_loads": True}
    finished(home, take=2, time_s=20.0)
    assert evaluated()["no_drift"] is False


def test_a_page_has_its_parent_its_gain_and_its_best_full_scale_result(lab, home, no_hub):
    description = lab.definitions().resolve_assets_def(STEP_3).descriptions_by_key[STEP_3]
    assert "[tyler_step_2](/assets/gpt/tyler_step_2)" in description
    assert "`muon_lr` none → 0.00036" in description

    earlier = {"scale": "full", "val_loss": 3.27, "train_time_s": 9.0, "data": "fineweb"}
    lab.instance.report_runless_asset_event(dg.AssetMaterialization(STEP_3, metadata=earlier))
    finished(home)
    finished(home, "tyler_step_2", losses={0: 11.0, 8: 9.0}, overrides={"adam_lr": 0.1})
    assert lab.materialize("tyler_step_3").success
    assert "Materialize tyler_step_2" in lab.page("tyler_step_3")["gain_to_measure"]
    finished(home, "tyler_step_2", losses={0: 11.0, 8: 7.5}, time_s=12.0)
    assert lab.materialize("tyler_step_3").success

    page = lab.page("tyler_step_3")
    gain = " ".join(page["gain"].split())
    assert "-0.5000 in loss, -2.0 s** Against tyler_step_2. Published, at full scale: 1." in gain
    assert page["best_full_scale"].records[0].data["val_loss"] == 3.27
    assert page["best_full_scale"].schema.columns[0].name == "val_loss"  # a laptop shows three
    tags = lab.instance.get_latest_materialization_event(STEP_3).asset_materialization.tags
    assert (tags["scale"], tags["target"]) == ("smoke", "local")


def test_an_evaluation_follows_the_run_that_is_shown_or_says_that_it_does_not(
    lab, home, monkeypatch
):
    from training_code.runs.eval_queries import Answer

    answer = Answer(samples=("words",))
    monkeypatch.setattr("speedrun_assets.assets.evaluation.evaluate", lambda *_: answer)
    changed = finished(home, overrides={"steps": 16}).id
    finished(home)
    seeded = finished(home, seed=2).id
    assert lab.materialize("tyler_step_3", overrides={"steps": 16}).success

    assert lab.materialize("tyler_step_3_eval").success
    page = lab.page("tyler_step_3_eval")
    assert (page["run"], "warning" in page) == (str(changed), False)

    assert lab.materialize("tyler_step_3_eval", seed=2).success
    page = lab.page("tyler_step_3_eval")
    assert (page["run"], changed.name in page["warning"]) == (str(seeded), True)


def test_a_refusal_over_the_cap_is_not_retried(lab, modal_cloud):  # noqa: F811
    result = lab.materialize("tyler_step_3", target="modal", max_cost_usd=0.0)
    (failure,) = result.get_step_failure_events()
    facts = failure.step_failure_data.user_failure_data.metadata
    assert (facts["cause"].value, retries(result)) == ("over_budget", 0)
    assert not modal_cloud.calls


def test_an_interruption_is_not_retried(lab, home, monkeypatch):
    def interrupt(*_):
        raise dg.DagsterExecutionInterruptedError

    finished(home)
    monkeypatch.setattr(AssetSession, "train", interrupt)
    result = lab.materialize("tyler_step_3", "registry")
    assert (result.success, retries(result), lab.received) == (False, 0, [])


@pytest.mark.soak
def test_a_killed_rank_is_retried_and_ends_with_the_weights_of_an_unbroken_run(lab, monkeypatch):
    settings = {"overrides": {"steps": 40}, "checkpoint_every": 4}
    report, killed = AssetSession.event, []

    def kill_at_a_checkpoint(session, run, event):
        report(session, run, event)
        if event.kind == "checkpoint" and not killed:
            for process in psutil.process_iter(["environ", "cmdline"]):
                is_ours = str(lab.home / run.path) in " ".join(process.info["cmdline"] or ())
                if is_ours and "RANK" in (process.info["environ"] or ()):
                    killed.append(process)
            killed[-1].kill()

    monkeypatch.setattr(AssetSession, "event", kill_at_a_checkpoint)
    result = lab.materialize("tyler_step_3", "registry", **settings)
    assert (result.success, retries(result)) == (True, 1)
    assert lab.materialize("tyler_step_3", "registry", force=True, **settings).success

    broken, unbroken = lab.received
    assert (broken.resumed_from_step >= 4, unbroken.resumed_from_step) == (True, None)
    assert broken.weights_sha256 == unbroken.weights_sha256
    assert unbroken.load_model().generate("We", max_tokens=2)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("local", marks=pytest.mark.exhaustive),
        pytest.param("modal", marks=pytest.mark.soak),
    ],
)
def test_the_how_to_runs_from_another_folder(target, home, tmp_path, request):
    if target == "modal":
        request.getfixturevalue("modal_cloud")
    (project := tmp_path / "lab").mkdir()
    (project / "lab.py").write_text(HOW_TO.read_text().split("```python\n")[1].split("```")[0])
    (project / "speedrun.toml").write_text("[recipes.mine]\nparent = 'tyler_step_3'")
    (project / "texts").mkdir()
    lines = (json.dumps({"text": f"Story {n} is about {n % 7} cats. " * 5}) for n in range(300))
    (project / "texts" / "stories.jsonl").write_text("\n".join(lines))
    config = {"resources": {"gpt_speedrun": {"config": {"gpu": "L4"}}}} if target == "modal" else {}

    outcome = cli.dagster(
        *("asset", "materialize", "-f", project / "lab.py", "-a", "defs"),
        *("--config-json", json.dumps(config)),
        *("--select", "my_corpus,gpt/fineweb_shards,gpt/tyler_step_3,registry,leaderboard"),
        home=home,
        SPEEDRUN_TARGET=target,
    )

    assert outcome.code == 0, outcome.err[-5000:]
    (model,) = (project / "models").iterdir()
    assert "texts" in json.loads((model / layout.JOB).read_text())["data"]["name"]
    assert load_model(model).generate("Story", max_tokens=2)
    got = cli.invoke("get", "tyler_step_3", "--to", "copy", "--target", target, "--json", home=home)
    assert got.json["fingerprint"] == model.name


def test_get_copies_the_run_that_is_shown_and_overwrites_nothing_else(home, tmp_path):
    shown, newer = finished(home).id, finished(home, seed=1).id
    assert cli.invoke("run", "tyler_step_3", home=home).code == 0

    def get(name, *flags):
        return cli.invoke("get", name, *flags, "--json", home=home)

    assert get("tyler_step_3").json["fingerprint"] == shown.fingerprint
    folder = tmp_path / "tyler_step_3"
    assert get(newer).json["dir"] == str(folder)
    assert newer.fingerprint in (folder / layout.JOB).read_text()
    assert (folder / layout.WEIGHTS).read_text() == "weights"
    assert not (folder / layout.CHECKPOINTS).exists()

    (folder / layout.JOB).unlink()
    assert "is in the way" in get("tyler_step_3").refusal
    assert "among the stored runs" in get(shown, "--to", home / newer.path).refusal
    (home / shown.path / layout.WEIGHTS).write_text("other")
    assert "has been altered" in get(shown, "--to", "new").refusal
