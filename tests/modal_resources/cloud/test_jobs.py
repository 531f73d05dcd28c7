"""The life of a job in real containers. Its ranks are stand-ins, which cost no import of torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from grpclib import Status
from modal_proto import api_pb2 as api

from modal_resources.cloud import calls, compile_cache, faults
from modal_resources.cloud.backend import ModalBackend
from modal_resources.cloud.notes import SharedNotes
from modal_resources.cloud.relay import TAIL_BYTES
from modal_resources.supervisor.protocol import RESERVE_S
from tests.support.launches import eventually, install_stand_in, is_alive, job, process_named_in
from tests.support.modal_launches import launch
from tests.support.modal_server.containers import THREAD_VARIABLES
from tests.support.modal_server.faults import PASSING, Fault
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.files import Digest
from training_code.runs.results import TraceResult, read_ledger

TRAINS = job("a", "train finish")
RUN = TRAINS.run
TORCH = version("torch").replace("+", "-")
NO_MONEY = {"usd_per_s": 1.0, "max_cost_usd": 0.0}


@pytest.fixture(autouse=True)
def stand_in_ranks(modal_cloud, tmp_path):
    modal_cloud.container_env["PYTHONPATH"] = install_stand_in(tmp_path / "stand-in")


def running(call, start=1, run=RUN):
    """Node 0's view of the run's folder, once its first rank is at work."""
    eventually(lambda: len(call.starts) == start)
    folder = call.starts[-1][0].file(run.path)
    eventually((folder / "pid-0").exists)
    return folder


def read_until(batches, kind):
    events = []
    while kind not in [event.kind for event in events]:
        events += next(batches)
    return events


def outcome(backend, run=RUN):
    list(backend.follow(run))
    return backend.ending(run)


def test_two_clients_share_one_job_and_hear_all_of_it(modal_cloud, backend, tmp_path):
    clients = [backend, ModalBackend(tmp_path / "other", "you")]
    with ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda client: client.submit(launch(TRAINS)), clients))
    (call,) = modal_cloud.calls
    assert sorted(started) == [False, True]
    assert backend.link(RUN) == f"https://modal.com/id/{call.app_id}"

    folder = running(call)
    writer, early = EventWriter(folder / layout.EVENTS), backend.follow(RUN)
    writer.emit("start")
    heard = read_until(early, "start")
    assert not modal_cloud.file(RUN.path / layout.EVENTS).exists()

    for _ in range(3):  # more than the note holds, so that the volume has to fill the gap
        writer.emit("note", message="x" * (TAIL_BYTES // 2))
    call.starts[0][0].commit()
    writer.emit("checkpoint")
    assert read_until(clients[1].follow(RUN), "checkpoint") == writer.history

    writer.emit("val", step=1)
    (folder / "go").touch()
    assert heard + [event for batch in early for event in batch] == writer.history
    assert backend.store.exists(RUN.path / layout.RESULT)
    assert not backend.is_live(RUN)
    assert not backend.submit(launch(TRAINS))
    assert len(modal_cloud.calls) == 1


@pytest.mark.soak
def test_a_job_outlasts_an_outage(modal_cloud, backend, monkeypatch):
    backend.submit(launch(TRAINS))
    folder, batches = running(modal_cloud.calls[0]), backend.follow(RUN)
    next(batches)
    with modal_cloud.outage():
        (warning,) = read_until(batches, "warning")
        assert "keeps running" in warning.data["message"]
        assert next(batches) == []
        with monkeypatch.context() as impatient:
            impatient.setattr(faults, "TRIES", 1)
            for ask in (lambda: backend.is_live(RUN), lambda: backend.store.entries(layout.RUNS)):
                with pytest.raises(SpeedrunError, match="Modal is not answering"):
                    ask()
        event = EventWriter(folder / layout.EVENTS).emit("note")
        (folder / "go").touch()
        eventually((folder / layout.RESULT).exists)

    assert [event for batch in batches for event in batch] == [event]
    assert backend.store.exists(RUN.path / layout.RESULT)
    assert len(modal_cloud.calls[0].starts) == 1


def test_cancel_checkpoints_and_leaves_no_rank(modal_cloud, backend):
    backend.submit(launch(job("a", "start_helper train"), gpu="L4:2"))
    folder = running(call := modal_cloud.calls[0])
    names = ["pid-0", "pid-1", "helper-0", "helper-1"]
    processes = [process_named_in(folder / name) for name in names]

    backend.cancel(RUN)

    assert not any(map(is_alive, processes))
    assert not (call.terminated or call.survivors or backend.is_live(RUN))
    assert backend.store.exists(RUN.path / "checkpoint-1")
    assert backend.ending(RUN).status == "stopped"


def test_a_container_that_does_not_stop_is_terminated(modal_cloud, backend):
    backend.submit(launch(job("a", "hang")))
    rank = process_named_in(running(call := modal_cloud.calls[0]) / "pid-0")
    calls.holder(SharedNotes(), str(RUN)).stop(grace_s=1)
    call.join()
    assert call.terminated
    assert not is_alive(rank)
    assert backend.ending(RUN).status == "stopped"


def test_cancelling_in_modals_dashboard_also_checkpoints(modal_cloud, backend):
    backend.submit(launch(TRAINS))
    running(call := modal_cloud.calls[0])
    call.cancelled = True
    assert outcome(backend).status == "stopped"
    call.join()
    assert backend.store.exists(RUN.path / "checkpoint-0")
    assert not call.survivors


def test_a_queued_job_is_listed_and_can_be_cancelled(modal_cloud, backend):
    modal_cloud.has_gpus = False
    assert backend.submit(launch(TRAINS))
    assert backend.store.read(RUN.path / layout.JOB) == codec.dumps(TRAINS).encode()
    assert "Waiting for Modal" in next(backend.follow(RUN))[0].data["message"]
    assert not backend.submit(launch(job("b"), TRAINS))
    assert not backend.is_live(job("b").run)

    backend.cancel(RUN)

    assert backend.ending(RUN).status == "stopped"
    assert not modal_cloud.calls[0].starts
    assert backend.submit(launch(TRAINS))


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (api.GenericResult.GENERIC_STATUS_TIMEOUT, "time limit"),
        (api.GenericResult.GENERIC_STATUS_INTERNAL_FAILURE, "Modal ended the job: lost"),
    ],
)
def test_an_end_that_modal_chose_is_explained(modal_cloud, backend, status, message):
    modal_cloud.has_gpus = False
    backend.submit(launch(TRAINS))
    modal_cloud.calls[0].finish(status, "lost")
    ending = outcome(backend)
    assert ending.status == "failed"
    assert message in ending.message
    assert backend.link(RUN) in ending.message


def test_a_claim_without_a_call_lapses_and_its_late_container_does_nothing(
    modal_cloud, backend, monkeypatch
):
    modal_cloud.has_gpus = False
    backend.submit(launch(TRAINS))
    notes, (late,) = modal_cloud.dicts["speedrun-jobs"], modal_cloud.calls
    del notes[next(key for key in notes if b"/call" in key)]  # its client died as it spawned
    assert backend.is_live(RUN)
    monkeypatch.setattr(calls, "LEASE_S", 0)
    assert not backend.is_live(RUN)

    modal_cloud.has_gpus = True
    late.join()
    assert [entry.path.name for entry in backend.store.entries(RUN.path)] == [layout.JOB]


def test_a_preempted_cluster_starts_again_and_counts_both_attempts(modal_cloud, backend):
    backend.submit(launch(TRAINS, gpu="A10:4", nodes=2, usd_per_s=0.01))
    running(call := modal_cloud.calls[0])
    call.preempt()
    eventually(lambda: len(call.starts) == 2)
    assert backend.is_live(RUN)
    assert backend.store.exists(RUN.path / "checkpoint-0")

    for container in call.starts[1]:
        (container.file(RUN.path) / "go").touch()
    list(backend.follow(RUN))
    assert backend.store.exists(RUN.path / layout.RESULT)
    assert not backend.store.exists(RUN.path / layout.ENDING)
    assert len(read_ledger(modal_cloud.file(RUN.path)).attempts) == 2


def test_a_warm_worker_is_one_call_and_finds_its_job_again_after_a_preemption(modal_cloud, backend):
    first = job("first")
    backend.submit(launch(first, worker="w"))
    list(backend.follow(first.run))
    assert backend.store.exists(first.run.path / layout.RESULT)

    assert backend.submit(launch(TRAINS, worker="w"))
    (call,) = modal_cloud.calls
    running(call)
    call.preempt()
    (running(call, start=2) / "go").touch()
    list(backend.follow(RUN))
    backend.dismiss("w", wait=True)

    assert backend.store.exists(RUN.path / layout.RESULT) and modal_cloud.calls == [call]
    assert not backend.is_live(RUN)


@pytest.mark.soak
def test_the_cost_cap_stops_a_job_and_counts_every_attempt(modal_cloud, backend):
    cap_usd = RESERVE_S + 10  # at a dollar a second
    for ranks_start in (True, False):
        backend.store.remove(RUN.path / "checkpoint-0")
        backend.submit(launch(TRAINS, usd_per_s=1.0, max_cost_usd=cap_usd))
        ending = outcome(backend)
        assert ending.status == "over_budget"
        assert "Raise --max-cost" in ending.message
        assert bool(backend.store.exists(RUN.path / "checkpoint-0")) == ranks_start
    assert 10 <= read_ledger(modal_cloud.file(RUN.path)).spent_usd <= cap_usd

    modal_cloud.write(RUN.path / "go", b"")
    backend.submit(launch(TRAINS, usd_per_s=1.0, max_cost_usd=1000.0))
    list(backend.follow(RUN))
    assert backend.store.exists(RUN.path / layout.RESULT)


def test_a_failure_on_node_1_fails_the_job_with_its_error(modal_cloud, backend):
    backend.submit(launch(job("a", {"5": "fail", "*": "train"}), gpu="A10:4", nodes=2))
    ending = outcome(backend)
    assert (ending.status, ending.message) == ("failed", "On node 1: The loss is NaN.")
    assert b"The loss is NaN." in backend.store.read(RUN.path / "output-node1.log")


@pytest.mark.parametrize("contrary", [False, True])
@pytest.mark.parametrize("node", [0, 1])
def test_an_early_error_on_any_node_ends_the_cluster_and_reaches_the_user(
    modal_cloud, backend, node, contrary
):
    modal_cloud.contrary, refusal = contrary, Fault("ClusterGet", Status.PERMISSION_DENIED, "No")
    modal_cloud.fault_for = lambda request, container: (
        refusal if refusal.can_strike(request) and container.rank == node else None
    )
    backend.submit(launch(TRAINS, gpu="A10:4", nodes=2))
    ending = outcome(backend)
    assert ending.status == "failed"
    assert ending.message.startswith("On node 1: " * node + "Modal says: No.")
    (call,) = modal_cloud.calls
    call.join()  # which would take ten minutes if a node went on waiting for the other
    assert len(call.starts) == 1


@pytest.mark.parametrize("name", ["rate limit", "lost commit", "layers"])
def test_a_container_waits_out_passing_faults(modal_cloud, backend, name):
    struck = modal_cloud.fail_each_kind_once(PASSING[name], in_containers=True)
    if name == "rate limit":  # the SDK's own requests are not ours to repeat
        struck |= {"ContainerHello", "ContainerHeartbeat", "FunctionGetInputs"}
        struck |= {"FunctionPutOutputs"}
    backend.submit(launch(job("a", "finish")))
    list(backend.follow(RUN))
    assert backend.store.exists(RUN.path / layout.RESULT)
    assert "VolumeCommit" in struck
    assert len(modal_cloud.calls[0].starts) == 1


def test_the_containers_threads_are_divided_among_its_ranks(modal_cloud, backend):
    modal_cloud.container_env |= dict.fromkeys(THREAD_VARIABLES, "8")
    backend.submit(launch(job("a", "describe train"), gpu="L4:4"))
    seen = json.loads((running(modal_cloud.calls[0]) / "seen-0").read_text())["env"]
    assert [seen[name] for name in THREAD_VARIABLES] == ["2"] * 3


def test_a_finished_run_is_released_while_its_launch_goes_on(modal_cloud, backend):
    first, second = job("a", "train"), job("b", "train")
    backend.submit(launch(first, second))
    folder = running(call := modal_cloud.calls[0])
    container, path = call.starts[0][0], first.run.traces / "trace"
    container.file(path.parent).mkdir(parents=True)
    container.file(path).write_text("a trace")
    files = {str(path): (digest := Digest.of(container.file(path)))}
    result = TraceResult(files=files, device="L4", ranks=1, torch_version="2")
    codec.write(folder / layout.RESULT, result)
    (folder / "go").touch()
    running(call, run=second.run)

    container.views["vo-speedrun-runs"].commit()
    eventually(lambda: any(b"passed/a" in key for key in modal_cloud.dicts["speedrun-jobs"]))
    assert backend.is_live(first.run)
    container.views["vo-ddp-traces"].commit()
    assert not backend.is_live(first.run)
    assert backend.is_live(second.run)

    backend.cancel(second.run)
    modal_cloud.downloads.clear()
    assert backend.store.hashes([path]) == {path: digest.sha256}
    assert not modal_cloud.downloads


def test_a_container_imports_only_its_image_and_the_uploaded_code(modal_cloud, backend):
    backend.submit(launch(TRAINS))
    running(call := modal_cloud.calls[0])
    container = call.starts[0][0]
    assert container.can_import("torch")
    assert not any(map(container.can_import, ["dagster", "speedrun_assets", "training_code"]))


def test_compiled_kernels_reach_the_next_container(modal_cloud, backend):
    for number, name in enumerate("ab"):
        backend.submit(launch(this := job(name, "describe train finish")))
        folder = running(modal_cloud.calls[number], run=this.run)
        kernels = Path(json.loads((folder / "seen-0").read_text())["env"]["TRITON_CACHE_DIR"])
        kernels.mkdir(parents=True, exist_ok=True)
        found = [path.name for path in kernels.iterdir()]
        (kernels / name).write_text("compiled")
        (folder / "go").touch()
        list(backend.follow(this.run))

    assert found == ["a"]
    archives = [e for e in backend.store.entries(compile_cache.FOLDER, recursive=True) if e.size]
    assert [entry.path.parent.name for entry in archives] == [f"cpu-{TORCH}"] * 2


def test_rays_dashboard_gets_a_tunnel_only_on_request(modal_cloud, backend):
    """Ray itself never starts here: the cap of nothing ends each job before its launcher."""
    for asked in (False, True):
        this = job(f"asked_{asked}")
        backend.submit(launch(this, launcher="ray", ray_dashboard=asked, **NO_MONEY))
        events = [event for batch in backend.follow(this.run) for event in batch]
        assert backend.ending(this.run).status == "over_budget"
        assert ("TunnelStart" in modal_cloud.requests) == asked
    assert "public at https://tunnel.invalid" in events[-1].data["message"]
