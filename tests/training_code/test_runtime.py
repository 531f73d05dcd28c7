import os
import subprocess
import sys

import pytest
import torch

from tests.support.ladder import CPU, toy
from training_code import runtime
from training_code.runtime import Runtime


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


def test_a_machine_with_a_compiler_compiles():
    found = Runtime.detect(toy(3, compile=True, precision="float32"), CPU)
    assert found.compiled and not found.fallbacks


def test_without_a_compiler_it_trains_all_the_same_and_says_so(tmp_path):
    script = """
from pathlib import Path
import sys
from tests.support.ladder import CPU, Runtime, toy, trainer_for

recipe = toy(6, compile=True, precision="float32")
runtime = Runtime.detect(recipe, CPU)
trainer = trainer_for(recipe, Path(sys.argv[1]), runtime)
assert trainer.update(0)["train_loss"].isfinite()
print(trainer.choices["graphs"], *runtime.fallbacks)
"""
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler")}
    said = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], env=environment, text=True
    )
    assert said.startswith("uncompiled torch.compile does not work here")
    assert "No working C++ compiler" in said


def test_another_process_with_another_seed_and_rate_finds_every_graph_in_the_cache(tmp_path):
    script = """
from pathlib import Path
import sys
from torch._dynamo.utils import counters
from tests.support.ladder import CPU, Runtime, toy, train, trainer_for

home, seed = Path(sys.argv[1]), int(sys.argv[2])
# The sizes of the compiled parity case, so that the first process has little to compile.
sizes = {"heads": 3, "width": 48, "seq_len": 96, "window": 12, "val_tokens": 192}
recipe = toy(6, **sizes, rows_per_step=4, micro_batch=2, adam_lr=0.01 * seed, steps=9 * seed)
train(trainer_for(recipe, home, Runtime(device=CPU, compiled=True), seed), [0])
print(*(counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss", "bypass")))
"""
    _, second = (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / seed, seed], text=True)
        for seed in "12"
    )
    assert second.split() == ["3", "0", "0"]  # a layer's forward, backward and validation graphs
