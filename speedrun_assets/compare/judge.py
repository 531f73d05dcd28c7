"""Whether a candidate beats a baseline, by the rules of its track."""

from dataclasses import replace
from functools import partial

from speedrun_assets.compare import track3
from speedrun_assets.compare.rules import (
    Rules,
    caveats,
    differences,
    doubts,
    for_the_record,
    lacking_the_metric,
    target_of,
)
from speedrun_assets.compare.sides import Side
from speedrun_assets.compare.statistics import ALPHA, MAX_RUNS, Claim, runs_needed
from speedrun_assets.compare.verdict import Figures, Verdict

_BASELINES = "the baseline's"
_TOO_FEW_SEEDS = (
    "No verdict: each side needs at least 2 finished runs with different seeds, to tell a gain "
    "from chance. Try a series of 5 a side."
)


def judge(baseline: Side, candidate: Side, rules: Rules | None = None) -> Verdict:
    rules = rules or Rules()
    rules.check()
    lacking = list(lacking_the_metric(baseline, candidate, rules.metric))
    outcomes = (*baseline.outcomes, *candidate.outcomes)
    track, for_record = rules.track_of(outcomes), for_the_record(outcomes)
    target = target_of(baseline, outcomes, track)
    old, new = Figures(baseline, target), Figures(candidate, target)
    if track == 3:
        old = track3.claim(old, rules.baseline_step, for_record)
        new = track3.claim(new, rules.candidate_step, for_record)

    if not (verdict := _obstacle(old, new, timed=track != 3)):
        if track != 3:
            verdict = _by_time(old, new, rules.same_maths, for_record)
        elif for_record:
            verdict = track3.by_the_contests_rule(old, new)
        else:
            verdict = _by_updates(old, new)

    grave = list(doubts(outcomes, rules))
    if grave and verdict.verdict == "win":
        summary = "No verdict, because of the first caveat. Settle that, and compare again."
        verdict = replace(verdict, verdict="not_comparable", summary=summary)
    found = (*grave, *verdict.caveats, *lacking, *caveats(old.side, new.side, timed=track != 3))
    return replace(verdict, caveats=found, rules=replace(rules, track=track))


def _obstacle(old: Figures, new: Figures, *, timed: bool) -> Verdict | None:
    conclude = partial(Verdict, baseline=old, candidate=new)
    if found := "; ".join(differences(old.side, new.side, timed=timed)):
        remedy = "Run both under the same conditions, with --force if they are finished."
        return conclude(verdict="not_comparable", summary=f"Not comparable: {found}. {remedy}")
    if found := ", ".join(new.side.diverged):
        return conclude(verdict="no_win", summary=f"No win: the candidate diverged in {found}.")
    if found := ", ".join(old.side.diverged):
        summary = f"Not comparable: the baseline diverged in {found}. Fix it first."
        return conclude(verdict="not_comparable", summary=summary)
    broken = dict.fromkeys(rule for run in new.side.outcomes for rule in run.setup.broken_rules)
    if broken and not timed:
        return conclude(verdict="no_win", summary=f"No win: {'; '.join(broken)}.")
    return None


def _by_time(old: Figures, new: Figures, same_maths: bool, for_record: bool) -> Verdict:
    """A win needs two proofs: that the candidate's loss is low enough, and that it is faster."""
    conclude, target = partial(Verdict, baseline=old, candidate=new), new.target_loss
    lower = Claim(new.loss, old.loss) if new.loss and old.loss else None
    low_enough = Claim(new.loss, target) if new.loss and target else lower
    if min(len(old.side.outcomes), len(new.side.outcomes)) < 2 or not (low_enough or same_maths):
        return conclude(verdict="too_few_runs", summary=_too_few(old, new))

    claims, notes = [], []
    if same_maths or not low_enough:
        findings = "The test of the loss is waived, because the change is said to keep the maths."
        if old.loss and new.loss and (worse := Claim(old.loss, new.loss)).p < ALPHA:
            notes.append(
                f"The candidate's loss is {worse.margin:.4f} higher. Is the maths the same?"
            )
    else:
        claims.append(low_enough)
        findings = f"The candidate's mean loss is {_finding(low_enough, '{:.4f}', target)}"
    conclude = partial(conclude, p_lower_loss=lower and lower.p, caveats=tuple(notes))
    if not (old.time_s and new.time_s):
        faults = (f"in {r.name} {s}" for f in (old, new) for r in f.side.outcomes for s in r.stalls)
        why = next(faults, "the logs have no clock")
        summary = (
            f"No verdict on time: {why}. Each side needs 2 runs with a sound clock. {findings}"
        )
        return conclude(verdict="not_comparable", summary=summary)

    claims.append(faster := Claim(new.time_s, old.time_s))
    findings += f" Its mean time is {_finding(faster, '{:.3f} s', None)}"
    if all(claim.p < ALPHA for claim in claims):
        return conclude(verdict="win", summary=f"A win. {findings}", p_faster=faster.p)
    needed, advice = None, ""
    if all(claim.margin > 0 for claim in claims):
        needed = runs_needed(claims)
        count = f"about {needed}" if needed else f"more than {MAX_RUNS}"
        advice = f" If these gains are real, a new series needs {count} runs a side to prove it."
    opening = "No record" if for_record else "No win"
    tested = "time" if same_maths else "both loss and time"
    summary = f"{opening}: that takes p < {ALPHA} for {tested}. {findings}{advice}"
    return conclude(verdict="no_win", summary=summary, runs_needed=needed, p_faster=faster.p)


def _by_updates(old: Figures, new: Figures) -> Verdict:
    """Track 3 at another size, whose noise the contest's own rule would underrate."""
    conclude, target = partial(Verdict, baseline=old, candidate=new), new.target_loss
    if not (old.loss and new.loss and old.step and new.step):
        return conclude(verdict="too_few_runs", summary=_too_few(old, new))
    lower, fewer = Claim(new.loss, old.loss), new.step < old.step
    claim, bound = (Claim(new.loss, target), target) if fewer and target else (lower, None)
    findings = (
        f"The candidate takes {new.step:,} updates against {old.step:,}, and its mean loss is "
        f"{_finding(claim, '{:.4f}', bound)}"
    )
    if new.step <= old.step and claim.p < ALPHA:
        return conclude(verdict="win", summary=f"A win. {findings}", p_lower_loss=lower.p)
    summary = f"No win: that takes p < {ALPHA} for the loss, in no more updates. {findings}"
    return conclude(verdict="no_win", summary=summary, p_lower_loss=lower.p)


def _too_few(old: Figures, new: Figures) -> str:
    if stuck := " and ".join(f.side.name for f in (old, new) if f.side.ignores_the_seed):
        return (
            f"No verdict: every run of {stuck} has the same loss, which leaves the luck of a seed "
            "unknown. Seed it from SPEEDRUN_SEED, or add --same-maths if only its speed changed."
        )
    return _TOO_FEW_SEEDS


def _finding(claim: Claim, unit: str, target: float | None) -> str:
    amount, bound = unit.format(abs(claim.margin)), target or _BASELINES
    if claim.margin <= 0:
        return f"{amount} above {bound} (p = {claim.p:.4g})."
    doubt = "" if claim.p < ALPHA else ", which may be chance"
    return f"{amount} below {bound}{doubt} (p = {claim.p:.4g})."
