"""What a selection of assets would do and cost, worked out before anything starts."""

from collections.abc import Collection
from dataclasses import dataclass

from modal_resources.lab import Lab, Plan
from speedrun_assets.catalog import Catalog
from training_code.recipes.base import Recipe


@dataclass(frozen=True)
class Forecast:
    plans: dict[str, list[Plan]]
    """By the name of each selected asset that trains."""
    traces_usd: dict[str, float]
    """By the name of each traces asset that needs a job."""

    @property
    def total_usd(self) -> float:
        """As the cap counts it, with the earlier attempts of runs that will resume."""
        plans = [plan for series in self.plans.values() for plan in series]
        return sum(p.cost_usd + p.spent_usd for p in plans) + sum(self.traces_usd.values())


def forecast(
    catalog: Catalog, lab: Lab, selection: Collection[str], *, offline: bool = False
) -> Forecast:
    series = {name: orders for name in selection if (orders := catalog.orders(name, lab))}
    plans = {name: lab.plan(orders, offline=offline) for name, orders in series.items()}
    traces_usd = {}
    for name, experiment in catalog.traces.items():
        trains = experiment.name in selection
        if name not in selection and not (trains and lab.settings.profiler):
            continue
        plan, *_ = plans.get(experiment.name) or lab.plan(lab.orders(experiment), offline=offline)
        recipe = plan.order.work
        assert isinstance(recipe, Recipe)
        if not recipe.always_profiled and (offline or not lab.runs.traces(plan.decision.run)):
            traces_usd[name] = lab.trace_cost_usd(recipe, plan.order.hardware)
    return Forecast(plans, traces_usd)
