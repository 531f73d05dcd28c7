"""What is compiled of a user's modules, and when."""

from pathlib import Path
from textwrap import indent

import pytest
import torch

import benchmarks
from tests.support.ladder import CPU, EXAMPLES, idea, toy, train, trainer_for
from tests.support.meta_gpu import meta_gpu
from training_code import loop
from training_code.engine.runtime import Runtime
from training_code.ideas.running import compile_layer
from training_code.verify.harness import synthetic_data

pytestmark = pytest.mark.xdist_group("own attention")

KERNELS = Runtime(device=CPU, compiled=True)
RESTATED = Path(benchmarks.__file__).with_name("restated.py").read_text()
ATTENTION = """
class Own(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.ids = nn.Parameter(torch.randn(3, width)), None

    def forward(self, x):
{}

def attention(width, heads, options):
    return Own(width)
"""
LAZY_LOOKUP = """
if self.ids is None:
    self.ids = torch.arange(x.size(1)) % 3
return x + self.table[self.ids.expand(len(x), -1)]
"""
NOT_ONE_GRAPH = {
    "Data-dependent": "return x.cumsum(1) if x.isfinite().all() else x",
    "over 300 operations": "return sum(x / n for n in range(1, 200)) / 9",
    "recompile": "self.ids = self.ids if self.training else 1\nreturn x if self.ids else x + 0",
}


def attention(forward):
    return idea(ATTENTION.format(indent(forward.strip(), 8 * " ")))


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


@pytest.mark.soak
def test_a_lookup_and_a_table_built_at_the_first_call_compile_and_resume(tmp_path):
    recipe = toy(3, code=attention(LAZY_LOOKUP), width=128, seq_len=128, val_tokens=128)
    trainer = trainer_for(recipe, tmp_path, KERNELS, data=synthetic_data(tmp_path, recipe))
    loop.warm_up(trainer)  # which repeats an update to the bit
    assert not trainer.report()


@pytest.mark.parametrize("cause", NOT_ONE_GRAPH)
def test_attention_that_is_not_one_graph_runs_as_written_from_the_start(cause, tmp_path):
    recipe = toy(3, code=attention(NOT_ONE_GRAPH[cause]))
    with meta_gpu(1):  # for its quick compiler
        own, plain = trainer_for(recipe, tmp_path, KERNELS), trainer_for(recipe, tmp_path)
    loop.warm_up(own)
    (remark,) = own.model.hooks.remarks
    assert "attention() ran uncompiled" in remark and cause in remark
    assert train(own, range(2)) == pytest.approx(train(plain, range(2)), rel=1e-4)
    assert own.report() == [remark]


def test_a_counter_on_a_gpu_stops_compiling_and_spoils_no_later_model():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    recipe, counts = toy(3, layers=1, code=attention("return x")), []
    with meta_gpu(1) as gpu:
        for _ in range(2):
            run, module = compile_layer(Counting.forward, recipe, gpu.runtime), Counting()
            assert [run(module, torch.ones(1)).item() for _ in range(9)] == [*range(1, 10)]
            counts.append(len(gpu.graphs))
    assert counts == [6, 12]
