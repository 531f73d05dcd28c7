"""What a search seeks: which trial is best, and what to try next."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from modal_resources.planning.request import source_for
from modal_resources.settings import Settings
from speedrun_assets.catalog.searches import Search
from speedrun_assets.search.space import Choices, Point, Range, Space
from speedrun_assets.search.trials import Trial
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe
from training_code.recipes.targets import target_loss

_USUAL_SLOPE = 0.08
"""The share of its loss that a run loses by being e times as long, until trials have told."""
_MAX_STRETCH = 4.0
"""The slope holds only near where it was measured."""


@dataclass(frozen=True)
class LowestLoss:
    space: Space
    start: Point
    """The parent's own values."""
    seed: int

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        return min((t for t in trials if t.run), key=lambda trial: trial.val_loss, default=None)

    def candidates(self, trials: Sequence[Trial]) -> Iterator[Point]:
        return self._proposals(self.space, [(t.point, t.val_loss) for t in trials])

    def _proposals(self, space: Space, scored: list[tuple[Point, float]]) -> Iterator[Point]:
        from speedrun_assets.search.proposals import propose  # Optuna is slow to import

        own = {name: self.start[name] for name in space if self.start[name] in space[name]}
        for draw, point in enumerate(propose(space, scored, self.seed)):
            yield point | own if not (scored or draw) else point


@dataclass(frozen=True)
class FewestSteps(LowestLoss):
    """Loss falls about linearly with the log of a schedule's length.

    So every trial says how many steps its values would need. Optuna lowers that figure, each trial
    is as long as the best so far, and every third puts the best values to the proof. A proof that
    falls short is followed by another, or a short search might end on near misses alone.
    """

    target_loss: float

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        if reached := [trial for trial in trials if trial.val_loss <= self.target_loss]:
            return min(reached, key=lambda trial: (trial.point["steps"], trial.val_loss))
        return super().best(trials)

    def candidates(self, trials: Sequence[Trial]) -> Iterator[Point]:
        others = {name: values for name, values in self.space.items() if name != "steps"}
        slope = self._slope(trials)
        ranked = sorted((t for t in trials if t.run), key=lambda t: self._need(t, slope))
        proofs = (point for trial in ranked if (point := self._proof(trial, trials, slope)))
        if self._proof_is_due(trials) and (proof := next(proofs, None)):
            yield proof
        guess = self._guess(ranked[0], slope) if ranked else self.start["steps"]
        scored = [(trial.point, self._need(trial, slope)) for trial in trials]
        tried = [_values(trial.point) for trial in trials]
        for point in self._proposals(others, scored) if others else [{}]:
            if _values(point) not in tried:
                yield point | {"steps": _nearest(self.space["steps"], guess)}
        yield from proofs

    def _proof_is_due(self, trials: Sequence[Trial]) -> bool:
        tried = [_values(trial.point) for trial in trials]
        was_a_proof = len(tried) > 1 and tried[-1] in tried[:-1]
        return len(trials) % 3 == 1 or (was_a_proof and trials[-1].val_loss > self.target_loss)

    def _proof(self, of: Trial, trials: Sequence[Trial], slope: float) -> Point | None:
        """Its values, at a length that would be a new best and has not been seen to fall short."""
        reached = [t.point["steps"] for t in trials if t.val_loss <= self.target_loss]
        enough = min(reached, default=math.inf)
        alike = [t for t in trials if _values(t.point) == _values(of.point)]
        short = max((t.point["steps"] for t in alike if t.point["steps"] < enough), default=0)
        guess = self._guess(of, slope)
        if guess > enough and not any(t.val_loss <= self.target_loss for t in alike):
            return None
        lengths = self.space["steps"]
        between = min(max(guess, short + 1), enough - 1)
        if isinstance(lengths, Choices):
            lengths = Choices(tuple(n for n in lengths.values if short < n < enough) or (0,))
        steps = _nearest(lengths, between)
        return of.point | {"steps": steps} if short < steps < enough else None

    def _guess(self, trial: Trial, slope: float) -> int:
        stretch = self._need(trial, slope) - math.log(trial.point["steps"])
        limit = math.log(_MAX_STRETCH)
        return math.ceil(int(trial.point["steps"]) * math.exp(min(max(stretch, -limit), limit)))

    def _need(self, trial: Trial, slope: float) -> float:
        """The log of the steps that its values would need."""
        return math.log(trial.point["steps"]) + (trial.val_loss - self.target_loss) / slope

    def _slope(self, trials: Sequence[Trial]) -> float:
        """By least squares, within each set of trials that differ only in length."""
        alike = defaultdict(list)
        for trial in filter(lambda trial: trial.run, trials):
            alike[_values(trial.point)].append((math.log(trial.point["steps"]), trial.val_loss))
        fall = spread = 0.0
        for points in alike.values():
            middle = fmean(x for x, _ in points)
            fall -= sum((x - middle) * loss for x, loss in points)
            spread += sum((x - middle) ** 2 for x, _ in points)
        # Lengths within a few percent of each other show only noise.
        return fall / spread if spread > 1e-3 and fall > 0 else _USUAL_SLOPE * self.target_loss


def goal_of(search: Search, settings: Settings) -> LowestLoss:
    parent = search.parent.resolve(settings.chosen_scale, settings.overrides)
    space = search.space
    if getattr(parent, "stop_at_target", False):
        raise SpeedrunError(f"{search.name}'s trials are whole schedules. Unset stop_at_target.")
    if search.goal == "steps" and isinstance(parent, Recipe):
        space = {"steps": Range(max(parent.steps // 8, 1), 2 * parent.steps)} | space
    for name in settings.overrides.keys() & search.space.keys():
        raise SpeedrunError(f"{search.name} searches for {name}. Leave out --set {name}.")
    start = {name: parent.value(name) for name in space}
    if search.goal == "loss" or not isinstance(parent, Recipe):
        return LowestLoss(space, start, settings.seed)
    scale = settings.chosen_scale
    target = search.target_loss or target_loss(scale, source_for(parent, settings), parent)
    if not target:
        raise SpeedrunError(
            f"There is no target at {scale} scale on {settings.chosen_data}. "
            f"Add the loss to reach to [searches.{search.name}], as in target_loss = 6.5."
        )
    return FewestSteps(space, start, settings.seed, target)


def _values(point: Point) -> str:
    return repr(sorted((name, value) for name, value in point.items() if name != "steps"))


def _nearest(lengths: Range | Choices, steps: float) -> int:
    if isinstance(lengths, Range):
        return int(min(max(steps, lengths.low), lengths.high))
    return int(min(lengths.values, key=lambda length: abs(length - steps)))
