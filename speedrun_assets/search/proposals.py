"""Optuna's next points, given the scores so far.

Its Gaussian process needs far fewer trials than its default sampler, and trials are what cost.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import optuna
from optuna import distributions, samplers

from speedrun_assets.search.space import Choices, Point, Range, Space

_RANDOM_TRIALS = 4
_MODELLED_DRAWS, _WARY_DRAWS, _DRAWS = 5, 100, 1000


def propose(space: Space, scored: Sequence[tuple[Point, float]], seed: int) -> Iterator[Point]:
    """The most promising first, and then ever less so, in case those were tried or cannot train.

    The lowest score is best. The same scores and seed give the same points.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = hash((seed, len(scored))) % 2**32
    sampler = samplers.GPSampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(sampler=sampler)
    known = {name: _distribution(values) for name, values in space.items()}
    scores = _tamed([score for _, score in scored])
    for (point, _), score in zip(scored, scores, strict=True):
        params = {name: _to_optuna(values, point[name]) for name, values in space.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=known, value=score))
    for draw in range(_DRAWS):
        if draw == _MODELLED_DRAWS:
            study = optuna.create_study(sampler=samplers.RandomSampler(seed))
        trial = study.ask(known)
        point = {name: _from_optuna(values, trial.params[name]) for name, values in space.items()}
        if draw < _WARY_DRAWS and _lies_by_a_failure(point, space, scored):
            study.tell(trial, max(scores))
        else:
            yield point


def _lies_by_a_failure(point: Point, space: Space, scored: Sequence[tuple[Point, float]]) -> bool:
    """The model is drawn to what it has not seen, even beyond a rate at which runs diverge."""

    def distance(other: Point) -> float:
        return math.hypot(*(values.distance(point[k], other[k]) for k, values in space.items()))

    finished = [distance(other) for other, score in scored if math.isfinite(score)]
    failed = [distance(other) for other, score in scored if not math.isfinite(score)]
    return bool(finished and failed) and min(failed) < min(finished)


def _tamed(scores: Sequence[float]) -> list[float]:
    """A run that blows up would flatten all others. One that failed is as bad as the worst."""
    finite = [score for score in scores if math.isfinite(score)] or [0.0]
    best, worst = min(finite), max(finite)
    unit = median(finite) - best or worst - best or 1.0
    return [math.log1p((min(score, worst + unit) - best) / unit) for score in scores]


def _distribution(values: Range | Choices) -> distributions.BaseDistribution:
    if isinstance(values, Range) and values.whole:
        return distributions.IntDistribution(int(values.low), int(values.high), log=values.log)
    if isinstance(values, Range):
        return distributions.FloatDistribution(values.low, values.high, log=values.log)
    if values.ordered:
        return distributions.IntDistribution(0, len(values.values) - 1)
    return distributions.CategoricalDistribution(range(len(values.values)))


def _to_optuna(values: Range | Choices, value: Any) -> Any:
    return value if isinstance(values, Range) else values.values.index(value)


def _from_optuna(values: Range | Choices, param: Any) -> Any:
    return values.rounded(param) if isinstance(values, Range) else values.values[param]
