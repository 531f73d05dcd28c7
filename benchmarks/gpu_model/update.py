"""The process on the null GPU: a full-size trainer, as the last of eight ranks."""

import argparse
import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.config as inductor
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch._dynamo.utils import counters

from benchmarks.gpu_model import null_gpu
from benchmarks.gpu_model.roofline import Cost, charging
from training_code.engine.runtime import Runtime
from training_code.families import Trainer, build_trainer
from training_code.ops import preflight
from training_code.recipes.ladder_steps import LADDER
from training_code.recipes.records import MODDED
from training_code.verify.harness import synthetic_data

RANKS, MEMORY_GIB = 8, 79


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("asset")
    parser.add_argument("steps", type=int, nargs="+")
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    del os.environ["LD_PRELOAD"]  # the compilers that this process starts need no GPU
    gc.set_threshold(100_000)  # compiling makes many objects

    with tempfile.TemporaryDirectory() as home:
        costs = measure(_trainer(options.asset, Path(home)).update, options.steps)
    updates, total = len(options.steps), sum(costs.values(), Cost())
    if options.kernels:
        for name, cost in sorted(costs.items(), key=lambda item: -item[1].seconds):
            print(
                f"{1e3 * cost.seconds / updates:7.2f} ms {cost.launches / updates:6.1f} launches "
                f"{cost.bytes / updates / 1e9:6.2f} GB {cost.flops / updates / 1e12:6.2f} TFLOP  "
                f"{name}",
                file=sys.stderr,
            )
    figures = {
        "asset": options.asset,
        "modelled_ms": round(1e3 * total.seconds / updates, 1),
        "launches": round(total.launches / updates),
        "peak_mib": torch.cuda.max_memory_allocated() >> 20,
    }
    print(json.dumps(figures))


def measure(update: Callable[[int], object], steps: Sequence[int]) -> dict[str, Cost]:
    """The cost of `steps`, after a round that compiles and builds every kernel."""
    for step in steps:
        update(step)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    graphs, before = counters["stats"]["unique_graphs"], null_gpu.counts()
    with charging() as costs:
        for step in steps:
            update(step)

    counts = null_gpu.counts().since(before)
    faults = {
        "graph breaks": counters["graph_break"].total(),
        "recompilations": counters["stats"]["unique_graphs"] - graphs,
        "host waits": counts.host_waits,
        "pageable copies": counts.pageable_copies,
        "invalid launches": counts.invalid_launches,
        "uncharged launches": counts.launches - sum(cost.launches for cost in costs.values()),
    }
    if found := [f"{name} ({count})" for name, count in faults.items() if count]:
        sys.exit(f"Faults in steps {list(steps)}: {', '.join(found)}.")
    return costs


def _trainer(asset: str, home: Path) -> Trainer:
    inductor.benchmark_kernel = True  # only so that each kernel carries the count of its bytes
    inductor.triton.autotune_pointwise = False  # there are no times to choose by
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null GPU has no cuDNN
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    dist.init_process_group("fake", rank=RANKS - 1, world_size=RANKS)

    experiment = next(known for known in (*LADDER, MODDED) if known.name == asset)
    changes = {"single_pass": False} if experiment is MODDED else {}  # the data is short
    recipe = experiment.resolve("full", changes).fitted(RANKS, MEMORY_GIB)
    runtime = Runtime.detect(recipe, device)
    # The preflight builds and launches its kernels, but they leave no values to compare.
    with mock.patch.object(preflight, "compare", return_value=0.0):
        trainer = build_trainer(recipe, synthetic_data(home, recipe), home, runtime)
    # FlashAttention 3 is an optional package. The model gives PyTorch's own kernel the same rate.
    choices = [choice.partition("(FlashAttention 3")[0] for choice in trainer.choices.values()]
    if fallbacks := [*runtime.fallbacks, *(choice for choice in choices if "failed" in choice)]:
        sys.exit(f"A fast piece did not build or launch: {'; '.join(fallbacks)}")
    return trainer


if __name__ == "__main__":
    main()
