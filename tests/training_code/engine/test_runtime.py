import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.support.ladder import CPU, toy, trainer_for
from training_code.engine import runtime
from training_code.engine.runtime import Runtime
from training_code.errors import explain
from training_code.ops.cpu import library

META = torch.device("meta")


@pytest.mark.parametrize(
    ("precision", "fast", "dtype", "falls_back"),
    [
        ("auto", True, torch.bfloat16, False),
        ("auto", False, torch.float32, True),
        ("float32", True, torch.float32, False),
        ("bfloat16", False, torch.bfloat16, False),
    ],
)
def test_precision(precision, fast, dtype, falls_back, monkeypatch):
    monkeypatch.setattr(runtime, "has_fast_bfloat16", lambda device: fast)
    found = Runtime.detect(toy(3, precision=precision), CPU)
    assert (found.dtype, found.compiled) == (dtype, False)
    assert ["float32" in fallback for fallback in found.fallbacks] == [True] * falls_back


@pytest.mark.parametrize(("capability", "fast"), [((7, 5), False), ((8, 0), True), ((10, 0), True)])
def test_gpus_have_fast_bf16_from_ampere_on(capability, fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runtime.has_fast_bfloat16(torch.device("cuda")) == fast


@pytest.mark.parametrize("wanted", [True, None])
def test_a_machine_with_a_compiler_compiles(wanted):
    found = Runtime.detect(toy(3, compile=wanted, precision="float32"), CPU)
    assert found.compiled and not found.fallbacks


def test_a_short_run_does_not_wait_for_a_gpus_compiler():
    assert not Runtime.detect(toy(3, compile=None, precision="float32"), META).compiled


def test_without_a_compiler_it_trains_all_the_same_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    recipe = toy(6, compile=True, precision="float32")
    found = Runtime.detect(recipe, CPU)
    trainer = trainer_for(recipe, tmp_path, found)
    assert trainer.update(0)["train_loss"].isfinite()
    assert trainer.choices["graphs"] == "uncompiled"
    (said,) = found.fallbacks
    assert "no-compiler" in said and "It needs a C++ compiler" in said


def test_a_damaged_cache_is_passed_over_for_a_spare_one(tmp_path, monkeypatch):
    def compiled(x):  # as Triton's runtime/cache.py reads a group of files
        with suppress(FileNotFoundError):
            json.loads(Path(os.environ["TRITON_CACHE_DIR"], "group.json").read_text())

    (tmp_path / "group.json").write_text('{"child_pa')
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    found = Runtime.detect(toy(3, compile=True, precision="float32"), META)
    assert found.compiled and not found.fallbacks


def test_damage_that_only_a_later_graph_meets_is_given_its_remedy():
    with pytest.raises(json.JSONDecodeError) as raised:
        exec(compile("json.loads('{')", "site-packages/triton/runtime/cache.py", "exec"))
    assert "`speedrun prune`" in explain(raised.value)
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads("{")
    assert "prune" not in explain(raised.value)
