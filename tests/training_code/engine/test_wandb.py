"""Everything here goes through the real W&B client: offline, or against a loopback server."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.pairs_jobs import CPU, pairs_job, trace_job
from tests.support.wandb_server import REFUSALS, WandbServer
from training_code import loop
from training_code.engine import profiling, wandb_tracker
from training_code.engine.wandb_tracker import Tracker
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.files import publish
from training_code.runs.trace_format import trace_name

# Dies as soon as step 7's event is written, two steps after a checkpoint.
CRASH = """
import os, signal, sys
from pathlib import Path
from tests.support.pairs_jobs import CPU
from training_code import loop
from training_code.runs import codec, events, jobs

emit = events.EventWriter.emit
def emit_and_die(self, kind, **data):
    event = emit(self, kind, **data)
    if data.get("step") == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return event
events.EventWriter.emit = emit_and_die
loop.train(codec.read(jobs.TrainJob, Path(sys.argv[2])), Path(sys.argv[1]), CPU)
"""


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "client"))
    monkeypatch.setattr(wandb_tracker, "GRACE_S", 240)  # for a machine under load


@pytest.fixture
def server(monkeypatch):
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


def synced(run_dir):
    """For each offline session, a server that `wandb sync` has sent it to."""
    servers = []
    for session in sorted(run_dir.glob("wandb/offline-run-*")):
        with WandbServer() as server:
            online = {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url}
            environment = os.environ | online | {"WANDB_API_KEY": "0" * 40}
            command = [sys.executable, "-m", "wandb", "sync", session]
            subprocess.run(command, env=environment, cwd=run_dir, check=True)
        servers.append(server)
    return servers


def events_of(job, home):
    return EventWriter(home / job.run.path / layout.EVENTS)


def mirror(job, home, measurements, summary=()):
    """Writes each (kind, step) while a tracker follows. Returns the closed tracker."""
    writer = events_of(job, home)
    tracker = Tracker(job.run, home)
    for kind, step in measurements:
        measure(writer, kind, step)
    tracker.close(dict(summary))
    return tracker


def in_a_soak(*cases):
    return [pytest.param(case, marks=pytest.mark.soak) for case in cases]


def steps_with(name, rows):
    return [row["step"] for row in rows if name in row]


def measure(writer, kind, step):
    position = {"step": step, "steps": 9, "tokens": 100 * step, "train_time_s": step / 2}
    return writer.emit(kind, **position, **{f"{kind}_loss": 5.0 - step}, lr=0.25)


def wait_for_uploaders(home):
    def alive(process):
        return str(home) in (process.info["cmdline"] or ())

    while any(map(alive, psutil.process_iter(["cmdline"]))):
        time.sleep(0.1)


@pytest.mark.soak
def test_a_crash_and_a_resume_make_one_run_with_each_step_once(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("WANDB_MODE", "offline")
    notes = "<b>naïve</b> `notes`"
    job = pairs_job(tmp_path, changes={"steps": 10}, notes=notes, checkpoint_every=5)
    run_dir = tmp_path / job.run.path
    another = tmp_path / layout.TRACES / "ddp_basic" / ("b" * 16) / "rank-1.pt.trace.json.gz"
    another.parent.mkdir(parents=True)
    another.write_bytes(b"of another run")

    command = [sys.executable, "-c", CRASH, tmp_path, run_dir / layout.JOB]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -signal.SIGKILL
    wait_for_uploaders(tmp_path)
    result = loop.train(job, tmp_path, CPU)
    profiling.trace(trace_job(job), tmp_path, CPU)

    assert result.resumed_from_step == 5 and result.wandb_url is None
    crashed, resumed, traced = sessions = synced(run_dir)
    assert [session.exit_code for session in sessions] == [1, 0, 0]
    assert len({session.run["name"] for session in sessions}) == 1
    assert {(s.run["project"], s.run["notes"]) for s in sessions} == {("ddp-training", notes)}
    config = {name: entry["value"] for name, entry in json.loads(crashed.run["config"]).items()}
    upstream = {"model": "stand-in", "batch_size": 16, "num_gpus": 1, "optimizer": "SGD"}
    assert (upstream | {"learning_rate": 0.3}).items() <= config.items()

    rows = [row for session in sessions for row in session.rows]
    assert steps_with("loss", rows) == list(range(1, 11))
    assert steps_with("val_loss", rows) == steps_with("accuracy", rows) == [0, 10]
    assert rows[-1]["val_loss"] == result.final.val_loss

    for session in (resumed, traced):
        assert session.artifacts == [("profiler-traces", "traces")]
        assert [name for name in session.uploads if "trace" in name] == [trace_name(0)]


@pytest.mark.parametrize(
    "asset, project, timing",
    [
        ("tyler_step_3", "tyler-nanogpt-run", {"train_time": 1000, "step_avg": 500}),
        ("modded_nanogpt", "modded-nanogpt-run", {"train_time_ms": 1000, "step_avg_ms": 500}),
    ],
)
def test_each_family_has_its_project_and_its_metric_names(tmp_path, server, asset, project, timing):
    job = dataclasses.replace(pairs_job(tmp_path), recipe=EXPERIMENTS[asset].resolve("smoke"))
    codec.write(tmp_path / job.run.path / layout.JOB, job)
    mirror(job, tmp_path, [("train", 2)], summary={"peak_mem_alloc_mib": 7})

    assert server.run["project"] == project
    [row] = server.rows
    common = {"step": 2, "train_loss": 3, "tokens_seen": 200, "tokens_per_second": 200, "lr": 0.25}
    assert {k: v for k, v in row.items() if not k.startswith("_")} == common | timing
    assert json.loads(server.summary)["peak_mem_alloc_mib"] == 7


def test_a_run_that_diverges_is_marked_as_failed(tmp_path, server):
    job = pairs_job(tmp_path, changes={"learning_rate": 1e30})
    with pytest.raises(SpeedrunError, match="diverged"):
        loop.train(job, tmp_path, CPU)
    assert server.exit_code == 1


def test_offline_later_attempts_send_only_new_rows_and_say_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    job = pairs_job(tmp_path)
    # As after --resume: another folder, whose history comes from the run that it continues.
    later = pairs_job(tmp_path, "b" * 16, continues=job.run)
    for attempt, steps in ((job, range(1, 201)), (job, range(201, 401)), (later, range(1, 601))):
        said = mirror(attempt, tmp_path, [("train", step) for step in steps]).problem

    sessions = [session for each in (job, later) for session in synced(tmp_path / each.run.path)]
    logged = [steps_with("loss", session.rows) for session in sessions]
    assert logged == [list(range(first, first + 200)) for first in (1, 201, 401)]
    last = next((tmp_path / later.run.path).glob("wandb/offline-run-*"))
    last.rename(f"{last}-1")  # as the client names the second one of a second
    named = subprocess.check_output(
        f"ls -d {said.partition('wandb sync')[2]}", shell=True, text=True
    )
    assert named.split() == sorted(
        map(str, tmp_path.glob(f"{layout.RUNS}/*/*/wandb/offline-run-*"))
    )


@pytest.mark.exhaustive  # the client sends rows every 15 s
def test_rows_arrive_while_the_job_runs_and_a_half_written_one_waits(tmp_path, server):
    job = pairs_job(tmp_path)
    writer, path = events_of(job, tmp_path), tmp_path / job.run.path / layout.EVENTS
    for step in (1, 2):
        measure(writer, "train", step)
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])

    tracker = Tracker(job.run, tmp_path)
    while not server.rows:
        time.sleep(0.05)
    with path.open("ab") as file:
        file.write(whole[-20:])
    tracker.close({})
    assert steps_with("loss", server.rows) == [1, 2]


def test_online_a_later_attempt_sends_what_the_service_lacks(tmp_path, server):
    job, earlier = pairs_job(tmp_path), [("val", 0), ("train", 1)]
    tracker = mirror(job, tmp_path, earlier)
    assert tracker.problem is None
    assert tracker.url == f"{server.url}/team/ddp-training/runs/{server.run['name']}"

    # As after --resume: another folder, whose history comes from the run that it continues.
    later = pairs_job(tmp_path, "b" * 16, continues=job.run)
    resumed = mirror(later, tmp_path, [*earlier, ("val", 1), ("train", 2), ("train", 3)])

    assert resumed.url == tracker.url
    assert steps_with("loss", server.rows) == [1, 2, 3]
    assert steps_with("val_loss", server.rows) == [0, 1]


def mirror_with_traces(home):
    job = pairs_job(home)
    publish(home / job.run.traces / trace_name(0), "a trace")
    return mirror(job, home, [("train", step) for step in (1, 2, 3)])


@pytest.mark.parametrize("fault", [429, 500, *in_a_soak(502, 503)])
def test_a_passing_fault_in_every_call_loses_nothing(tmp_path, server, fault):
    calls = ["RunResumeStatus", "UpsertBucket", "history", "Viewer", "ArtifactType", "upload"]
    calls += ["CreateArtifact", "CreateArtifactManifest", "CreateArtifactFiles", "CommitArtifact"]
    server.faults = {call: [fault] for call in [*calls, "CreateRunFiles"]}
    assert mirror_with_traces(tmp_path).problem is None
    assert not any(server.faults.values())
    assert (steps_with("loss", server.rows), server.exit_code) == ([1, 2, 3], 0)
    assert server.artifact_is_committed and server.uploads[trace_name(0)] == b"a trace"


@pytest.mark.exhaustive
def test_rows_whose_reply_is_lost_are_held_once(tmp_path, server):
    server.faults["history"] = ["lost"]
    assert mirror_with_traces(tmp_path).problem is None
    assert server.calls.count("history") > 1 and steps_with("loss", server.rows) == [1, 2, 3]


@pytest.mark.exhaustive
def test_an_outage_at_the_start_is_outlasted(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.1")  # in place of the client's 90 s
    server.faults["RunResumeStatus"] = ["lost"] + [503] * 30  # the client stops at 20 tries
    assert mirror_with_traces(tmp_path).problem is None
    assert steps_with("loss", server.rows) == [1, 2, 3]


def test_an_outage_that_stops_the_traces_loses_no_row(tmp_path, server):
    server.faults["Viewer"] = [503] * 30
    assert "W&B is incomplete" in mirror_with_traces(tmp_path).problem
    assert (steps_with("loss", server.rows), server.exit_code) == ([1, 2, 3], 0)


@pytest.mark.parametrize("status", [401, *in_a_soak(403, 404)])
def test_a_refusal_does_not_fail_training(tmp_path, server, status):
    server.faults["UpsertBucket"] = [status]
    job = pairs_job(tmp_path, changes={"steps": 1})
    result = loop.train(job, tmp_path, CPU)
    assert result.final.step == 1 and result.wandb_url is None
    last = events_of(job, tmp_path).history[-1]
    assert last.kind == "warning" and "W&B is incomplete" in last.data["message"]
    assert REFUSALS[status] in last.data["message"]


@pytest.mark.parametrize("fault", ["silent", 409])  # the client retries a deleted run's 409
def test_a_stuck_start_does_not_hold_up_the_end(tmp_path, server, monkeypatch, fault):
    server.faults["UpsertBucket"] = [fault] * 10_000
    job = pairs_job(tmp_path)
    measure(events_of(job, tmp_path), "train", 1)
    tracker = Tracker(job.run, tmp_path)
    while "UpsertBucket" not in server.calls:
        time.sleep(0.1)
    monkeypatch.setattr(wandb_tracker, "GRACE_S", 0.1)
    tracker.close({})
    assert "did not answer in time" in tracker.problem
    wait_for_uploaders(tmp_path)


@pytest.mark.parametrize(
    "name, value", [("WANDB_API_KEY", ""), ("WANDB_MODE", "disabled"), ("WANDB_DISABLED", "True")]
)
def test_without_a_key_or_when_disabled_nothing_starts(tmp_path, server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    job = pairs_job(tmp_path)
    tracker = mirror(job, tmp_path, [("train", 1)])
    assert (tracker.url, tracker.problem, server.calls) == (None, None, [])
    assert not (tmp_path / job.run.path / "wandb").exists()
