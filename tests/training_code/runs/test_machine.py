import ctypes
import os
import subprocess
import sys
import types
from unittest import mock

import pytest

from training_code import retries
from training_code.errors import SpeedrunError
from training_code.runs.machine import peak_memory_mib, start_cuda, usable_cores


def test_a_process_does_not_report_its_parents_peak_memory():
    held = b"x" * 2**28
    code = (
        "import types; "
        "from training_code.runs.machine import peak_memory_mib; "
        "print(peak_memory_mib(types.SimpleNamespace(type='cpu')))"
    )
    assert peak_memory_mib(types.SimpleNamespace(type="cpu")) > len(held) / 2**20
    assert 1 < float(subprocess.check_output([sys.executable, "-c", code])) < 200


def test_cudas_start_is_tried_again(monkeypatch):
    driver = mock.Mock()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0)

    driver.cuInit.side_effect = [3, 3, 3, 0]
    start_cuda()
    assert driver.cuInit.call_count == 4
    driver.cuInit.side_effect = lambda flags: 3
    with pytest.raises(SpeedrunError, match=r"does not start \(error 3\)"):
        start_cuda()


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (  # Docker mounts a container's own group at the top
            "3:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
)
def test_a_containers_quota_limits_the_cores(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
