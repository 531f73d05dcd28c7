"""The one rule. Finished: reuse. Running: attach. Interrupted: resume. Otherwise: start."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from modal_resources.identity import RunKey
from modal_resources.planning.request import RunRequest
from modal_resources.runs import Run, Runs
from modal_resources.settings import set_flags
from training_code.errors import SpeedrunError, unknown
from training_code.recipes.base import Recipe
from training_code.recipes.script import Script
from training_code.runs.jobs import TrainJob
from training_code.runs.layout import RunId
from training_code.runs.results import Ledger

T = TypeVar("T")

_IDENTIFIED = "how its data or model is identified, which did not prove it the same"


@dataclass(frozen=True)
class Decision:
    action: Literal["reuse", "attach", "resume", "start"]
    run: RunId
    from_step: int = 0
    continues: RunId | None = None
    notes: tuple[str, ...] = ()
    repeats: str | None = None
    """Names a run that only an upgrade or an edit of the code keeps from being reused."""

    @property
    def launches(self) -> bool:
        return self.action in ("resume", "start")


class Decider:
    """Decides from what a store holds, which it reads once. It changes nothing."""

    def __init__(self, runs: Runs, is_live: Callable[[RunId], bool]) -> None:
        self._runs, self._is_live = runs, is_live
        self._ids, self._open = functools.cache(runs.ids), functools.cache(runs.open)
        self._all = functools.cache(runs.all)
        self._by_fingerprint = functools.cache(
            lambda asset: _grouped(self._ids(asset), lambda run: run.fingerprint)
        )
        self._by_seed = functools.cache(
            lambda asset: _grouped(self._all(asset), lambda run: run.job and run.job.seed)
        )
        # Most runs of a sweep have no folder yet, and Modal limits how often it may be asked.
        self._checkpoint_step = functools.cache(
            lambda run: runs.checkpoint_step(run) if self._exists(run) else 0
        )

    def ledger(self, run: RunId) -> Ledger:
        return self._runs.ledger(run) if self._exists(run) else Ledger()

    def decide_series(
        self, series: Sequence[RunRequest], *, force: bool, resume: str | None
    ) -> list[Decision]:
        """A forced series that was interrupted continues, and keeps the takes that it finished."""
        latest = [self._takes(self._first_take(request))[-1] for request in series]
        begun = min((run.id.take for run in latest if run.job and not run.result), default=math.inf)
        decisions = []
        for request, run in zip(series, latest, strict=True):
            again = force and not (run.result and run.id.take >= begun)
            decision = self.decide(replace(run.id, take=1), force=again)
            if resume:
                decision = self._continuing(decision, request, resume)
            elif decision.launches:
                decision = self._with_hints(decision, request)
            decisions.append(decision)
        return decisions

    def decide(self, first: RunId, *, force: bool) -> Decision:
        """For the fingerprint whose first take is `first`."""
        takes = self._takes(first)
        if not self._exists(takes[-1].id):  # if it is just being started, submitting tells
            return Decision("start", first)
        notes = []
        for take in () if force else reversed(takes):
            damage = self._runs.damage(take.result) if take.result else take.problem
            if take.result and not damage:
                return Decision("reuse", take.id)
            if damage:
                notes.append(f"{take.id} cannot be reused: {damage}")

        latest = takes[-1]
        if latest.result is None and self._is_live(latest.id):
            return Decision("attach", latest.id, self._checkpoint_step(latest.id))
        if latest.result is None and latest.problem is None:  # forced or not, it continues
            continues = latest.job.continues if isinstance(latest.job, TrainJob) else None
            return self._from_checkpoint(latest.id, continues, notes)

        following = replace(first, take=latest.id.take + 1)
        if self._is_live(following):
            return Decision("attach", following)
        salvage = latest.id if latest.job and not force else None
        return self._from_checkpoint(following, salvage, notes)

    def _first_take(self, request: RunRequest) -> RunId:
        """Under the fingerprint that 0.1.0 gave it, if that run's hashes prove the data equal."""
        asset, source = request.asset, request.source
        jobs = [run.job for run in self._all(asset) if run.job] if source.problem else []
        if any(job.data.name == source.name for job in jobs):  # one of them may be this run
            raise SpeedrunError(source.problem)
        former = RunId(asset, request.former_key.fingerprint)
        if source.type == "shards" and (job := self._takes(former)[0].job):
            read = tuple(file.sha256 for file in (job.data.val, *job.data.train))
            if read == source.hashes[: len(read)]:
                return former
        return RunId(asset, request.key.fingerprint)

    def _continuing(self, decision: Decision, request: RunRequest, name: str) -> Decision:
        """The decision when the user names an interrupted run, with `--resume`."""
        known = {run.name: run for run in self._ids(request.asset)}
        if not known:
            raise SpeedrunError(f"{request.asset} has no run to resume. Leave out --resume.")
        if name not in known:
            raise unknown(f"run of {request.asset}", name, known)
        earlier, run = self._open(known[name]), decision.run
        if earlier.id == run or not decision.launches:
            return decision
        if obstacle := self._obstacle(earlier, request):
            raise SpeedrunError(f"Cannot resume {earlier.id}: {obstacle}.")
        if self._checkpoint_step(earlier.id) <= decision.from_step:
            return decision
        if self._checkpoint_step(run):  # a job goes by its own checkpoints first
            run = replace(run, take=run.take + 1)
        return self._from_checkpoint(run, earlier.id, decision.notes)

    def _with_hints(self, decision: Decision, request: RunRequest) -> Decision:
        """Before repeating any work, point out what other code or hardware has left."""
        hints = [
            f"{run.id} got further, on other code or hardware. "
            f"To continue it instead, add --resume {run.id.name}"
            for run in self._by_seed(request.asset)[request.seed]
            if run.id.fingerprint != decision.run.fingerprint
            and not self._obstacle(run, request)
            and self._checkpoint_step(run.id) > decision.from_step
        ]
        repeats = None if self._checkpoint_step(decision.run) else self._repeated(request)
        notes = (*decision.notes, *hints, *([repeats] if repeats else []))
        return replace(decision, notes=notes, repeats=repeats)

    def _repeated(self, request: RunRequest) -> str | None:
        """Not once the run has been begun anew, which somebody must already have decided."""
        found, asset, same_seed = {}, request.asset, not request.seed_is_drawn
        for run in self._by_seed(asset)[request.seed] if same_seed else self._all(asset):
            changes = _changes_since(run, request)
            if changes == []:
                return None
            # An interrupted run of other code can be resumed, and the hints say so.
            if changes and (
                run.result or (_IDENTIFIED in changes and self._checkpoint_step(run.id))
            ):
                state = "finished" if run.result else "interrupted"
                found[state] = f"{run.id} is {state}, and differs only in {' and '.join(changes)}."
        return found.get("finished") or found.get("interrupted")

    def _exists(self, run: RunId) -> bool:
        return run in self._by_fingerprint(run.asset)[run.fingerprint]

    def _takes(self, first: RunId) -> list[Run]:
        ids = self._by_fingerprint(first.asset)[first.fingerprint]
        return [self._open(run) for run in ids] or [Run(first)]

    def _from_checkpoint(
        self, run: RunId, continues: RunId | None, notes: Sequence[str]
    ) -> Decision:
        step = self._checkpoint_step(run) or (self._checkpoint_step(continues) if continues else 0)
        if not step:
            return Decision("start", run, notes=tuple(notes))
        return Decision("resume", run, step, continues, tuple(notes))

    def _obstacle(self, earlier: Run, request: RunRequest) -> str | None:
        """Why `request` cannot continue `earlier`, if it cannot."""
        job, recipe, source = earlier.job, request.work, request.source
        if not (isinstance(job, TrainJob) and isinstance(recipe, Recipe)):
            return earlier.problem or "it has no checkpoint. Leave out --resume to start anew"
        if earlier.result:
            return "it is finished. Leave out --resume to train on this hardware from the start"
        then, now, free = RunKey.of(job), request.key, (*recipe.splitting_fields, "compile")
        changed = {k: was for k, (was, _) in recipe.difference(job.recipe).items() if k not in free}
        if then.scale != now.scale:
            return f"it is at another scale. Add --scale {then.scale}"
        if changed.get("code"):
            return f"it ran other code, {changed['code']}. Give it that file as it was then"
        if changed:
            return f"its recipe differs. Add {set_flags(changed)}"
        if then.data not in (now.data, source.former_version):
            return f"it trained on other data. Use {job.data.name} as it was then"
        if then.seed != now.seed:
            return f"it has another seed. Add --seed {then.seed}"
        if self._is_live(earlier.id):
            return f"it is still running. Stop it with `speedrun cancel {earlier.id.name}`"
        if not self._checkpoint_step(earlier.id):
            return "it has no checkpoint. Leave out --resume to start anew"
        return None


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _alike(stored: Recipe, work: Recipe | Script) -> bool:
    """In their numbers, which rules out most of a large home without hashing anything."""
    ours = vars(work)
    return all(ours.get(k) == v for k, v in vars(stored).items() if isinstance(v, int | float))


def _changes_since(run: Run, request: RunRequest) -> list[str] | None:
    """What an upgrade or an edit has changed since `run`. None if more than that differs."""
    job, work = run.job, request.work
    if job is None or (isinstance(job, TrainJob) and not _alike(job.recipe, work)):
        return None
    now, stored = request.key, RunKey.of(job)
    ran = run.result.torch_version.partition("+")[0] if run.result else now.torch
    for key in (now, request.former_key):
        then = replace(
            key,
            # A script's code is the user's experiment, as a recipe's fields are.
            code=stored.code if key.work else key.code,
            torch=stored.torch or ran,
            seed=stored.seed if request.seed_is_drawn else key.seed,
        )
        if then.fingerprint == run.id.fingerprint:
            changes = {
                f"the numerical code ({then.code}, now {now.code})": then.code != now.code,
                f"torch's version ({then.torch}, now {now.torch})": then.torch != now.torch,
                _IDENTIFIED: key != now,
            }
            return [change for change, differs in changes.items() if differs]
    return None
