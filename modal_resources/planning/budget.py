"""What a run will cost, and whether it may be launched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from modal_resources.hardware import detect
from modal_resources.planning.decide import Decision
from modal_resources.planning.estimate import Duration
from modal_resources.planning.request import RunRequest
from modal_resources.settings import Settings
from modal_resources.supervisor.protocol import RESERVE_S
from training_code.errors import SpeedrunError
from training_code.recipes.script import Script
from training_code.runs.results import Ledger

_PROCESS_GIB = 0.2
"""A rank that has only imported torch."""


@dataclass(frozen=True)
class Plan:
    request: RunRequest
    decision: Decision
    seconds: float | None = 0.0
    """Still to run. None if there is nothing to go by."""
    cost_usd: float = 0.0
    """Still to pay."""
    spent_usd: float = 0.0
    """By its earlier attempts, which count towards the cap too."""
    basis: str = "nothing to run"
    refusal: str | None = None
    """Why launching it would be a waste."""
    compile_s: float = 0.0
    """Of `seconds`."""
    runs: int = 1
    """That it stands for, if it is a search's."""

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.request.notes, *self.decision.notes)


def describe(series: Sequence[Plan]) -> list[str]:
    """A line for each action, which sums up the runs that share it."""
    actions = dict.fromkeys(plan.decision.action for plan in series)
    return [_in_words([p for p in series if p.decision.action == action]) for action in actions]


def total_s(plans: Sequence[Plan]) -> float | None:
    known = [plan.seconds for plan in plans if plan.seconds is not None]
    return sum(known) if len(known) == len(plans) else None


def _in_words(plans: Sequence[Plan]) -> str:
    first, decision = plans[0], plans[0].decision
    what = str(decision.run)
    if len(plans) > 1:
        assets = list(dict.fromkeys(plan.request.asset for plan in plans))
        named = " and ".join(assets) if len(assets) < 3 else f"{assets[0]} to {assets[-1]}"
        what = f"{named}, {len(plans)} runs"
    if not decision.launches:
        return f"{what}: {decision.action}."
    cost, alone = in_dollars(sum(plan.cost_usd for plan in plans)), len(plans) == 1
    verb = f"resume from step {step}" if (step := decision.from_step * alone) else decision.action
    if (seconds := total_s(plans)) is not None:
        cost = f"about {seconds / 60:.1f} min, {cost}, going by {first.basis}"
    return f"{what}: {verb} on {first.request.hardware}; {cost}."


class OverCapError(SpeedrunError):
    cause = "over_budget"


@dataclass
class Budget:
    """Of one Dagster run."""

    settings: Settings
    month_usd: Callable[[], float]
    """What this home has committed in this calendar month."""
    spent_usd: float = 0.0

    @property
    def left_usd(self) -> float:
        return self.settings.max_cost_usd - self.spent_usd

    @property
    def month_left_usd(self) -> float:
        budget = self.settings.monthly_budget_usd
        return math.inf if budget is None else max(budget - self.month_usd(), 0.0)

    def price(
        self,
        request: RunRequest,
        decision: Decision,
        duration: Duration,
        ledger: Ledger,
        usd_per_s: float,
    ) -> Plan:
        work, seconds, refusal = request.work, duration.run_s, None
        if not isinstance(work, Script):
            done = work.tokens_after(decision.from_step) / work.tokens_after(work.steps)
            seconds = seconds and duration.setup_s + seconds * (1 - done)
        elif decision.launches:
            # It starts over, so it needs longer than an attempt that fell short.
            last_s = ledger.attempts[-1].seconds if ledger.attempts else 0.0
            seconds = seconds and max(duration.setup_s + seconds, last_s)
            refusal = self._too_little_time(work, last_s, ledger.spent_usd, usd_per_s)
        if decision.launches:
            refusal = refusal or _too_little_memory(request)
        if usd_per_s and decision.repeats and not self.settings.force:
            refusal = (
                f"{decision.repeats} It was not launched. To pay for a new run, materialize it by "
                "itself with --force (force: true)."
            )
        cost_usd = (seconds or 0.0) * usd_per_s
        spent_usd, basis, compile_s = ledger.spent_usd, duration.basis, duration.compile_s
        return Plan(request, decision, seconds, cost_usd, spent_usd, basis, refusal, compile_s)

    def require(self, what: str, cost_usd: float, earlier_usd: float = 0.0) -> None:
        """`earlier_usd` is what earlier attempts at the same work have spent."""
        cap, spent_usd = self.settings.max_cost_usd, self.spent_usd + earlier_usd
        if cost_usd and spent_usd + cost_usd > cap:
            spent = f" on top of the ${spent_usd:.2f} already spent" if spent_usd else ""
            raise OverCapError(
                f"{what} would cost about ${cost_usd:.2f}{spent}, over the cap of ${cap:.2f}, so "
                "nothing was launched. Select less, or raise max_cost_usd (--max-cost)."
            )
        if cost_usd and cost_usd > (left_usd := self.month_left_usd):
            raise OverCapError(
                f"{what} would cost about ${cost_usd:.2f}, and ${left_usd:.2f} is left of this "
                f"month's budget of ${self.settings.monthly_budget_usd:.2f}, so nothing was "
                "launched. Select less, or raise monthly_budget_usd (--monthly-budget)."
            )

    def _too_little_time(
        self, script: Script, last_s: float, earlier_usd: float, usd_per_s: float
    ) -> str | None:
        declared_s = 60 * (script.minutes or 0) * bool(usd_per_s)  # its time on Modal
        needed_s = max(last_s, declared_s)
        needs = f"{script.name} " + (
            f"starts over, and its last attempt ran {needed_s:,.0f} s without finishing"
            if last_s > declared_s
            else f"takes {needed_s:,.0f} s, by its `minutes`"
        )
        if (self.settings.chosen_timeout_s or math.inf) <= needed_s:
            return f"{needs}, so it was not launched. Raise --timeout above that."
        least_usd = self.spent_usd + earlier_usd + (needed_s + RESERVE_S) * usd_per_s
        if last_s and usd_per_s and self.settings.max_cost_usd <= least_usd:
            return (
                f"{needs}. The cap would stop it no later, so it was not launched. Raise "
                f"--max-cost well above ${least_usd:.2f}, which counts its earlier attempts."
            )
        return None


def _too_little_memory(request: RunRequest) -> str | None:
    """On this machine's CPUs. A recipe has been fitted to a GPU's memory already."""
    work, hardware = request.work, request.hardware
    if hardware.on_gpu:
        return None
    each_gib = 0.0 if isinstance(work, Script) else work.least_memory_gib(hardware.ranks)
    needed_gib, held_gib = hardware.ranks * (_PROCESS_GIB + each_gib), detect.memory_gib()
    if needed_gib <= held_gib:
        return None
    return (
        f"{request.asset} needs over {needed_gib:,.0f} GiB of memory on {hardware}, and this "
        f"machine has {held_gib:.0f}. Choose a smaller model or --scale, or fewer ranks."
    )


def in_dollars(cost_usd: float) -> str:
    return f"about ${cost_usd:.2f}" if cost_usd else "free"
