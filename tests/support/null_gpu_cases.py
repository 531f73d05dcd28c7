"""Small updates for the GPU model to judge. `test_gpu_model.py` runs this in `.venv-cuda`."""

import json
import os
import sys

import torch
import triton
import triton.language as tl

from benchmarks.gpu_model import null_gpu
from benchmarks.gpu_model.update import measure
from training_code.ops import relu2_matmul
from training_code.ops.mlp import fused_mlp


@triton.jit
def unknown_kernel(x):
    tl.store(x, 0)


def main():
    x, weight = (torch.empty(rows, 768, device="cuda").bfloat16() for rows in (4096, 3072))

    def mlp(step):
        out = fused_mlp(x.requires_grad_(), weight, weight)
        torch.autograd.grad(out, x, out)

    def oversized_tiles(step):
        relu2_matmul._DEPTH *= 2
        mlp(step)

    @torch.compile(backend="eager")
    def broken_graph(step):
        doubled = 2 * weight
        torch._dynamo.graph_break()
        return doubled + 1

    cases = {
        "mlp": mlp,
        "host wait": lambda step: weight[0, 0].item(),
        "pageable copy": lambda step: torch.ones(99).to("cuda", non_blocking=True),
        "unknown kernel": lambda step: unknown_kernel[(1,)](weight),
        "oversized tiles": oversized_tiles,
        "graph break": broken_graph,  # last, since the count of breaks is never reset
    }
    outcomes = {}
    for name, update in cases.items():
        try:
            outcomes[name] = {kernel: vars(cost) for kernel, cost in measure(update, [0]).items()}
        except (SystemExit, triton.OutOfResources) as refusal:
            outcomes[name] = str(refusal)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    if os.environ.pop("LD_PRELOAD", None) is None:
        os.execve(sys.executable, sys.orig_argv, null_gpu.environment())
    main()
