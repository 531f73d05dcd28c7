"""Sweeps and searches that really train, at smoke scale."""

import json
import subprocess
from pathlib import Path

import pytest

import speedrun_assets
from tests.support import cli
from tests.support.language_jobs import write_shards
from tests.support.launches import eventually
from tests.support.modal_server import modal_cloud  # noqa: F401
from training_code.runs import layout

WORKBENCH = """
[recipes.rates]
parent = "tyler_step_3"
sweep = { adam_lr = [0.003, 1e30, 0.01] }

[searches.tune]
parent = "tyler_step_3"
trials = 5
confirm = 1
space = { adam_lr = { low = 1e-3, high = 0.1, log = true } }

[searches.thrifty]
parent = "tyler_step_3"
max_cost_usd = 0.115
confirm = 1
space = { adam_lr = { low = 1e-3, high = 0.1, log = true } }
"""
PNG = b"\x89PNG"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "speedrun.toml").write_text(WORKBENCH)
    return "--data", write_shards(tmp_path)


def results_in(home, asset):
    paths = (home / layout.RUNS / asset).glob(f"*/{layout.RESULT}")
    return {path: path.read_bytes() for path in paths}


def test_a_sweep_outlives_a_divergence_and_ends_with_a_table_and_a_plot(home, data):
    outcome = cli.invoke("run", "rates", *data, "--json", home=home)

    lines = {line["asset"]: line for line in map(json.loads, outcome.out.splitlines())}
    slow, fast, wild = (lines[f"rates_adam_lr_{rate}"] for rate in ("0p003", "0p01", "1e_30"))
    assert wild["status"] == "failed" and "diverged" in wild["error"]
    assert fast["checks"] == {"loss_fell": True, "checkpoint_loads": True, "no_drift": None}
    rows = [line.split()[:2] for line in outcome.refusal.splitlines() if "  rates_adam_lr" in line]
    assert rows == [
        ["0.01", f"{fast['val_loss']:.4f}"],
        ["0.003", f"{slow['val_loss']:.4f}"],
        ["1e+30", "diverged"],
    ]
    assert (home / "plots" / "rates.png").read_bytes().startswith(PNG)


@pytest.mark.exhaustive
def test_a_search_killed_halfway_repeats_no_trial(home, data):
    command = [cli.BIN / "speedrun", "run", "tune", *data]
    with subprocess.Popen(command, env=cli.environment(home), cwd=home.parent) as client:
        eventually(lambda: len(results_in(home, "tune")) >= 2, unless=client)
        client.kill()
    before = results_in(home, "tune")

    found = cli.invoke("run", "tune", *data, "--json", home=home).json

    assert before.items() < results_in(home, "tune").items()
    runs = speedrun_assets.results(home).query("part_of == 'tune'")
    trials, confirming = runs.query("seed == 0"), runs.query("seed == 1").set_index("asset")
    assert found["trials"] == len(trials) == 5 and set(runs.status) == {"finished"}
    assert found["best"] == {"adam_lr": trials.adam_lr[trials.val_loss.idxmin()]}
    assert found["best_val_loss"] == confirming.val_loss["tune"]
    assert found["parent_val_loss"] == confirming.val_loss["tyler_step_3"]
    assert Path(found["plot"]).read_bytes().startswith(PNG)
    assert cli.invoke("run", "tune", *data, "--json", home=home).json == found | {"reused": True}


@pytest.mark.soak
def test_a_search_on_modal_uses_one_container_and_keeps_to_its_budget(modal_cloud, home, data):  # noqa: F811
    on_modal = (*data, "--target", "modal", "--gpu", "H100:1", "--json")

    found = cli.invoke("run", "thrifty", *on_modal, home=home).json

    (call,) = modal_cloud.gpu_calls
    assert len(call.starts) == 1
    assert found["trials"] > 1 and found["ended_by"] == "max_cost_usd"
    assert found["confirming_seeds"] == 1
    assert 0 < found["estimated_cost_usd"] <= 0.115

    assert cli.invoke("run", "thrifty", *on_modal, home=home).json["reused"]
    assert len(modal_cloud.gpu_calls) == 1
