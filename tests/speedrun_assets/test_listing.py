import pytest

import speedrun_assets
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted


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
