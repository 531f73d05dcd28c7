"""What a warm start skips, and what happens when one of Inductor's private names has moved."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.support.ladder import CPU, toy, train, trainer_for
from training_code.engine.runtime import Runtime
from training_code.ops import inductor

pytestmark = pytest.mark.xdist_group("compiled")

_TRAIN = """
import json, subprocess, sys
from pathlib import Path
from torch._dynamo.utils import counters
from tests.support.ladder import CPU, Runtime, toy, train, trainer_for

commands = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append(args[1]))
home, seed = Path(sys.argv[1]), int(sys.argv[2])
# The sizes of the compiled parity case, so that the first process has little to compile.
sizes = {"heads": 3, "width": 48, "seq_len": 96, "window": 12, "val_tokens": 192}
sizes |= {"rows_per_step": 4, "micro_batch": 2, "precision": "float32", "compile": True}
recipe = toy(6, **sizes, adam_lr=0.01 * seed, steps=9 * seed)
train(trainer_for(recipe, home, Runtime.detect(recipe, CPU), seed), [0])
graphs = [counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("hit", "miss", "bypass")]
print(json.dumps([graphs, commands]))
"""


@pytest.mark.exhaustive
def test_another_seed_lr_and_temporary_folder_compile_and_probe_nothing(tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    def start(seed, **variables):
        command = [sys.executable, "-c", _TRAIN, tmp_path / seed, seed]
        variables["TORCHINDUCTOR_CACHE_DIR"] = cache_dir()
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    start("1")
    graphs, commands = start("2", TMPDIR=str(tmp_path))
    assert graphs == [4, 0, 0]  # the trial, and a layer's forward, backward and validation graphs
    assert commands, "the compiler is asked for its version"
    work = [command for command in commands if {"-c", "-o"} & set(command)]
    # A trial that fails is repeated, as this one does on the newest Xeons before GCC 13.
    assert [command for command in work if "-mamx-fp16" not in command] == []


def test_a_kernel_is_built_even_if_the_header_cannot_be_precompiled(monkeypatch):
    from torch._inductor import codecache

    assert inductor.obstacle(torch.device("cpu")) is None
    precompile = Mock(side_effect=OSError("No space left on device"))
    monkeypatch.setattr(codecache, "_precompile_header", precompile)
    source = f'extern "C" void kernel(float* x) {{ *x = 42; }}  // {uuid.uuid4()}: in no cache'

    inductor.load_cpp(["float*"], source)(x := torch.zeros(1))
    assert x.item() == 42 and precompile.called


def test_an_instruction_set_that_fails_is_not_marked():
    from torch._inductor.cpu_vec_isa import VecAVX2

    assert inductor.obstacle(torch.device("cpu")) is None
    assert [VecAVX2().check_build("#error") for _ in range(2)] == [False, False]


@pytest.fixture
def ask_again(monkeypatch):
    """Each call tries afresh, and its shortcuts are taken off after the test."""
    from torch._inductor.codecache import CppCodeCache
    from torch._inductor.cpu_vec_isa import VecISA

    monkeypatch.setattr(inductor, "obstacle", inductor.obstacle.__wrapped__)
    for owner, name in ((VecISA, "check_build"), (CppCodeCache, "load_async")):
        monkeypatch.setattr(owner, name, vars(owner)[name])


@pytest.mark.parametrize("moved", ["VecISA", "CppCodeCache"])
def test_a_moved_name_leaves_compilation_on(ask_again, monkeypatch, moved):
    from torch._inductor import codecache, cpu_vec_isa

    monkeypatch.setattr(inductor, "_compile_something", trial := Mock())  # torch's needs the name
    monkeypatch.delattr(cpu_vec_isa if moved == "VecISA" else codecache, moved)
    found = Runtime.detect(toy(3, compile=True, precision="float32"), CPU)
    assert found.compiled and not found.fallbacks and trial.called


def test_a_shortcut_that_breaks_the_compiler_is_taken_off(ask_again, monkeypatch):
    from torch._inductor.codecache import CppCodeCache
    from torch._inductor.cpu_vec_isa import VecISA

    def methods():
        return vars(VecISA)["check_build"], vars(CppCodeCache)["load_async"]

    before, trial = methods(), Mock(side_effect=[TypeError("an unexpected keyword argument"), None])
    monkeypatch.setattr(inductor, "_compile_something", trial)
    assert inductor.obstacle(CPU) is None
    assert trial.call_count == 2 and methods() == before


def test_a_gpu_takes_no_shortcut(ask_again, monkeypatch):
    monkeypatch.setattr(inductor, "_compile_something", trial := Mock())
    monkeypatch.setattr(inductor, "_compiles_with_shortcuts", shortcuts := Mock())
    assert inductor.obstacle(torch.device("cuda")) is None
    assert trial.called and not shortcuts.called


def test_without_the_cpp_loader_the_loss_runs_in_torch_and_says_so(monkeypatch, tmp_path):
    from torch._inductor import codecache

    recipe = toy(3, compile=True, precision="float32")
    expected = train(trainer_for(recipe, tmp_path), [0])
    assert inductor.obstacle(CPU) is None
    monkeypatch.delattr(codecache, "CppPythonBindingsCodeCache")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # which needs the name

    runtime = Runtime.detect(recipe, CPU)
    assert runtime.compiled and ["C++ kernels" in line for line in runtime.fallbacks] == [True]
    assert train(trainer_for(recipe, tmp_path, runtime), [0]) == expected


def test_no_other_module_uses_the_compilers_private_names():
    home = Path(inductor.__file__)
    sources = home.parents[1].rglob("*.py")
    assert [p for p in sources if re.search(r"\b_(inductor|dynamo)\b", p.read_text())] == [home]
