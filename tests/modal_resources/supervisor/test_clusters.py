"""Real torchrun and real Ray, with nodes as processes."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.support.launches import install_stand_in, job, launch
from tests.support.namespaces import only_loopback
from training_code import layout, records
from training_code.data.shards import write_shard
from training_code.data.spec import Dataset
from training_code.results import Ending, TrainResult

_CLIENT = """
import sys, pathlib
from modal_resources.backend import Launch
from modal_resources.local import LocalBackend
from training_code import records

backend = LocalBackend(pathlib.Path(sys.argv[1]))
launch = records.loads(Launch, sys.stdin.read(), "the test")
backend.submit(launch)
list(backend.follow(launch.jobs[0].run))
"""


def carry_out(plan, home, monkeypatch):
    """Returns the run's folder. Ray probes the network as it starts, so it gets none."""
    prefix = []
    if plan.hardware.launcher == "ray":
        pytest.importorskip("ray")
        prefix = only_loopback()
    monkeypatch.setenv("CLUSTER_TEST", str(home))
    plan = replace(plan, timeout_s=500)
    command = [*prefix, sys.executable, "-c", _CLIENT, home]
    subprocess.run(command, input=records.dumps(plan), text=True, check=True)

    everyone = (process.info for process in psutil.process_iter(["environ", "cmdline", "pid"]))
    ours = (info for info in everyone if (info["environ"] or {}).get("CLUSTER_TEST") == str(home))
    assert [info["cmdline"] for info in ours] == []
    return home / plan.jobs[0].run.path


def train(home, monkeypatch, **hardware):
    step = job("tyler_step_1")
    tokens = np.random.default_rng(0).integers(0, 200, (2, 8192))
    val, shard = (write_shard(home / layout.DATA / f"{n}.bin", tokens[n]) for n in (0, 1))
    data = Dataset(name="noise", version="0", folder=".", val=val, train=(shard,), pass_tokens=8192)
    step = replace(step, data=data, recipe=step.recipe.fitted(2, None))
    folder = carry_out(launch(step, **hardware), home, monkeypatch)
    assert (folder / layout.RESULT).exists(), (folder / layout.OUTPUT).read_text()
    return records.read(TrainResult, folder / layout.RESULT)


def test_two_nodes_under_each_launcher_train_as_one_node_with_two_ranks(tmp_path, monkeypatch):
    one_node = train(tmp_path / "one node", monkeypatch, procs=2)
    assert one_node.final.val_loss < one_node.curve[0].val_loss

    for launcher in ("torchrun", "ray"):
        cluster = train(tmp_path / f"{launcher}'s", monkeypatch, nodes=2, launcher=launcher)
        assert cluster.ranks == 2
        assert cluster.final.val_loss == one_node.final.val_loss
        assert cluster.weights_sha256 == one_node.weights_sha256


@pytest.mark.soak
def test_ray_forwards_the_logs_and_the_error_of_node_1(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install_stand_in(tmp_path / "path"))
    failing = job("one", {"0": "describe train", "1": "describe await_peer fail"})

    folder = carry_out(launch(failing, nodes=2, launcher="ray"), tmp_path, monkeypatch)

    ending = records.read(Ending, folder / layout.ENDING)
    assert ending == Ending("failed", "On node 1: The loss is NaN.")
    assert "[node 1] rank 1 works on one" in (folder / layout.OUTPUT).read_text()
    assert (folder / "checkpoint-0").exists()
    assert json.loads((folder / "seen-1").read_text())["env"]["RAY_USAGE_STATS_ENABLED"] == "0"
