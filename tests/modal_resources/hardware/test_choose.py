import importlib.metadata
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modal_resources.hardware.choose import parse_gpu
from modal_resources.hardware.gpus import GPUS, peak_tflops
from modal_resources.planning.request import _fitted
from modal_resources.settings import Settings
from tests.support.cli import invoke
from tests.support.homes import request_for
from training_code.errors import SpeedrunError


def choose(target="modal", **options):
    """For a recipe that fits anywhere, and by default takes eight H100s or two CPU ranks."""
    recipe = mock.Mock(default_gpu="H100:8", default_cpu_ranks=2)
    (settings := Settings.from_env(target=target, **options)).check()
    return _fitted(recipe, settings)[1]


RTX_4090 = "NVIDIA GeForce RTX 4090, 24576, 580.95.05, 8.9"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives this machine an nvidia-smi that lists some cards, and PyPI's build of torch."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda n: version(n).partition("+")[0])

    def install(*cards):
        rows = (
            f"echo 'GPU-{uuid}, {card}'"
            for uuid, card in zip(("aa", "bb", "cc"), cards, strict=False)
        )
        (tmp_path / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *rows]))
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def three_gpus(install):
    install(RTX_4090, RTX_4090, "Tesla T4, 15360, 580.95.05, 7.5")


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, "8 x H100"),
        ({"gpu": "l40s:2"}, "2 x L40S"),
        ({"gpu": "H100!"}, "1 x H100!"),
        ({"procs": 2}, "2 x H100"),
        ({"gpu": "L4", "procs": 4}, "4 x L4"),
        ({"nodes": 2}, "16 x H100 on 2 nodes"),
    ],
)
def test_options_fill_in_the_default_on_modal(options, chosen):
    assert str(choose(**options)) == chosen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "H1000:8"}, "Unknown GPU 'H1000'. Did you mean 'H100'"),
        ({"gpu": "L40:2", "target": "local"}, "Did you mean 'L40S'"),
        ({"gpu": "H100:9"}, "1 to 8 H100 GPUs, not 9"),
        ({"gpu": "A10:8"}, "Use --gpu A10:4"),
        ({"gpu": "H100:0"}, "a type and a count"),
        ({"gpu": "H100:two"}, "a type and a count"),
        ({"gpu": "RTX-4090"}, "does not rent"),
        ({"gpu": "H100:4", "nodes": 2}, "whole nodes.*--gpu H100:8"),
        ({"gpu": "H100:4", "procs": 2}, "disagree"),
        ({"procs": 0}, "procs is 0. Set it from 1"),
        ({"nodes": 0}, "nodes is .*. Set it from 1 to 32"),
        ({"nodes": 33}, "nodes is .*. Set it from 1 to 32"),
        ({"gpu": "B200", "target": "local"}, "--target modal"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(SpeedrunError, match=message):
        choose(**options)


def test_only_modal_limits_a_job_to_a_day():
    assert Settings().chosen_timeout_s is None
    assert Settings(target="modal").chosen_timeout_s == 24 * 3600
    Settings(timeout_s=7 * 24 * 3600).check()
    with pytest.raises(SpeedrunError, match="24 hours"):
        Settings(target="modal", timeout_s=24 * 3600 + 1).check()


@given(st.text() | st.builds("{}:{}".format, st.sampled_from(list(GPUS)), st.text()))
def test_any_gpu_option_is_understood_or_refused(text):
    try:
        gpu, count = parse_gpu(text)
    except SpeedrunError:
        return
    assert text.strip().upper() == (f"{gpu.name}:{count}" if count else gpu.name)


def test_local_gpus_run_a_rank_each(three_gpus):
    assert (choose("local").procs, choose("local").memory_gib) == (3, 15)
    assert str(choose("local", gpu="RTX-4090:2")) == "2 x NVIDIA GeForce RTX 4090"
    assert choose("local", nodes=2).procs == 1
    one = choose("local", procs=1)
    assert (one.uuids, one.spare_uuids) == (("GPU-aa",), ("GPU-bb",))
    with pytest.raises(SpeedrunError, match="4 ranks need a GPU each, and this machine has 2"):
        choose("local", gpu="RTX-4090", procs=2, nodes=2)
    assert not choose("local", procs=2, nodes=2).on_gpu
    with pytest.raises(SpeedrunError, match="has NVIDIA GeForce RTX 4090"):
        choose("local", gpu="H100")


@pytest.mark.parametrize(
    ("cards", "used", "why"),
    [
        (["GeForce RTX 3060, 12288, 535.183.01, 8.6"], (), "its driver is 535.183.01"),
        (["GeForce GTX 1080, 8192, 580.95.05, 6.1"], (), "its compute capability is 6.1"),
        (["GeForce MX550, 2048, 580.95.05, 7.5"], (), "too much for a GPU of 2 GiB"),
        ([RTX_4090] * 3, ("GPU-aa", "GPU-bb"), "does not divide among 3 ranks"),
        (["GeForce GTX 1080, 8192, 580.95.05, 6.1", RTX_4090], ("GPU-bb",), "GTX 1080"),
        (["GeForce MX550, 2048, 580.95.05, 7.5", RTX_4090], ("GPU-bb",), "of 2 GiB"),
    ],
)
def test_a_run_takes_the_cards_that_fit_or_the_cpu_and_says_why(install, home, cards, used, why):
    install(*cards)
    placed = request_for(home, scale="tiny")
    assert (placed.hardware.uuids, placed.hardware.on_gpu) == (used, bool(used))
    assert why in " ".join(invoke("plan", "tyler_step_3", "--scale", "tiny", home=home).out.split())


def test_a_gpu_that_was_asked_for_is_never_swapped_for_the_cpu(install, home, monkeypatch):
    install("NVIDIA GeForce RTX 4090, 24576, 535.183.01, 8.9")
    with pytest.raises(SpeedrunError, match=r"its driver is 535.*leave out --gpu"):
        choose("local", gpu="RTX-4090")
    assert "is not used: its driver is 535" in invoke("doctor", home=home).out
    install("GeForce MX550, 2048, 580.95.05, 7.5")
    monkeypatch.setenv("SPEEDRUN_DEVICE", "cuda")
    with pytest.raises(SpeedrunError, match="too much for a GPU of 2 GiB"):
        request_for(home, scale="tiny")


def test_an_older_cuda_build_of_torch_takes_older_cards(install, monkeypatch):
    install("GeForce GTX 1080, 8192, 535.183.01, 6.1")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.13.0+cu126")
    assert choose("local").on_gpu


@pytest.mark.parametrize(
    ("visible", "chosen"),
    [
        ("2", "1 x Tesla T4"),
        ("GPU-bb, 0", "2 x NVIDIA GeForce RTX 4090"),
        ("2,-1,0", "1 x Tesla T4"),
    ],
)
def test_only_visible_gpus_count(three_gpus, monkeypatch, visible, chosen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert str(choose("local")) == chosen


@pytest.mark.parametrize("setting", [("SPEEDRUN_DEVICE", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_the_user_can_choose_the_processor(three_gpus, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    hardware = choose("local")
    assert (hardware.on_gpu, hardware.procs) == (False, 2)
    assert hardware.device.endswith(("core)", "cores)"))


def test_a_cpu_build_of_torch_cannot_use_gpus(three_gpus, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.13.0+cpu")
    assert not choose("local").on_gpu


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("H100!", 989),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 500),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA L40", None),
        ("AMD EPYC 7R13 (2 cores)", None),
    ],
)
def test_peak_rates_are_found_by_either_name(name, tflops):
    assert peak_tflops(name) == tflops
