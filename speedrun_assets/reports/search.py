"""What a search found. The best of many trials is lucky, so the confirming seeds speak for it."""

import json
import math
from collections.abc import Iterator, Sequence
from statistics import fmean, variance
from typing import Any

from speedrun_assets.compare.statistics import ALPHA, Claim, Sample
from speedrun_assets.reports import markup, plots
from speedrun_assets.reports.captions import assignments
from speedrun_assets.search.goals import FewestSteps
from speedrun_assets.search.searcher import Searcher
from speedrun_assets.search.space import Range
from speedrun_assets.search.trials import Trial
from training_code.errors import SpeedrunError
from training_code.recipes.script import Script
from training_code.runs.codec import encode

_RESOLUTION = 1e-4


class SearchReport:
    def __init__(self, searcher: Searcher) -> None:
        self.search, self._searcher, self._goal = searcher.search, searcher, searcher.goal
        self.trials = searcher.trials
        if not (best := self._goal.best(self.trials)):
            outcomes = " or ".join(dict.fromkeys(trial.outcome for trial in self.trials))
            raise SpeedrunError(
                f"None of {self.search.name}'s {len(self.trials)} trials finished: {outcomes}. "
                "Lower the ranges in its space, or raise its limits."
            )
        self.best = best
        self.winner, self.parent = map(searcher.confirming, (best.point, self._goal.start))

    @property
    def figures(self) -> dict[str, Any]:
        goal = self._goal
        return {
            "asset": self.search.name,
            "status": "finished",
            "trials": len(self.trials),
            "best": encode(self.best.point),
            "best_val_loss": _mean(self.winner or [self.best]),
            "parent_val_loss": _mean(self.parent),
            "confirming_seeds": len(self.winner),
            "seed_std": self._seed_std(),
            "p_lower_loss": self._p_lower_loss(),
            "best_trial_val_loss": self.best.val_loss,
            "target_loss": goal.target_loss if isinstance(goal, FewestSteps) else None,
            "at_edge": list(self._edges()),
            "failed_trials": sum(not trial.run for trial in self.trials),
            "ended_by": self._searcher.ended_by,
            "estimated_cost_usd": self._searcher.limits.spent_usd,
            "recipe_toml": self.recipe(),
        }

    def findings(self) -> Iterator[str]:
        ended_by, failed = self._searcher.ended_by, sum(not trial.run for trial in self.trials)
        yield (
            f"{len(self.trials)} trials"
            + (f", of which {failed} diverged or ran out of memory. " if failed else ". ")
            + ("Nothing is left to try." if ended_by == "space" else f"Raise {ended_by} for more.")
        )
        yield f"best: {assignments(self.best.point)}"
        yield from self._confirmation()
        for name, side in self._edges().items():
            yield f"{name} lies at the {side} edge of its range. A better value may lie beyond."

    def recipe(self) -> str:
        """As `speedrun.toml` takes it."""
        settings, parent = self._searcher.settings, self.search.parent
        changed = parent.resolve(settings.chosen_scale, settings.overrides)
        fields = {name: changed.value(name) for name in settings.overrides} | self.best.point
        values = (
            json.dumps(
                "none" if v is None else v, ensure_ascii=False, default=lambda code: code.name
            )
            for v in fields.values()
        )
        lines = list(map(" = ".join, zip(fields, values, strict=True)))
        if isinstance(parent, Script):
            return "\n".join([f"# in [scripts.{parent.name}]", *lines])
        changes = ", ".join(lines)
        return f'[recipes.{self.search.name}_best]\nparent = "{parent.name}"\nset = {{ {changes} }}'

    def table(self) -> str:
        rows = [(n, *t.point.values(), t.outcome, t.id.name) for n, t in enumerate(self.trials, 1)]
        return markup.markdown_table(("trial", *self._goal.space, "val loss", "run"), rows)

    def plot(self) -> bytes:
        trials, space = self.trials, self._goal.space
        leaders = (self._goal.best(trials[: count + 1]) for count in range(len(trials)))
        return plots.field_plot(
            f"{self.search.name}: {len(trials)} trials from {self.search.parent.name}",
            [(trial.point, trial.val_loss) for trial in trials],
            log=[
                name for name, values in space.items() if isinstance(values, Range) and values.log
            ],
            best=trials.index(self.best),
            best_so_far=[leader.val_loss if leader else math.nan for leader in leaders],
        )

    def _confirmation(self) -> Iterator[str]:
        goal, wanted = self._goal, len(self._searcher.fresh_seeds)
        winner, parent = _mean(self.winner), _mean(self.parent)
        if not self.winner:
            yield f"val_loss {self.best.val_loss:.4f}, unconfirmed: luck flatters the best trial"
        for name, runs, mean in (("winner", self.winner, winner), ("parent", self.parent, parent)):
            if runs:
                failed = f"{sum(not run.run for run in runs)} failed"
                outcome = failed if mean is None else f"val_loss {mean:.4f}"
                yield f"{name}: {outcome} on {len(runs)} fresh seed{'s' * (len(runs) > 1)}"
        if min(len(self.winner), len(self.parent)) < wanted:
            yield "Its limits did not cover every confirming seed. Raise them to finish those."
        if std := self._seed_std():
            yield f"noise between seeds: {std:.4f} (standard deviation)"
        if isinstance(goal, FewestSteps):
            loss = _mean(self.winner or [self.best]) or math.inf
            verb = "reaches" if loss <= goal.target_loss else "does not reach"
            steps, before = self.best.point["steps"], goal.start["steps"]
            yield f"It {verb} {goal.target_loss:g} in {steps:,} steps. The parent has {before:,}."
            if self.best.val_loss > goal.target_loss:
                yield "No trial reached it. Allow longer ones in space.steps, or raise target_loss."
        elif self.best.point == goal.start:
            yield "No trial beat the parent's own values."
        elif (p := self._p_lower_loss()) is not None and winner and parent:
            verdict = "a gain beyond the noise" if p < ALPHA else "no proven gain"
            yield f"The winner ends {winner - parent:+.4f} from the parent: {verdict}, p = {p:.2g}."

    def _samples(self) -> list[list[float]]:
        sides = ([run.val_loss for run in runs] for runs in (self.winner, self.parent))
        return [losses for losses in sides if len(losses) > 1 and math.inf not in losses]

    def _seed_std(self) -> float | None:
        samples = self._samples()
        return math.sqrt(fmean(map(variance, samples))) if samples else None

    def _p_lower_loss(self) -> float | None:
        samples = [Sample.of(losses, _RESOLUTION) for losses in self._samples()]
        return Claim(*samples).p if len(samples) == 2 else None

    def _edges(self) -> dict[str, str]:
        sides = {name: v.edge(self.best.point[name]) for name, v in self._goal.space.items()}
        return {name: side for name, side in sides.items() if side}


def _mean(runs: Sequence[Trial]) -> float | None:
    """None if any failed: the mean of the others would flatter it."""
    return fmean(run.val_loss for run in runs) if runs and all(run.run for run in runs) else None
