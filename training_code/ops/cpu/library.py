"""Building the C++ beside this file, and calling it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from training_code.runs.files import short_hash

_SOURCES = ("common", "matmul", "attention", "layers", "softmax", "record", "optimizers")
_FLAGS = "-std=c++17 -O3 -shared -fPIC -fvisibility=hidden -fopenmp-simd -ffp-contract=fast"
_FLAGS += " -fno-math-errno -fno-trapping-math"  # which change no result, and let loops vectorize
_VECTORS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
_Described = ctypes.c_int64 * 10
_in_use = False


@contextmanager
def in_use(wanted: bool) -> Iterator[None]:
    """Within it, the functions of `ops/` call their kernels."""
    global _in_use
    before, _in_use = _in_use, wanted
    try:
        yield
    finally:
        _in_use = before


def serves(x: Tensor) -> bool:
    return x.is_cpu and _in_use and x.dtype in (torch.float32, torch.bfloat16)


def call(kernel: str, *arguments: Tensor | float) -> None:
    """A number must have the kernel's own type: an int or a float."""
    with _RecordFunctionFast(f"speedrun::{kernel}"):  # as an operator, or a trace shows idle time
        getattr(load(), kernel)(*map(_for_cpp, arguments))


def _for_cpp(value: Tensor | float) -> Any:
    if isinstance(value, Tensor):
        missing = 4 - value.ndim
        shape, strides = (1,) * missing + value.shape, (0,) * missing + value.stride()
        return _Described(value.data_ptr(), value.dtype == torch.bfloat16, *shape, *strides)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)


@functools.cache
def load() -> ctypes.CDLL:
    """From the compile cache. A file's name ends in its hash, so a damaged one is built again."""
    source = "".join(Path(__file__).with_name(f"{name}.cpp").read_text() for name in _SOURCES)
    vectors = _VECTORS.get(torch.backends.cpu.get_cpu_capability(), "")
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} {_FLAGS} {vectors}")
    key = short_hash([source, command, platform.platform(), str(torch.__version__)])
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or torch.hub.get_dir(), "speedrun")

    def name_of(file: Path) -> Path:
        return folder / f"{key}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"

    for cached in folder.glob(f"{key}-*.so"):
        if cached == name_of(cached):
            return ctypes.CDLL(str(cached))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built, libraries = Path(scratch, "kernels.so"), Path(torch.__file__).with_name("lib")
        command += ["-xc++", "-", "-o", str(built), f"-L{libraries}", "-ltorch_cpu"]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            raise OSError(done.stderr or f"{command[0]} failed")
        return ctypes.CDLL(str(built.replace(name_of(built))))
