"""A comparison from `speedrun.toml`: an interleaved series, and its verdict."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from speedrun_assets import checks
from speedrun_assets.assets.check_results import check_spec, passes, run_checks
from speedrun_assets.assets.session import AssetSession, speedrun_asset, typed
from speedrun_assets.assets.training import code_version
from speedrun_assets.catalog import SHARDS, Catalog
from speedrun_assets.catalog.toml import GROUP, Comparison
from speedrun_assets.compare.sides import side_of_runs
from speedrun_assets.compare.submission import write_submission
from speedrun_assets.compare.verdict import judge
from speedrun_assets.reports import markup
from training_code.runs.files import short_hash


def comparison_asset(comparison: Comparison, catalog: Catalog) -> dg.AssetsDefinition:
    name = comparison.name
    sides = [catalog.trainables[side] for side in (comparison.baseline, comparison.candidate)]

    # It trains seeds of its own, so of its sides it needs the recipes and not their results.
    @speedrun_asset(
        name=name,
        deps=sorted({SHARDS, comparison.baseline, comparison.candidate}),
        description=markup.markdown(comparison.description),
        group_name=GROUP,
        kinds={"pytorch", "scipy"},
        code_version=short_hash([*map(code_version, sides), comparison.runs]),
        check_specs=[check_spec(check, name) for check in checks.FOR_EVERY_RUN],
    )
    def materialize(session: AssetSession) -> Iterator[Any]:
        runner = session.runner
        plans, series = session.train(name)
        found = run_checks(checks.FOR_EVERY_RUN, series, None, runner.runs)
        verdict = judge(
            side_of_runs(comparison.baseline, series[0::2], runner.store),
            side_of_runs(comparison.candidate, series[1::2], runner.store),
        )
        version = short_hash([str(run.id) for run in series])
        folder = runner.settings.home_path / "submissions" / f"{name}-{version}"
        if not folder.exists():
            write_submission(verdict, folder)

        figures = {
            "asset": name,
            **verdict.as_json(),
            "reused": all(plan.decision.action == "reuse" for plan in plans),
            "target": runner.settings.target,
            "dir": str(folder),
        }
        text = f"{verdict.summary}\nlogs and statistics: {markup.nearby(folder)}"
        session.display.result(figures | {"checks": passes(found)}, text)
        yield dg.MaterializeResult(
            metadata=typed(figures) | {"table": dg.MetadataValue.md(verdict.markdown())},
            data_version=dg.DataVersion(version),
            check_results=found,
        )

    return materialize
