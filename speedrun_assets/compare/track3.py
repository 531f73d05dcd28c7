"""Track 3's own tests, from Keller Jordan's rules. They take a run's noise to be 0.0013."""

import math
from dataclasses import replace
from functools import partial
from statistics import fmean

from speedrun_assets.compare.sides import Side
from speedrun_assets.compare.statistics import ALPHA
from speedrun_assets.compare.verdict import Figures, Verdict, Word
from training_code.errors import SpeedrunError

THRESHOLD = 0.004
_LOSS_PER_STEP = 0.0045 / 100


def claim(figures: Figures, step: int | None, for_record: bool) -> Figures:
    """The side as it stands at `step`, or else at the first that is valid, or else at its last."""
    side, target = figures.side, figures.target_loss
    if side.diverged:
        return replace(figures, valid=False)
    steps = _claimable(side)
    if step is not None and step not in steps:
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:3])
        choices = f"Choose one that they do, such as {', '.join(map(str, nearest))}."
        remedy = choices if steps else "Name logs that are whole."
        raise SpeedrunError(f"Not every run of {side.name} validates at step {step}. {remedy}")
    if not steps:
        return replace(figures, valid=False)

    def at(step: int) -> Figures:
        found = Figures(_as_of(side, step), target, step)
        if not (for_record and target):
            p = found.p_target
            return replace(found, valid=None if p is None else p < ALPHA)
        losses = found.side.losses
        margin = (target - fmean(losses)) * math.sqrt(_evidence(found.side))
        return replace(found, margin=margin, valid=margin >= THRESHOLD)

    if step is not None or not for_record:  # among noisier runs, the first to pass would be lucky
        return at(step or steps[-1])
    return next((found for found in map(at, steps) if found.valid), None) or at(steps[-1])


def by_the_contests_rule(old: Figures, new: Figures) -> Verdict:
    conclude = partial(Verdict, baseline=old, candidate=new)
    if not (old.step and new.step and new.margin is not None):
        summary = "No verdict: a side has no step at which all of its runs validate."
        return conclude(verdict="too_few_runs", summary=summary)
    gain = fmean(old.side.losses) - fmean(new.side.losses) + _LOSS_PER_STEP * (old.step - new.step)
    pairwise = gain / math.sqrt(1 / _evidence(old.side) + 1 / _evidence(new.side))
    better = pairwise >= THRESHOLD
    standing = "better" if better else "worse" if pairwise <= -THRESHOLD else "inconclusive"
    summary = (
        f"{'A win' if new.valid and better else 'No win'}. The candidate is "
        f"{'valid' if new.valid else 'not valid'} at step {new.step:,}, with a margin of "
        f"{new.margin:.5f}. Against the baseline at step {old.step:,}, the pairwise test gives "
        f"{pairwise:.5f}: {standing}. Each needs {THRESHOLD}."
    )
    word: Word = "win" if new.valid and better else "no_win"
    return conclude(verdict=word, summary=summary, pairwise=pairwise)


def _claimable(side: Side) -> list[int]:
    """One step holds for all runs. Only one that was cut short before it may be missing."""
    runs = side.outcomes or sorted(side.cut_short, key=lambda run: run.steps)[-1:]
    shared = set.intersection(*(set(run.curve) for run in runs)) - {0} if runs else set()
    return sorted(s for s in shared if all(s in r.curve or r.steps < s for r in side.cut_short))


def _as_of(side: Side, step: int) -> Side:
    reached = [run for run in (*side.outcomes, *side.cut_short) if step in run.curve]
    short = tuple(run for run in side.cut_short if step not in run.curve)
    return replace(side, outcomes=tuple(run.at(step) for run in reached), cut_short=short)


def _evidence(side: Side) -> int:
    return 1 if side.ignores_the_seed else len(side.losses)
