"""The whole graph: assets, checks, jobs, schedules and resources."""

import dagster as dg

from modal_resources.reporting import Reporter
from modal_resources.resource import resource_for
from modal_resources.settings import Settings
from speedrun_assets import automation
from speedrun_assets.assets.comparison import comparison_asset
from speedrun_assets.assets.data import data_asset, materialize_unselected
from speedrun_assets.assets.evaluation import eval_asset
from speedrun_assets.assets.leaderboard import leaderboard_asset
from speedrun_assets.assets.search import search_asset
from speedrun_assets.assets.session import AssetSession
from speedrun_assets.assets.traces import traces_asset
from speedrun_assets.assets.training import training_asset
from speedrun_assets.catalog import PAIRS, SHARDS, Catalog
from speedrun_assets.selection import Selection


def build_definitions(
    catalog: Catalog, settings: Settings, display: Reporter | None = None
) -> dg.Definitions:
    @dg.resource(required_resource_keys={"speedrun"})
    def session(context: dg.InitResourceContext) -> AssetSession:
        """Refuses the whole run if any asset is set up wrongly, or if all cost too much."""
        selection = Selection(catalog, context.resources.speedrun, _planned_assets(context))
        session = AssetSession(selection, display or Reporter(), context)
        try:
            if selection.runner.settings.target == "modal":
                selection.require_budget()
            materialize_unselected(session)
        except Exception as error:  # raised here, Dagster would bury it in a traceback
            session.refusal = error
        return session

    return dg.Definitions(
        assets=[
            *map(data_asset, (SHARDS, PAIRS)),
            *map(training_asset, catalog.trainables.values()),
            *(traces_asset(name, of) for name, of in catalog.traces.items()),
            *(eval_asset(name, of) for name, of in catalog.evals.items()),
            *(comparison_asset(comparison, catalog) for comparison in catalog.comparisons.values()),
            *map(search_asset, catalog.searches.values()),
            leaderboard_asset(catalog),
        ],
        jobs=automation.jobs(),
        schedules=automation.schedules(catalog, settings),
        sensors=[automation.leaderboard_sensor()],
        resources={"speedrun": resource_for(settings), "session": session},
        # Steps only wait for jobs. In one process they start at once, and share one cost cap.
        executor=dg.in_process_executor,
    )


def _planned_assets(context: dg.InitResourceContext) -> list[str]:
    assert context.instance and context.run
    planned = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
    records = context.instance.get_records_for_run(context.run.run_id, of_type=planned).records
    return sorted(record.asset_key.to_user_string() for record in records if record.asset_key)
