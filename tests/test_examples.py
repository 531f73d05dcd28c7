"""The scripts in `examples/`, on two nodes of both targets."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cli
from tests.support.ladder import EXAMPLES
from tests.support.namespaces import only_loopback
from training_code.runs import codec, layout
from training_code.runs.results import ScriptResult


def test_they_are_planned_on_whole_nodes_and_without_data(home):
    both = ("plan", "all_reduce", "ray_pi", "--target", "modal", "--json")
    for line in cli.invoke(*both, home=home, cwd=EXAMPLES).lines:
        assert (line["hardware"], line["train_shards"]) == ("16 x H100 on 2 nodes", 0)
    one = cli.invoke("plan", "all_reduce", "--nodes", 1, "--json", home=home, cwd=EXAMPLES).json
    assert "nodes" not in one["hardware"]
    assert not (home / layout.DATA).exists()


@pytest.mark.parametrize(
    ("name", "launcher", "printed"),
    [
        pytest.param("all_reduce", "torchrun", "2 ranks, 4 MiB: ", marks=pytest.mark.soak),
        pytest.param("ray_pi", "ray", "2 nodes put pi at 3.14", marks=pytest.mark.exhaustive),
    ],
)
def test_a_script_without_data_or_a_loss_runs_on_two_nodes(home, name, launcher, printed):
    isolated = only_loopback() if launcher == "ray" else []  # Ray probes the network as it starts

    def run(*command, cwd):
        done = subprocess.run(
            [*isolated, *command],
            cwd=cwd,
            env=cli.environment(home),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert (done.stdout + done.stderr).count(printed) == 1
        return done.stdout.splitlines()[-1]

    here = json.loads(run(cli.BIN / "speedrun", "run", name, "--json", cwd=EXAMPLES))
    assert printed in Path(here["log"]).read_text()
    assert not (home / layout.DATA).exists()
    copy = cli.invoke("get", name, "--to", home.parent / "copy", "--json", home=home).json["dir"]
    assert printed in Path(copy, layout.LOG).read_text()

    on_modal = (sys.executable, "-m", "tests.support.modal_cluster", here["run_dir"], launcher)
    assert codec.loads(ScriptResult, run(*on_modal, cwd=EXAMPLES.parent), "the result").ranks == 2
