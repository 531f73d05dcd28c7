"""`python -m benchmarks.gpu_model [ASSET ...]`: what one update is modelled to cost on an H100.

It needs Linux, g++ and a CUDA build of torch, and no GPU. docs/speed.md has the method.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys

from benchmarks.gpu_model import null_gpu

UPDATES = {"modded_nanogpt": (1026, 1027), "tyler_step_5": (1,)}
"""The steps whose mean counts. The record's are in its third stage, without Adam and with it."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_model", description=__doc__)
    parser.add_argument("assets", nargs="*", help=f"any of {', '.join(UPDATES)}; default both")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's cost on stderr")
    options = parser.parse_args()
    if unknown := [asset for asset in options.assets if asset not in UPDATES]:
        parser.error(f"{unknown[0]} is not modelled. Choose from {', '.join(UPDATES)}.")
    if not importlib.util.find_spec("nvidia"):
        parser.error("this Python has no CUDA build of torch. `make gpu-model` installs one.")
    if not shutil.which("g++"):
        parser.error("the null GPU is built with g++, which is not on the PATH. Install it.")

    environment, failed = null_gpu.environment(), False
    for asset in options.assets or UPDATES:
        print(f"Modelling {asset}. The first time, it compiles for some minutes.", file=sys.stderr)
        command = [sys.executable, "-m", "benchmarks.gpu_model.update", asset]
        command += [*map(str, UPDATES[asset]), *["--kernels"] * options.kernels]
        failed |= subprocess.run(command, env=environment).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
