import os
from dataclasses import replace

import dagster as dg

from modal_resources.local.backend import LocalBackend
from speedrun_assets.instance import dagster_home, opened
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted
from training_code.runs import codec, layout
from training_code.runs.files import publish, short_hash
from training_code.runs.results import Attempt, Ledger


def test_ls_shows_every_run_and_what_is_wrong_with_it(home):
    finished(home, notes="[red]mine\x1b[2J")
    interrupted(home, seed=1)
    (home / finished(home, seed=2).id.path / layout.WEIGHTS).unlink()
    (home / finished(home, "tyler_step_4").id.path / layout.RESULT).write_text('{"format": 9}')

    listed = invoke("ls", "--json", home=home).lines
    shown = invoke("ls", home=home)

    statuses = {(run.get("seed"), run["status"]) for run in listed}
    assert statuses == {(0, "finished"), (1, "interrupted"), (2, "damaged"), (None, "unreadable")}
    assert r"[red]mine\x1b[2J" in shown.out
    assert "Upgrade speedrun" in shown.err
    assert len(invoke("ls", "tyler_step_4", "--json", home=home).lines) == 1


def test_prune_shows_what_would_go_and_deletes_nothing_unasked(home):
    run_dir = home / finished(home).id.path

    assert "checkpoints of a finished run" in invoke("prune", "--dry-run", home=home).out
    assert "--yes" in invoke("prune", home=home).refusal
    assert (run_dir / layout.CHECKPOINTS).exists()

    assert invoke("prune", "--yes", "--json", home=home).json["bytes"] == 2
    assert not (run_dir / layout.CHECKPOINTS).exists()
    assert invoke("plan", "tyler_step_3", "--json", home=home).json["action"] == "reuse"


def test_cancelling_nothing_says_where_else_to_look(home):
    interrupted(home)
    assert "--target modal" in invoke("cancel", "tyler_step_3", home=home).refusal


def test_prune_takes_only_your_own_and_only_what_speedrun_wrote(home):
    mine, theirs = (finished(home, seed=n, owner=who) for n, who in enumerate(["me", "you"]))
    kernel = home / "cache" / "A-CPU-torch-2.13.0" / "inductor" / "kernel"
    for path in (kernel, home / "cache" / "pip" / "wheel", home / "downloads" / "paper.pdf"):
        publish(path, "bytes")

    def pruned(*flags):
        lines = invoke("prune", "--yes", "--json", *flags, home=home, SPEEDRUN_OWNER="me").lines
        return {line["path"] for line in lines}

    assert pruned() == {str(kernel.parent), str(home / mine.id.path / layout.CHECKPOINTS)}
    assert pruned("--all") == {str(home / theirs.id.path / layout.CHECKPOINTS)}
    assert (home / "cache" / "pip" / "wheel").exists()


def test_prune_frees_the_data_that_no_run_will_read_again(home):
    def prepared(folder):
        publish(home / layout.DATA / folder / "shard.bin", "tokens")
        age = len(list(home.rglob("shard.bin")))
        os.utime(home / layout.DATA / folder, (age, age))
        return folder

    def reads(job, folder, **more):
        job = replace(job, data=replace(job.data, folder=folder, **more))
        codec.write(home / job.run.path / layout.JOB, job)

    old, unused, resumable, original, newest = (prepared(f"corpora/{c * 16}") for c in "abcde")
    respelled = prepared(f"small-vocab/{short_hash(['d' * 16, 2048])}")
    kept = [resumable, original, respelled, prepared("small-vocab/" + "f" * 16)]
    kept += [prepared("corpora/my own"), prepared("fineweb-edu"), newest]
    reads(finished(home).job, old)
    reads(finished(home, seed=1).job, respelled, vocab=2048)
    reads(interrupted(home, seed=2), resumable)

    invoke("prune", "--yes", home=home)

    left = {str(path.parent.relative_to(home / layout.DATA)) for path in home.rglob("shard.bin")}
    assert left == set(kept) and not left & {old, unused}


def test_prune_frees_the_history_that_no_page_or_schedule_rests_on(home):
    def materialized(name, **metadata):
        asset = dg.asset(name=name)(lambda: dg.MaterializeResult(metadata=metadata))
        job = dg.Definitions([asset]).resolve_implicit_global_asset_job_def()
        return job.execute_in_process(instance=instance, asset_selection=[asset.key]).run_id

    def size():
        return sum(path.stat().st_size for path in (home / "dagster").rglob("*.db"))

    with opened(dagster_home(home)) as instance:
        kept = [materialized("tyler_step_3", target="modal", run_dir=folder) for folder in "ab"]
        materialized("tyler_step_3", target="local", scale="smoke", plot="x" * 10**6)
        kept.append(materialized("tyler_step_3", target="local", scale="smoke"))
        kept += [materialized("not_ours"), materialized("not_ours")]
    before = size()

    assert "1 of the runs" in invoke("prune", "--yes", "--json", home=home).json["reason"]

    with opened(dagster_home(home)) as instance:
        assert {run.run_id for run in instance.get_runs()} == set(kept)
        assert instance.get_latest_materialization_event(dg.AssetKey("tyler_step_3"))
    assert size() < before - 1.9 * 10**6  # it was in the run's own database, and in the index


def test_cancel_stops_the_waiting_jobs_first_and_any_that_starts_meanwhile(home, monkeypatch):
    working, waiting, late = (interrupted(home, seed=seed).run for seed in range(3))
    other = interrupted(home, "tyler_step_4").run
    codec.write(home / working.path / layout.LEDGER, Ledger((Attempt(1.0, 2.0, 0.0),)))
    live, stopped = {working, waiting, other}, []

    def cancel(_, run):
        stopped.append(run)
        live.symmetric_difference_update({run, late} if run == working else {run})

    monkeypatch.setattr(LocalBackend, "is_live", lambda _, run: run in live)
    monkeypatch.setattr(LocalBackend, "job_of", lambda _, run: run.name)
    monkeypatch.setattr(LocalBackend, "cancel", cancel)

    assert invoke("cancel", "tyler_step_3", home=home).code == 0
    assert (stopped, live) == ([waiting, working, late], {other})
