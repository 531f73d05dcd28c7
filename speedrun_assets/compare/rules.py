"""The contest's tracks, and what makes two sides alike enough to be compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from modal_resources.identity import RECORD_VAL_TOKENS
from speedrun_assets.compare.sides import VAL_LOSS, Outcome, Side, mean
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import TARGET_LOSS

TARGETS = {1: TARGET_LOSS, 2: 2.92, 3: TARGET_LOSS}

_OF_THE_LOSS = {"scale": "scale", "data_version": "data"}
_OF_THE_TIME = {"hardware": "hardware", "torch_version": "torch version"}
_TRACK_2_LIKE = 3.0
"""No run that aims at 3.28 ends below this."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    track: int | None = None
    """None is track 3 for its own recipes, and otherwise track 1."""
    same_maths: bool = False
    metric: str = VAL_LOSS
    baseline_step: int | None = None
    candidate_step: int | None = None

    def check(self) -> None:
        if self.track not in (None, *TARGETS):
            raise SpeedrunError(f"There is no track {self.track}. Choose 1, 2 or 3.")
        if self.track != 3 and (self.baseline_step, self.candidate_step) != (None, None):
            raise SpeedrunError("Only in track 3 does a side claim a step. Add --track 3.")
        if self.track == 3 and self.same_maths:
            raise SpeedrunError("Track 3 judges only the maths. Leave out --same-maths.")

    def track_of(self, outcomes: Sequence[Outcome]) -> int:
        stated = {run.setup.track for run in outcomes if not run.diverged}
        return self.track or (3 if stated == {3} else 1)


def for_the_record(outcomes: Sequence[Outcome]) -> bool:
    """A log that does not say is taken to follow the contest's rules."""
    return all(
        setup.scale in (None, "full")
        and setup.data in (None, "fineweb")
        and setup.val_tokens in (None, RECORD_VAL_TOKENS + 1)  # with the last target
        for setup in (outcome.setup for outcome in outcomes)
    )


def target_of(baseline: Side, outcomes: Sequence[Outcome], track: int) -> float | None:
    """A sprint's baseline that stops short of the target is not in that race."""
    if for_the_record(outcomes):
        return TARGETS[track]
    sprints = [run.setup for run in outcomes if run.setup.scale == "sprint"]
    targets = {setup.target_loss for setup in sprints}
    # A script gets track 1's target, whatever it meets.
    targets = {s.target_loss for s in sprints if s.track == 3 == track} or targets
    target, loss = targets.pop() if targets else None, mean(baseline.losses)
    return target if target and loss and loss <= target and not targets else None


def differences(baseline: Side, candidate: Side, *, timed: bool) -> Iterator[str]:
    """What makes the two not comparable."""
    outcomes = (*baseline.outcomes, *candidate.outcomes)
    conditions = _OF_THE_LOSS | {"val_tokens": "number of validation tokens"}
    if timed:
        conditions |= _OF_THE_TIME | {"planned_hardware": "set of machines"}
    for field, label in conditions.items():
        # In one series on one machine, another torch is the candidate's own change.
        apart = field == "torch_version" and _in_one_series(outcomes)
        for runs in (baseline.outcomes, candidate.outcomes) if apart else (outcomes,):
            if len(stated := _stated(runs, field)) > 1:
                yield f"the {label} differs ({' and '.join(stated)})"
    # Different code is what a comparison is about. The same code, built otherwise, is not.
    by_maths = defaultdict(list)
    for outcome in outcomes if timed else ():
        by_maths[outcome.setup.code_version].append(outcome)
    for alike in by_maths.values():
        if len(builds := sorted(_stated(alike, "build"))) > 1:
            yield f"speedrun's build differs ({' and '.join(builds)}), and so may its speed"
    for side in (baseline, candidate) if timed else ():
        if len(_stated(side.outcomes, "compiled")) > 1:
            yield f"some runs of {side.name} were compiled and some were not"


def doubts(outcomes: Sequence[Outcome], rules: Rules) -> Iterator[str]:
    """Caveats so grave that no win is declared."""
    sound = [run for run in outcomes if not run.diverged]
    if rules.track is None and rules.track_of(outcomes) == 1:
        if any(run.in_track_3s_style or run.setup.track == 3 for run in sound):
            yield (
                "These look like runs of track 3, where only updates count. Add --track 3 "
                "(track = 3 in a comparison), or --track 1 to judge their time."
            )
        elif for_the_record(sound) and any(run.val_loss < _TRACK_2_LIKE for run in sound):
            yield (
                f"These look like runs of track 2, whose target is {TARGETS[2]}. Add --track 2 "
                f"(track = 2 in a comparison), or --track 1 to judge them against {TARGETS[1]}."
            )
    known = {run.setup.val_tokens is None for run in sound}
    if known == {True, False} and not for_the_record(sound) and not rules.same_maths:
        yield (
            "A script does not say what it validates on, so the losses may not be alike. If it "
            f"reads the first {_stated(sound, 'val_tokens')[0]} tokens as its rival does, "
            "declare that as val_tokens in its table. Nothing is trained again."
        )


def lacking_the_metric(baseline: Side, candidate: Side, metric: str) -> Iterator[str]:
    """Caveats. A baseline seldom logs the average that a candidate brings."""
    if metric == VAL_LOSS:
        return
    fields = {
        f for s in (baseline, candidate) for r in (*s.outcomes, *s.cut_short) for f in r.fields
    }
    if metric not in fields:
        raise unknown("metric", metric, [VAL_LOSS, *sorted(fields)])
    for role, side in (("Baseline", baseline), ("Candidate", candidate)):
        if lacking := sum(metric not in run.fields for run in side.outcomes):
            yield f"{role}: {lacking} of its runs end without {metric}, so their {VAL_LOSS} counts."


def caveats(baseline: Side, candidate: Side, *, timed: bool) -> Iterator[str]:
    outcomes = [run for run in (*baseline.outcomes, *candidate.outcomes) if not run.diverged]
    conditions = (_OF_THE_TIME if timed else {}) | _OF_THE_LOSS
    unstated = [
        label
        for field, label in conditions.items()
        if any(getattr(run.setup, field) is None for run in outcomes)
    ]
    if unstated:
        yield f"Not every log states its {', '.join(unstated)}. They are taken to be the same."
    if (
        timed
        and _in_one_series(outcomes)
        and len(torches := _stated(outcomes, "torch_version")) > 1
    ):
        yield f"The sides bring their own torch ({' and '.join(torches)})."
    if timed and len(_stated(outcomes, "compiled")) > 1:
        yield "Compiled runs meet uncompiled ones, which is part of any difference in time."
    for role, side in (("Baseline", baseline), ("Candidate", candidate)):
        yield from (f"{role}: {caveat}" for caveat in _of_a_side(side, timed))


def _of_a_side(side: Side, timed: bool) -> Iterator[str]:
    yield from side.caveats
    for run in side.cut_short:
        at = f"at step {run.steps}" if run.steps or run.curve else "before its first step"
        yield f"{run.name} was cut short {at}, so it is not counted."
    if any(run.setup.scale and run.setup.val_tokens is None for run in side.outcomes):
        yield "its script does not say what it validates on. Declare val_tokens in its table."
    if len(side.losses) < len(side.outcomes):
        yield "runs that share a seed count as one in the test of the loss."
    if side.ignores_the_seed:
        yield "every run has the same loss, so they count as one. Does the seed reach the code?"
    if len(steps := {run.steps for run in side.outcomes if not run.diverged}) > 1:
        yield f"its runs differ in length, from {min(steps)} to {max(steps)} steps."
    for run in side.outcomes if timed else ():
        for stall in run.stalls:
            yield f"the time of {run.name} is not counted, because {stall}."
    if timed and any(run.train_time_s is None and not run.diverged for run in side.outcomes):
        yield "not every log has a clock."


def _stated(outcomes: Sequence[Outcome], field: str) -> list[str]:
    """Its distinct values, in words."""
    setups = {getattr(run.setup, field): run.setup for run in outcomes}
    setups.pop(None, None)
    if field == "data_version":
        return [f"{setup.data} {version:.8}" for version, setup in setups.items()]
    return [str(value - 1 if field == "val_tokens" else value) for value in setups]


def _in_one_series(outcomes: Sequence[Outcome]) -> bool:
    series = {run.setup.series for run in outcomes if not run.diverged}
    return len(series) == 1 and None not in series
