"""Jobs, schedules and the leaderboard's refresh. Whatever can spend money starts switched off."""

import os
import warnings
from typing import Any

import dagster as dg

from modal_resources.planning.request import Trainable
from modal_resources.settings import Settings
from speedrun_assets.catalog import JOBS, LEADERBOARD, SHARDS, Catalog, data_of

_HISTORY = 100


def parse_selection(text: str) -> dg.AssetSelection:
    # Dagster's parser warns the user of its own use of a parameter.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return dg.AssetSelection.from_string(text)


def jobs() -> list[Any]:
    return [
        dg.define_asset_job(name, parse_selection(selection), description=description)
        for name, (selection, description) in JOBS.items()
    ]


def schedules(catalog: Catalog, settings: Settings) -> list[dg.ScheduleDefinition]:
    return [
        _rerun(
            catalog,
            settings,
            "nightly",
            "0 3 * * *",
            False,
            "Trains what is unfinished, or has another recipe or other data.",
        ),
        _rerun(
            catalog, settings, "weekly", "0 4 * * 0", True, "Trains again, and warns of any drift."
        ),
    ]


def leaderboard_sensor() -> dg.AutomationConditionSensorDefinition:
    return dg.AutomationConditionSensorDefinition(
        "refresh_leaderboard",
        target=dg.AssetSelection.assets(LEADERBOARD),
        description="Redraws the leaderboard when a result lands. It trains nothing.",
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _rerun(
    catalog: Catalog,
    settings: Settings,
    name: str,
    cron: str,
    force: bool,
    description: str,
) -> dg.ScheduleDefinition:
    trainables = catalog.trainables.values()

    @dg.schedule(
        name=name,
        cron_schedule=os.environ.get(f"SPEEDRUN_{name.upper()}_CRON") or cron,
        job_name="everything",
        description=f"{description} It repeats each asset as you last materialized it.",
        default_status=dg.DefaultScheduleStatus.STOPPED,
    )
    def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        found = {s.name: _trained_with(s, settings, context.instance) for s in trainables}
        per_asset = {asset: recorded for asset, recorded in found.items() if recorded}
        if not per_asset and settings.target == "modal":
            return dg.SkipReason("No asset has been materialized on Modal yet.")
        # One Dagster run for all of them, so that one cap covers them.
        config = {"force": force, "per_asset": per_asset}
        return dg.RunRequest(
            asset_selection=[dg.AssetKey(name) for name in per_asset or ["tyler_step_3"]],
            run_config={"resources": {"speedrun": {"config": config}}},
        )

    return request


def _trained_with(
    trainable: Trainable, settings: Settings, instance: dg.DagsterInstance
) -> dict[str, Any] | None:
    """The settings of its latest materialization on this target.

    One at the default scale and data goes first, so that a trial does not displace the real run.
    """
    records = instance.fetch_materializations(dg.AssetKey(trainable.name), limit=_HISTORY).records
    pages = (r.asset_materialization.metadata for r in records if r.asset_materialization)
    recorded: list[Any] = [
        page["settings"].value
        for page in pages
        if "settings" in page and page["target"].value == settings.target
    ]
    usual = settings.to_repeat()
    keys = ("scale", "data") if data_of(trainable) == SHARDS else ("scale",)
    return max(recorded, key=lambda run: all(run[k] == usual[k] for k in keys), default=None)
