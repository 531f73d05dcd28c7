import json
import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from speedrun_assets.instance import DATABASES, StorageError, dagster_home, opened
from tests.support.cli import BIN, environment, invoke
from tests.support.namespaces import small_disk


def history(outcome):
    return next(f for f in map(json.loads, outcome.splitlines()) if f["check"] == "history")


@pytest.mark.parametrize("names", [DATABASES[:1], pytest.param(DATABASES, marks=pytest.mark.soak)])
def test_a_truncated_database_is_named_and_its_remedy_works(home, names):
    for name in names:
        assert invoke("run", "leaderboard", home=home).code == 0
        os.truncate(home / "dagster" / name, 5000)

        refusal = invoke("run", "leaderboard", home=home).refusal
        found = history(invoke("doctor", "--json", home=home).out)

        assert f"{name} is damaged" in refusal and f"`{found['mend']}`" in refusal
        assert found["status"] == "failed"
        subprocess.run(shlex.split(found["mend"]), check=True)
    assert invoke("run", "leaderboard", home=home).code == 0


def test_damage_that_shows_only_in_use_is_one_message_too(home):
    path = dagster_home(home) / DATABASES[0]
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        [[page]] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'runs'")
    with path.open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(b"\xff" * 4096)
    with pytest.raises(StorageError, match=r"runs\.db is damaged"), opened(path.parents[1]) as it:
        it.get_runs()


@pytest.mark.parametrize("folder", ["what?now", "my%20runs"])
def test_a_home_that_a_url_would_misread_keeps_its_databases(tmp_path, folder):
    home, caches = tmp_path / folder / "home", str(tmp_path / "caches")
    home.parent.mkdir()
    assert invoke("run", "leaderboard", home=home, XDG_CACHE_HOME=caches).code == 0
    assert {path.name for path in tmp_path.iterdir()} == {folder, "caches"}
    assert all((home / "dagster" / name).stat().st_size for name in DATABASES)

    refused = invoke("run", "leaderboard", home=home, XDG_CACHE_HOME=os.devnull)
    assert "export DAGSTER_HOME" in refused.refusal


@pytest.mark.soak
def test_first_commands_share_a_fresh_dagster_home_of_the_users(home, tmp_path):
    """All are held until each has imported Dagster, so that they do collide."""
    code = """if True:
        import dagster, pathlib, speedrun_assets.instance as ours
        input("ready\\n")
        dagster.DagsterInstance.from_config(str(ours.dagster_home(pathlib.Path("home")))).get_runs()
    """
    env = environment(home, DAGSTER_HOME=str(tmp_path / "mine"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    commands = [
        subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=env, **pipes) for _ in "ab"
    ]
    for command in commands:
        command.stdout.readline()
    for command in commands:
        command.stdin.write(b"\n")
    assert [command.wait() for command in commands] == [0, 0]
    assert not (tmp_path / "mine" / "dagster.yaml").exists()


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "said"), [("full", "speedrun prune"), ("read-only", "_HOME=")])
def test_a_disk_that_takes_nothing_is_one_message_and_the_doctor_agrees(tmp_path, fault, said):
    (folder := tmp_path / "disk").mkdir()
    with small_disk(folder, 16) as disk:

        def run(*command):
            env = os.environ | {"SPEEDRUN_HOME": str(folder / "home")}
            return subprocess.run([*disk.prefix, *command], env=env, capture_output=True, text=True)

        if fault == "full":
            disk.fill()
        else:
            assert run("mount", "-o", "remount,bind,ro", folder).returncode == 0
        refused = run(BIN / "speedrun", "run", "leaderboard")
        found = history(run(BIN / "speedrun", "doctor", "--json").stdout)

    assert refused.returncode == 1 and len(refused.stderr.splitlines()) == 1
    assert found["status"] == "failed" and said in found["mend"] and said in refused.stderr
