"""A sweep's results: loss against each swept field."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from modal_resources.planning.budget import Plan
from modal_resources.runs import Runs
from speedrun_assets.reports import plots
from speedrun_assets.search.space import is_number


@dataclass(frozen=True)
class Variant:
    asset: str
    fields: dict[str, Any]
    val_loss: float
    """The mean of its seeds, or infinite if one has no result."""
    outcome: str

    @classmethod
    def of(cls, series: Sequence[Plan], swept: Sequence[str], runs: Runs) -> "Variant":
        request, ids = series[0].request, [plan.decision.run for plan in series]
        fields = {name: request.work.value(name) for name in swept}
        if missing := next((run for run in ids if not runs.open(run).result), None):
            cause = ending.cause if (ending := runs.ending(missing)) else None
            return cls(request.asset, fields, math.inf, (cause or "no result").replace("_", " "))
        loss = fmean(runs.require_finished(run).result.final.val_loss for run in ids)
        return cls(request.asset, fields, loss, f"{loss:.4f}")


def table(variants: Sequence[Variant]) -> tuple[list[str], list[list[Any]]]:
    """Its headers and its rows, best first."""
    ranked = sorted(variants, key=lambda variant: variant.val_loss)
    rows = [[*variant.fields.values(), variant.outcome, variant.asset] for variant in ranked]
    return [*variants[0].fields, "val_loss", "asset"], rows


def plot(name: str, variants: Sequence[Variant]) -> bytes:
    def spans_a_decade(field: str) -> bool:
        values = [variant.fields[field] for variant in variants]
        return all(map(is_number, values)) and 0 < 10 * min(values) <= max(values)

    losses = [variant.val_loss for variant in variants]
    return plots.field_plot(
        name,
        [(variant.fields, variant.val_loss) for variant in variants],
        log=list(filter(spans_a_decade, variants[0].fields)),
        best=losses.index(min(losses)),
    )
