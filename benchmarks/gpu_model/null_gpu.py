"""Building `null_gpu.cpp`, and reading its counts in a process that has it loaded."""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

_SOURCE = Path(__file__).with_suffix(".cpp")
_FOLDER = Path(sys.prefix, "null-gpu")
_PACKAGES = Path(sysconfig.get_path("platlib"))
_HEADERS = _PACKAGES / "triton/backends/nvidia/include"  # so no CUDA toolkit is needed
_DRIVER = "libcuda.so.1"
_NVML = (  # torch looks these up by name
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlSystemGetCudaDriverVersion_v2",
)


class Counts(NamedTuple):
    launches: int
    host_waits: int
    pageable_copies: int
    invalid_launches: int

    def since(self, before: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, before, strict=True)))


def counts() -> Counts:
    return Counts(*(ctypes.c_long * len(Counts._fields)).in_dll(ctypes.CDLL(_DRIVER), "counts"))


def environment() -> dict[str, str]:
    """For a process whose GPU is the null one. It keeps its compiled kernels apart."""
    library = _FOLDER / _DRIVER
    if not library.exists() or library.stat().st_mtime < _SOURCE.stat().st_mtime:
        _build(library)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(_FOLDER),
        "TRITON_LIBCUDA_PATH": str(_FOLDER),
        "TRITON_CACHE_DIR": str(_FOLDER / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(_FOLDER / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }


def _build(library: Path) -> None:
    """Every function that torch or Triton may call, and that the source leaves out, succeeds."""
    torch = [
        _PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")
    ]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *torch], text=True)
    names = {
        *re.findall(r" ((?:__cuda|cuda[A-Z]|cublas)\w+)", imported),
        *re.findall(r"\bcu[A-Z]\w+", (_HEADERS / "cuda.h").read_text()),
        *_NVML,
    }
    _FOLDER.mkdir(exist_ok=True)
    rest = _FOLDER / "rest.cpp"
    stub = 'extern "C" __attribute__((weak)) int {}() {{ return 0; }}\n'
    rest.write_text("".join(map(stub.format, sorted(names))))
    flags = ["-std=c++17", "-O1", "-fPIC", "-shared", f"-I{_HEADERS}", f"-Wl,-soname,{_DRIVER}"]
    subprocess.run(["g++", *flags, _SOURCE, rest, "-ldl", "-o", library], check=True)
    management = _FOLDER / "libnvidia-ml.so.1"
    management.unlink(missing_ok=True)
    management.symlink_to(_DRIVER)
