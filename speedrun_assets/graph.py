"""The whole graph: assets, checks, jobs, schedules and resources."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from modal_resources.reporting import Reporter
from modal_resources.resource import resource_for
from modal_resources.settings import TYPES, Settings
from speedrun_assets import automation, environment
from speedrun_assets.assets import step
from speedrun_assets.assets.comparison import comparison_asset
from speedrun_assets.assets.data import data_asset
from speedrun_assets.assets.declaration import OUTPUTS, SESSION, SETTINGS, Asset, Namespace
from speedrun_assets.assets.evaluation import eval_asset
from speedrun_assets.assets.leaderboard import leaderboard_asset
from speedrun_assets.assets.search import search_asset
from speedrun_assets.assets.session import AssetSession
from speedrun_assets.assets.traces import traces_asset
from speedrun_assets.assets.training import training_asset
from speedrun_assets.catalog import MISTAKE, PAIRS, SHARDS, Catalog
from speedrun_assets.catalog.toml import FILE
from speedrun_assets.outputs import Run
from speedrun_assets.reports import markup
from speedrun_assets.shown import figures_of, latest, shown_run
from training_code.errors import SpeedrunError, explain, unknown


def definitions(
    *,
    config: str | os.PathLike[str] | None = None,
    key_prefix: str | Sequence[str] | None = None,
    corpus: dg.AssetKey | str | Sequence[str] | dg.AssetsDefinition | None = None,
    settings: Mapping[str, Any] | None = None,
    retry_policy: dg.RetryPolicy | None = None,
) -> dg.Definitions:
    """The speedrun's assets, jobs and schedules, to merge with your own.

    Args:
        config: A `speedrun.toml`. Default: the one in the current folder, if there is one.
        key_prefix: Goes before each asset's key, and the name of each group, job, schedule,
            sensor and resource.
        corpus: An upstream asset whose value is anything that `--data` takes.
        settings: Defaults for the resource's fields. They win over `SPEEDRUN_*` variables.
        retry_policy: For passing faults, such as a killed rank or an outage.
    """
    environment.from_file()  # Dagster passes over a line that it cannot read
    for name in (settings or {}).keys() - TYPES.keys():
        raise unknown("setting", name, TYPES)
    if corpus and settings and settings.get("data"):
        raise SpeedrunError("corpus and the setting data both name the data. Keep one.")
    defaults = Settings.from_env(**settings or {})
    defaults.check()

    path = Path(config or FILE).expanduser()
    if config and not path.exists():
        raise SpeedrunError(f"{path.absolute()} does not exist. Give config a {FILE}.")
    catalog = Catalog.despite_mistakes(path)
    if catalog.mistake:
        logging.getLogger(__name__).error(markup.plain(catalog.mistake))
    return build_definitions(catalog, defaults, Namespace.of(key_prefix, corpus, retry_policy))


def by_themselves(defs: dg.Definitions) -> dg.Definitions:
    """Steps only wait for jobs. In one process they start at once, and a sweep shares one job."""
    return dg.Definitions.merge(defs, dg.Definitions(executor=dg.in_process_executor))


def build_definitions(
    catalog: Catalog,
    settings: Settings,
    space: Namespace | None = None,
    display: Reporter | None = None,
) -> dg.Definitions:
    space = space or Namespace()
    assets = [
        *map(data_asset, (SHARDS, PAIRS)),
        *(training_asset(trainable, space) for trainable in catalog.trainables.values()),
        *(traces_asset(name, of) for name, of in catalog.traces.items()),
        *(eval_asset(name, of) for name, of in catalog.evals.items()),
        *(comparison_asset(comparison, catalog) for comparison in catalog.comparisons.values()),
        *map(search_asset, catalog.searches.values()),
        leaderboard_asset(catalog),
        *([_mistake_asset(catalog.mistake)] if catalog.mistake else []),
    ]
    defined = [step.define(asset, space) for asset in assets]

    @dg.resource(required_resource_keys={space.name(SETTINGS)})
    def session(context: dg.InitResourceContext) -> AssetSession:
        """What the speedrun's steps share."""
        runner = getattr(context.resources, space.name(SETTINGS))
        return AssetSession.of(context, assets, catalog, runner, space, display or Reporter())

    return dg.Definitions(
        assets=defined,
        jobs=automation.jobs(catalog, space),
        schedules=automation.schedules(catalog, settings, defined, space),
        sensors=[automation.leaderboard_sensor(space)],
        resources={
            space.name(SETTINGS): resource_for(settings),
            space.name(SESSION): session,
            space.name(OUTPUTS): OutputLoader(settings),
        },
    )


class OutputLoader(dg.IOManager):
    """Gives a downstream asset the `Run` that ours shows, or else its metadata as a dict."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        """The job has stored it."""

    def load_input(self, context: dg.InputContext) -> Run | dict[str, Any]:
        key, instance = context.asset_key, context.instance
        try:
            if shown := shown_run(instance, key):
                return Run.shown(shown, self._settings)
            if page := latest(instance, key):
                return figures_of(page)
            raise SpeedrunError(f"{key.to_user_string()} has no result yet. Materialize it first.")
        except SpeedrunError as error:
            raise dg.Failure(explain(error), allow_retries=error.passing) from None


def _mistake_asset(mistake: str) -> Asset:
    """Stands where the file's assets would, so that the graph shows why they are gone."""

    def fail(session: AssetSession) -> Any:
        raise SpeedrunError(mistake)

    return Asset(
        name=MISTAKE,
        work=fail,
        description=f"{markup.markdown(mistake)}\n\nFix the file, then press Reload definitions.",
        group="ERROR_in_speedrun_toml",
        kinds={"file"},
    )
