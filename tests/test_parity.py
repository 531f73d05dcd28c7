"""Upstream's numbers, through the product's own model, loader, optimizers and loop."""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.support import modded
from tests.support.ladder import TRACK_3, track_3_failures
from training_code.engine.runtime import Runtime
from training_code.gpu_check.ranks import check_ranks
from training_code.ops.emulation import EmulatedBfloat16
from training_code.verify.parity import CASES, run_case

FOLDER = Path(os.environ.get("PARITY_CASES") or CASES)
CPU = torch.device("cpu")


def failures(case, home, runtime):
    deviations = run_case(case, home, runtime)
    assert deviations
    return [str(deviation) for deviation in deviations if not deviation.passed]


def test_there_are_cases():
    assert list(FOLDER.glob("*.json")), f"{FOLDER} holds no parity case"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", sorted(FOLDER.glob("*.json")), ids=lambda case: case.stem)
def test_case(case, compiled, tmp_path):
    assert failures(case, tmp_path, Runtime(device=CPU, compiled=compiled)) == []


@pytest.mark.soak
def test_the_record_on_two_ranks_with_its_optimizer_sharded(tmp_path):
    deviations = check_ranks("cpu", tmp_path / "ranks")
    assert len(deviations) > 200
    assert [str(deviation) for deviation in deviations if not deviation.passed] == []


@pytest.mark.soak
def test_track_3_on_two_ranks(tmp_path):
    assert modded.on_two_ranks(track_3_failures, tmp_path) == [[], []]


@pytest.mark.parametrize("compiled", [False, True])
def test_track_3_in_mixed_precision(compiled, tmp_path):
    runtime = Runtime(device=CPU, dtype=torch.bfloat16, compiled=compiled)
    bound = json.loads(TRACK_3.read_text())["tolerance"]["mixed_precision_loss_abs"]
    with EmulatedBfloat16():
        deviations = run_case(TRACK_3, tmp_path, runtime)
    errors = [deviation.error for deviation in deviations if "loss" in deviation.name]
    assert len(errors) == 12 and 1e-4 < max(errors) <= bound


@pytest.mark.soak
def test_the_record_in_mixed_precision(tmp_path):
    with EmulatedBfloat16():
        assert modded.parity_failures(tmp_path, Runtime(device=CPU, dtype=torch.bfloat16)) == []


def test_a_case_of_another_recipe_fails(tmp_path):
    case = json.loads((CASES / "tyler_step_5.json").read_text()) | {"recipe": "tyler_step_3"}
    (tmp_path / "case.json").write_text(json.dumps(case))
    failed = " ".join(failures(tmp_path / "case.json", tmp_path, Runtime(device=CPU)))
    for field in ("token_sums", "first_loss", "grad_norms", "train_losses", "update_norms", "val"):
        assert field in failed
