"""What every asset does around its own work: reporting, and readable failures."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from textwrap import indent
from typing import Any

import dagster as dg

from modal_resources.planning.budget import Plan
from modal_resources.reporting import Reporter, describe
from modal_resources.runner import Runner
from modal_resources.runs import FinishedRun
from speedrun_assets.reports import markup, sweep
from speedrun_assets.reports.markup import plain
from speedrun_assets.selection import Selection
from training_code.errors import SpeedrunError, explain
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
    """What the assets of one Dagster run share. It reports to Dagster's log and to `display`."""

    selection: Selection
    display: Reporter
    context: Any
    """Of the step at work."""
    refusal: Exception | None = None
    """Why no asset of this run may start."""
    carried_out: dict[str, CarriedOut] = field(default_factory=dict)
    _logged_at: float = 0.0

    @property
    def runner(self) -> Runner:
        return self.selection.runner

    def train(self, name: str) -> tuple[list[Plan], list[FinishedRun]]:
        """The first asset of a sweep sees the job through for all of them."""
        if name not in self.carried_out:
            self._carry_out(self.selection.job_of(name))
        done = self.carried_out[name]
        if refusal := next((plan.refusal for plan in done.plans if plan.refusal), None):
            raise SpeedrunError(refusal)
        if done.error and not all(self.runner.runs.open(p.decision.run).result for p in done.plans):
            raise done.error
        return done.plans, self.runner.results(done.plans)

    def _carry_out(self, names: Sequence[str]) -> None:
        plans, error = self.selection.plan_job(names, self.runner.planner()), None
        allowed = [series for series in plans.values() if not any(p.refusal for p in series)]
        try:
            if allowed:
                self.runner.carry_out([*chain(*allowed)], self, carry_on=len(names) > 1)
        except SpeedrunError as ended:
            error = ended
        metadata = self._sum_up(plans) if len(names) > 1 else {}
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
        # Terminate in the UI and a signal raise the same exception. Only the status tells.
        dagster_run = self.context.instance.get_run_by_id(self.context.run.run_id)
        terminated = dagster_run is not None and dagster_run.status.value.startswith("CANCEL")
        return terminated or self.display.wants_to_cancel(run, usd_per_hour)

    def _log_now_and_then(self, message: str) -> None:
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self.context.log.info(plain(message))


def speedrun_asset(
    **spec: Any,
) -> Callable[[Callable[[AssetSession], Iterator[Any]]], dg.AssetsDefinition]:
    """`dg.asset`, for a function of the session. A user's mistake fails without a traceback."""

    def define(work: Callable[[AssetSession], Iterator[Any]]) -> dg.AssetsDefinition:
        def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
            session = replace(context.resources.session, context=context)
            try:
                if session.refusal:
                    raise session.refusal
                yield from work(session)
            except (SpeedrunError, OSError) as error:
                if not session.refusal:  # which is the command's failure, and no asset's
                    session.display.failure(spec["name"], explain(error))
                raise dg.Failure(plain(explain(error)), allow_retries=False) from None

        return dg.asset(materialize, required_resource_keys={"session"}, **spec)

    return define


def typed(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Figures as Dagster's metadata. What is empty is left out."""
    metadata: dict[str, Any] = {}
    for name, value in figures.items():
        if name == "asset" or value in (None, "", [], {}):
            continue
        if name.endswith("_url"):
            metadata[name] = dg.MetadataValue.url(value)
        elif name in ("dir", "run_dir", "checkpoint", "report"):
            metadata[name] = dg.MetadataValue.path(value)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            metadata[name] = dg.MetadataValue.text("; ".join(value))
        else:
            metadata[name] = value
    return metadata
