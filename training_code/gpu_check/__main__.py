"""`python -m training_code.gpu_check`: parity, kernels and speed on one GPU, and NCCL on two.

It fails if any result is wrong. Speed is reported beside its target, and fails nothing.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from training_code.engine.runtime import Runtime
from training_code.gpu_check import kernels, ranks, speed
from training_code.modded.head import CAP
from training_code.modded.preflight import check_fp8, choose_attention, choose_head
from training_code.ops import LOSS_CHUNK_TOKENS
from training_code.ops.mlp import choose_mlp
from training_code.ops.softmax import SoftCap
from training_code.recipes.base import Scale
from training_code.recipes.ladder_steps import LONG_SEQUENCES, MUON
from training_code.recipes.modded import ModdedRecipe
from training_code.runs import machine
from training_code.track3.model import Track3GPT
from training_code.verify import parity
from training_code.verify.harness import Deviation

Check = tuple[str, Callable[[], str]]
"""A title, and a function that says what it found or raises."""


class MismatchError(Exception):
    pass


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m training_code.gpu_check", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses it at toy sizes"
    )
    on_gpu = parser.parse_args(arguments).device == "cuda"
    if on_gpu:
        machine.start_cuda()
    if on_gpu and not torch.cuda.is_available():
        print(
            f"No GPU: torch {torch.__version__} finds no CUDA device. Run this on a machine with "
            "one, or on Modal with `speedrun doctor --gpu H100`.",
            file=sys.stderr,
        )
        return 1

    os.environ["WANDB_MODE"] = "disabled"  # the parity cases are runs of the real loop
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    scale: Scale = "full" if on_gpu else "smoke"
    runtime = Runtime.detect(MUON.at_scale(scale), device)
    print(f"{machine.device_name(device)}, torch {torch.__version__}", *runtime.fallbacks, sep="\n")
    # The record's time comes first, so that a check that is cut short still has it.
    record_speed, *ladder_speeds = speed.checks(device, scale)
    with tempfile.TemporaryDirectory() as folder:
        return run([record_speed, *_correctness(runtime, scale, Path(folder)), *ladder_speeds])


def run(checks: Iterable[Check]) -> int:
    """One failure stops nothing: a rented GPU should tell all that it can in one visit."""
    failed = 0
    for title, check in checks:
        began = time.perf_counter()
        try:
            mark, found = "ok", check()
        except Exception as error:
            if not isinstance(error, MismatchError):
                traceback.print_exc()
            mark, found, failed = "FAILED", str(error).partition("\n")[0], failed + 1
        print(f"{mark:6} {title}: {found} ({time.perf_counter() - began:.0f} s)", flush=True)
        torch.cuda.empty_cache()  # the timed trainers are processes of their own, and need the room
    print(f"{failed} failed." if failed else "All passed.")
    return int(failed > 0)


def judge(deviations: Iterable[Deviation]) -> str:
    found = list(deviations)
    if wrong := [str(deviation) for deviation in found if not deviation.passed]:
        raise MismatchError(
            f"{len(wrong)} of {len(found)} values are wrong. {'; '.join(wrong[:3])}"
        )
    worst = max(deviation.error / deviation.bound for deviation in found if deviation.bound)
    return f"{len(found)} values, the worst at {worst:.0%} of its tolerance"


def _correctness(runtime: Runtime, scale: Scale, home: Path) -> Iterator[Check]:
    def judged(check: Callable[..., Iterable[Deviation]], *arguments: object) -> Callable[[], str]:
        return lambda: judge(check(*arguments))

    exact = replace(runtime, dtype=torch.float32, compiled=False)
    for case in sorted(parity.CASES.glob("*.json")):
        yield f"parity, {case.stem}", judged(parity.run_case, case, home / case.stem, exact)
    if runtime.dtype == torch.bfloat16:  # which takes the record through flash attention
        case, mixed = parity.CASES / "modded_nanogpt.json", replace(runtime, compiled=False)
        yield f"parity in bf16, {case.stem}", judged(parity.run_case, case, home / "bf16", mixed)
    if not runtime.on_gpu or torch.cuda.device_count() >= ranks.RANKS:
        yield "parity on two ranks", judged(ranks.check_ranks, runtime.device.type, home / "ranks")

    # Sizes that end in a short chunk, and windows that end inside a block and on its edge.
    tokens, vocab = (LOSS_CHUNK_TOKENS + 64, MUON.vocab) if runtime.on_gpu else (70, 131)
    for name, cap, targets in (
        ("no", None, 1),
        ("a", SoftCap(30, 30), 1),
        ("track 3's", Track3GPT.cap, 1),
        ("the record's", CAP, 3),
    ):
        check = judged(kernels.check_loss, runtime, cap, tokens, vocab, targets)
        yield f"fused loss with {name} cap", check
    for window in (5, 256):
        yield f"window of {window}", judged(kernels.check_attention, runtime, 1024, window)
    yield "batched Muon", judged(kernels.check_muon, runtime, MUON.at_scale(scale).width)
    for step, recipe in ((3, MUON), (6, LONG_SEQUENCES)):
        small = recipe.at_scale("tiny" if runtime.on_gpu else "smoke")
        yield f"an update of step {step}", judged(kernels.check_update, runtime, small, home)
    yield "the record's kernels", partial(_record_kernels, runtime, scale)

    yield "compiled NorMuon", judged(kernels.check_normuon, runtime, 128 if runtime.on_gpu else 16)
    yield "compiled Adam", judged(kernels.check_adam, runtime)
    # FP8 has its own check above, and its coarse rounding would hide a fault here.
    narrow = ModdedRecipe(fp8=False).at_scale("tiny" if runtime.on_gpu else "smoke")
    if runtime.on_gpu:
        narrow = replace(narrow, head_dim=64)
    yield "the record's compiled gradients", judged(kernels.check_gradients, runtime, narrow, home)


def _record_kernels(runtime: Runtime, scale: Scale) -> str:
    """The record tests each kernel as it chooses it, and falls back from one that is wrong."""
    recipe = ModdedRecipe().at_scale(scale)
    (_, attention), (fp8, head) = choose_attention(recipe, runtime), choose_head(recipe, runtime)
    fused, choice = choose_mlp(runtime, recipe.width)
    mlp = choice.get("MLP", "plain")
    found = f"{attention}; the head in {head}; the MLP {mlp}"
    # FlashAttention 3 is an optional package, and PyTorch's own kernel stands in for it.
    if "flash attention failed" in attention or "differs" in attention or "failed" in head + mlp:
        raise MismatchError(found)
    if fp8:  # a whole vocabulary gets other kernels from the compiler than the preflight's
        check_fp8(recipe, runtime, recipe.padded_vocab)
    if fused:
        found += f", at {speed.mlp_gain(recipe, runtime):.2f} times the speed of the plain one"
    return found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
