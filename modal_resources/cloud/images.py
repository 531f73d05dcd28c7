"""What a container holds. Our code is mounted at its start, so editing it rebuilds no image."""

import base64
from pathlib import Path

import modal

from modal_resources.backend import Launch
from training_code.errors import unknown
from training_code.jobs import ScriptJob

PYTHON = "3.12"
UV = "0.9.18"
CUDA_IMAGE = "nvidia/cuda:13.0.2-devel-ubuntu24.04"
RDMA_LIBRARIES = ("libibverbs1", "libibverbs-dev", "libhwloc15", "libnl-route-3-200")

# The versions that the project is tested with. A test keeps them equal to constraints.txt.
SUPERVISING = ("filelock==4.7.0", "psutil==7.2.2")
TRAINING = ("numpy==2.4.6", "safetensors==0.8.0", "torch==2.13.0", "wandb==0.32.0")
PREPARING = (
    "huggingface_hub==2.8.0",
    "numpy==2.4.6",
    "pyarrow==27.0.0",
    "tiktoken==0.14.0",
    "zstandard==0.26.0",
)
EXTRAS = {
    "ray": "ray[default]==2.61.0",
    "transformers": "transformers==5.27.1",
    # PyTorch's own build, on its stable ABI, for the CUDA version of the torch above.
    "flash-attention-3": "https://download.pytorch.org/whl/cu130/"
    "flash_attn_3-3.0.0-cp39-abi3-manylinux_2_28_x86_64.whl",
}


def for_data() -> modal.Image:
    return _with_code(_install(modal.Image.debian_slim(PYTHON), *SUPERVISING, *PREPARING))


def for_gpu_check() -> modal.Image:
    return _with_code(_install(_single_node(), EXTRAS["flash-attention-3"]))


def for_launch(launch: Launch, scratch: Path) -> modal.Image:
    """A Dockerfile and its context go in `scratch`, which must last until the image is built."""
    environment, hardware = launch.environment, launch.hardware
    if environment.dockerfile is not None:
        image = _from_dockerfile(launch, environment.dockerfile, scratch)
    else:
        image = _cluster() if hardware.nodes > 1 else _single_node()
    for extra in (*environment.extras, *(["ray"] if hardware.launcher == "ray" else [])):
        if extra not in EXTRAS:
            raise unknown("extra", extra, EXTRAS)
        image = _install(image, EXTRAS[extra])
    return _with_code(_install(image, *environment.packages))


def _single_node() -> modal.Image:
    """It has the C compiler that Triton needs, and torch's wheels bring CUDA."""
    return _install(modal.Image.debian_slim(PYTHON), *SUPERVISING, *TRAINING)


def _cluster() -> modal.Image:
    cuda = modal.Image.from_registry(CUDA_IMAGE, add_python=PYTHON).entrypoint([])
    return _install(cuda.apt_install(*RDMA_LIBRARIES), *SUPERVISING, *TRAINING)


def _from_dockerfile(launch: Launch, text: str, scratch: Path) -> modal.Image:
    """The Dockerfile brings Python and torch. It can copy the files of the launch's scripts."""
    dockerfile, context = scratch / "Dockerfile", scratch / "context"
    dockerfile.write_text(text, encoding="utf-8")
    context.mkdir()
    for job in launch.jobs:
        if isinstance(job, ScriptJob):
            for name, content in job.files.items():
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                (context / name).write_bytes(base64.b64decode(content))
    image = modal.Image.from_dockerfile(dockerfile, context_dir=context).entrypoint([])
    return _install(image, *SUPERVISING)


def _install(image: modal.Image, *packages: str) -> modal.Image:
    return image.uv_pip_install(*packages, uv_version=UV)


def _with_code(image: modal.Image) -> modal.Image:
    """The SDK adds `modal_resources` by itself, as the package that the function is in."""
    return image.add_local_python_source("training_code", ignore=["**/__pycache__", "**/.*"])
