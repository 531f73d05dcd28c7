"""`python -m benchmarks [MEASURE ...]`: the product beside its baselines, on this processor.

Run it on a quiet machine. docs/speed.md has the method.
"""

import argparse
import importlib
import sys

import torch

from training_code.engine.runtime import has_fast_bfloat16
from training_code.runs import machine

MEASURES = {
    "sprint": "training:sprint",
    "ideas": "training:ideas",
    "small": "training:small",
    "124m": "training:full_model",
    "step6": "training:long_sequences",
    "record": "training:record",
    "busy": "runs:busy",
    "startup": "runs:startup",
    "orchestration": "orchestration:main",
    "growth": "growth:main",
    "tokenizing": "tokenizing:main",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; default all")
    chosen = parser.parse_args().measures or list(MEASURES)
    if unknown := [name for name in chosen if name not in MEASURES]:
        parser.error(f"no measure is called {unknown[0]}. Choose from {', '.join(MEASURES)}.")

    del sys.argv[1:]  # a measure may have options of its own

    bf16 = "with" if has_fast_bfloat16(torch.device("cpu")) else "without"
    print(
        f"{machine.processor_name()}, {bf16} fast bf16; "
        f"{torch.get_num_threads()} threads; torch {torch.__version__}"
    )
    status = 0
    for name in chosen:
        print(f"\n[{name}]", flush=True)
        module, function = MEASURES[name].split(":")
        status |= getattr(importlib.import_module(f"benchmarks.{module}"), function)() or 0
    return status


if __name__ == "__main__":
    sys.exit(main())
