"""The real command, on real ranks, meets kills, Ctrl-C, bugs, a rival and a full disk."""

import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from modal_resources.supervisor.causes import NO_RESULT
from tests.support.hub import shard_bytes
from tests.support.launches import eventually, is_alive, process_named_in
from tests.support.namespaces import small_disk
from training_code.data.shards import write_shard
from training_code.data.spec import EOT
from training_code.logs import writing
from training_code.runs import events, layout
from training_code.runs.results import read_ledger

TESTS = Path(__file__).parent
ASSETS = ("tyler_step_3", "modded_nanogpt", "ddp_basic")
LADDER_STEP = ASSETS[0]
INTERVAL = 2
VICTIMS = (
    *((victim, 2) for victim in ("client", "supervisor", "torchrun", "rank 0", "rank 1")),
    *((victim, 1) for victim in ("torchrun", "rank 0")),
)
# A phase's moments, each with the occurrences that every asset reaches. See support/trap.py.
PHASES = {
    "starting": {"start": [1], "build": [1]},
    "training": {"update": [3, 4, 5, 6, 7]},
    "validating": {"validate": [1, 2, 3]},
    "saving": {"state.safetensors": [1, 2, 3], "state.json": [1, 2, 3], layout.MARKER: [1, 2, 3]},
    "finishing": {layout.WEIGHTS: [1], layout.RESULT: [1]},
}
# The other points are exhaustive.
MARKS = {
    ("rank 1", 2, "saving"): (),
    ("client", 2, "validating"): pytest.mark.soak,
    ("torchrun", 2, "training"): pytest.mark.soak,
}

pytestmark = pytest.mark.xdist_group("faults")  # which share their unbroken runs


def kill_points(seed):
    """Every victim in every phase, with the assets in rotation and the moments drawn by lot."""
    lot = random.Random(seed)
    for row, (victim, procs) in enumerate(VICTIMS):
        for column, (phase, moments) in enumerate(PHASES.items()):
            asset = ASSETS[(row + 2 * column + 2) % len(ASSETS)]
            moment = lot.choice(list(moments))
            trap = {"who": "rank 0", "moment": moment, "occurrence": lot.choice(moments[moment])}
            if phase == "starting" and victim == "client":
                trap |= {"who": victim, "moment": "launch"}
            elif phase == "starting" and victim in ("supervisor", "torchrun"):
                trap |= {"who": "torchrun", "moment": "start"}
            elif victim == "rank 1" and phase not in ("saving", "finishing"):  # rank 0 writes
                trap["who"] = victim
            yield pytest.param(
                asset,
                procs,
                victim,
                trap,
                id=f"{asset}-{procs}-{victim}-{phase}-{trap['moment']}-{trap['occurrence']}",
                marks=MARKS.get((victim, procs, phase), pytest.mark.exhaustive),
            )


class Site:
    """A fresh home, and one command that is run there again and again."""

    def __init__(self, folder, shards, asset, trap=None, procs=2):
        self.folder, self.asset, self.clients = folder, asset, []
        self.home, self.trap = folder / "home", folder / "trap"
        self.trap.mkdir()
        (self.trap / "trap.json").write_text(json.dumps({"action": "hold"} | (trap or {})))
        shutil.copy(TESTS / "support" / "trap.py", self.trap / "sitecustomize.py")
        self.command = [
            *(sys.executable, "-m", "speedrun_assets", "run", asset, "--json"),
            *("--scale=smoke", f"--procs={procs}", f"--checkpoint-every={INTERVAL}"),
            *([] if asset == "ddp_basic" else [f"--data={shards}"]),
        ]

    def start(self, prefix=()):
        path = os.pathsep.join(map(str, [self.trap, TESTS.parent]))
        variables = {"SPEEDRUN_HOME": self.home, "TRAP": self.trap, "PYTHONPATH": path}
        log = self.folder / f"stderr-{len(self.clients)}"
        with log.open("w") as stderr:
            client = subprocess.Popen(
                [*prefix, *self.command],
                cwd=self.folder,
                env=os.environ | variables | {"SPEEDRUN_DEVICE": "cpu"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
                # A shell's background jobs ignore Ctrl-C, and the suite may be one of them.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        client.said = lambda: " ".join(log.read_text().split())
        self.clients.append(client)
        return client

    def outcome(self, client):
        """The asset's line of JSON, unless it failed."""
        lines = map(json.loads, client.communicate()[0].splitlines())
        ours = (line for line in lines if line["asset"] == self.asset)
        return next((line for line in ours if line["status"] == "finished"), None)

    def finish(self, client):
        outcome = self.outcome(client)
        assert client.returncode == 0, client.said()
        return outcome

    def await_trap(self, client):
        eventually((self.trap / "sprung").exists, unless=client)

    def release(self):
        (self.trap / "released").touch()

    def updates(self):
        return [int(step) for step in (self.trap / "updates").read_text().split()]

    def survivors(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TRAP") == str(self.trap)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    tokens = np.random.default_rng(0).integers(0, 500, (2, 50_000))
    tokens[tokens < 20] = EOT
    write_shard(folder / "noise_val_000000.bin", tokens[0])
    write_shard(folder / "noise_train_000001.bin", tokens[1])
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, shards):
    @functools.cache
    def outcome(asset, procs):
        site = Site(tmp_path_factory.mktemp(asset), shards, asset, procs=procs)
        return site.finish(site.start())

    return outcome


@pytest.fixture
def make_site(tmp_path, shards):
    sites = []

    def make(asset, trap=None, procs=2):
        sites.append(Site(tmp_path, shards, asset, trap, procs))
        return sites[-1]

    yield make
    for process in (process for site in sites for process in site.survivors()):
        with suppress(psutil.Error):
            process.kill()


def measurements(outcome):
    """What the events and the log say of each step, apart from its time."""
    folder = Path(outcome["run_dir"])
    stream = events.parse((folder / layout.EVENTS).read_bytes())
    assert [event.seq for event in stream] == list(range(len(stream)))
    measured = [event for event in stream if event.kind in events.MEASUREMENTS]
    logged = [
        line for line in (folder / layout.LOG).read_text().splitlines() if line[:5] == "step:"
    ]
    assert logged == list(filter(None, map(writing.format_line, measured)))
    return [(e.kind, e.data["step"], e.data["tokens"], e.data[f"{e.kind}_loss"]) for e in measured]


def assert_as_if_unbroken(site, outcome, reference, *, repeated_at_most):
    assert outcome["weights_sha256"] == reference["weights_sha256"]
    assert measurements(outcome) == measurements(reference)
    assert set(site.updates()) == set(range(outcome["steps"]))
    assert len(site.updates()) - outcome["steps"] <= repeated_at_most
    assert list(site.home.rglob("*.partial")) == []
    assert site.survivors() == []


@pytest.mark.parametrize(("asset", "procs", "victim", "trap"), list(kill_points(seed=0)))
def test_after_a_kill_the_same_command_ends_as_if_unbroken(
    make_site, unbroken, asset, procs, victim, trap
):
    site = make_site(asset, trap, procs)
    first = site.start()
    site.await_trap(first)
    process = process_named_in(site.trap / victim)
    process.kill()
    eventually(lambda: not is_alive(process))

    if victim == "client" and trap["who"] != "client":
        site.outcome(first)
        second = site.start()
        eventually(lambda: ": attach" in second.said(), unless=second)
        site.release()
    else:
        if victim != "supervisor":  # whose orphans must be ended, and not just run out
            site.release()
        # A job that was all but done may get to its result.
        if site.outcome(first) is None and victim != "client":
            assert first.returncode == 1 and "was killed" in first.said(), first.said()
            assert "Traceback" not in first.said()
        assert site.survivors() == []
        second = site.start()

    repeats = 0 if victim == "client" else INTERVAL
    reference = unbroken(asset, procs)
    assert_as_if_unbroken(site, site.finish(second), reference, repeated_at_most=repeats)


@pytest.mark.parametrize(
    "procs",
    [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.soak)],
)
def test_ctrl_c_checkpoints_and_no_update_is_repeated(make_site, unbroken, procs):
    trap = {"who": f"rank {procs - 1}", "moment": "update", "occurrence": 2, "action": "await_stop"}
    site = make_site(LADDER_STEP, trap, procs)
    first = site.start()
    site.await_trap(first)
    os.killpg(first.pid, signal.SIGINT)

    assert site.outcome(first) is None and first.returncode == 130
    assert site.survivors() == []
    stopped_at = len(site.updates())
    assert f"continues from step {stopped_at}" in first.said()

    outcome = site.finish(site.start())
    assert outcome["resumed_from_step"] == stopped_at
    assert_as_if_unbroken(site, outcome, unbroken(LADDER_STEP, procs), repeated_at_most=0)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        pytest.param("sys.exit(3)", "status 3. See the run's", marks=pytest.mark.exhaustive),
        pytest.param("os._exit(0)", NO_RESULT.message, marks=pytest.mark.exhaustive),
    ],
    ids=["failing", "silently"],
)
def test_a_lone_rank_that_exits_early_fails_the_command(make_site, code, said):
    trap = {"who": "rank 0", "moment": "update", "occurrence": 7, "action": "run", "code": code}
    site = make_site(LADDER_STEP, trap, procs=1)
    client = site.start()

    assert site.outcome(client) is None and client.returncode == 1
    assert said in client.said()
    assert site.survivors() == []


@pytest.mark.parametrize(
    "nodes",
    [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.soak)],
)
def test_a_rank_that_raises_fails_the_command_with_its_error(make_site, nodes):
    trap = {"who": "rank 1", "moment": "update", "occurrence": 3, "action": "raise"}
    site = make_site(LADDER_STEP, trap)
    site.command += [f"--nodes={nodes}", f"--procs={2 // nodes}"]
    client = site.start()

    assert site.outcome(client) is None and client.returncode == 1
    where = "On node 1: " * (nodes > 1)
    assert f"{where}ArithmeticError: a bug in the trainer" in client.said()
    assert site.survivors() == []


BEFORE_THE_START = {"who": "torchrun", "moment": "start", "occurrence": 1}
WHILE_TRAINING = {"who": "rank 0", "moment": "update", "occurrence": 3}


@pytest.mark.parametrize(
    ("trap", "tokens"),
    [
        pytest.param(BEFORE_THE_START, 50_000, marks=pytest.mark.exhaustive),
        pytest.param(WHILE_TRAINING, 50_000, marks=pytest.mark.soak),
        pytest.param(WHILE_TRAINING, 10, marks=pytest.mark.exhaustive),
    ],
    ids=["before it starts", "while it trains", "and cut short"],
)
def test_a_shard_that_is_overwritten_fails_the_job_by_name(
    tmp_path, shards, unbroken, trap, tokens
):
    own = shutil.copytree(shards, tmp_path / "own") / "noise_train_000001.bin"
    site = Site(tmp_path, own.parent, LADDER_STEP, trap, procs=1)
    client = site.start()
    site.await_trap(client)
    own.write_bytes(shard_bytes([7] * tokens))  # in place, as `cp` does
    site.release()

    assert site.outcome(client) is None and client.returncode == 1
    assert f"{own} has changed since this job was submitted" in client.said()
    shutil.copy(shards / own.name, own)
    assert site.finish(site.start())["weights_sha256"] == unbroken(LADDER_STEP, 1)["weights_sha256"]


@pytest.mark.exhaustive
def test_two_commands_at_once_train_once(make_site, unbroken):
    site = make_site(LADDER_STEP)
    outcomes = [site.finish(client) for client in (site.start(), site.start())]

    for outcome in outcomes:
        assert_as_if_unbroken(site, outcome, unbroken(LADDER_STEP, 2), repeated_at_most=0)
    assert len(read_ledger(Path(outcomes[0]["run_dir"])).attempts) == 1


@pytest.mark.soak
def test_a_disk_that_fills_during_a_save_is_named_and_costs_one_interval(make_site, unbroken):
    site = make_site(LADDER_STEP, {"who": "rank 0", "moment": "update", "occurrence": 4})
    (site.home / layout.RUNS).mkdir(parents=True)
    with small_disk(site.home / layout.RUNS) as disk:
        first = site.start(disk.prefix)
        site.await_trap(first)
        disk.fill()
        site.release()
        assert site.outcome(first) is None and first.returncode == 1
        assert "is full" in first.said() and "Traceback" not in first.said()
        assert site.survivors() == []

        disk.free()
        outcome = site.finish(site.start(disk.prefix))
    assert outcome["resumed_from_step"] == INTERVAL
    assert outcome["weights_sha256"] == unbroken(LADDER_STEP, 2)["weights_sha256"]
