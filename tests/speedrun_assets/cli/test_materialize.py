"""What `speedrun run`, `data` and `ui` do around the assets."""

import json
import os
import signal
import subprocess
import sys

import dagster as dg
import pytest

import speedrun_assets
from speedrun_assets import abandoned
from speedrun_assets.instance import dagster_home, opened
from tests.support.cli import environment, invoke
from tests.support.homes import finished

_HANGS_UP = """
import os, signal
from speedrun_assets.assets.session import AssetSession
from speedrun_assets.cli import main
AssetSession.train = lambda *_: os.kill(os.getpid(), signal.SIGHUP)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main()
"""


def test_data_says_what_it_read_and_what_validates(home, tmp_path):
    (tmp_path / "stories").mkdir()
    for name, count in (("train", 40), ("validation", 10)):
        rows = ({"id": n, "story": f"The {name} story {n}. " * 20} for n in range(count))
        (tmp_path / "stories" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    command = ("data", "--data", "stories", "--text-column", "story")
    said, line = invoke(*command, home=home).out, invoke(*command, "--json", home=home).json

    assert all(fact in said for fact in ("'story'", "50 documents", "validation.jsonl"))
    keys = ("text_fields", "documents", "val_documents", "val_files")
    assert [line[key] for key in keys] == [["story"], 50, 10, ["validation.jsonl"]]


@pytest.mark.soak
def test_a_closed_terminal_ends_its_dagster_run(home):
    finished(home)
    command = [sys.executable, "-c", _HANGS_UP, "run", "tyler_step_3"]
    assert subprocess.run(command, env=environment(home)).returncode == 129
    with opened(dagster_home(home)) as instance:
        assert [run.status for run in instance.get_runs()] == [dg.DagsterRunStatus.FAILURE]


def test_a_run_closes_only_those_whose_commands_are_gone(home):
    ((tag, ours),) = abandoned.tags().items()
    host, gone = ours.split()[0], 2**31 - 1
    with dg.DagsterInstance.ephemeral() as instance:
        for owner in (f"{host} {gone}", f"{host} {os.getppid()}", f"elsewhere {gone}", ""):
            run = instance.add_run(dg.DagsterRun(job_name="any", tags={tag: owner}))
            instance.report_dagster_event(dg.DagsterEvent("PIPELINE_START", "any"), run.run_id)

        finished(home)
        defs = speedrun_assets.definitions(settings={"home": str(home), "scale": "smoke"})
        step_3 = [dg.AssetKey("tyler_step_3")]
        defs.resolve_job_def("ladder").execute_in_process(instance=instance, asset_selection=step_3)

        ended = {run.tags[tag]: run.is_success for run in instance.get_runs() if run.is_finished}
    assert ended == {f"{host} {gone}": False, ours: True}


def test_the_ui_starts_despite_a_mistyped_file_and_answers_signals(home, tmp_path, monkeypatch):
    (tmp_path / "speedrun.toml").write_text("[recipes")
    handlers = []
    monkeypatch.setattr(os, "execve", lambda *_: handlers.append(signal.getsignal(signal.SIGINT)))
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a shell's background job
    try:
        assert invoke("ui", home=home).code == 0
    finally:
        signal.signal(signal.SIGINT, before)
    assert handlers == [signal.default_int_handler]
