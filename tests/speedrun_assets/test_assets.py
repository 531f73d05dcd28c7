"""Real jobs, through Dagster."""

import json
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from speedrun_assets.graph import build_definitions
from tests.support.cli import dagster, invoke
from tests.support.homes import finished, open_runner
from training_code.runs import layout


def instance(home):
    return dg.DagsterInstance.from_config(str(home / "dagster"))


def definitions(home, **options):
    settings = Settings.from_env(home=str(home), **options)
    return build_definitions(Catalog.load(home), settings)


def metadata(home, asset):
    event = instance(home).get_latest_materialization_event(dg.AssetKey(asset))
    return event and event.asset_materialization.metadata


def staleness(home, asset):
    graph, opened = definitions(home).resolve_asset_graph(), instance(home)
    resolver = CachingStaleStatusResolver(opened, graph, LoadingContextForTest(opened))
    return resolver.get_status(dg.AssetKey(asset))


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "my corpus.jsonl"
    lines = (json.dumps({"text": f"Story {n} is about {n % 7} cats. " * 5}) for n in range(300))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.soak
def test_a_training_asset_alone_prepares_its_data_and_is_then_reused(home, corpus):
    first = dagster(
        "asset", "materialize", "--select", "tyler_step_3", home=home, SPEEDRUN_DATA=str(corpus)
    )
    assert first.code == 0, first.err
    assert "step 8/8  val_loss" in first.err

    recorded = metadata(home, "tyler_step_3")
    assert recorded["val_loss"].value < recorded["initial_val_loss"].value
    assert isinstance(recorded["tokens"], dg.IntMetadataValue)
    assert isinstance(recorded["checkpoint"], dg.PathMetadataValue)
    assert "data:image/png;base64," in recorded["plot"].value
    assert "| muon_lr | none | 0.00036 |" in recorded["difference_from_parent"].value
    assert list(recorded)[:3] == ["curve", "summary", "gain_to_measure"]
    assert recorded["record_eligible"].value is False
    assert len(metadata(home, "fineweb_shards")["shards"].records) == 2
    intact = dg.AssetCheckKey(dg.AssetKey("fineweb_shards"), "files_intact")
    assert instance(home).get_latest_asset_check_evaluation_record(intact).evaluation.passed
    assert staleness(home, "tyler_step_3") == StaleStatus.FRESH

    again = invoke(
        "run", "tyler_step_3", "--data", corpus, "--notes", "x", "--json", home=home
    ).json
    assert again["reused"]
    assert again["weights_sha256"] == recorded["weights_sha256"].value
    (run,) = open_runner(home).runs.ids()
    assert len(open_runner(home).runs.ledger(run).attempts) == 1
    assert len(instance(home).get_runs()) == 3  # the data has one of its own

    invoke("data", "--data", corpus, "--num-chunks", 1, home=home)
    assert staleness(home, "tyler_step_3") == StaleStatus.FRESH
    corpus.write_text(corpus.read_text().replace("cats", "dogs"))
    invoke("data", "--data", corpus, home=home)
    assert staleness(home, "tyler_step_3") == StaleStatus.STALE


def test_a_diverging_run_fails_with_its_cause_and_materializes_nothing(home, corpus):
    outcome = invoke("run", "tyler_step_3", "--data", corpus, "--set", "adam_lr=1e30", home=home)
    assert "Training diverged" in outcome.refusal
    assert metadata(home, "tyler_step_3") is None
    run = instance(home).get_runs()[-1]
    (failure,) = instance(home).all_logs(run.run_id, dg.DagsterEventType.STEP_FAILURE)
    facts = failure.dagster_event.step_failure_data.user_failure_data.metadata
    assert (run.is_failure, facts["cause"].value) == (True, "diverged")
    assert Path(facts["log"].value).read_text().endswith(facts["log_tail"].value[-20:])


def test_too_little_data_is_refused_before_a_job_starts(home, tmp_path):
    (tmp_path / "short.txt").write_text("Far too short.")
    assert "short.txt" in invoke("run", "tyler_step_3", "--data", "short.txt", home=home).refusal
    assert not (home / layout.RUNS).exists()


def test_a_damaged_trace_fails_its_own_asset_by_name(home):
    run = finished(home).id
    (home / run.traces).mkdir(parents=True)
    (home / run.traces / "rank-0.pt.trace.json.gz").write_bytes(b"not a trace")

    outcome = invoke("run", "tyler_step_3", "--profiler", home=home)

    assert "rank-0.pt.trace.json.gz" in outcome.refusal
    assert metadata(home, "tyler_step_3")
    assert metadata(home, "tyler_step_3_traces") is None


@pytest.mark.exhaustive
def test_everything_materializes_at_smoke_scale(home, tmp_path):
    rows = tmp_path / "hellaswag.jsonl"
    row = {"activity_label": "Tea", "ctx": "She pours", "endings": list("abcd"), "label": 1}
    rows.write_text(json.dumps(row))

    outcome = dagster(
        "asset", "materialize", "--select", "*", home=home, SPEEDRUN_HELLASWAG=str(rows)
    )

    assert outcome.code == 0, outcome.err[-5000:]
    assert [name for name in Catalog.load(home).names if not metadata(home, name)] == []
    assert metadata(home, "leaderboard")["entries"].value == len(Catalog.load(home).evals)
    assert metadata(home, "modded_nanogpt_eval")["hellaswag_rows"].value == 1
    assert "accuracy" in " ".join(metadata(home, "ddp_basic"))
    assert "did not pass" not in outcome.err


def test_the_graph_is_described_and_whatever_spends_starts_off(home):
    defs = definitions(home)
    dg.Definitions.validate_loadable(defs)
    for spec in defs.resolve_all_asset_specs():
        assert spec.description and spec.kinds and spec.code_version, spec.key
        assert spec.group_name != "default"
        assert bool(spec.automation_condition) == (spec.key == dg.AssetKey("leaderboard"))
    assert {s.default_status for s in defs.schedules} == {dg.DefaultScheduleStatus.STOPPED}
    assert all(
        field.description for field in type(defs.resources["speedrun"]).model_fields.values()
    )


def test_the_schedules_rerun_what_was_trained_and_only_the_weekly_one_forces(home):
    finished(home, "tyler_step_5")
    assert invoke("run", "tyler_step_5", home=home).code == 0

    def ticks(**options):
        defs = definitions(home, **options)
        context = dg.build_schedule_context(
            instance(home), repository_def=defs.get_repository_def()
        )
        return [schedule.evaluate_tick(context).run_requests for schedule in defs.schedules]

    (nightly,), (weekly,) = ticks(scale="smoke")

    assert ticks(target="modal") == [[], []]
    assert nightly.asset_selection == weekly.asset_selection == [dg.AssetKey("tyler_step_5")]
    for request, force in ((nightly, False), (weekly, True)):
        config = request.run_config["resources"]["speedrun"]["config"]
        assert (config["force"], config["per_asset"]["tyler_step_5"]["scale"]) == (force, "smoke")


def test_the_launchpad_sets_what_the_flags_set_and_keeps_the_rest(home):
    run = finished(home, scale="sprint", seed=2, overrides={"steps": 16}).id
    job = definitions(home).resolve_implicit_global_asset_job_def()
    config = {"seed": 2, "overrides": {"steps": 16}}

    result = job.execute_in_process(
        asset_selection=[dg.AssetKey("tyler_step_3")],
        run_config={"resources": {"speedrun": {"config": config}}},
    )

    recorded = result.asset_materializations_for_node("tyler_step_3")[-1].metadata
    assert (recorded["run_dir"].value, recorded["reused"].value) == (str(home / run.path), True)


@pytest.mark.parametrize(
    ("run", "check"),
    [
        ({"losses": {0: 10.8, 8: 1572.0}}, "loss_fell"),
        ({"result": {"reloaded_val_loss": 9.0}}, "checkpoint_loads"),
    ],
)
def test_a_run_that_fails_a_check_fails_the_command_and_stops_what_follows(home, run, check):
    finished(home, **run)
    outcome = invoke("run", "tyler_step_3", "tyler_step_3_eval", "leaderboard", "--json", home=home)
    assert f"tyler_step_3: the check {check} failed" in outcome.refusal
    assert [json.loads(line)["asset"] for line in outcome.out.splitlines()] == ["tyler_step_3"]
    for later in ("tyler_step_3_eval", "tyler_step_3_traces"):
        assert f"fails the check {check}" in invoke("run", later, home=home).refusal
