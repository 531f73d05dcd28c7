"""A `[scripts.NAME]` table, and the files that it names."""

import base64
import glob
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from modal_resources.hardware.choose import MAX_NODES
from speedrun_assets.catalog.requirements import check_index, read_requirements, refuse_passwords
from training_code.data.spec import SMALL_VOCABS, VOCAB
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import SPRINT_VOCAB
from training_code.recipes.script import VARIABLE, Script

_CUDA = re.compile(r"(\d\d\.\d)(\.\d)?")
_USUAL_CUDA = "13.0.2"
_MAX_MIB = 16
"""The files travel inside every job's spec."""


@dataclass(frozen=True, kw_only=True)
class ScriptTable:
    script: str
    description: str = ""
    folder: str = "."
    """Where the user would start torchrun. The other paths are relative to it."""
    files: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: dict[str, Any] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    requirements: str | None = None
    index_urls: tuple[str, ...] = ()
    cuda: Any = False
    dockerfile: str | None = None
    train_shards: int = Script.train_shards
    reports_loss: bool = True
    launcher: Literal["torchrun", "ray-job"] = "torchrun"
    nodes: int | None = None
    vocab: int | None = None
    gpu: str | None = None
    minutes: float | None = None
    val_tokens: int | None = None
    sweep: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def load(self, name: str, base: Path) -> Script:
        if self.train_shards < 0:
            raise SpeedrunError(f"train_shards is {self.train_shards}. Set it to 0 or more.")
        if self.nodes is not None and not 1 <= self.nodes <= MAX_NODES:
            raise SpeedrunError(f"nodes is {self.nodes}. Set it from 1 to {MAX_NODES}.")
        for key in ("minutes", "val_tokens"):
            if (value := getattr(self, key)) is not None and not 0 < value < math.inf:
                raise SpeedrunError(f"{key} is {value}. Set it above 0.")
        if self.vocab is not None and not SMALL_VOCABS.start <= self.vocab <= VOCAB:
            raise SpeedrunError(
                f"vocab is {self.vocab}. Set it from {SMALL_VOCABS.start} to {VOCAB:,}. "
                f"A sprint's is {SPRINT_VOCAB}."
            )
        for package in self.packages:
            if package.startswith("-") or not package.isprintable():
                raise SpeedrunError(
                    f"packages has {package!r}. List each as pip takes it: scipy>=1."
                )
        if bad := next((name for name in self.secrets if not VARIABLE.fullmatch(name)), None):
            raise SpeedrunError(f"secrets has {bad!r}. Name a variable, such as WANDB_API_KEY.")
        try:
            return self._load(name, base / Path(self.folder).expanduser())
        except (OSError, ValueError, RuntimeError) as error:
            raise SpeedrunError(f"Cannot read its files: {error}. Check the paths.") from None

    def _load(self, name: str, folder: Path) -> Script:
        if not folder.is_dir():
            raise SpeedrunError(f"folder {self.folder!r} does not exist. Name the script's folder.")
        script = _file(folder, "script", self.script)
        paths = {script, *(path for entry in self.files for path in _matches(folder, entry))}
        for path in sorted(paths):
            if not path.resolve().is_relative_to(folder.resolve()):
                raise SpeedrunError(
                    f"{path} is a link to {path.resolve()}, outside the script's folder. "
                    "Copy the file in, or leave it out of files."
                )
        sizes = {path: path.stat().st_size for path in paths}
        if sum(sizes.values()) > _MAX_MIB * 2**20:
            raise SpeedrunError(
                f"files holds more than {_MAX_MIB} MiB, {max(sizes, key=sizes.__getitem__)} being "
                "the largest. List source files only: the shards are provided."
            )
        dockerfile = None
        if self.dockerfile is not None:
            dockerfile = _file(folder, "dockerfile", self.dockerfile).read_text("utf-8-sig")
        packages, indexes = list(self.packages), list(self.index_urls)
        if self.requirements is not None:
            listed = read_requirements(_file(folder, "requirements", self.requirements))
            packages, indexes = listed[0] + packages, listed[1] + indexes
        for package in packages:
            refuse_passwords(package)
        for url in indexes:
            check_index(url)
        return Script(
            name=name,
            description=self.description or f"{self.script}, run unchanged.",
            script=script.relative_to(folder).as_posix(),
            files={
                path.relative_to(folder).as_posix(): base64.b64encode(path.read_bytes()).decode()
                for path in sorted(paths)
            },
            args=self.args,
            secrets=self.secrets,
            packages=tuple(packages),
            index_urls=tuple(dict.fromkeys(indexes)),
            cuda=self._cuda_version(),
            val_tokens=self.val_tokens,
            dockerfile=dockerfile,
            train_shards=self.train_shards,
            reports_loss=self.reports_loss,
            ray_job=self.launcher == "ray-job",
            nodes=self.nodes,
            vocab=self.vocab,
            gpu=self.gpu,
            minutes=self.minutes,
        ).changed({f"env.{name}": value for name, value in self.env.items()})

    def _cuda_version(self) -> str | None:
        """NVIDIA names its images by three numbers."""
        if self.cuda is False:
            return None
        if self.dockerfile is not None:
            raise SpeedrunError("cuda and dockerfile each choose the image. Keep one.")
        if not (found := _CUDA.fullmatch(_USUAL_CUDA if self.cuda is True else str(self.cuda))):
            raise SpeedrunError(f'cuda is {self.cuda!r:.40}. Give true, or a version like "13.1".')
        return found[1] + (found[2] or ".0")


def _file(folder: Path, key: str, name: str) -> Path:
    path = _inside(folder, key, name)
    if not path.is_file():
        raise _missing(folder, key, name)
    return path


def _matches(folder: Path, entry: str) -> list[Path]:
    """The files that a name, a folder or a glob stands for."""
    path = _inside(folder, "files", entry)
    if path.is_file():
        return [path]
    # Unlike pathlib's, this glob passes over `.env` and `.git`, which must not leave by accident.
    pattern = f"{glob.escape(entry)}/**" if path.is_dir() else entry
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    found = [folder / n for n in names if (folder / n).is_file() and "__pycache__" not in n]
    if not found:
        raise _missing(folder, "files entry", entry)
    return found


def _inside(folder: Path, key: str, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SpeedrunError(
            f"{key} has {name!r}, which is not a path inside the script's folder. "
            "Set folder to a place that holds all the files, and name them from there."
        )
    return folder / name


def _missing(folder: Path, key: str, name: str) -> SpeedrunError:
    beside = sorted((folder / name).parent.glob("[!.]*"))
    if not beside:
        return SpeedrunError(f"{key} {name!r} is not in {folder}. Check the path, or set folder.")
    return unknown(key, name, (path.relative_to(folder).as_posix() for path in beside))
