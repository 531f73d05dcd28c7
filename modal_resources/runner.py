"""What the resource hands to assets: it plans runs, holds them to the cap and sees them done."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

from modal_resources import dispatch
from modal_resources.backend import Backend, Launch, Store
from modal_resources.hardware.choose import Hardware
from modal_resources.hardware.gpus import Prices
from modal_resources.home import USED_MODAL
from modal_resources.planning.budget import Budget, Plan, describe, in_dollars
from modal_resources.planning.decide import Decider
from modal_resources.planning.estimate import setup_s
from modal_resources.planning.month import Month
from modal_resources.planning.parents import Parent
from modal_resources.planning.planner import Planner
from modal_resources.planning.request import NO_SOURCE, RunRequest, environment_for, source_for
from modal_resources.planning.series import share_a_machine
from modal_resources.rehearsal import rehearse
from modal_resources.reporting import Reporter
from modal_resources.runs import FinishedRun, Runs
from modal_resources.settings import Settings
from modal_resources.supervisor.protocol import STOPPED
from modal_resources.targets import open_backend
from training_code.errors import SpeedrunError
from training_code.ideas.source import Source
from training_code.recipes.base import Recipe
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import codec
from training_code.runs.files import publish, short_hash
from training_code.runs.fingerprint import code_of, read_code
from training_code.runs.jobs import NO_DATA, Job, Origin, TraceJob, TrainJob
from training_code.runs.layout import RunId
from training_code.runs.remarks import FEW_PASSES, remarks
from training_code.runs.results import TrainResult


@dataclass(frozen=True)
class _Tally:
    spent_usd: float
    halted_by: RunId | None
    may_retry: bool


class Runner:
    """Lives as long as one Dagster run, and so knows what that run has spent."""

    def __init__(self, settings: Settings, *, offline: bool = False) -> None:
        """`offline` plans without asking the target, and takes its store to be empty."""
        self.settings, self.offline = settings, offline
        self.budget = Budget(settings, lambda: self._month.committed_usd())
        self._halted_by: RunId | None = None
        self._may_retry = False
        self._workers: set[str | None] = set()
        self._rehearsed: set[Source] = set()

    @property
    def tally(self) -> str:
        """Set it on another runner, and that one goes on with this Dagster run."""
        tally = _Tally(self.budget.spent_usd, self._halted_by, self._may_retry)
        return codec.dumps(tally, indent=None)

    @tally.setter
    def tally(self, text: str) -> None:
        tally = codec.loads(_Tally, text, "The Dagster run's tally")
        self.budget.spent_usd, self._halted_by = tally.spent_usd, tally.halted_by
        self._may_retry = tally.may_retry

    @functools.cached_property
    def backend(self) -> Backend:
        return open_backend(self.settings)

    @functools.cached_property
    def prices(self) -> Prices:
        return Prices({} if self.offline else self.backend.prices(), self.settings.prices)

    @property
    def store(self) -> Store:
        return self.backend.store

    @functools.cached_property
    def runs(self) -> Runs:
        return Runs(self.store, self.settings.target)

    def usd_per_s(self, hardware: Hardware) -> float:
        paid = hardware.target == "modal"
        return hardware.ranks * self.prices.usd_per_s(hardware.device) if paid else 0.0

    def trace_cost_usd(self, recipe: Recipe, hardware: Hardware) -> float:
        return setup_s(recipe) * self.usd_per_s(hardware)

    def planner(self) -> Planner:
        runs = None if self.offline else self.runs
        return Planner(self.budget, self.usd_per_s, runs, lambda run: self.backend.is_live(run))

    def plan(self, series: Sequence[RunRequest], *, again: bool = False) -> list[Plan]:
        return self.planner().plan(series, again=again)

    def carry_out(self, plans: Sequence[Plan], reporter: Reporter, **options: Any) -> None:
        """See runs through, in one launch, which takes `options` as its fields."""
        if due := [plan for plan in plans if plan.decision.launches]:
            self._require_unhalted([plan.decision.run for plan in due])
        for line in describe(plans):
            reporter.say(line)
        for note in dict.fromkeys(note for plan in plans for note in plan.notes):
            reporter.say(note, warning=True)
        if self.settings.target == "modal":
            publish(self.settings.home_path / USED_MODAL, "")
        carry_on = options.get("carry_on", False)
        if attached := [plan.decision.run for plan in plans if plan.decision.action == "attach"]:
            self._follow(attached, plans[0].request.hardware, reporter, carry_on=carry_on)
        if due:
            launch = replace(self._series(due, reporter), **options)
            self._launch(launch, [plan.cost_usd for plan in due], reporter)
        opened = (self.runs.open(plan.decision.run) for plan in plans if not plan.request.part_of)
        said = (
            remarks(r.job, r.result) for r in opened if r.job and isinstance(r.result, TrainResult)
        )
        for remark in dict.fromkeys(chain(*said)):
            reporter.say(remark, warning=True)

    def results(self, plans: Sequence[Plan]) -> list[FinishedRun]:
        """Of plans that have been carried out. Raises with the reason if one has none."""
        for plan in plans:
            dispatch.require_result(self.backend, plan.decision.run)
        return [self.runs.require_finished(plan.decision.run) for plan in plans]

    def trace(self, of: FinishedRun, reporter: Reporter) -> None:
        """Run a short profiled job from a finished run, on the hardware that trained it."""
        job, hardware = of.job, of.hardware
        assert isinstance(job, TrainJob)
        first = RunId(f"{of.id.asset}_traces", short_hash(of.id.name))
        decision = Decider(self.runs, self.backend.is_live).decide(first, force=True)
        if not decision.launches:
            return self._follow([decision.run], hardware, reporter)
        self._require_unhalted([decision.run])
        data = job.data
        if self.store.hashes(data.hashes) != data.hashes:  # as after `prune`
            source = source_for(
                job.recipe, replace(self.settings, data=self.settings.data or data.name)
            )
            if source.version != data.version:
                raise SpeedrunError(
                    f"The data of {of.id}, {data.name}, is gone or has changed. "
                    "Add the --data and any --shard-tokens that it was trained with."
                )
            data = self.backend.prepare(source, job.recipe.need(), reporter.progress)
        cost_usd = self.trace_cost_usd(job.recipe, hardware)
        self.budget.require("Profiling", cost_usd)
        reporter.say(f"{decision.run}: profile {of.id} on {hardware}; {in_dollars(cost_usd)}.")
        shared = {field.name: getattr(job, field.name) for field in fields(Job)}
        shared |= {"run": decision.run, "data": data, "owner": self.settings.chosen_owner}
        launch = Launch(
            jobs=(TraceJob(**shared, recipe=job.recipe, of=of.id),),
            hardware=hardware,
            app=job.recipe.app,
            environment=environment_for(job.recipe, self.settings),
        )
        return self._launch(launch, [cost_usd], reporter)

    def _require_unhalted(self, runs: Sequence[RunId]) -> None:
        if self._halted_by and not (self._may_retry and self._halted_by in runs):
            raise SpeedrunError(
                f"Nothing more was launched, because {self._halted_by} ended without a result. "
                "Materialize again, without it if need be."
            )

    def _series(self, plans: Sequence[Plan], reporter: Reporter) -> Launch:
        first = plans[0].request
        if refusal := next((plan.refusal for plan in plans if plan.refusal), None):
            raise SpeedrunError(refusal)
        cost_usd, earlier_usd = sum(p.cost_usd for p in plans), sum(p.spent_usd for p in plans)
        self.budget.require(first.asset, cost_usd, earlier_usd)
        for request in (plan.request for plan in plans if self.usd_per_s(first.hardware)):
            self._rehearse(request, reporter)
        if (passes := first.passes(self.settings.data_path) or 0.0) > FEW_PASSES:
            reporter.say(f"It will pass over {first.source.name} {passes:,.1f} times.")
        prepare, jobs = functools.cache(self.backend.prepare), []
        origins: dict[str | None, Origin | None] = {None: None}
        for request, decision in ((plan.request, plan.decision) for plan in plans):
            source, need = request.source, request.work.need()
            data = NO_DATA if source == NO_SOURCE else prepare(source, need, reporter.progress)
            if (name := getattr(request.work, "init_from", None)) not in origins:
                origins[name] = self._origin(request)
            jobs.append(
                request.job(decision.run, data, self.settings, decision.continues, origins[name])
            )
        shared, own = share_a_machine([plan.request for plan in plans])
        return Launch(
            jobs=tuple(jobs),
            hardware=first.hardware,
            app=first.work.app if isinstance(first.work, Recipe) else "modded-nanogpt",
            environment=shared,
            own_environments=own,
            exact_gpu=first.seed_is_drawn,
        )

    def _origin(self, request: RunRequest) -> Origin:
        if isinstance(request.parent, Parent):
            return request.parent.bring_to(self.backend)
        raise SpeedrunError(
            f"{request.asset} starts from {request.recipe.init_from}, which has not finished. "
            "Materialize that first."
        )

    def _rehearse(self, request: RunRequest, reporter: Reporter) -> None:
        """Once for each file, whatever a sweep or a search does to its options."""
        recipe = request.work
        if isinstance(recipe, GPTRecipe) and recipe.code and recipe.code not in self._rehearsed:
            reporter.say(f"Rehearsing {recipe.code.name} on this machine, before it costs money.")
            rehearse(recipe, request.environment)
            self._rehearsed.add(recipe.code)

    def _launch(self, launch: Launch, estimates_usd: Sequence[float], reporter: Reporter) -> None:
        runs, usd_per_s = [job.run for job in launch.jobs], self.usd_per_s(launch.hardware)
        if usd_per_s and not (launch.worker and launch.worker in self._workers):
            dispatch.await_turn(self.backend, launch.jobs, self.settings.max_cloud_jobs, reporter)
        self._workers.add(launch.worker)
        # A job takes the code as it is now, and its fingerprint was made when the command began.
        families = {job.recipe.kind for job in launch.jobs if isinstance(job, TrainJob)}
        if any(read_code(family) != code_of(family) for family in families):
            raise SpeedrunError(
                f"The training code has changed since {runs[0]} was planned. Materialize it again."
            )
        cap_usd = min(self.budget.left_usd, launch.max_cost_usd or math.inf)
        if usd_per_s:
            cap_usd = min(cap_usd, self._commit(runs, estimates_usd))
        launch = replace(
            launch,
            timeout_s=self.settings.chosen_timeout_s,
            ray_dashboard=self.settings.ray_dashboard,
            usd_per_s=usd_per_s,
            max_cost_usd=cap_usd if usd_per_s else None,
        )
        self._follow(runs, launch.hardware, reporter, launch, carry_on=launch.carry_on)

    @functools.cached_property
    def _month(self) -> Month:
        return Month(self.settings.home_path, None if self.offline else self.backend)

    def _commit(self, runs: Sequence[RunId], estimates_usd: Sequence[float]) -> float:
        """Count a launch towards the month. Returns the most that its runs may come to in all."""
        with self._month.lock:  # or two commands could each spend what is left
            self.budget.require(runs[0].asset, sum(estimates_usd))
            left_usd = self.budget.month_left_usd
            return left_usd + self._month.add(dict(zip(runs, estimates_usd, strict=True)))

    def _follow(
        self,
        runs: list[RunId],
        on: Hardware,
        reporter: Reporter,
        launch: Launch | None = None,
        *,
        carry_on: bool = False,
    ) -> None:
        """Counts a paid job towards the cap. Nothing follows one that fails, or any cancelled."""
        usd_per_s, owner = self.usd_per_s(on), self.settings.chosen_owner
        try:
            dispatch.see_through(
                self.backend, runs, launch, reporter, usd_per_s, owner, carry_on=carry_on
            )
        except SpeedrunError as error:
            ended = error if isinstance(error, dispatch.NoResultError) else None
            if usd_per_s or (ended and ended.ending == STOPPED):
                self._halted_by, self._may_retry = ended.run if ended else runs[-1], error.passing
            raise
        finally:
            if usd_per_s and launch:
                self._month.submitted(runs)
        if self._halted_by in runs:
            self._halted_by = None
        if usd_per_s:
            self.budget.spent_usd += sum(self.runs.ledger(run).spent_usd for run in runs)
