"""What an earlier version stored must open, whole. The fixtures are never written again."""

import shutil
from pathlib import Path

import pytest

from modal_resources.local import LocalBackend
from modal_resources.runs import Runs
from tests.support.cli import invoke
from training_code.engine.checkpoints import read_weights
from training_code.runs import codec, layout
from training_code.runs.layout import RunId

FIXTURES = Path(__file__).parent / "fixtures"
FINISHED = RunId("tyler_step_3", "fc6c0f82e2c0a565")
# Both were interrupted just before writing their results.
LADDER = "tyler_step_3 --seed 1 --set eot_token=127 --set width=8 --set layers=1"
RECORD = "modded_nanogpt --set bos=127 --set bigram_rows=16"


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FIXTURES / "format_1", tmp_path / "home")


def test_every_format_has_a_fixture():
    expected = {f"format_{number + 1}" for number in range(codec.FORMAT)}
    assert {folder.name for folder in FIXTURES.glob("format_*")} == expected


def test_it_is_listed_and_opens(home):
    listed = {run["fingerprint"]: run for run in invoke("ls", "--json", home=home).lines}
    assert sorted(run["status"] for run in listed.values()) == ["finished", *["interrupted"] * 2]
    run = listed[FINISHED.fingerprint]
    assert (run["val_loss"], run["notes"]) == (4.816548380535096, "format 1")

    events = Runs(LocalBackend(home).store).events(FINISHED)
    assert [event.data["step"] for event in events if event.kind == "train"] == [*range(1, 9)]
    assert read_weights(home / FINISHED.path / layout.WEIGHTS)["embed"].shape == (128, 8)


@pytest.mark.parametrize(
    ("flags", "fingerprint", "step", "val_loss"),
    [
        (LADDER, "56cc42e95040ea13", 5, 4.767086),
        pytest.param(RECORD, "3aa4925bdcd52e2e", 7, 4.451798, marks=pytest.mark.soak),
    ],
)
def test_it_resumes_to_the_loss_that_it_reached_then(home, flags, fingerprint, step, val_loss):
    flags = [*flags.split(), "--set", "vocab=128", "--data", home / "shards", "--json"]
    result = invoke("run", *flags, "--resume", fingerprint, home=home).json
    assert result["resumed_from_step"] == step
    # The fixture is float32, and other hardware may go on in bf16.
    bound = 1e-4 if result["choices"]["precision"] == "float32" else 1e-2
    assert result["val_loss"] == pytest.approx(val_loss, abs=bound)
