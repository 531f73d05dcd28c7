import itertools
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from modal_resources.supervisor import accounting, process_tree, protocol
from modal_resources.supervisor.node import Node
from modal_resources.supervisor.protocol import supervise
from tests.support.launches import install_stand_in, is_alive, job, launch
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout
from training_code.runs.results import Attempt, Ending, Ledger, read_ledger


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install_stand_in(tmp_path / "path"))
    return tmp_path / "my home"


def seen(folder, rank=0):
    return json.loads((folder / f"seen-{rank}").read_text())


def ending_in(folder):
    return codec.read(Ending, folder / layout.ENDING)


def assert_gone(*pid_files):
    for path in pid_files:
        pid = int(path.read_text())
        assert not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid)))


def submit(plan, home):
    """What a backend does before a launch."""
    for each in plan.jobs:
        if not (home / each.run.path / layout.RESULT).exists():
            codec.write(home / each.run.path / layout.JOB, each)
            (home / each.run.path / layout.ENDING).unlink(missing_ok=True)


def carry_out(plan, home, node=None, **options):
    """Returns the first ending, or None if every job has its result."""
    if node is None:
        submit(plan, home)
    supervise(plan, home, node, **{"poll_s": 0.01} | options)
    folders = [home / each.run.path for each in plan.jobs]
    return next((ending_in(f) for f in folders if not (f / layout.RESULT).exists()), None)


def run_cluster(homes, plan, **options):
    """Each node has a home of its own, as on Modal. Returns node 0's verdict."""
    mailbox = {}
    nodes = [Node(rank=rank, addresses=("127.0.0.1",) * 2, mailbox=mailbox) for rank in (0, 1)]
    for home in homes:
        submit(plan, home)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(supervise, plan, homes[1], nodes[1])
        ending = carry_out(plan, homes[0], nodes[0], **options)
        other.result(timeout=5)
    return ending


def test_a_run_gets_its_source_log_and_ledger(home):
    one = job("one")
    folder = home / one.run.path

    assert carry_out(launch(one, usd_per_s=2.0), home) is None

    assert "training_code/loop.py" in zipfile.ZipFile(folder / layout.SOURCE).namelist()
    assert (folder / layout.OUTPUT).read_text() == "rank 0 works on one\n"
    assert read_ledger(folder).spent_usd > 0
    assert not (folder / layout.ENDING).exists()


def test_the_source_snapshot_holds_python_and_cpp(home, tmp_path, monkeypatch):
    (tmp_path / "training_code").mkdir()
    for name in ("a.py", "a.pyc", "b.cpp"):
        (tmp_path / "training_code" / name).touch()
    monkeypatch.setattr(accounting, "CODE_ROOT", tmp_path)
    one = job("one")
    carry_out(launch(one), home, stop_requested=lambda: True)

    names = zipfile.ZipFile(home / one.run.path / layout.SOURCE).namelist()
    assert names == ["training_code/a.py", "training_code/b.cpp"]


def test_recipes_share_a_torchrun_scripts_do_not_and_finished_jobs_are_left_out(home):
    jobs = [job("a"), job("done"), job("b"), job("c", script=True), job("d", script=True), job("e")]
    a, done, *others = [home / each.run.path for each in jobs]
    done.mkdir(parents=True)
    (done / layout.RESULT).touch()
    moved_on_from = []

    assert carry_out(launch(*jobs), home, on_done=moved_on_from.append) is None

    torchruns = [seen(folder)["torchrun"] for folder in (a, *others)]
    assert torchruns[0] == torchruns[1] and len(set(torchruns)) == 4
    assert [path.name for path in done.iterdir()] == [layout.RESULT]
    assert moved_on_from == [each.run for each in jobs[:-1]]


def test_time_is_charged_to_the_job_that_is_running(home):
    first, second, third = job("first"), job("second", "train"), job("third")
    training = home / second.run.path / "pid-0"

    carry_out(launch(first, second, third, usd_per_s=1.0), home, stop_requested=training.exists)

    [before], [during], after = (
        read_ledger(home / j.run.path).attempts for j in (first, second, third)
    )
    assert before.started_at < before.seen_at <= during.started_at < during.seen_at
    assert after == ()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"0": "wait", "1": "fail"}, "The loss is NaN."),
        ({"0": "wait", "1": "die"}, "Rank 1 was killed by SIGKILL."),
        ({"0": "await_peer lose_connection", "1": "fail_once_stopped"}, "The disk is full."),
        ("describe", "The trainer exited with status 0 but wrote no result.json."),
    ],
)
def test_a_failure_shows_its_cause_and_ends_the_jobs_after_it(home, actions, message):
    failing, later = job("failing", actions), job("later", script=True)

    ending = carry_out(launch(failing, later, procs=2), home)

    assert ending.status == "failed" and ending.message.startswith(message)
    assert ending_in(home / failing.run.path) == ending
    assert f"never started, because {failing.run}" in ending_in(home / later.run.path).message
    assert not (home / later.run.path / layout.RESULT).exists()


def test_a_stop_has_every_rank_checkpoint_and_leaves_no_helper(home):
    one = job("one", "start_helper train")
    folder = home / one.run.path

    def both_train():
        return len(list(folder.glob("pid-*"))) == 2

    assert carry_out(launch(one, procs=2), home, stop_requested=both_train).status == "stopped"
    assert len(list(folder.glob("checkpoint-*"))) == 2
    assert_gone(*folder.glob("pid-*"), *folder.glob("helper-*"))


@pytest.mark.parametrize(
    ("action", "status"), [("wait", "stopped"), ("fail_once_stopped", "failed")]
)
def test_a_stop_hides_a_ranks_death_by_it_but_not_a_failure_to_save(home, action, status):
    one = job("one", action)
    started = home / one.run.path / "pid-0"
    assert carry_out(launch(one), home, stop_requested=started.exists).status == status


def test_a_rank_that_ignores_a_stop_is_killed(home, monkeypatch):
    monkeypatch.setattr(process_tree, "GRACE_S", 0.3)
    one = job("one", "hang")
    started = home / one.run.path / "pid-0"

    assert carry_out(launch(one), home, stop_requested=started.exists).status == "stopped"
    assert_gone(started)


def test_ranks_that_hang_after_their_result_are_ended(home, monkeypatch):
    monkeypatch.setattr(protocol, "EXIT_S", 0.2)
    assert carry_out(launch(job("one", "finish wait")), home) is None


class CancelledError(BaseException):
    """As Modal raises in a container whose call is cancelled."""


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, CancelledError])
def test_an_interruption_checkpoints_and_goes_on(home, interruption):
    one = job("one", "train")
    folder = home / one.run.path

    def interrupt():
        if (folder / "pid-0").exists():
            raise interruption
        return False

    with pytest.raises(interruption):
        carry_out(launch(one), home, stop_requested=interrupt)
    assert (folder / "checkpoint-0").exists()
    assert_gone(folder / "pid-0")
    if interruption is KeyboardInterrupt:  # a preemption, after which no client removes an ending
        assert not (folder / layout.ENDING).exists()
    else:
        assert ending_in(folder).status == "stopped"


def test_a_launcher_that_cannot_start_says_why(home, tmp_path):
    (tmp_path / "path/torch/__init__.py").write_text("raise ImportError('no torch')")
    ending = carry_out(launch(job("one")), home)
    assert ending == Ending("failed", "The launcher failed: ImportError: no torch")


def test_the_cap_counts_every_attempt_and_a_higher_one_resumes(home):
    done, one = job("done"), job("one", "train finish")
    folder = home / one.run.path
    for each in (done, one):
        codec.write(home / each.run.path / layout.LEDGER, Ledger((Attempt(0, 100, 0.5),)))
    (home / done.run.path / layout.RESULT).touch()
    capped = launch(done, one, usd_per_s=1.0, max_cost_usd=100 + protocol.RESERVE_S + 1)

    ending = carry_out(capped, home)

    assert ending.status == "over_budget" and "--max-cost" in ending.message
    assert 51 <= read_ledger(folder).spent_usd <= capped.max_cost_usd - 50
    assert carry_out(capped, home).status == "over_budget"
    (folder / "go").touch()
    assert carry_out(replace(capped, max_cost_usd=1000), home) is None
    assert len(read_ledger(folder).attempts) == 4


def test_nothing_starts_if_the_cap_would_not_cover_stopping(home):
    one = job("one")
    assert carry_out(launch(one, usd_per_s=1.0, max_cost_usd=1.0), home).status == "over_budget"
    assert not (home / one.run.path / layout.OUTPUT).exists()


def test_a_job_stops_at_its_timeout(home):
    ending = carry_out(launch(job("one", "train"), timeout_s=1), home)
    assert ending.status == "stopped" and "timeout of 1 s" in ending.message


def test_a_damaged_ledger_is_named_and_not_taken_for_zero(home):
    one = job("one")
    (home / one.run.path).mkdir(parents=True)
    (home / one.run.path / layout.LEDGER).write_text("{")

    with pytest.raises(SpeedrunError):
        carry_out(launch(one), home)
    assert f"{layout.LEDGER} is damaged" in ending_in(home / one.run.path).message


def test_nodes_that_share_no_files_go_through_every_stage(home, tmp_path):
    jobs = [job(name, {"0": "describe finish", "1": "describe"}, script=True) for name in "ab"]

    assert run_cluster([home, tmp_path], launch(*jobs, nodes=2)) is None

    for each in jobs:
        assert seen(home / each.run.path)["env"]["RANK"] == "0"
        assert not (tmp_path / each.run.path / layout.LEDGER).exists()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"0": "train", "1": "fail"}, "On node 1: The loss is NaN."),
        ({"0": "train", "1": "die"}, "On node 1: Rank 1 was killed by SIGKILL."),
        ({"0": "await_peer lose_connection", "1": "fail_once_stopped"}, "On node 1: The disk"),
        ({"0": "await_peer fail", "1": "train"}, "On node 0: The loss is NaN."),
    ],
)
def test_a_failure_on_any_node_fails_the_job_with_that_nodes_error(home, actions, message):
    ending = run_cluster([home, home], launch(job("one", actions), nodes=2))
    assert ending.status == "failed" and ending.message.startswith(message)


def test_node_0_may_work_on_after_the_others_are_done(home):
    one = job("one", {"0": "wait finish", "1": "describe"})
    polls_since = itertools.count()

    def let_go_later():
        if (home / one.run.path / "seen-1").exists() and next(polls_since) == 10:
            (home / one.run.path / "go").touch()
        return False

    assert run_cluster([home, home], launch(one, nodes=2), stop_requested=let_go_later) is None


def test_a_stop_on_node_0_reaches_the_others(home):
    one = job("one", "train")
    folder = home / one.run.path

    def both_train():
        return len(list(folder.glob("pid-*"))) == 2

    ending = run_cluster([home, home], launch(one, nodes=2), stop_requested=both_train)
    assert ending.status == "stopped" and len(list(folder.glob("checkpoint-*"))) == 2


def test_ranks_run_apart_from_the_users_folder(home, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.path.relpath(os.environ["PYTHONPATH"]))
    assert carry_out(launch(job("one")), home) is None


class Queued:
    """An inbox that clients have filled already."""

    def __init__(self, home, *jobs):
        self.jobs, self.closed = list(jobs), False
        submit(launch(*jobs), home)

    def take(self, *, last_call):
        self.closed = last_call and not self.jobs
        return self.jobs.pop(0) if self.jobs else None


def test_a_sweep_carries_on_past_a_divergence_and_past_nothing_else(home):
    jobs = [job("a", "diverge"), job("b"), job("c", "fail"), job("d")]
    a, b, c, d = (home / each.run.path for each in jobs)

    carry_out(launch(*jobs, carry_on=True), home)

    assert ending_in(a).cause == "diverged" and (b / layout.RESULT).exists()
    assert ending_in(c).cause is None and "never started" in ending_in(d).message


def test_a_warm_worker_keeps_its_ranks_on_every_node_until_it_is_idle(home, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "IDLE_S", 0.2)
    first, *later = jobs = [job("a"), job("b"), job("c", {"1": "diverge", "0": "train"}), job("d")]
    homes, inbox = [home, tmp_path / "other"], Queued(home, *later)
    plan = launch(first, nodes=2, worker="w", carry_on=True, usd_per_s=1.0)

    assert run_cluster(homes, plan, inbox=inbox) is None

    for rank, own in enumerate(homes):
        a, b, d = (seen(own / each.run.path, rank)["torchrun"] for each in jobs if each != later[1])
        assert a == b != d
    assert ending_in(home / later[1].run.path).cause == "diverged" and inbox.closed
    attempts = [attempt for each in jobs for attempt in read_ledger(home / each.run.path).attempts]
    assert all(one.seen_at == next_.started_at for one, next_ in itertools.pairwise(attempts))


def test_a_warm_workers_cap_covers_all_its_jobs(home):
    first, second = job("a"), job("b", "train")
    plan = launch(first, worker="w", usd_per_s=1.0, max_cost_usd=protocol.RESERVE_S + 100)
    codec.write(home / second.run.path / layout.LEDGER, Ledger((Attempt(0.0, 60.0, 1.0),)))
    codec.write(home / first.run.path / layout.LEDGER, Ledger((Attempt(0.0, 60.0, 1.0),)))

    assert carry_out(plan, home, inbox=Queued(home, second)) is None
    assert ending_in(home / second.run.path).status == "over_budget"
