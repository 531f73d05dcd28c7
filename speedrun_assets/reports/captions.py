"""What a run is called and measured against. With changed fields it is not its asset's recipe."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from modal_resources.planning.request import Trainable
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.recipes.base import Recipe, Scale
from training_code.recipes.experiment import Curve, Experiment
from training_code.recipes.script import Script
from training_code.runs.jobs import Job, ScriptJob, TrainJob

_HARMLESS = {"compile", "precision", "val_every"}


def overrides(job: Job, trainable: Trainable | None) -> dict[str, Any]:
    """Where a run's recipe departs from its asset's, as `--set` makes it."""
    if isinstance(trainable, Script) and isinstance(job, ScriptJob):
        env = {f"env.{k}": v for k, v in job.env.items() if trainable.env.get(k) != v}
        return env | ({"args": shlex.join(job.args)} if job.args != trainable.args else {})
    if not (isinstance(trainable, Experiment) and isinstance(job, TrainJob)):
        return {}
    changed = difference(job.recipe_asked, trainable, job.scale)
    return {name: now for name, (_, now) in changed.items()}


def difference(recipe: Recipe, other: Experiment, scale: Scale) -> dict[str, tuple[Any, Any]]:
    """Each field that differs, with `other`'s value and then the recipe's."""
    try:
        fields = recipe.difference(other.resolve(scale))
    except SpeedrunError:  # its values suit only other scales
        return {}
    return {name: both for name, both in fields.items() if name not in recipe.splitting_fields}


def caption(asset: str, changed: Mapping[str, Any]) -> str:
    return f"{asset} ({assignments(changed)})" if changed else asset


def assignments(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in fields.items())


def spell(value: object) -> str:
    """As `--set` takes it, to six digits."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def changed_maths(job: Job, trainable: Trainable | None) -> list[str]:
    return sorted(overrides(job, trainable).keys() - _HARMLESS)


def description(job: Job, trainable: Trainable | None) -> str:
    """Its asset's, unless the run was changed, or the asset has been since."""
    if isinstance(job, ScriptJob):
        if not (isinstance(trainable, Script) and trainable.files == job.files):
            return f"{job.script} as it was, in version {job.code_version[:8]}."
        return f"{job.script}." if overrides(job, trainable) else trainable.description
    assert isinstance(job, TrainJob)
    if isinstance(trainable, Experiment) and trainable.recipe.kind == job.recipe.kind:
        with suppress(SpeedrunError):
            trainable.resolve(job.scale)
            if not changed_maths(job, trainable):
                return trainable.description
    # Only a built-in recipe stays as it is, so any other is told from the nearest of those.
    own = EXPERIMENTS.get(job.run.asset)
    kin = [own] if own else [e for e in EXPERIMENTS.values() if e.recipe.kind == job.recipe.kind]
    changes = {each.name: overrides(job, each) for each in kin}
    nearest = min(changes, key=lambda name: len(changes[name]))
    return f"{nearest} with {assignments(changes[nearest]) or 'no change'}."


def reference_curve(job: Job, trainable: Trainable | None) -> Curve:
    """What a built-in recipe is known to do in its race. Empty for any other run."""
    built_in = isinstance(trainable, Experiment) and trainable.published
    if not (built_in and job.target_loss) or changed_maths(job, trainable):
        return ()
    assert isinstance(trainable, Experiment)
    return trainable.sprint.curve if trainable.sprint and job.scale == "sprint" else built_in.curve
