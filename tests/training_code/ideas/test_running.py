"""What is compiled of a user's modules, and when."""

from pathlib import Path

import pytest
import torch

import benchmarks
from tests.support.ladder import CPU, EXAMPLES, idea, toy, train, trainer_for
from tests.support.meta_gpu import meta_gpu
from training_code import loop
from training_code.engine.runtime import Runtime
from training_code.ideas.running import CompiledAttention, compile_layer

pytestmark = pytest.mark.xdist_group("own attention")

KERNELS = Runtime(device=CPU, compiled=True)
RESTATED = Path(benchmarks.__file__).with_name("restated.py").read_text()
ROUTED = """
class Routed(nn.Module):
    def forward(self, x):
        return x.cumsum(1) if x.isfinite().all() else x

def attention(width, heads, options):
    return Routed()
"""


def test_restated_attention_is_compiled_and_trains_like_the_built_in(tmp_path):
    own = trainer_for(toy(3, code=idea(f"{RESTATED}\nattention = Attention")), tmp_path, KERNELS)
    expected = train(trainer_for(toy(3), tmp_path), range(4))
    assert train(own, range(4)) == pytest.approx(expected, rel=1e-4)
    with torch.profiler.profile() as profile:
        own.update(4)
    ran = {event.name for event in profile.events()}
    assert {"CompiledFunctionBackward", "speedrun::attention_backward"} <= ran
    assert not own.report()


@pytest.mark.soak
def test_compiled_attention_trains_as_written_and_resumes_bit_for_bit(tmp_path):
    recipe = toy(3, code=str(EXAMPLES / "smeared_keys.py"), options={"share": 0.5})
    whole, resumed = (trainer_for(recipe, tmp_path, KERNELS) for _ in range(2))
    expected = train(trainer_for(recipe, tmp_path), range(2))
    assert train(whole, range(2)) == pytest.approx(expected, rel=1e-4)
    resumed.load(whole.state().on_host())
    loop.warm_up(resumed)
    assert train(resumed, range(2, 5)) == train(whole, range(2, 5))


def test_attention_that_is_not_one_graph_runs_as_written_and_says_so(tmp_path):
    recipe = toy(3, code=idea(ROUTED))
    own, plain = trainer_for(recipe, tmp_path, KERNELS), trainer_for(recipe, tmp_path)
    assert train(own, range(2)) == pytest.approx(train(plain, range(2)), rel=1e-4)
    (remark,) = own.report()
    assert "attention() ran uncompiled" in remark and "Data-dependent" in remark


@pytest.mark.parametrize("whole", [False, True], ids=["a GPU's layer", "a CPU's attention"])
def test_a_counter_compiles_nothing_after_the_first_call(whole):
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    remarks = set()
    with meta_gpu(1) as gpu:
        in_layer = compile_layer(Counting.forward, gpu.runtime, own=True)
        run, module = CompiledAttention(remarks) if whole else in_layer, Counting()
        results = [run(module, torch.ones(1)).item() for _ in range(5)]
    assert results == [1, 2, 3, 4, 5]
    assert len(gpu.graphs) == 1
    assert not remarks
