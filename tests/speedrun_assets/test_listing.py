from collections import Counter

import pytest

import speedrun_assets
from modal_resources.local.store import LocalStore
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted
from training_code.runs import layout


@pytest.fixture(autouse=True)
def no_workbench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_results_and_curves(home):
    finished(home, overrides={"adam_lr": 0.01}, losses={0: 11.0, 4: 9.0, 8: 7.0})
    finished(home, overrides={"adam_lr": 0.5}, losses={0: 11.0, 8: 12.0})
    interrupted(home, "modded_nanogpt")

    results, curves = speedrun_assets.results(home), speedrun_assets.curves(home=str(home))

    table = results.set_index("adam_lr").sort_index()
    assert table.status.to_dict() == {0.008: "interrupted", 0.01: "finished", 0.5: "finished"}
    assert table.val_loss.dropna().to_dict() == {0.01: 7.0, 0.5: 12.0}
    assert table.loss_fell.dropna().to_dict() == {0.01: True, 0.5: False}
    joined = curves.merge(results[["asset", "fingerprint", "take", "adam_lr"]])
    assert joined.query("adam_lr == 0.01")[["step", "tokens", "val_loss"]].to_numpy().tolist() == [
        [0, 0, 11.0],
        [4, 1024, 9.0],
        [8, 2048, 7.0],
    ]
    listed = invoke("ls", "--json", home=home).lines
    assert sorted(line["recipe"]["adam_lr"] for line in listed) == list(table.index)


def test_an_empty_home_gives_tables_with_columns(home):
    assert speedrun_assets.results(home).val_loss.empty
    assert speedrun_assets.curves(home).step.empty


@pytest.mark.parametrize("command", ["ls", "plan tyler_step_3 --runs 20 --seed 5"])
def test_each_record_is_read_once_and_no_weights_are_hashed(home, monkeypatch, command):
    runs = [finished(home, seed=seed).id for seed in range(3)]
    read, counts = LocalStore.read, Counter()
    monkeypatch.setattr(LocalStore, "hashes", None)
    monkeypatch.setattr(LocalStore, "read", lambda *args: counts.update(args[1:]) or read(*args))
    assert invoke(*command.split(), home=home).code == 0
    assert {counts[run.path / name] for run in runs for name in (layout.JOB, layout.RESULT)} == {1}
