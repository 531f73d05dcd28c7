"""From requests to plans: what each run needs, how long that takes and what it costs."""

from collections.abc import Callable, Sequence

from modal_resources.hardware.choose import Hardware
from modal_resources.planning.budget import Budget, Plan
from modal_resources.planning.decide import Decider, Decision
from modal_resources.planning.estimate import Estimator
from modal_resources.planning.parents import Parent
from modal_resources.planning.request import RunRequest
from modal_resources.runs import Runs
from training_code.runs.layout import RunId
from training_code.runs.results import Ledger


class Planner:
    """Reads the store once, however much it plans. Without one, it takes nothing to have run."""

    def __init__(
        self,
        budget: Budget,
        usd_per_s: Callable[[Hardware], float],
        runs: Runs | None,
        is_live: Callable[[RunId], bool],
    ) -> None:
        self._budget, self._usd_per_s, self.runs = budget, usd_per_s, runs
        self._decider = Decider(runs, is_live) if runs else None
        self.estimator = Estimator(runs)

    def plan(
        self, series: Sequence[RunRequest], warm: set[str] | None = None, *, again: bool = False
    ) -> list[Plan]:
        """`warm` holds the shapes that its launch compiles before it. This adds its own.

        `again` plans new takes, as `force` does.
        """
        settings, decider, plans = self._budget.settings, self._decider, []
        series = [self._bound(request) for request in series]
        if decider:
            decisions = decider.decide_series(
                series, force=settings.force or again, resume=settings.resume
            )
        else:
            decisions = [Decision("start", RunId(r.asset, r.key.fingerprint)) for r in series]
        warm = set() if warm is None else warm
        for request, decision in zip(series, decisions, strict=True):
            if decision.action == "reuse":
                plans.append(Plan(request, decision))
                continue
            duration = self.estimator.in_launch(request, warm)
            ledger = decider.ledger(decision.run) if decider else Ledger()
            usd_per_s = self._usd_per_s(request.hardware)
            plans.append(self._budget.price(request, decision, duration, ledger, usd_per_s))
        return plans

    def _bound(self, request: RunRequest) -> RunRequest:
        """To the weights that it waits for, if they are there by now."""
        if not (isinstance(request.parent, RunRequest) and self._decider and self.runs):
            return request
        upstream = self._bound(request.parent)
        (decision,) = self._decider.decide_series([upstream], force=False, resume=None)
        if decision.action != "reuse":
            return request
        run = self.runs.require_finished(decision.run)
        return request.starting_from(Parent(run, self.runs.store))
