"""Asset checks. One that does not apply says why, and neither passes nor fails."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.reports.captions import changed_maths, reference_curve
from training_code.data.spec import Dataset
from training_code.errors import SpeedrunError
from training_code.recipes.experiment import Experiment

TOLERANCES = {"full": (0.01, 0.1), "sprint": (0.05, 0.15)}
"""At the end, and on the way, where losses fall fast. Seeds differ more in a small model."""
RELOAD_TOLERANCE = 1e-4
DRIFT_TIME_SHARE = 0.1
DRIFT_LOSS = 0.01


@dataclass(frozen=True)
class Finding:
    passed: bool | None
    """None if the check does not apply."""
    description: str


Check = Callable[[FinishedRun, Trainable | None, Runs], Finding]


def loss_fell(run: FinishedRun, trainable: Trainable | None, runs: Runs) -> Finding:
    """The validation loss is finite, and ends below where it began."""
    losses = [point.val_loss for point in run.result.curve]
    if len(losses) < 2:
        return Finding(None, "the run validated only once.")
    fell = all(map(math.isfinite, losses)) and losses[-1] < losses[0]
    return Finding(fell, f"The validation loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")


def checkpoint_loads(run: FinishedRun, trainable: Trainable | None, runs: Runs) -> Finding:
    """The saved weights are unaltered, and gave the recorded loss when the job loaded them."""
    recorded, reloaded = run.result.final.val_loss, run.result.reloaded_val_loss
    if reloaded is None:
        return Finding(None, "a script keeps its own checkpoints.")
    if damage := runs.damage(run.result):
        return Finding(False, f"{damage}. Materialize the asset again.")
    return Finding(
        abs(reloaded - recorded) <= RELOAD_TOLERANCE,
        f"The saved weights give {reloaded:.6f}, and the run recorded {recorded:.6f}.",
    )


def matches_published(run: FinishedRun, trainable: Trainable | None, runs: Runs) -> Finding:
    """A full run on FineWeb follows the published curve, and a sprint on speeches the stored one.

    It is skipped for any other run, and for a changed recipe.
    """
    assert isinstance(trainable, Experiment) and trainable.published
    job, full = run.job, run.job.scale == "full"
    if not (reference := reference_curve(job, trainable)):
        if job.target_loss and (changed := changed_maths(job, trainable)):
            return Finding(None, f"this run changed {', '.join(changed)}.")
        return Finding(None, "only the races have curves: full on FineWeb, and sprint on speeches.")

    ours, (_, expected) = {point.step: point.val_loss for point in run.result.curve}, reference[-1]
    widest = max(abs(ours[step] - loss) for step, loss in reference if step in ours)
    gap, (at_the_end, on_the_way) = run.result.final.val_loss - expected, TOLERANCES[job.scale]
    description = (
        f"It ends {gap:+.4f} from the {'published' if full else 'reference'} {expected}, "
        f"and strays at most {widest:.4f} on the way."
    )
    if full and not trainable.published.same_validation:
        return Finding(None, f"the published run validated on other tokens. {description}")
    return Finding(abs(gap) <= at_the_end and widest <= on_the_way, description)


def no_drift(run: FinishedRun, trainable: Trainable | None, runs: Runs) -> Finding:
    """A rerun's time is within 10%, and its loss within 0.01, of the earlier runs' median.

    It is skipped for the first run of a recipe, seed, data and hardware.
    """
    found = drift(run, runs.finished(run.id.asset))
    if found is None:
        return Finding(None, "this is the first run of its recipe, seed, data and hardware.")
    return Finding(not found, " ".join(found) or "The time and the loss are as before.")


FOR_EVERY_RUN: tuple[Check, ...] = (loss_fell, checkpoint_loads)
ADVISORY: tuple[Check, ...] = (matches_published, no_drift)
"""To fail one of these is a result. Any other failure stops what is downstream."""


def require_sound(run: FinishedRun, trainable: Trainable, runs: Runs) -> None:
    """For work on a run that is not downstream of it in the same Dagster run."""
    for check in FOR_EVERY_RUN:
        if (finding := check(run, trainable, runs)).passed is False:
            raise SpeedrunError(f"{run.id} fails the check {check.__name__}. {finding.description}")


def checks_for(trainable: Trainable | None) -> tuple[Check, ...]:
    published = isinstance(trainable, Experiment) and trainable.published
    return (*FOR_EVERY_RUN, matches_published) if published else FOR_EVERY_RUN


def verdicts(run: FinishedRun, trainable: Trainable | None, runs: Runs) -> dict[str, bool | None]:
    """By each check's name: whether it passes, or None if it does not apply."""
    return {check.__name__: check(run, trainable, runs).passed for check in checks_for(trainable)}


def files_intact(data: Dataset, runs: Runs) -> Finding:
    """Every file still has the hash that it had when it was prepared."""
    found = runs.store.hashes(data.hashes)
    if bad := [path.name for path, sha256 in data.hashes.items() if found.get(path) != sha256]:
        return Finding(False, f"Changed or missing: {', '.join(bad)}. Delete them, and try again.")
    return Finding(True, f"All {len(found)} files match their hashes.")


def drift(run: FinishedRun, history: Sequence[FinishedRun]) -> list[str] | None:
    """How a rerun departs from the earlier runs of its recipe, data and hardware, if it does.

    None for a first run. `history` is oldest first. Of several builds, the latest counts.
    """
    before = takewhile(lambda other: other.id != run.id, history)
    alike = [other.result for other in before if other.key.rerun == run.key.rerun]
    if not alike:
        return None
    earlier = [result.final for result in alike if result.build == alike[-1].build]
    final, found = run.result.final, []
    time_s = median(point.train_time_s for point in earlier)
    if not run.result.stalls and abs(final.train_time_s - time_s) > DRIFT_TIME_SHARE * time_s:
        found.append(f"The time drifted to {final.train_time_s:.1f} s from {time_s:.1f} s.")
    loss = median(point.val_loss for point in earlier)
    if abs(final.val_loss - loss) > DRIFT_LOSS:
        found.append(f"The loss drifted to {final.val_loss:.4f} from {loss:.4f}.")
    return found
