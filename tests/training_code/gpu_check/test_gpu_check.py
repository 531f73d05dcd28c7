import shutil
from unittest import mock

import pytest
import torch

from tests.support.modded import CPU, SMALL, PretendGpu
from training_code.gpu_check import kernels
from training_code.gpu_check.__main__ import judge, main, run
from training_code.ops.loss import FusedLoss
from training_code.verify import parity, timing
from training_code.verify.harness import Deviation


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert main([]) == 1
    assert "No GPU" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_rehearsal_on_the_cpu_runs_every_kind_of_check(tmp_path, monkeypatch, capsys):
    for case in ("tyler_step_3.json", "modded_nanogpt.json"):
        shutil.copy(parity.CASES / case, tmp_path)
    monkeypatch.setattr(parity, "CASES", tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")  # so that it is put back afterwards

    status, report = main(["--device", "cpu"]), capsys.readouterr().out
    assert status == 0, report
    for title in (
        "parity, tyler_step_3",
        "parity, modded_nanogpt",
        "batched Muon",
        "window of 5",
        "parity on two ranks",
    ):
        assert f"ok     {title}" in report
    assert report.count("times the plain form's") == 3
    assert report.index("speed of the record") < report.index("parity")
    assert report.count("ok     compiled") == 2


def test_a_wrong_value_or_a_crash_fails_it_and_stops_nothing(capsys):
    checks = [
        ("wrong", lambda: judge([Deviation("loss", float("nan"), 1.0)])),
        ("crash", lambda: str(1 / 0)),
        ("right", lambda: judge([Deviation("loss", 0.5, 1.0)])),
    ]
    assert run(checks) == 1
    marks = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert marks == ["FAILED", "FAILED", "ok", "2"]


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("piece", ["normuon", "adam", "gradients"])
def test_a_compiler_that_gets_the_record_wrong_is_caught(piece, faulty, tmp_path):
    def miscompiled(function):
        if function.__name__ == "forward":  # the right values, with the wrong gradient
            return lambda *args: 1.01 * (out := function(*args)) - 0.01 * out.detach()
        if function.__name__ == "_update":  # its last positional argument holds the learning rate
            return lambda *args, **state: function(*args[:-1], 1.01 * args[-1], **state)
        return function

    class Gpu(PretendGpu):
        def compile(self, function):
            return miscompiled(function) if self.compiled and faulty else function

    gpu = Gpu(device=torch.device("cpu"), compiled=True)
    arguments = {"normuon": [8], "adam": [], "gradients": [SMALL, tmp_path]}[piece]
    with mock.patch("training_code.modded.trainer.FusedLoss", lambda _, cap: FusedLoss(CPU, cap)):
        deviations = list(getattr(kernels, f"check_{piece}")(gpu, *arguments))
    assert all(deviation.passed for deviation in deviations) != faulty


def test_an_untimed_update_comes_before_each_timed_pair(monkeypatch):
    trainer = mock.Mock(**{"update.return_value": {"train_loss": torch.ones(())}})
    monkeypatch.setattr(timing, "_trainer", trainer)
    assert len(timing._run([1, 2, 7, 8], torch.device("cpu"))) == 4
    assert trainer.update.call_args_list == [mock.call(step) for step in (0, 1, 2, 6, 7, 8)]
