"""Whether a candidate beats a baseline, by the speedrun's rules and in plain words."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from modal_resources.identity import RECORD_VAL_TOKENS
from speedrun_assets.compare.sides import Outcome, Side
from speedrun_assets.compare.statistics import ALPHA, MAX_RUNS, Claim, Sample, runs_needed
from speedrun_assets.reports import markup
from training_code.recipes.base import TARGET_LOSS

Word = Literal["win", "no_win", "too_few_runs", "not_comparable"]

# What a log rounds to.
_LOSS_RESOLUTION = 1e-4
_TIME_RESOLUTION_S = 1e-3
_BASELINES = "the baseline's"
_CONDITIONS = {
    "hardware": "hardware",
    "torch_version": "torch version",
    "scale": "scale",
    "data_version": "data",
}


@dataclass(frozen=True)
class Figures:
    side: Side
    loss: Sample | None
    """None for fewer than two seeds, or if a run diverged."""
    time_s: Sample | None
    p_target: float | None

    def as_json(self) -> dict[str, Any]:
        outcomes = self.side.outcomes
        return {
            "name": self.side.name,
            "n": len(outcomes),
            "mean_val_loss": _mean(_losses_by_seed(outcomes)),
            "std_val_loss": self.loss and self.loss.std,
            "mean_time_s": _mean([outcome.train_time_s for outcome in outcomes]),
            "std_time_s": self.time_s and self.time_s.std,
            "p_target": self.p_target,
        }


@dataclass(frozen=True, kw_only=True)
class Verdict:
    verdict: Word
    summary: str
    baseline: Figures
    candidate: Figures
    caveats: tuple[str, ...]
    target_loss: float | None
    p_faster: float | None = None
    p_lower_loss: float | None = None
    """Than the baseline's. It stands in for `p_target` where there is no target."""
    runs_needed: int | None = None
    """A side, in a new series."""

    @property
    def sides(self) -> dict[str, Figures]:
        return {"baseline": self.baseline, "candidate": self.candidate}

    def as_json(self) -> dict[str, Any]:
        sides = {role: figures.as_json() for role, figures in self.sides.items()}
        return vars(self) | sides | {"caveats": list(self.caveats)}

    def table(self) -> list[list[str]]:
        """The statistics as text, under a row of headings."""
        rows = [
            ["Side", "Name", "Runs", "Val loss ± sd", "Time (s) ± sd", f"p (≤ {self.target_loss})"]
        ]
        for role, figures in self.sides.items():
            values = figures.as_json()
            loss = _spread(values["mean_val_loss"], values["std_val_loss"], 4)
            time = _spread(values["mean_time_s"], values["std_time_s"], 3)
            p_target = "" if figures.p_target is None else f"{figures.p_target:.4g}"
            rows.append([role, values["name"], str(values["n"]), loss, time, p_target])
        applies = self.baseline.p_target is not None or self.candidate.p_target is not None
        return rows if applies else [row[:-1] for row in rows]

    def markdown(self) -> str:
        headings, *rows = self.table()
        caveats = "\n".join(f"- {markup.markdown(caveat)}" for caveat in self.caveats)
        parts = markup.markdown(self.summary), markup.markdown_table(headings, rows), caveats
        return "\n\n".join(part.strip() for part in parts if part) + "\n"


def judge(baseline: Side, candidate: Side) -> Verdict:
    """A win needs two proofs: that the candidate's loss is low enough, and that it is faster."""
    outcomes = (*baseline.outcomes, *candidate.outcomes)
    for_record = all(map(_could_be_a_record, outcomes))
    target = TARGET_LOSS if for_record else _sprint_target(baseline, outcomes)
    old, new = (_figures(side, target) for side in (baseline, candidate))

    def conclude(word: Word, summary: str, **tests: Any) -> Verdict:
        caveats = tuple(_caveats(baseline, candidate))
        return Verdict(
            verdict=word,
            summary=summary,
            baseline=old,
            candidate=new,
            caveats=caveats,
            target_loss=target,
            **tests,
        )

    if differences := list(_differences(outcomes)):
        remedy = "Run both under the same conditions, with --force if they are finished."
        return conclude("not_comparable", f"Not comparable: {'; '.join(differences)}. {remedy}")
    if diverged := _diverged(candidate):
        return conclude("no_win", f"No win: the candidate diverged in {', '.join(diverged)}.")
    if diverged := _diverged(baseline):
        summary = f"Not comparable: the baseline diverged in {', '.join(diverged)}. Fix it first."
        return conclude("not_comparable", summary)
    if not (old.loss and old.time_s and new.loss and new.time_s):
        return conclude(
            "too_few_runs",
            "No verdict: each side needs at least 2 finished runs with different seeds, to tell "
            "a gain from chance. Try a series of 5 a side.",
        )

    lower, faster = Claim(new.loss, old.loss), Claim(new.time_s, old.time_s)
    low_enough = Claim(new.loss, target) if target else lower
    bound = str(target or _BASELINES)
    findings = (
        f"The candidate's mean loss is {_finding(low_enough, '{:.4f}', bound)} "
        f"Its mean time is {_finding(faster, '{:.3f} s', _BASELINES)}"
    )
    tests = {"p_faster": faster.p, "p_lower_loss": lower.p}
    if low_enough.p < ALPHA and faster.p < ALPHA:
        return conclude("win", f"A win. {findings}", **tests)
    needed, advice = None, ""
    if low_enough.margin > 0 and faster.margin > 0:
        needed = runs_needed([low_enough, faster])
        count = f"about {needed}" if needed else f"more than {MAX_RUNS}"
        advice = f" If these gains are real, a new series needs {count} runs a side to prove both."
    opening = "No record" if for_record else "No win"
    summary = f"{opening}: that takes p < {ALPHA} for both loss and time. {findings}{advice}"
    return conclude("no_win", summary, runs_needed=needed, **tests)


def _finding(claim: Claim, unit: str, bound: str) -> str:
    amount = unit.format(abs(claim.margin))
    if claim.margin <= 0:
        return f"{amount} above {bound} (p = {claim.p:.4g})."
    doubt = "" if claim.p < ALPHA else ", which may be chance"
    return f"{amount} below {bound}{doubt} (p = {claim.p:.4g})."


def _could_be_a_record(outcome: Outcome) -> bool:
    """Whether 3.28 applies. A log that does not say is taken to follow the speedrun's rules."""
    setup = outcome.setup
    return (
        setup.scale in (None, "full")
        and setup.data in (None, "fineweb")
        and setup.val_tokens in (None, RECORD_VAL_TOKENS + 1)  # with the last target
    )


def _sprint_target(baseline: Side, outcomes: Sequence[Outcome]) -> float | None:
    """A baseline that stops short of it is not in that race, and its own loss is the mark."""
    targets = {o.setup.target_loss if o.setup.scale == "sprint" else None for o in outcomes}
    target, loss = targets.pop() if targets else None, _mean(_losses_by_seed(baseline.outcomes))
    return target if target and loss and loss <= target and not targets else None


def _figures(side: Side, target: float | None) -> Figures:
    losses = _losses_by_seed(side.outcomes)
    times = [outcome.train_time_s for outcome in side.outcomes]
    loss = Sample.of(losses, _LOSS_RESOLUTION) if len(losses) > 1 and not _diverged(side) else None
    time_s = Sample.of(times, _TIME_RESOLUTION_S) if len(times) > 1 else None
    return Figures(side, loss, time_s, Claim(loss, target).p if loss and target else None)


def _losses_by_seed(outcomes: Sequence[Outcome]) -> list[float]:
    """Takes of one seed repeat its luck, so together they are one piece of evidence."""
    takes = defaultdict(list)
    for outcome in outcomes:
        takes[outcome.name if outcome.setup.seed is None else outcome.setup.seed].append(outcome)
    return [sum(take.val_loss for take in same) / len(same) for same in takes.values()]


def _diverged(side: Side) -> list[str]:
    return [outcome.name for outcome in side.outcomes if not abs(outcome.val_loss) < 1e9]


def _differences(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for field, label in (_CONDITIONS | {"planned_hardware": "set of machines"}).items():
        stated = {getattr(outcome.setup, field): outcome.setup for outcome in outcomes}
        stated.pop(None, None)
        if len(stated) > 1:
            shown = (f"{s.data} {v:.8}" if label == "data" else v for v, s in stated.items())
            yield f"the {label} differs ({' and '.join(shown)})"
    # Different code is what a comparison is about. The same code, built otherwise, is not.
    builds = defaultdict(set)
    for outcome in outcomes:
        builds[outcome.setup.code_version].add(outcome.setup.build)
    for same_maths in builds.values():
        if len(stated_builds := sorted(filter(None, same_maths))) > 1:
            yield f"speedrun's build differs ({' and '.join(stated_builds)}), and so may its speed"


def _caveats(baseline: Side, candidate: Side) -> Iterator[str]:
    outcomes = (*baseline.outcomes, *candidate.outcomes)
    setups = [outcome.setup for outcome in outcomes]
    unstated = [
        label
        for field, label in _CONDITIONS.items()
        if any(getattr(setup, field) is None for setup in setups)
    ]
    if unstated:
        yield f"Not every log states its {', '.join(unstated)}. They are taken to be the same."
    if len({setup.val_tokens for setup in setups} - {None}) > 1:
        yield "The runs validate on different numbers of tokens, which shifts their losses."
    for role, side in (("Baseline", baseline), ("Candidate", candidate)):
        yield from (f"{role}: {caveat}" for caveat in side.caveats)
        losses = _losses_by_seed(side.outcomes)
        if len(losses) < len(side.outcomes):
            yield f"{role}: runs that share a seed count as one in the test of the loss."
        if len(losses) > 1 and len(set(losses)) == 1:
            yield f"{role}: every run has the same loss. Does the seed reach the training code?"
        if len(steps := {outcome.steps for outcome in side.outcomes}) > 1:
            yield f"{role}: its runs differ in length, from {min(steps)} to {max(steps)} steps."


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values and all(map(math.isfinite, values)) else None


def _spread(mean: float | None, std: float | None, digits: int) -> str:
    return " ± ".join(f"{value:.{digits}f}" for value in (mean, std) if value is not None)
