from dataclasses import replace
from pathlib import Path

import pytest

from modal_resources.hardware.choose import Hardware
from modal_resources.supervisor import launchers
from modal_resources.supervisor.node import Node
from tests.support.launches import job, launch
from training_code.runs import telemetry

RENDEZVOUS = launchers.Rendezvous(29500, 6379, 6380, "secret")
CPU = Hardware(target="local", device="A/B (8 cores)", procs=2, nodes=2)
GPU = replace(CPU, device="H100", memory_gib=80)
HERE = Node(rank=1, addresses=("127.0.0.1",) * 2)
APART = Node(rank=1, addresses=("192.0.2.1", "192.0.2.2"))
DEFAULTED = (
    *("OMP_NUM_THREADS", "SPEEDRUN_DEVICE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", *telemetry.OFF),
)


@pytest.fixture(autouse=True)
def eight_bare_cores(monkeypatch):
    monkeypatch.setattr(launchers, "usable_cores", lambda: 8)
    for name in (*DEFAULTED, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def environment(hardware, node, cache=Path("/cache"), scratch=Path()):
    plan = replace(launch(one := job("one")), hardware=hardware)
    return launchers.environment(plan, node, RENDEZVOUS, one, cache, scratch)


def test_inductor_reaches_a_cache_with_spaces_in_its_path_through_a_link(tmp_path):
    cache = tmp_path / "Ann's home"
    variables = environment(CPU, HERE, cache, tmp_path)
    given = Path(variables["TORCHINDUCTOR_CACHE_DIR"])
    assert given.parent == tmp_path and given.is_dir() and given.resolve().is_relative_to(cache)


def test_ranks_divide_the_cores_of_the_machine_that_they_share():
    assert environment(CPU, HERE)["OMP_NUM_THREADS"] == "2"
    assert environment(CPU, APART)["OMP_NUM_THREADS"] == "4"
    assert environment(replace(CPU, procs=16), APART)["OMP_NUM_THREADS"] == "1"


def test_nodes_on_one_machine_divide_the_gpus_that_were_chosen(monkeypatch):
    assert "CUDA_VISIBLE_DEVICES" not in environment(GPU, APART)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3")
    chosen = replace(GPU, uuids=("GPU-7", "GPU-6", "GPU-4", "GPU-3"))
    assert environment(chosen, HERE)["CUDA_VISIBLE_DEVICES"] == "GPU-4,GPU-3"


def test_the_hardware_chooses_the_device_and_the_compile_cache():
    cpu, gpu = environment(CPU, HERE), environment(GPU, HERE)
    assert (cpu["SPEEDRUN_DEVICE"], gpu["SPEEDRUN_DEVICE"]) == ("cpu", "cuda")
    assert Path(cpu["TRITON_CACHE_DIR"]).match("/cache/A-B-8-cores-torch-2.*/triton")
    assert Path(gpu["TORCHINDUCTOR_CACHE_DIR"]).match("/cache/H100-torch-2.*/inductor")


def test_gloo_listens_on_the_nodes_own_address():
    assert environment(CPU, HERE)["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")


def test_nccl_is_kept_to_loopback_here_and_left_alone_on_modal():
    assert environment(GPU, HERE)["NCCL_SOCKET_IFNAME"] in ("lo", "lo0")
    assert "NCCL_SOCKET_IFNAME" not in environment(replace(GPU, target="modal"), Node())


def test_the_ranks_send_no_telemetry():
    assert telemetry.OFF.items() <= environment(CPU, HERE).items()


@pytest.mark.parametrize("name", DEFAULTED)
def test_what_the_user_has_set_stays(monkeypatch, name):
    monkeypatch.setenv(name, "mine")
    assert environment(GPU, HERE)[name] == "mine"


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(("target", "host"), [("modal", "0.0.0.0"), ("local", "127.0.0.1")])
def test_rays_dashboard_leaves_loopback_only_when_asked_for(asked, target, host):
    plan = launch(one := job("one"), ray_dashboard=asked)
    plan = replace(plan, hardware=replace(CPU, target=target, launcher="ray"))
    command = launchers.command(plan, APART, RENDEZVOUS, one, [])
    assert [word for word in command if "dashboard" in word] == [f"--dashboard-host={host}"] * asked
    assert RENDEZVOUS.ray_token not in " ".join(command)  # any user can read a command line
