"""What the selected assets ask for and would cost, worked out once before anything starts."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from modal_resources.planning.alternatives import Alternative, alternatives, criterion
from modal_resources.planning.budget import OverCapError, Plan
from modal_resources.planning.planner import Planner
from modal_resources.planning.request import RunRequest, resolve
from modal_resources.planning.series import share_a_machine
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun
from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from speedrun_assets.catalog.toml import MAX_RUNS_A_SIDE, Comparison
from speedrun_assets.search.searcher import Searcher
from speedrun_assets.shown import Shown
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script
from training_code.runs.files import short_hash
from training_code.runs.jobs import TrainJob

SERIES_SEEDS = 2 * MAX_RUNS_A_SIDE
"""A comparison's seeds start at a multiple of this."""


@dataclass(frozen=True)
class Selection:
    catalog: Catalog
    runner: Runner
    names: Sequence[str]
    shown: Callable[[str], Shown | None] = lambda asset: None

    @cached_property
    def requests(self) -> dict[str, list[RunRequest]]:
        """By the name of each asset that trains. A search has those that stand for its trials."""
        return {name: self._requests(name, self.settings_for(name)) for name in chain(*self.jobs)}

    @cached_property
    def plans(self) -> dict[str, list[Plan]]:
        planned = (self.plan_job(names, self._planner).items() for names in self.jobs)
        return dict(chain(*planned))

    @cached_property
    def jobs(self) -> list[tuple[str, ...]]:
        """The assets that train, by job. Those of a sweep share one, if they want one machine."""
        catalog, settings = self.catalog, self.runner.settings
        jobs: dict[tuple[str, object], list[str]] = defaultdict(list)
        settings.check()
        for name in self.names:
            if name in catalog.sweep_of and name not in settings.per_asset:
                chosen = not criterion(settings) and self._requests(name, settings)[0].hardware
                jobs[catalog.sweep_of[name], chosen].append(name)
            elif name in {*catalog.trainables, *catalog.comparisons, *catalog.searches}:
                jobs[name, None].append(name)
        return list(map(tuple, jobs.values()))

    def job_of(self, name: str) -> tuple[str, ...]:
        return next((names for names in self.jobs if name in names), (name,))

    @cached_property
    def alternatives(self) -> dict[tuple[str, ...], list[Alternative]]:
        """For each job whose GPU is ours to choose."""
        wanted = {names: self.runner.settings.for_asset(names[0]) for names in self.jobs}
        return {names: self._alternatives(names, s) for names, s in wanted.items() if criterion(s)}

    def settings_for(self, name: str) -> Settings:
        settings, choices = self.runner.settings.for_asset(name), self.alternatives
        found = choices.get(self.job_of(name)) if choices else None
        return replace(settings, gpu=found[0].gpu) if found else settings

    def searcher(self, name: str, settings: Settings | None = None) -> Searcher:
        settings = settings or self.settings_for(name)
        return Searcher(self.catalog.searches[name], settings, self.runner)

    def plan_job(
        self, names: Sequence[str], planner: Planner, settings: Settings | None = None
    ) -> dict[str, list[Plan]]:
        if names[0] in self.catalog.searches:
            return {names[0]: [self.searcher(names[0], settings).plan(planner)]}
        requests = {n: self._requests(n, settings) if settings else self.requests[n] for n in names}
        warm: set[str] = set()
        return {name: planner.plan(series, warm) for name, series in requests.items()}

    @cached_property
    def traces_usd(self) -> dict[str, float]:
        """By the name of each traces asset that needs a job."""
        runner, costs = self.runner, {}
        for name, of in self.catalog.traces.items():
            if name not in self.names and not (of.name in self.names and runner.settings.profiler):
                continue
            if of.name in self.names or runner.offline:
                plan, *_ = self.plans.get(of.name) or runner.plan(resolve(of, runner.settings))
                recipe, hardware = plan.request.work, plan.request.hardware
                assert isinstance(recipe, Recipe)
                stored = [] if runner.offline else runner.runs.traces(plan.decision.run)
                traced = recipe.always_profiled or bool(stored)
            else:
                run = self.finished(of.name)
                assert isinstance(run.job, TrainJob)
                recipe, hardware = run.job.recipe, run.hardware
                traced = not runner.settings.force and bool(runner.runs.traces(run.id))
            if not traced:
                costs[name] = runner.trace_cost_usd(recipe, hardware)
        return costs

    @property
    def refusals(self) -> dict[str, str]:
        """By the name of each asset that will not be launched. The others go ahead."""
        return {name: p.refusal for name, plans in self.plans.items() for p in plans if p.refusal}

    @property
    def going_ahead(self) -> list[Plan]:
        return [p for name, plans in self.plans.items() if name not in self.refusals for p in plans]

    @property
    def cost_usd(self) -> float:
        return sum(plan.cost_usd for plan in self.going_ahead) + sum(self.traces_usd.values())

    def require_budget(self) -> None:
        """Jobs that already run count, but merely watching them is never refused."""
        if self.traces_usd or any(plan.decision.launches for plan in self.going_ahead):
            earlier_usd = sum(plan.spent_usd for plan in self.going_ahead)
            try:
                self.runner.budget.require("The selected assets", self.cost_usd, earlier_usd)
            except OverCapError as error:
                raise OverCapError(f"{error}{self._choice_that_fits()}") from None

    def finished(self, name: str) -> FinishedRun:
        """The run that the asset shows, or else that the settings describe, or else its latest."""
        settings, described = self.runner.settings, []
        runs = [
            r for r in self.runner.runs.finished(name) if settings.scale in ("auto", r.job.scale)
        ]
        if not runs:
            at_scale = "" if settings.scale == "auto" else f" at {settings.scale} scale"
            raise SpeedrunError(
                f"{name} has no finished run{at_scale} on the {settings.target} target. "
                f"Materialize it first: speedrun run {name}"
            )
        if (shown := self.shown(name)) and (name in self.names or shown.suits(settings)):
            for run in (run for run in runs if run.id == shown.run):
                return run
        with suppress(SpeedrunError):  # settings that could train nothing describe no run
            first, *_ = self.requests.get(name) or resolve(self.catalog.trainables[name], settings)
            described = [run for run in runs if run.id.fingerprint == first.key.fingerprint]
        return self.runner.runs.latest_intact(described or runs)

    @cached_property
    def _planner(self) -> Planner:
        return self.runner.planner()

    def _requests(self, name: str, settings: Settings) -> list[RunRequest]:
        if name in self.catalog.searches:
            return self.searcher(name, settings).corners
        if comparison := self.catalog.comparisons.get(name):
            return self._interleaved(comparison, settings)
        trainable, upstream = self.catalog.trainables[name], None
        if isinstance(trainable, Experiment) and (before := trainable.starts_from) in self.names:
            upstream = self._requests(str(before), self.settings_for(str(before)))[0]
        return resolve(trainable, settings, upstream)

    def _alternatives(self, names: Sequence[str], settings: Settings) -> list[Alternative]:
        def plan(gpu: str) -> list[Plan]:
            plans = [
                *chain(*self.plan_job(names, self._planner, replace(settings, gpu=gpu)).values())
            ]
            for script in (p.request.work for p in plans if isinstance(p.request.work, Script)):
                raise SpeedrunError(
                    f"{script.name} is a script, whose time on other GPUs is not known. "
                    "Name a GPU, or leave out --gpu."
                )
            return plans

        return alternatives(settings, plan)

    def _choice_that_fits(self) -> str:
        """To end a refusal with, if the cheapest machines are within the cap."""
        runner = copy.copy(self.runner)
        runner.settings = replace(runner.settings, gpu="cheapest")
        cheapest = replace(self, runner=runner)
        with suppress(SpeedrunError):
            earlier_usd = sum(plan.spent_usd for plan in cheapest.going_ahead)
            runner.budget.require("", cheapest.cost_usd, earlier_usd)
            gpus = {found[0].gpu for found in cheapest.alternatives.values()}
            if gpus and not cheapest.refusals:
                gpu = gpus.pop() if len(gpus) == 1 else "cheapest"
                return f" With --gpu {gpu} it fits, at about ${cheapest.cost_usd:.2f}."
        return ""

    def _interleaved(self, comparison: Comparison, settings: Settings) -> list[RunRequest]:
        """A, B, A, B, with seeds of the series' own.

        The seeds follow from both sides and from the count. So a changed side or a longer series
        is a whole new series, and never borrows runs from another day's machine.
        """
        if settings.resume:
            raise SpeedrunError("A comparison continues by itself. Leave out --resume.")
        sides = [self.catalog.trainables[n] for n in (comparison.baseline, comparison.candidate)]
        scripts = [side for side in sides if isinstance(side, Script)]
        if settings.target == "modal" and not settings.gpu and len(scripts) == 1:
            # A recipe fits itself to any machine, so the script chooses.
            settings = replace(settings, gpu=scripts[0].default_gpu(settings.chosen_scale))
        pair = [resolve(side, settings)[0] for side in sides]
        share_a_machine(pair)
        count = settings.runs if settings.runs > 1 else comparison.runs
        drawn = short_hash([*(request.key.fingerprint for request in pair), count])
        first = SERIES_SEEDS * (1 + int(drawn, 16) % 10**6)
        pair = [replace(side, seed_is_drawn=True, part_of=comparison.name) for side in pair]
        return [replace(pair[i % 2], seed=first + i) for i in range(2 * count)]
