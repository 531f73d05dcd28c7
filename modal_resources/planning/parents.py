"""The finished run that `init_from` names, on either target or in a folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from modal_resources.backend import Backend, Store
from modal_resources.home import USED_MODAL
from modal_resources.runs import FinishedRun, Runs
from modal_resources.settings import Settings
from modal_resources.targets import has_modal_credentials, open_backend
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import SCALES, Recipe
from training_code.runs import codec, layout
from training_code.runs.files import sha256_of
from training_code.runs.jobs import Job, Origin, TrainJob
from training_code.runs.results import TrainResult


@dataclass(frozen=True)
class Parent:
    """A run to start from."""

    run: FinishedRun
    place: Store | Path
    """The store that holds it, or its own folder."""

    def __post_init__(self) -> None:
        if not (isinstance(self.run.job, TrainJob) and self.run.result.weights_sha256):
            raise SpeedrunError(
                f"init_from names {self.run.id}, a script's run, whose weights only it can read. "
                "Name a recipe's run."
            )

    @classmethod
    def find(cls, name: str, settings: Settings) -> Self:
        """Of an asset, its newest run: at this scale or else the largest, and of this seed."""
        if (asset := layout.asset_named(name)) is None:
            return cls._in_folder(Path(name).expanduser().absolute())
        found: list[Self] = []
        for runs in _histories(settings):
            found += (cls(run, runs.store) for run in runs.finished(asset))
            if named := [each for each in found if each.name == name]:
                return named[0]
            # Or the same command would next start from its own result.
            fit = [p for p in found if name == asset != layout.asset_named(p.recipe.init_from)]
            if any(each.run.job.scale == settings.chosen_scale for each in fit):
                break
        if fit:
            return max(fit, key=lambda each: each._preference(settings))
        if found and name != asset:
            raise unknown("run for init_from", name, (each.name for each in found), listed=4)
        raise SpeedrunError(
            f"init_from names {asset}, which has no finished run to start from. "
            f"Train it first with `speedrun run {asset}`, or name a run's folder."
        )

    @classmethod
    def _in_folder(cls, path: Path) -> Self:
        folder = path.parent if path.name == layout.WEIGHTS else path
        try:
            job = codec.read(Job, folder / layout.JOB)
            result = codec.read(TrainResult, folder / layout.RESULT)
        except OSError as error:
            raise SpeedrunError(
                f"init_from names no finished run: {error.strerror} ({error.filename}). "
                "Name an asset, ASSET/FINGERPRINT, or the folder that `speedrun run` printed."
            ) from None
        return cls(FinishedRun(job.run, job, result), folder)

    @property
    def name(self) -> str:
        """For `init_from` to name this run and no other."""
        return str(self.place if isinstance(self.place, Path) else self.run.id)

    @property
    def asset(self) -> str:
        return self.run.id.asset

    @property
    def recipe(self) -> Recipe:
        assert isinstance(self.run.job, TrainJob)
        return self.run.job.recipe

    @property
    def sha256(self) -> str:
        return self.run.result.weights_sha256 or ""

    def bring_to(self, backend: Backend) -> Origin:
        """Put its weights where that target's jobs can read them."""
        path, place = self.run.id.path / layout.WEIGHTS, self.place
        if not isinstance(place, Path) and place.locate(path) == backend.store.locate(path):
            intact = place.hashes([path]) == {path: self.sha256}
        else:
            try:
                file = place / layout.WEIGHTS if isinstance(place, Path) else place.fetch([path])[0]
                if intact := sha256_of(file) == self.sha256:
                    path = backend.share(file, self.sha256)
            except FileNotFoundError:
                intact = False
        if not intact:
            raise SpeedrunError(
                f"The weights of {self.name} are missing or have been altered. "
                f"Restore them, or train {self.asset} again."
            )
        return Origin(self.run.id, str(path), self.sha256)

    def _preference(self, settings: Settings) -> tuple[float, ...]:
        job = self.run.job
        scale = job.scale == settings.chosen_scale, SCALES.index(job.scale)
        return (*scale, job.seed == settings.seed, self.run.result.finished_at)


def _histories(settings: Settings) -> Iterator[Runs]:
    """The chosen target's first. Modal is asked only by those who use it."""
    on_modal = settings.target == "modal"
    for target in ("modal", "local") if on_modal else ("local", "modal"):
        if target == "local" or (
            (on_modal or (settings.home_path / USED_MODAL).exists()) and has_modal_credentials()
        ):
            yield Runs(open_backend(replace(settings, target=target)).store)
