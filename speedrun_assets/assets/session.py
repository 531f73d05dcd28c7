"""What the steps of one Dagster run share: their selection, their jobs and their reporting."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path
from textwrap import indent
from typing import Any, Self

import dagster as dg

from modal_resources.planning.budget import Plan
from modal_resources.reporting import Reporter, describe
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun
from speedrun_assets.assets.declaration import Asset, Namespace
from speedrun_assets.catalog import Catalog, has_loss
from speedrun_assets.reports import markup, sweep
from speedrun_assets.reports.markup import plain
from speedrun_assets.selection import Selection
from speedrun_assets.shown import shown_run
from training_code.errors import SpeedrunError
from training_code.runs.events import Event
from training_code.runs.files import publish
from training_code.runs.layout import RunId

_LOG_INTERVAL_S = 5.0


@dataclass(frozen=True)
class CarriedOut:
    """An asset's share of a job that has ended."""

    plans: list[Plan]
    error: SpeedrunError | None
    """What ended the job early."""
    metadata: dict[str, Any]
    """About the whole job, for the page of each of its assets."""


@dataclass
class AssetSession(Reporter):
    """It reports to Dagster's log and to `display`."""

    selection: Selection
    space: Namespace
    display: Reporter
    awaiting_corpus: list[str]
    """Selected too, but not to be planned until the upstream corpus has a value."""
    context: Any = None
    """Of the step at work."""
    refusal: Exception | None = None
    """Why no asset of this run may start."""
    carried_out: dict[str, CarriedOut] = field(default_factory=dict)
    last_warning: str = ""
    _is_new: bool = True
    _logged_at: float = 0.0

    @classmethod
    def of(
        cls,
        context: dg.InitResourceContext,
        assets: Sequence[Asset],
        catalog: Catalog,
        runner: Runner,
        space: Namespace,
        display: Reporter,
    ) -> Self:
        instance, run = context.instance, context.run
        assert instance and run
        planned = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
        keys = {
            r.asset_key for r in instance.get_records_for_run(run.run_id, None, planned).records
        }
        ours = {a.name: a for a in assets if space.key(a.name) in keys}
        later: list[str] = []
        for name in TopologicalSorter({name: ours[name].deps for name in ours}).static_order():
            asset = ours.get(name)
            if space.corpus and asset and (asset.reads_shards or {*later} & {*asset.deps}):
                later.append(name)
        names = sorted(ours.keys() - later)
        selection = Selection(catalog, runner, names, lambda n: shown_run(instance, space.key(n)))
        return cls(selection, space, display, later)

    @property
    def runner(self) -> Runner:
        return self.selection.runner

    @property
    def is_alone(self) -> bool:
        """The executor gave this step a process of its own."""
        plan = self.context.get_step_execution_context().execution_plan
        return len(plan.step_keys_to_execute) < len(self.selection.names) + len(
            self.awaiting_corpus
        )

    @property
    def is_terminated(self) -> bool:
        """Terminate in the UI and a signal raise the same exception. Only the status tells."""
        dagster_run = self.context.instance.get_run_by_id(self.context.run.run_id)
        return dagster_run is not None and dagster_run.status.value.startswith("CANCEL")

    def select(self, asset: str, inputs: Mapping[str, Any]) -> bool:
        """Takes in a step's inputs. True if the selection is new, or has grown."""
        is_new, self._is_new, waiting = self._is_new, False, self.awaiting_corpus
        if asset not in waiting:
            return is_new
        if "corpus" in inputs:
            self._read_from(inputs["corpus"])
        joining = waiting if "corpus" in inputs else [asset]
        self.awaiting_corpus = [name for name in waiting if name not in joining]
        self.selection = replace(self.selection, names=sorted([*self.selection.names, *joining]))
        return True

    def _read_from(self, corpus: object) -> None:
        if not (corpus and isinstance(corpus, str | os.PathLike)):
            raise SpeedrunError(
                f"The value of the corpus asset is {corpus!r:.80}. Have it return what --data "
                "takes: a path, a glob, an hf:// address or a name."
            )
        if data := self.runner.settings.data:
            self.say(f"The corpus asset takes the place of {data}.", warning=True)
        self.runner.settings = replace(self.runner.settings, data=os.fspath(corpus))

    def still_to_run(self) -> Selection:
        """Without the steps that have ended, whose cost is counted as spent."""
        kinds = dg.DagsterEventType
        ends = {kinds.STEP_SUCCESS, kinds.STEP_FAILURE}
        log = self.context.instance.all_logs(self.context.run.run_id, of_type=ends)
        ended, names = {entry.step_key for entry in log}, self.selection.names
        left = [name for name in names if self.space.key(name).to_python_identifier() not in ended]
        return self.selection if left == names else replace(self.selection, names=left)

    def tags(self, scale: str) -> dict[str, str]:
        return {"scale": scale, "target": self.runner.settings.target}

    def departure(self, run: FinishedRun) -> dict[str, Any]:
        """For the page of what was made from `run`, if its asset shows another."""
        shown = self.selection.shown(run.id.asset)
        if not shown or (shown.run, shown.target) == (run.id, self.runner.settings.target):
            return {}
        warning = (
            f"This is of {run.id}. {run.id.asset} shows another run, {shown.run.name} on the "
            f"{shown.target} target, which these settings do not reach."
        )
        self.say(warning, warning=True)
        return {"warning": dg.MetadataValue.md(markup.narrow(warning))}

    def train(self, name: str) -> tuple[list[Plan], list[FinishedRun]]:
        plans = self.see_through(name)
        return plans, self.runner.results(plans)

    def see_through(self, name: str) -> list[Plan]:
        """The first asset of a sweep sees the job through for all of them."""
        if name not in self.carried_out:
            job = (name,) if self.is_alone else self.selection.job_of(name)
            self._carry_out([each for each in job if each not in self.carried_out])
        done = self.carried_out[name]
        if refusal := next((plan.refusal for plan in done.plans if plan.refusal), None):
            raise SpeedrunError(refusal)
        if done.error and not all(self.runner.runs.open(p.decision.run).result for p in done.plans):
            if done.error.passing:  # a retry plans it again, and so resumes
                del self.carried_out[name]
            raise done.error
        return done.plans

    def _carry_out(self, names: Sequence[str]) -> None:
        plans, error = self.selection.plan_job(names, self.runner.planner()), None
        allowed = [series for series in plans.values() if not any(p.refusal for p in series)]
        try:
            if allowed:
                self.runner.carry_out([*chain(*allowed)], self, carry_on=len(names) > 1)
        except SpeedrunError as ended:
            error = ended
        is_sweep = len(names) > 1 and has_loss(self.selection.catalog.trainables[names[0]])
        metadata = self._sum_up(plans) if is_sweep else {}
        self.carried_out.update({n: CarriedOut(plans[n], error, metadata) for n in names})

    def _sum_up(self, plans: Mapping[str, Sequence[Plan]]) -> dict[str, Any]:
        catalog = self.selection.catalog
        name = catalog.sweep_of[next(iter(plans))]
        swept = catalog.sweeps[name].fields
        variants = [sweep.Variant.of(series, swept, self.runner.runs) for series in plans.values()]
        if all(math.isinf(variant.val_loss) for variant in variants):
            return {}
        table, png = sweep.table(variants), sweep.plot(name, variants)
        path = markup.nearby(self.save_plot(name, png))
        self.display.summary(f"{name}\n{indent(markup.text_table(*table), '  ')}\n  plot: {path}")
        page = f"{markup.markdown_image(png, 'losses')}\n\n{markup.markdown_table(*table)}"
        return {"sweep": dg.MetadataValue.md(page)}

    def save_plot(self, name: str, png: bytes) -> Path:
        path = self.runner.settings.home_path / "plots" / f"{name}.png"
        publish(path, png)
        return path

    def say(self, message: str, *, warning: bool = False) -> None:
        (self.context.log.warning if warning else self.context.log.info)(plain(message))
        self.display.say(message, warning=warning)
        self.last_warning = plain(message) if warning else ""

    def progress(self, label: str, done: int, total: int | None) -> None:
        self.display.progress(label, done, total)
        self._log_now_and_then(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

    def event(self, run: RunId, event: Event) -> None:
        self.display.event(run, event)
        if event.kind == "train":
            self._log_now_and_then(describe(event))
        else:
            log = self.context.log.warning if event.kind == "warning" else self.context.log.info
            log(plain(describe(event)))

    def wants_to_cancel(self, run: RunId, usd_per_hour: float) -> bool:
        return self.is_terminated or self.display.wants_to_cancel(run, usd_per_hour)

    def _log_now_and_then(self, message: str) -> None:
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self.context.log.info(plain(message))


def typed(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Figures as Dagster's metadata. What is empty is left out."""
    metadata: dict[str, Any] = {}
    for name, value in figures.items():
        if name == "asset" or value in (None, "", [], {}):
            continue
        if name.endswith("_url"):
            metadata[name] = dg.MetadataValue.url(value)
        elif name in ("dir", "run_dir", "checkpoint", "report", "log"):
            metadata[name] = dg.MetadataValue.path(value)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            metadata[name] = dg.MetadataValue.text("; ".join(value))
        else:
            metadata[name] = value
    return metadata
