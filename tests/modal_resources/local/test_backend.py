import json
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import training_code
from modal_resources.local import LocalBackend
from modal_resources.local.locks import RunLock
from tests.support.launches import (
    eventually,
    install_stand_in,
    is_alive,
    job,
    launch,
    process_named_in,
)
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout
from training_code.runs.events import EventWriter
from training_code.runs.jobs import Job
from training_code.runs.layout import RunId
from training_code.runs.results import Ending, read_ledger


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install_stand_in(tmp_path / "path"))
    backend = LocalBackend(tmp_path / "my hôme")
    yield backend
    for lock in backend.home.glob("locks/*/*.lock"):
        backend.cancel(RunId.parse(lock.parent.name, lock.stem))


def start(backend, each, **settings):
    assert backend.submit(launch(each, **settings))
    return backend.home / each.run.path


def events_of(backend, each):
    return [event for batch in backend.follow(each.run) for event in batch]


def test_a_job_outlives_its_client_and_another_can_follow_it(backend, tmp_path):
    one = job("one", "train finish")
    codec.write(tmp_path / "launch.json", launch(one))
    client = (
        "import os, sys, pathlib; from modal_resources import backend, local;"
        "from training_code.runs import codec; home, plan = map(pathlib.Path, sys.argv[1:]);"
        "local.LocalBackend(home).submit(codec.read(backend.Launch, plan)); os.killpg(0, 9)"
    )
    command = [sys.executable, "-c", client, backend.home, tmp_path / "launch.json"]
    assert subprocess.run(command, start_new_session=True).returncode == -9
    assert backend.is_live(one.run)

    folder = backend.home / one.run.path
    rank = process_named_in(folder / "pid-0")
    (folder / "go").touch()
    events_of(backend, one)
    assert (folder / layout.RESULT).exists()
    assert not backend.is_live(one.run) and not is_alive(rank)


def test_submitting_writes_the_spec_and_removes_an_earlier_ending(backend):
    one = job("one", "train")
    codec.write(backend.home / one.run.path / layout.ENDING, Ending("failed", "Long ago."))
    folder = start(backend, one)

    assert codec.read(Job, folder / layout.JOB) == one
    assert not (folder / layout.ENDING).exists()


def test_sigterm_to_the_supervisor_is_a_stop(backend):
    one = job("one", "train")
    folder = start(backend, one)
    process_named_in(folder / "pid-0").parent().parent().terminate()
    events_of(backend, one)

    assert backend.ending(one.run).status == "stopped"
    assert (folder / "checkpoint-0").exists()


def test_a_job_runs_a_copy_of_the_code_that_goes_with_it(backend):
    one = job("one")
    folder = start(backend, one)
    events_of(backend, one)

    code = Path(json.loads((folder / "seen-0").read_text())["code"])
    assert code != Path(training_code.__file__) and not code.parents[1].exists()


def test_of_many_writers_one_wins(backend):
    a, b = job("a", "train finish"), job("b")
    launches = [launch(a, b), launch(b, a)] * 3
    with ThreadPoolExecutor(len(launches)) as pool:
        assert sum(pool.map(backend.submit, launches)) == 1


def test_looking_at_a_run_keeps_nobody_from_starting_it(backend):
    one = job("one")
    lock = RunLock(backend.home, one.run).path
    lock.parent.mkdir(parents=True)
    lock.touch()
    with ThreadPoolExecutor() as pool:
        looking = pool.submit(eventually, lambda: any(map(backend.is_live, [one.run] * 1000)))
        start(backend, job("one", "train"))
        assert looking.result()


def test_follow_gives_each_whole_event_once(backend):
    one = job("one", "train finish")
    folder = start(backend, one)
    path, batches = folder / layout.EVENTS, backend.follow(one.run)
    assert next(batches) == []

    EventWriter(path).emit("note", message="first")
    with path.open("a") as file:
        file.write('{"format": 1, "seq": 1, "at"')
    assert [event.seq for event in next(batches)] == [0]

    EventWriter(path).emit("note", message="second")
    (folder / "go").touch()
    assert [event.data["message"] for batch in batches for event in batch] == ["second"]


def test_a_finished_run_is_let_go_while_the_launch_goes_on(backend):
    first, second = job("first"), job("second", "train")
    backend.submit(launch(first, second))
    events_of(backend, first)
    rank = process_named_in(backend.home / second.run.path / "pid-0")

    backend.cancel(first.run)
    assert backend.is_live(second.run) and is_alive(rank)


def test_cancel_checkpoints_every_node_and_the_job_can_start_again(backend):
    one = job("one", "train finish")
    folder = start(backend, one, nodes=2)
    ranks = [process_named_in(folder / f"pid-{rank}") for rank in (0, 1)]

    backend.cancel(one.run)

    assert not backend.is_live(one.run) and not any(map(is_alive, ranks))
    assert backend.ending(one.run).status == "stopped"
    assert len(list(folder.glob("checkpoint-*"))) == 2

    (folder / "go").touch()
    start(backend, one, nodes=2)
    events_of(backend, one)
    assert (folder / layout.RESULT).exists()


def test_cancel_ends_a_supervisor_that_does_not_answer(backend, monkeypatch):
    monkeypatch.setattr("modal_resources.local.backend.RESERVE_S", 0.1)
    one = job("one", "train")
    rank = process_named_in(start(backend, one) / "pid-0")
    rank.parent().parent().suspend()

    backend.cancel(one.run)
    assert not backend.is_live(one.run) and not is_alive(rank)


@pytest.mark.parametrize(
    ("nodes", "generations", "message"),
    [
        (1, 1, "The launcher was killed by SIGKILL"),
        (1, 2, "supervisor was killed"),
        (2, 1, "On node 1: The launcher was killed by SIGKILL"),
    ],
)
def test_a_kill_leaves_no_orphan_and_no_stale_lock(backend, nodes, generations, message):
    one = job("one", "start_helper train finish")
    folder = start(backend, one, nodes=nodes)
    ranks = [process_named_in(folder / f"pid-{rank}") for rank in range(nodes)]
    family = [*ranks, process_named_in(folder / "helper-0"), *ranks[-1].parents()[:2]]
    with subprocess.Popen(["sleep", "600"]) as bystander:
        ranks[-1].parents()[generations - 1].kill()
        events_of(backend, one)
        assert bystander.poll() is None
        bystander.kill()

    assert not any(map(is_alive, family[:-1]))
    assert message in backend.ending(one.run).message

    (folder / "go").touch()
    start(backend, one, nodes=nodes)
    events_of(backend, one)
    assert (folder / layout.RESULT).exists()
    assert len(read_ledger(folder).attempts) == 2


def test_a_copy_of_a_home_does_not_reach_the_originals_job(backend, tmp_path):
    one = job("one", "train")
    rank = process_named_in(start(backend, one) / "pid-0")
    shutil.copytree(backend.home / "locks", tmp_path / "copy" / "locks")

    assert not LocalBackend(tmp_path / "copy").is_live(one.run)
    assert is_alive(rank)


def test_jobs_take_turns_on_the_cores_and_can_be_cancelled_while_they_wait(backend):
    running, waiting, cancelled = job("running", "train finish"), job("waiting"), job("cancelled")
    folder = start(backend, running)
    eventually((folder / "pid-0").exists)
    for each in (waiting, cancelled):
        start(backend, each)
        [note] = next(batch for batch in backend.follow(each.run) if batch)
        assert "Waiting for another local job" in note.data["message"]

    backend.cancel(cancelled.run)
    assert backend.ending(cancelled.run).status == "stopped"
    assert backend.is_live(running.run) and backend.is_live(waiting.run)

    (folder / "go").touch()
    events_of(backend, waiting)
    [first], [second] = (
        read_ledger(backend.home / j.run.path).attempts for j in (running, waiting)
    )
    assert first.seen_at <= second.started_at


def test_jobs_share_out_the_gpus_even_between_homes(backend, tmp_path):
    cards = [f"GPU-{uuid.uuid4()}" for _ in range(2)]

    def on_one_gpu(client, each):
        plan = launch(each)
        hardware = replace(plan.hardware, memory_gib=24.0, uuids=cards[:1], spare_uuids=cards[1:])
        assert client.submit(replace(plan, hardware=hardware))
        return client.home / each.run.path

    def card_of(folder):
        eventually((folder / "seen-0").exists)
        return json.loads((folder / "seen-0").read_text())["env"]["CUDA_VISIBLE_DEVICES"]

    running = [on_one_gpu(backend, job(name, "describe train finish")) for name in "ab"]
    assert sorted(map(card_of, running)) == sorted(cards)
    other, third = LocalBackend(tmp_path / "other"), job("c")
    waiting = on_one_gpu(other, third)
    [note] = next(batch for batch in other.follow(third.run) if batch)
    assert "share GPUs" in note.data["message"]

    (running[1] / "go").touch()
    events_of(other, third)
    assert card_of(waiting) == card_of(running[1])
    for card in cards:
        Path("/tmp", f"speedrun-{card}.lock").unlink()


def test_a_launch_keeps_few_files_open_however_many_runs_it_has(backend):
    jobs = [job(f"run_{number}", "train") for number in range(100)]
    assert backend.submit(launch(*jobs))
    rank = process_named_in(backend.home / jobs[0].run.path / "pid-0")

    assert all(backend.is_live(each.run) for each in jobs)
    assert rank.parent().parent().num_fds() < 20


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SpeedrunError, match="SPEEDRUN_HOME"):
        LocalBackend(tmp_path / "file").submit(launch(job("one")))


def test_ray_is_asked_for_before_anything_starts(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SpeedrunError, match="pip install"):
        backend.submit(launch(job("one"), launcher="ray"))
    assert not backend.home.exists()


def test_a_warm_worker_takes_jobs_from_any_client_until_it_is_dismissed(backend):
    def torchrun_of(each):
        client = LocalBackend(backend.home)
        folder = start(client, each, worker="w")
        events_of(client, each)
        assert (folder / layout.RESULT).exists()
        return json.loads((folder / "seen-0").read_text())["torchrun"]

    first, second = torchrun_of(job("a")), torchrun_of(job("b"))
    backend.dismiss("w", wait=True)
    third = torchrun_of(job("c"))
    backend.dismiss("w", wait=True)

    assert first == second != third


def test_a_job_that_a_warm_worker_took_can_be_cancelled(backend):
    first, second = job("a"), job("b", "train")
    start(backend, first, worker="w")
    events_of(backend, first)
    rank = process_named_in(start(backend, second, worker="w") / "pid-0")
    assert not backend.submit(launch(second, worker="w"))

    backend.cancel(second.run)

    assert backend.ending(second.run).status == "stopped" and not is_alive(rank)
