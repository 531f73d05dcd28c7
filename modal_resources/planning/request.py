"""A request: one run as the settings describe it, checked and fingerprinted."""

import functools
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from modal_resources.backend import Environment
from modal_resources.hardware.choose import Hardware, on_modal, on_this_machine, parse_gpu
from modal_resources.home import keep_out_of_git
from modal_resources.identity import RunKey
from modal_resources.planning.parents import Parent
from modal_resources.planning.small_data import Corpus
from modal_resources.settings import Settings
from training_code.data import sources
from training_code.data.hashes import content_hashes
from training_code.data.hub import pins
from training_code.data.pairs.prepare import identify_pairs
from training_code.data.spec import Dataset, Source
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe, Scale
from training_code.recipes.experiment import Experiment
from training_code.recipes.pairs import DEFAULT_MODEL, STAND_IN, PairsRecipe
from training_code.recipes.script import Script
from training_code.runs.codec import encode
from training_code.runs.files import short_hash
from training_code.runs.fingerprint import code_of, identifying_fields, torch_version
from training_code.runs.jobs import NO_DATA, Job, Origin, ScriptJob, TrainJob
from training_code.runs.layout import RunId

Trainable = Experiment | Script

NO_SOURCE = Source(type="none", name=NO_DATA.name, version=NO_DATA.version, folder=NO_DATA.folder)


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    trainable: Trainable
    work: Recipe | Script
    """A recipe resolved and fitted to the hardware, or the script itself."""
    scale: Scale
    seed: int
    source: Source
    hardware: Hardware
    environment: Environment
    model_files: dict[str, str] | None = None
    """The SHA-256 of each file, if the recipe's model is a folder."""
    parent: "Parent | RunRequest | None" = None
    """What `init_from` names: a finished run, or the request that is yet to make it."""
    val_tokens_asked: int | None = None
    """Set if the data has fewer, and the recipe makes do with those."""
    notes: tuple[str, ...] = ()
    seed_is_drawn: bool = False
    """A comparison's seeds follow from its sides' fingerprints, and so change with the code."""
    part_of: str | None = None
    """The search or comparison that asks for it."""

    @property
    def asset(self) -> str:
        return self.trainable.name

    @property
    def recipe(self) -> Recipe:
        """For a caller that knows it to be no script."""
        assert isinstance(self.work, Recipe)
        return self.work

    @functools.cached_property
    def key(self) -> RunKey:
        work, hardware = self.work, self.hardware
        values = identifying_fields(work) if isinstance(work, Recipe) else None
        if values and self.model_files:
            values["model"] = self.model_files
        if values and (parent := self.parent):
            values["init_from"] = (
                parent.sha256 if isinstance(parent, Parent) else encode(parent.key)
            )
        return RunKey(
            work=values,
            code=code_version_of(work),
            scale=self.scale,
            seed=self.seed,
            data=self.source.version,
            torch=torch_version(),
            image=self.environment.dockerfile,
            hardware=(hardware.device, hardware.procs, hardware.nodes),
        )

    @functools.cached_property
    def former_key(self) -> RunKey:
        """As 0.1.0 made it, which told some data and models apart too loosely."""
        work = self.work
        by_name = replace(work, revision=None) if isinstance(work, PairsRecipe) else work
        key = replace(self, work=by_name, model_files=None).key
        return replace(key, data=self.source.former_version or key.data)

    def passes(self, root: Path) -> float | None:
        """Over its training data, if that is known before the data is prepared."""
        if not (isinstance(work := self.work, Recipe) and work.language_model):
            return None
        tokens = sources.pass_tokens(self.source, work.need(), root)
        return work.tokens_after(work.steps) / tokens if tokens else None

    def starting_from(self, parent: Parent) -> "RunRequest":
        job = parent.run.job
        if job.data.vocab != self.source.vocab and not self.source.problem:
            raise SpeedrunError(
                f"{parent.name} was trained on {job.data.name}, and {self.source.name} is in "
                "another tokenizer's tokens. Use data that is tokenized alike."
            )
        note = (
            f"{self.asset} starts from {parent.name}, which reached "
            f"{parent.run.result.final.val_loss:.4f} at {job.scale} scale on {job.data.name}."
        )
        work = replace(self.recipe, init_from=parent.name)
        return replace(self, work=work, parent=parent, notes=(*self.notes, note))

    def job(
        self,
        run: RunId,
        data: Dataset,
        settings: Settings,
        continues: RunId | None,
        origin: Origin | None = None,
    ) -> Job:
        common: dict[str, Any] = {
            "run": run,
            "scale": self.scale,
            "data": data,
            "hardware": str(self.hardware),
            "placement": encode(self.hardware),
            "code_version": code_version_of(self.work),
            "torch_version": torch_version(),
            "seed": self.seed,
            "notes": settings.notes,
            "owner": settings.chosen_owner,
            "part_of": self.part_of,
        }
        if isinstance(work := self.work, Script):
            own = (field.name for field in fields(ScriptJob) if field.name not in common)
            return ScriptJob(**common, **{name: getattr(work, name) for name in own})
        common |= {"checkpoint_every": settings.checkpoint_every, "continues": continues}
        return TrainJob(
            **common, recipe=work, origin=origin, val_tokens_asked=self.val_tokens_asked
        )


def resolve(
    trainable: Trainable, settings: Settings, upstream: Parent | RunRequest | None = None
) -> list[RunRequest]:
    """One for each seed. Refuses whatever is wrong and can be known before anything starts.

    `upstream` stands for the asset that its `init_from` names, in place of that one's newest run.
    """
    settings.check()
    keep_out_of_git(settings.home_path)
    if isinstance(trainable, Script):
        first = _placed(trainable, _checked_script(trainable, settings), settings)
    else:
        first = _for_experiment(trainable, settings, _parent(trainable, settings, upstream))
    return [replace(first, seed=first.seed + index) for index in range(settings.runs)]


def _for_experiment(
    experiment: Experiment, given: Settings, parent: Parent | RunRequest | None
) -> RunRequest:
    settings, start = given.changed(experiment.data or {}), parent.recipe if parent else None

    def recipe_with(changes: dict[str, Any]) -> Recipe:
        return experiment.resolve(settings.chosen_scale, settings.overrides | changes, start)

    request = _placed(experiment, recipe_with({}), settings)
    if not request.recipe.language_model:
        return request
    if given.data not in (None, settings.data):
        note = f"{experiment.name} names its own data, and does not train on {given.data}."
        request = replace(request, notes=(*request.notes, note))
    ranks, memory_gib = request.hardware.ranks, request.hardware.memory_gib
    recipe = Corpus(request.source, settings.data_path).suit(
        request.recipe,
        lambda changes: recipe_with(changes).fitted(ranks, memory_gib),
        val_is_set=bool(experiment.given("val_tokens", settings.overrides)),
    )
    asked = request.recipe.value("val_tokens") if recipe != request.recipe else None
    request = replace(request, work=recipe, val_tokens_asked=asked, parent=parent)
    return request.starting_from(parent) if isinstance(parent, Parent) else request


def _placed(trainable: Trainable, work: Recipe | Script, settings: Settings) -> RunRequest:
    work, hardware, notes = _fitted(work, settings)
    model_files = None
    if isinstance(work, PairsRecipe):
        work, model_files = _with_own_model(work, settings)
    if isinstance(work, Script) and settings.profiler:
        notes.append(f"--profiler does not apply to {work.name}: a script must profile itself.")
    source = source_for(work, settings)
    if source.problem:
        notes.append(f"The data's version is not known, so no run is matched. {source.problem}")
    return RunRequest(
        trainable=trainable,
        work=work,
        scale=settings.chosen_scale,
        seed=settings.seed,
        source=source,
        hardware=hardware,
        environment=environment_for(work, settings),
        model_files=model_files,
        notes=tuple(notes),
    )


def name_data(settings: Settings, *, pairs: bool) -> Source:
    root = settings.data_path
    if pairs:
        return identify_pairs(settings.pairs, settings.chosen_scale, root)
    return sources.identify(
        settings.chosen_data,
        root,
        shard_tokens=settings.shard_tokens,
        text_column=settings.text_column,
        encoding=settings.encoding,
    )


def source_for(work: Recipe | Script, settings: Settings) -> Source:
    if isinstance(work, Script) and not work.train_shards:
        return NO_SOURCE
    source = name_data(settings, pairs=isinstance(work, PairsRecipe))
    return sources.narrowed(source, work.need(), settings.data_path)


def code_version_of(work: Recipe | Script) -> str:
    if isinstance(work, Recipe):
        return code_of(work.kind).version
    parts = [work.script, work.files, work.args, work.packages, work.dockerfile, work.train_shards]
    # What came later counts only once it is set, so that adding it moved no run.
    later = (
        work.env,
        work.index_urls,
        work.cuda,
        "no loss" * (not work.reports_loss),
        "ray-job" * work.ray_job,
    )
    return short_hash([*parts, *filter(None, later)])


def environment_for(work: Recipe | Script, settings: Settings) -> Environment:
    if settings.target == "local":
        if settings.dockerfile:
            raise SpeedrunError("dockerfile builds Modal's image. Add --target modal, or drop it.")
        return Environment()
    try:
        path = settings.dockerfile
        dockerfile = Path(path).expanduser().read_text(encoding="utf-8-sig") if path else None
    except (OSError, UnicodeError) as error:
        raise SpeedrunError(f"Cannot read the dockerfile: {error}. Name a text file.") from None
    if isinstance(work, Script):
        return Environment(
            packages=work.packages,
            index_urls=work.index_urls,
            cuda=work.cuda,
            dockerfile=dockerfile or work.dockerfile,
        )
    return Environment(extras=work.extras, dockerfile=dockerfile)


def _parent(
    experiment: Experiment, settings: Settings, upstream: Parent | RunRequest | None
) -> Parent | RunRequest | None:
    name = experiment.given("init_from", settings.overrides)
    if not (name and experiment.recipe.language_model):
        return None
    return upstream if upstream and upstream.asset == name else Parent.find(name, settings)


def _checked_script(script: Script, settings: Settings) -> Script:
    if settings.target == "modal" and script.minutes is None:
        raise SpeedrunError(
            f"{script.name} needs `minutes` to run on Modal: a script that meets the cap starts "
            f"over, and its cost is lost. Add how long it takes to [scripts.{script.name}]."
        )
    return script.changed(settings.overrides)


def _fitted(
    work: Recipe | Script, settings: Settings
) -> tuple[Recipe | Script, Hardware, list[str]]:
    """On the best hardware that it fits, with the reason why not on any better."""
    gpu, procs = parse_gpu(settings.gpu, settings.procs) if settings.gpu else (None, settings.procs)
    nodes, launcher, notes = settings.nodes or 1, settings.launcher, list[str]()
    if isinstance(work, Script):
        nodes, launcher = settings.nodes or work.nodes or 1, "ray" if work.ray_job else launcher
    shape = nodes, launcher
    if settings.target == "local":
        cpu_ranks = 1 if isinstance(work, Script) else work.default_cpu_ranks
        choices, notes = on_this_machine(gpu, procs, *shape, cpu_ranks)
    elif gpu:
        choices = [on_modal(gpu, procs or 1, *shape)]
    else:
        usual = (
            work.default_gpu(settings.chosen_scale)
            if isinstance(work, Script)
            else work.default_gpu
        )
        gpu, count = parse_gpu(usual)
        choices = [on_modal(gpu, procs or count or (gpu.per_node if nodes > 1 else 1), *shape)]
    if isinstance(work, Script):
        return work, choices[0], notes
    for hardware in choices[:-1]:
        try:
            return work.fitted(hardware.ranks, hardware.memory_gib), hardware, notes
        except SpeedrunError as misfit:
            notes.append(f"Not on {hardware}: {str(misfit).partition('. ')[0]}.")
    return work.fitted(choices[-1].ranks, choices[-1].memory_gib), choices[-1], notes


def _with_own_model(
    recipe: PairsRecipe, settings: Settings
) -> tuple[PairsRecipe, dict[str, str] | None]:
    """A model in a folder is known by its files, and one on the hub by its commit."""
    folder = Path(recipe.model).expanduser().absolute()
    if recipe.model in (STAND_IN, DEFAULT_MODEL):
        return recipe, None
    if not folder.is_dir():
        commit = recipe.revision or pins.model_commit(recipe.model, settings.data_path)
        return replace(recipe, revision=commit), None
    if settings.target == "modal":
        raise SpeedrunError(f"Modal cannot see {folder}. Set model to a model on the hub.")
    paths = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    hashes = zip(paths, content_hashes(paths, settings.data_path), strict=True)
    return replace(recipe, model=str(folder)), {path.name: sha256 for path, sha256 in hashes}
