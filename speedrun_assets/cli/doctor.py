"""`speedrun doctor`: what is set up, and the command that fixes what is not."""

import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import typer

from modal_resources.hardware import detect
from modal_resources.hardware.choose import Hardware, on_modal, parse_gpu
from modal_resources.runner import Runner
from modal_resources.settings import Settings
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption
from speedrun_assets.instance import StorageError, dagster_folder, require_usable
from training_code.errors import SpeedrunError, UnavailableError
from training_code.runs import layout

ROOMY_GIB = 5
CRAMPED_GIB = 0.5


@dataclass(frozen=True)
class Diagnosis:
    check: str
    status: Literal["ok", "note", "warning", "failed"]
    detail: str
    mend: str | None = None
    """A command that fixes it."""


def doctor(
    gpu: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Also test every kernel on one such GPU on Modal."),
    ] = None,
    cloud: Annotated[
        bool, typer.Option("--cloud", help="Also try what jobs need of Modal, for about a cent.")
    ] = False,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check this machine and the Modal account. Only --cloud and --gpu spend money."""
    settings = Settings.from_env(target=target)
    home, hardware = settings.home_path, _one(gpu) if gpu else None
    modal = Runner(replace(settings, target="modal"))
    account = _account(modal, required=cloud or bool(gpu) or settings.target == "modal")
    diagnoses = [_disk(home), _history(home), _compiler(), *_local_gpus(), *account]
    _print(diagnoses, as_json)
    if cloud and not _failed(diagnoses):
        diagnoses = _cloud(as_json)
    if hardware and not _failed(diagnoses):
        diagnoses = [_gpu(hardware, modal)]
        _print(diagnoses, as_json)
    if _failed(diagnoses):
        raise typer.Exit(1)


def _one(gpu: str) -> Hardware:
    kind, count = parse_gpu(gpu)
    if count not in (None, 1):
        raise SpeedrunError(f"The check uses one GPU. Give only the type: --gpu {kind.name}")
    return on_modal(kind, 1)


def _disk(home: Path) -> Diagnosis:
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        fix = "export SPEEDRUN_HOME=~/.speedrun"
        return Diagnosis(
            "disk", "failed", f"{existing} is not a folder that you can write to.", fix
        )
    free_gib = shutil.disk_usage(existing).free / 2**30
    detail = f"{free_gib:.1f} GiB are free for {home}."
    if free_gib >= ROOMY_GIB:
        return Diagnosis("disk", "ok", detail)
    status: Literal["failed", "warning"] = "failed" if free_gib < CRAMPED_GIB else "warning"
    return Diagnosis("disk", status, detail, "speedrun prune")


def _history(home: Path) -> Diagnosis:
    try:
        require_usable(folder := dagster_folder(home), thorough=True)
    except StorageError as error:
        return Diagnosis("history", "failed", error.finding, error.mend)
    return Diagnosis("history", "ok", f"Dagster can keep it in {folder}.")


def _compiler() -> Diagnosis:
    """A CPU's kernels need only that. Triton also builds an extension of Python's."""
    on_mac, name = sys.platform == "darwin", os.environ.get("CXX", "c++").partition(" ")[0]
    fix = "xcode-select --install" if on_mac else "sudo apt-get install g++ python3-dev"
    slower = "Local runs work uncompiled, and slower."
    if not (path := shutil.which(name)):
        return Diagnosis("compiler", "warning", f"{name} was not found. {slower}", fix)
    if detect.visible_gpus() and not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Diagnosis("compiler", "warning", f"Python's headers are missing. {slower}", fix)
    return Diagnosis("compiler", "ok", path)


def _local_gpus() -> Iterator[Diagnosis]:
    if not (gpus := detect.visible_gpus()):
        yield Diagnosis("local gpu", "note", "None is visible, so local runs use the CPU.")
    for index, gpu in enumerate(gpus):
        check, found = f"local gpu {index}", f"{gpu.name}, {gpu.memory_gib:.0f} GiB"
        if gpu.obstacle:
            yield Diagnosis(check, "warning", f"{found}, is not used: {gpu.obstacle}.")
        else:
            yield Diagnosis(check, "ok", f"{found}.")


def _account(modal: Runner, *, required: bool) -> Iterator[Diagnosis]:
    from modal_resources.cloud import functions, store

    try:
        quoted = modal.backend.prices()
    except SpeedrunError as error:
        fix = None if isinstance(error, UnavailableError) else "modal token new"
        yield Diagnosis("credentials", "failed" if required else "warning", str(error), fix)
    else:
        yield Diagnosis("credentials", "ok", "Modal accepts them.")
        if quoted:
            yield Diagnosis("prices", "ok", "Modal quotes its current ones.")
        else:
            yield Diagnosis("prices", "note", "Modal quotes none, so the built-in ones are used.")
        for volume in layout.VOLUMES:
            absent = "Missing. The first job creates it.", f"modal volume create {volume}"
            yield _optional(f"volume {volume}", store.has_volume(volume), *absent)
        for name, key, use in (
            (functions.WANDB_SECRET, "WANDB_API_KEY", "Without it, jobs send nothing to W&B."),
            (functions.HUB_SECRET, "HF_TOKEN", "Without it, the hub's limits are lower."),
        ):
            absent = f"Missing, and optional. {use}", f"modal secret create {name} {key}=..."
            yield _optional(f"secret {name}", bool(functions.existing_secrets(name)), *absent)
    detail = "GPUs need a payment method on file, even with free credit. This cannot check it."
    yield Diagnosis(
        "billing", "note", detail, "https://modal.com/settings, under Usage and Billing"
    )


def _optional(check: str, exists: bool, if_absent: str, fix: str) -> Diagnosis:
    return Diagnosis(check, "ok", "Found.") if exists else Diagnosis(check, "note", if_absent, fix)


def _cloud(as_json: bool) -> list[Diagnosis]:
    from modal_resources.cloud import probes

    output.say("Trying Modal's service on two CPU containers. A new image takes a minute.")
    diagnoses = [
        Diagnosis(p.behaviour, "ok" if p.passed else "failed", p.answer) for p in probes.run()
    ]
    if as_json:
        _print(diagnoses, as_json)
    else:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("speedrun", "modal"))
        output.print_text(f"\n{versions}, Python {platform.python_version()} on {sys.platform}")
        rows = [(diagnosis.status, diagnosis.check, diagnosis.detail) for diagnosis in diagnoses]
        output.print_table(("status", "behaviour", "what Modal answered"), rows)
    return diagnoses


def _gpu(hardware: Hardware, modal: Runner) -> Diagnosis:
    from modal_resources.cloud import functions, probes

    usd_per_s = modal.prices.usd_per_s(hardware.device, functions.GPU_CHECK_SHARES)
    most_usd = usd_per_s * functions.GPU_CHECK_TIMEOUT_S
    output.say(f"Checking one {hardware.device} on Modal, for at most about ${most_usd:.2f}.")
    if failure := probes.check_gpu(hardware, lambda text: output.say(text.rstrip("\n"))):
        return Diagnosis(f"gpu {hardware.device}", "failed", failure)
    return Diagnosis(f"gpu {hardware.device}", "ok", "Every check passed.")


def _print(diagnoses: list[Diagnosis], as_json: bool) -> None:
    for diagnosis in diagnoses:
        if as_json:
            output.print_json(asdict(diagnosis))
            continue
        output.print_text(f"{diagnosis.status:<8}{diagnosis.check}: {diagnosis.detail}")
        if diagnosis.mend:
            output.print_text(f"{'':<8}  {diagnosis.mend}")


def _failed(diagnoses: list[Diagnosis]) -> bool:
    return any(diagnosis.status == "failed" for diagnosis in diagnoses)
