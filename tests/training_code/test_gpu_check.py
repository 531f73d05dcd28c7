import shutil

import pytest
import torch

from training_code import parity
from training_code.gpu_check.__main__ import judge, main, run
from training_code.parity.harness import Finding


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert main([]) == 1
    assert "No GPU" in capsys.readouterr().err


def test_a_rehearsal_on_the_cpu_runs_every_kind_of_check(tmp_path, monkeypatch, capsys):
    for case in ("tyler_step_3.json", "modded_nanogpt.json"):
        shutil.copy(parity.CASES / case, tmp_path)
    monkeypatch.setattr(parity, "CASES", tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")  # so that it is put back afterwards

    status, report = main(["--device", "cpu"]), capsys.readouterr().out
    assert status == 0, report
    for title in ("parity, tyler_step_3", "parity, modded_nanogpt", "batched Muon", "window of 5"):
        assert f"ok     {title}" in report
    assert report.count("times the plain form's") == 3


def test_a_wrong_value_or_a_crash_fails_it_and_stops_nothing(capsys):
    checks = [
        ("wrong", lambda: judge([Finding("loss", float("nan"), 1.0)])),
        ("crash", lambda: str(1 / 0)),
        ("right", lambda: judge([Finding("loss", 0.5, 1.0)])),
    ]
    assert run(checks) == 1
    marks = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert marks == ["FAILED", "FAILED", "ok", "2"]
