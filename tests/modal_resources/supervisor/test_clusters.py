"""Real torchrun and real Ray, with nodes as processes."""

import functools
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from modal_resources.supervisor import process_tree
from tests.support.launches import install_stand_in, job, launch
from tests.support.namespaces import only_loopback
from training_code.data.shards import write_shard
from training_code.data.spec import Dataset
from training_code.runs import codec, layout
from training_code.runs.results import Ending, TrainResult

_CLIENT = """
import sys, pathlib
from modal_resources.backend import Launch
from modal_resources.local import LocalBackend
from training_code.runs import codec

backend = LocalBackend(pathlib.Path(sys.argv[1]))
launch = codec.loads(Launch, sys.stdin.read(), "the test")
backend.submit(launch)
list(backend.follow(launch.jobs[0].run))
"""
# A rank runs it, since Ray's sockets cannot be seen from outside their network.
_LIST_LISTENERS = """
import psutil
from modal_resources.supervisor import process_tree

listeners = [
    [" ".join(process.cmdline()), connection.laddr.ip]
    for process in [psutil.Process(), *process_tree.marked(os.environ["CLUSTER_MARK"])]
    for connection in process.net_connections()
    if not connection.raddr
]
(FOLDER / "listeners.json").write_text(json.dumps(listeners))
(FOLDER / "released").touch()
"""
_TRAP = Path(__file__).parents[2] / "support" / "trap.py"

pytestmark = pytest.mark.xdist_group("clusters")  # which share their trainings


def carry_out(plan, home, **variables):
    """Returns the run's folder. Ray probes the network as it starts, so it gets none."""
    prefix = []
    if plan.hardware.launcher == "ray":
        pytest.importorskip("ray")
        prefix = only_loopback()
    mark = uuid.uuid4().hex
    environment = os.environ | process_tree.marking(mark) | {"CLUSTER_MARK": mark} | variables
    plan = replace(plan, timeout_s=500)
    command = [*prefix, sys.executable, "-c", _CLIENT, home]
    subprocess.run(command, input=codec.dumps(plan), env=environment, text=True, check=True)

    assert [process.cmdline() for process in process_tree.marked(mark)] == []
    return home / plan.jobs[0].run.path


def train(folder, **hardware):
    """Returns the result, and the sockets on which the job listened."""
    trap = {"who": "rank 0", "moment": "update", "occurrence": 1, "action": "run"}
    (folder / "trap.json").write_text(json.dumps(trap | {"code": _LIST_LISTENERS}))
    shutil.copy(_TRAP, folder / "sitecustomize.py")
    home = folder / "Ann's home"
    step = job("tyler_step_1")
    tokens = np.random.default_rng(0).integers(0, 200, (2, 8192))
    val, shard = (write_shard(home / layout.DATA / f"{n}.bin", tokens[n]) for n in (0, 1))
    data = Dataset(name="noise", version="0", folder=".", val=val, train=(shard,), pass_tokens=8192)
    step = replace(step, data=data, recipe=step.recipe.fitted(2, None))
    path = os.pathsep.join(map(str, [folder, _TRAP.parents[2]]))
    run_dir = carry_out(launch(step, **hardware), home, TRAP=folder, PYTHONPATH=path)
    assert (run_dir / layout.RESULT).exists(), (run_dir / layout.OUTPUT).read_text()
    listeners = json.loads((folder / "listeners.json").read_text())
    return codec.read(TrainResult, run_dir / layout.RESULT), listeners


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def on(launcher, nodes, procs):
        folder = tmp_path_factory.mktemp(launcher)
        return train(folder, launcher=launcher, nodes=nodes, procs=procs)

    return on


def is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
def test_two_nodes_train_as_one_node_with_two_ranks(trained, launcher):
    (one_node, _), (cluster, _) = trained("torchrun", 1, 2), trained(launcher, 2, 1)

    assert one_node.final.val_loss < one_node.curve[0].val_loss
    assert cluster.ranks == 2
    assert cluster.final.val_loss == one_node.final.val_loss
    assert cluster.weights_sha256 == one_node.weights_sha256


@pytest.mark.parametrize(
    ("launcher", "nodes", "procs"),
    [
        pytest.param("torchrun", 1, 1, marks=pytest.mark.exhaustive),
        pytest.param("torchrun", 1, 2, marks=pytest.mark.soak),
        pytest.param("torchrun", 2, 1, marks=pytest.mark.soak),
        pytest.param("ray", 1, 1, marks=pytest.mark.exhaustive),
        pytest.param("ray", 2, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_local_job_listens_only_on_loopback(trained, launcher, nodes, procs):
    _, listeners = trained(launcher, nodes, procs)

    assert any("training_code.engine.torchrun" in command for command, _ in listeners)
    assert any("raylet" in command for command, _ in listeners) == (launcher == "ray")
    assert [(command, ip) for command, ip in listeners if not is_loopback(ip)] == []


@pytest.mark.exhaustive
def test_ray_forwards_the_logs_and_the_error_of_node_1(tmp_path):
    failing = job("one", {"0": "describe train", "1": "describe await_peer fail"})
    path = os.pathsep.join([install_stand_in(tmp_path / "path"), str(_TRAP.parents[2])])

    folder = carry_out(launch(failing, nodes=2, launcher="ray"), tmp_path, PYTHONPATH=path)

    ending = codec.read(Ending, folder / layout.ENDING)
    assert ending == Ending("failed", "On node 1: The loss is NaN.")
    output = (folder / layout.OUTPUT).read_text()
    assert "[node 1] rank 1 works on one" in output and "[node 1] The loss is NaN." in output
    assert (folder / "checkpoint-0").exists()
    assert json.loads((folder / "seen-1").read_text())["env"]["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("action", "who"), [("die", "Rank 1"), ("kill_torchrun wait", "The launcher")]
)
def test_a_kill_under_ray_is_named_with_its_node(tmp_path, action, who):
    killed = job("one", {"0": "train", "1": f"await_peer {action}"})
    path = os.pathsep.join([install_stand_in(tmp_path / "path"), str(_TRAP.parents[2])])

    folder = carry_out(launch(killed, nodes=2, launcher="ray"), tmp_path, PYTHONPATH=path)

    message = codec.read(Ending, folder / layout.ENDING).message
    assert message.startswith(f"On node 1: {who} was killed by SIGKILL.")
