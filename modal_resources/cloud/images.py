"""What a container holds. Our code is mounted at its start, so editing it rebuilds no image."""

import shlex
from pathlib import Path

import modal

from modal_resources.backend import Environment, Launch
from training_code.runs.jobs import ScriptJob

PYTHON = "3.12"
UV = "0.9.18"
CUDA_HOME = "/usr/local/cuda"
_CLUSTERS_CUDA = "13.0.2"
RDMA_LIBRARIES = ("libibverbs1", "libibverbs-dev", "libhwloc15", "libnl-route-3-200")
ENVIRONMENTS = "/environments"
"""Holds a virtual environment for each asset that cannot use the image's own."""

PINS = Path(__file__).with_name("pins")
"""A file for each layer, with its indirect packages too. `make pins` writes them."""
_WHEELS = {
    # PyTorch's own build, on its stable ABI, for the CUDA version of the pinned torch.
    "flash-attention-3": [
        "https://download.pytorch.org/whl/cu130/"
        "flash_attn_3-3.0.0-cp39-abi3-manylinux_2_28_x86_64.whl"
    ],
}


def pins(layer: str) -> list[str]:
    lines = (PINS / f"{layer}.txt").read_text(encoding="utf-8").splitlines()
    return [*(line for line in lines if "==" in line), *_WHEELS.get(layer, ())]


def with_layers(*layers: str) -> modal.Image:
    return _with_code(_slim(*layers))


def for_launch(launch: Launch, scratch: Path) -> modal.Image:
    """A Dockerfile and its context go in `scratch`, which must last until the image is built."""
    shared, hardware = launch.environment, launch.hardware
    if shared.dockerfile is not None:
        image = _from_dockerfile(launch, shared.dockerfile, scratch)
    else:
        version = shared.cuda or (_CLUSTERS_CUDA if hardware.nodes > 1 else None)
        image = _with_toolkit(version) if version else _slim("training")
    image = _install(image, *shared.extras, *(["ray"] if hardware.launcher == "ray" else []))
    # As pip does. By default uv would take every package from the first index that has any version.
    options = [*_indexes(shared), "--index-strategy=unsafe-best-match"] if shared.index_urls else []
    image = image.uv_pip_install(*shared.packages, extra_options=shlex.join(options), uv_version=UV)
    for asset, environment in sorted(launch.own_environments.items()):
        image = image.run_commands(*virtual_environment(f"{ENVIRONMENTS}/{asset}", environment))
    return _with_code(image)


def virtual_environment(folder: str, environment: Environment) -> list[str]:
    """Commands that put `environment` on top of the image's packages, and out of others' sight.

    It is pip that installs, because uv does not see the packages below and would fetch torch again.
    """
    # --system-site-packages would miss them where the image's Python is itself in a venv.
    inherit = (
        "import site, sys, sysconfig; "
        "top = sysconfig.get_path('purelib', 'venv', {'base': sys.argv[1]}); "
        "print(*(f'import site; site.addsitedir({below!r})' for below in site.getsitepackages()), "
        "sep=chr(10), file=open(top + '/image.pth', 'w'))"
    )
    pip = (f"{folder}/bin/python", "-m", "pip", "install", "--no-cache-dir")
    commands: list[tuple[str, ...]] = [
        ("python", "-m", "venv", "--without-pip", folder),
        ("python", "-c", inherit, folder),
    ]
    if extras := [pin for extra in environment.extras for pin in pins(extra)]:
        commands.append((*pip, "--no-deps", *extras))
    if environment.packages:
        commands.append((*pip, *_indexes(environment), "--", *environment.packages))
    return [shlex.join(command) for command in commands]


def _slim(*layers: str) -> modal.Image:
    """It has the C compiler that Triton needs, and torch's wheels bring CUDA."""
    return _install(modal.Image.debian_slim(PYTHON), "supervising", *layers)


def _indexes(environment: Environment) -> list[str]:
    return [f"--extra-index-url={url}" for url in environment.index_urls]


def _with_toolkit(version: str) -> modal.Image:
    tag = f"nvidia/cuda:{version}-devel-ubuntu24.04"
    cuda = modal.Image.from_registry(tag, add_python=PYTHON).entrypoint([])
    return _install(cuda.apt_install(*RDMA_LIBRARIES), "supervising", "training")


def _from_dockerfile(launch: Launch, text: str, scratch: Path) -> modal.Image:
    """The Dockerfile brings Python and torch. It can copy the files of the launch's scripts."""
    dockerfile, context = scratch / "Dockerfile", scratch / "context"
    dockerfile.write_text(text, encoding="utf-8")
    context.mkdir()
    for job in launch.jobs:
        if isinstance(job, ScriptJob):
            for name, content in job.contents.items():
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                (context / name).write_bytes(content)
    image = modal.Image.from_dockerfile(dockerfile, context_dir=context).entrypoint([])
    return _install(image, "supervising")


def _install(image: modal.Image, *layers: str) -> modal.Image:
    for layer in layers:
        image = image.uv_pip_install(*pins(layer), extra_options="--no-deps", uv_version=UV)
    return image


def _with_code(image: modal.Image) -> modal.Image:
    """The SDK adds `modal_resources` by itself, as the package that the function is in."""
    return image.add_local_python_source("training_code", ignore=["**/__pycache__", "**/.*"])
