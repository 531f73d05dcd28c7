"""Small set-ups of the record."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist

from training_code.engine.runtime import Runtime
from training_code.modded.trainer import ModdedTrainer
from training_code.recipes.records import MODDED
from training_code.runs import layout
from training_code.verify.harness import write_dataset
from training_code.verify.parity import CASES, run_case

CASE = CASES / "modded_nanogpt.json"
CPU = Runtime(device=torch.device("cpu"))

SMALL = MODDED.resolve("smoke", {"vocab": 100, "bos": 99, "bigram_rows": 77, "val_tokens": 128})
"""Its stages start at steps 3, 6 and 9, and step 7 unties."""


@dataclass(frozen=True, kw_only=True)
class PretendGpu(Runtime):
    """Takes a GPU's path with a CPU's tensors, so that the path has values to check."""

    on_gpu = True


def small_dataset(home):
    """Short shards, so that a run crosses their ends."""
    shards = np.random.RandomState(0).randint(0, 100, (3, 2500))
    return write_dataset(home, shards[0], shards[1:])


def small_trainer(home, runtime=CPU, family=ModdedTrainer, **changes):
    data = small_dataset(home)
    torch.manual_seed(0)
    return family(SMALL.changed(changes), data, home / layout.DATA / data.folder, runtime)


def randomize(model):
    """So that no branch hides behind a zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.state_dict().values():
        weight.add_(0.1 * torch.randn(weight.shape, generator=generator))


def snapshot(trainer):
    return trainer.state().on_host()


def assert_identical(state, other):
    assert state.values == other.values
    torch.testing.assert_close(state.tensors, other.tensors, rtol=0, atol=0)


def train_with_checkpoints(home, runtime):
    """The states that several ways of running the small recipe reach."""

    def run(trainer, steps):
        for step in steps:
            trainer.update(step)
        return snapshot(trainer)

    home /= str(runtime.rank)
    states = {"unbroken": run(small_trainer(home, runtime), range(10))}
    states["midway"] = run(small_trainer(home, runtime), range(5))  # Adam's gradient is pending
    resumed = small_trainer(home, runtime)
    resumed.load(states["midway"])
    with resumed.unchanged():
        resumed.warm_up()
    states["resumed"] = run(resumed, range(5, 10))
    deferring = small_trainer(home, PretendGpu(**vars(runtime)))
    for step in range(5):
        deferring.update(step)
    with deferring.unchanged():  # with a gradient that is still on each rank
        deferring.warm_up()
    return states | {"as on GPUs": run(deferring, range(5, 10))}


def parity_failures(home, runtime):
    """What the record's parity case finds wrong. Each rank has a folder of its own."""
    deviations = run_case(CASE, home / str(runtime.rank), runtime)
    assert len(deviations) > 100
    return [str(deviation) for deviation in deviations if not deviation.passed]


def on_two_ranks(function, home):
    """Both ranks' results of `function(home, runtime)`, which must be importable."""
    home.mkdir(exist_ok=True)
    torch.multiprocessing.spawn(_run_rank, (function, home), nprocs=2)
    return [pickle.loads((home / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def _run_rank(rank, function, home):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{home}/store", rank=rank, world_size=2)
    result = function(home, replace(CPU, rank=rank, ranks=2))
    (home / f"{rank}.pickle").write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
