"""A search under given settings: what it has run, what it may still run, and running that."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from modal_resources.planning.budget import Plan
from modal_resources.planning.decide import Decision
from modal_resources.planning.parents import Parent
from modal_resources.planning.planner import Planner
from modal_resources.planning.request import RunRequest, resolve
from modal_resources.runner import Runner
from modal_resources.runs import Run, Runs
from modal_resources.settings import Settings
from modal_resources.worker import WarmWorker
from speedrun_assets.catalog.searches import MAX_TRIALS, Search
from speedrun_assets.search.goals import goal_of
from speedrun_assets.search.limits import Limits
from speedrun_assets.search.space import Point, holds, size_of
from speedrun_assets.search.trials import Trial
from training_code.data import sources
from training_code.errors import SpeedrunError, UnavailableError
from training_code.recipes.base import Recipe
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script
from training_code.runs.codec import encode
from training_code.runs.jobs import ScriptJob, TrainJob
from training_code.runs.layout import RunId
from training_code.runs.results import Ledger


class Searcher:
    """Every trial takes the settings' seed, and the confirming runs take the next ones."""

    def __init__(self, search: Search, settings: Settings, runner: Runner) -> None:
        if settings.resume:
            raise SpeedrunError("A search continues by itself. Leave out --resume.")
        self.search, self.settings, self._runner = search, replace(settings, runs=1), runner
        self.goal = goal_of(search, settings)
        confirm = settings.runs if settings.runs > 1 else search.confirm
        self.fresh_seeds = range(settings.seed + 1, settings.seed + 1 + confirm)
        self.ended_by = ""
        """The key of the limit that allows no further trial, or `space`."""
        self._known: dict[RunId, Trial] = {}
        self._warm: set[str] = set()
        self._start: Parent | RunRequest | None = None

    @property
    def trials(self) -> list[Trial]:
        """Those that have ended, in order."""
        return [t for t in self._known.values() if t.seed == self.settings.seed and t.ended]

    @property
    def limits(self) -> Limits:
        corner = self.corners[0]
        setup_s = 0.0 if self._warm else self._guess.setup_s
        usd_per_s, runs = self._runner.usd_per_s(corner.hardware), self._known.values()
        return Limits(self.search, runs, usd_per_s, setup_s, self._guess, corner.work)

    def confirming(self, point: Point) -> list[Trial]:
        """The runs of its fresh seeds that have ended."""
        found = (self._known.get(_first_take(self._request(point, s))) for s in self.fresh_seeds)
        return [trial for trial in found if trial and trial.ended]

    @functools.cached_property
    def corners(self) -> list[RunRequest]:
        """Trials at the ends of the space, which stand for all others in prices and in data."""
        space, found = self.goal.space, []
        for end in (0, 1):
            with suppress(SpeedrunError):
                found.append(self._request({name: space[name].ends[end] for name in space}))
        return found or [*filter(None, [self._candidate()])]

    def plan(self, planner: Planner) -> Plan:
        """All that it would still run, as one plan."""
        self._recall(planner)
        first, limits, trials = self.corners[0], self.limits, self.trials_left()
        best = self.goal.best(self.trials)
        if not (self.search.trials or self.search.minutes or limits.usd_per_s):
            refusal = (
                f"{self.search.name} has no limit on this machine, where max_cost_usd is never "
                "reached. Add trials or minutes."
            )
            return Plan(first, Decision("start", _first_take(first)), refusal=refusal)
        typical_s = fmean(limits.seconds(corner.work) for corner in self.corners)
        due = trials or not self.trials  # one that is refused is priced at its least
        seconds = max(trials, 1) * typical_s + self._confirming_s(typical_s) if due else 0.0
        if best and not trials:
            seconds = sum(limits.seconds(request.work) for request in self._to_confirm(best))
        if not seconds and (best or trials == 0 < len(self.trials)):
            return Plan(first, Decision("reuse", _first_take(first)))
        free = first.work.schedule_fields if isinstance(first.work, Recipe) else ()
        reshapes = not set(self.goal.space) <= set(free)
        compile_s = self._guess.compile_s * (max(trials, 1) if reshapes else 1)
        seconds += self._guess.start_s + compile_s
        return Plan(
            first,
            Decision("resume" if self.trials else "start", _first_take(first)),
            seconds,
            cost_usd=seconds * limits.usd_per_s,
            basis=self._guess.basis,
            refusal=None if trials or self.trials else self._too_poor(typical_s),
            compile_s=compile_s,
            runs=max(trials, 1),
        )

    def trials_left(self) -> int:
        """About how many more the limits allow."""
        if not self._next_trial():
            return 0
        limits = self.limits
        typical_s = fmean(limits.seconds(corner.work) for corner in self.corners) or 1.0
        timed = ((s - self._confirming_s(typical_s)) // typical_s for s in limits.left_s.values())
        counted = min(self.search.trials or MAX_TRIALS, size_of(self.goal.space)) - len(self.trials)
        return max(1, int(min([counted, *timed])))

    def run(self, worker: WarmWorker) -> Iterator[Trial]:
        """Yields each new run as it ends: the trials, and then the confirming seeds."""
        plan = self.plan(self._runner.planner())
        if plan.refusal:
            raise SpeedrunError(plan.refusal)
        for corner in self.corners if plan.decision.launches else ():
            with suppress(SpeedrunError):  # the data may still be enough for other points
                worker.provide(corner)
        while request := self._next_trial():
            yield self._train(request, worker)
        best = self.goal.best(self.trials)
        for request in self._to_confirm(best) if best else ():
            limits = self.limits
            if limits.seconds(request.work) <= min(limits.left_s.values(), default=math.inf):
                yield self._train(request, worker)

    def _next_trial(self) -> RunRequest | None:
        if len(self.trials) >= (self.search.trials or MAX_TRIALS):
            self.ended_by = "trials"
            return None
        if not (request := self._candidate()):
            self.ended_by = "space"
            return None
        limits, best = self.limits, self.goal.best(self.trials)
        trial_s = limits.seconds(request.work)
        winner_s = max(trial_s, limits.seconds(self._request(best.point).work) if best else 0.0)
        needed_s = trial_s + self._confirming_s(winner_s)
        for key, left_s in limits.left_s.items():
            # Before any trial, a time is a guess, and only worth refusing on where it costs money.
            if left_s < needed_s and (self.trials or limits.usd_per_s):
                self.ended_by = key
                return None
        return request

    def _candidate(self) -> RunRequest | None:
        """An interrupted trial, or else the goal's first point that is new and can train."""
        ours = [trial for trial in self._known.values() if trial.seed == self.settings.seed]
        if interrupted := next((trial for trial in ours if not trial.ended), None):
            return self._request(interrupted.point)
        passed_over, misfit = [trial.point for trial in ours], None
        for point in self.goal.candidates(ours):
            if point not in passed_over:
                passed_over.append(point)
                try:
                    return self._trainable(self._request(point))
                except UnavailableError:
                    raise
                except SpeedrunError as error:
                    misfit = error
        if not ours:
            raise SpeedrunError(f"No point of {self.search.name}'s space can train. {misfit}")
        return None

    def _to_confirm(self, best: Trial) -> list[RunRequest]:
        """Interleaved. Nothing is trained twice if the winner is the parent."""
        points = (best.point, self.goal.start)
        requests = {
            _first_take(request): request
            for request in (self._request(p, seed) for seed in self.fresh_seeds for p in points)
        }
        return [
            r for run, r in requests.items() if not (run in self._known and self._known[run].ended)
        ]

    def _confirming_s(self, winner_s: float) -> float:
        """For a winner that is yet to be found."""
        seeds, start = len(self.fresh_seeds), self.goal.start
        parent_s = self.limits.seconds(self._request(start).work) if seeds else 0.0
        return seeds * winner_s + (seeds - len(self.confirming(start))) * parent_s

    def _too_poor(self, trial_s: float) -> str:
        limits = self.limits
        short_s = trial_s + self._confirming_s(trial_s) - limits.left_s[self.ended_by]
        if self.ended_by == "minutes":
            least = (self.search.minutes or 0.0) + max(short_s, 0.0) / 60
            return (
                f"One trial of {self.search.name} and its confirming runs need about {least:,.0f} "
                "minutes. Raise its minutes well above that, or lower confirm."
            )
        least_usd = (self.search.max_cost_usd or 0.0) + max(short_s, 0.0) * limits.usd_per_s
        return (
            f"One trial of {self.search.name} and its confirming runs need about "
            f"${least_usd:.2f}. Raise its max_cost_usd well above that, lower confirm, or try "
            "--gpu cheapest."
        )

    def _train(self, request: RunRequest, worker: WarmWorker) -> Trial:
        runner, limit_usd = self._runner, self.search.max_cost_usd
        (plan,) = runner.planner().plan([request], self._warm)
        worker.carry_out(plan, limit_usd and limit_usd - self.limits.spent_usd + plan.spent_usd)
        trial = self._as_trial(runner.runs.open(plan.decision.run), runner.runs)
        assert trial
        self._known[_first_take(request)] = trial
        return trial

    def _request(self, point: Point, seed: int | None = None) -> RunRequest:
        """A fresh seed of the parent's own values is a run of the parent."""
        search, trainable = self.search, self.search.parent
        if seed is None or point != self.goal.start:
            if isinstance(trainable, Experiment):
                trainable = replace(trainable, parent=trainable, published=None)
            trainable = replace(trainable, name=search.name)
        overrides = self.settings.overrides | encode(point)
        (request,) = resolve(trainable, replace(self.settings, overrides=overrides), self._start)
        self._start = request.parent  # every trial starts from the same weights
        return replace(request, seed=request.seed if seed is None else seed, part_of=search.name)

    def _trainable(self, request: RunRequest) -> RunRequest:
        if isinstance(request.work, Script) and request.work.train_shards:  # refuses too little
            sources.pass_tokens(request.source, request.work.need(), self.settings.data_path)
        return request

    def _recall(self, planner: Planner) -> None:
        self._guess, self._known = planner.estimator.alone(self.corners[0]), {}
        if (runs := planner.runs) is None:
            return
        stored = [*runs.all(self.search.name), *runs.all(self.search.parent.name)]
        found = filter(None, (self._as_trial(run, runs) for run in stored))
        for trial in sorted(found, key=lambda trial: trial.started_at):
            if not (trial.run and self.settings.force):
                self._known[replace(trial.id, take=1)] = trial

    def _as_trial(self, run: Run, runs: Runs) -> Trial | None:
        """If it is a run that this search would ask for."""
        job, goal, parent = run.job, self.goal, self.search.parent
        work: Recipe | Script
        if isinstance(job, ScriptJob) and isinstance(parent, Script):
            work = replace(parent, env=job.env, args=job.args)
        elif isinstance(job, TrainJob) and type(job.recipe) is type(self.corners[0].work):
            work = job.recipe
        else:
            return None
        point = {name: work.value(name) for name in goal.space}
        own = run.id.asset == self.search.name
        seeds = [*self.fresh_seeds, *[self.settings.seed] * own]
        if job.seed not in seeds or not (holds(goal.space, point) if own else point == goal.start):
            return None
        try:
            request = self._request(point, None if job.seed == self.settings.seed else job.seed)
        except UnavailableError:
            raise
        except SpeedrunError:
            return None
        if _first_take(request) != replace(run.id, take=1):
            return None
        ending = None if run.result else runs.ending(run.id)
        finished = runs.require_finished(run.id) if run.result else None
        cause = ending.cause if ending else None
        if finished and finished.result.final.val_loss > 2 * finished.result.curve[0].val_loss:
            finished, cause = None, "diverged"  # though its loss stayed finite
        return Trial(
            id=run.id,
            point=point,
            seed=job.seed,
            ledger=runs.ledger(run.id) if job.part_of == self.search.name else Ledger(),
            run=finished,
            cause=cause,
        )


def _first_take(request: RunRequest) -> RunId:
    return RunId(request.asset, request.key.fingerprint)
