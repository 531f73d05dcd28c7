"""Jobs, schedules and the leaderboard's refresh. Whatever can spend money starts switched off."""

import os
from typing import Any

import dagster as dg

from speedrun_assets.catalog import LEADERBOARD, SHARDS, Catalog


def jobs() -> list[Any]:
    shards = dg.AssetSelection.assets(SHARDS)
    return [
        dg.define_asset_job(
            "ladder", shards | dg.AssetSelection.groups("ladder"), description="All six steps."
        ),
        dg.define_asset_job(
            "record",
            shards | dg.AssetSelection.assets("modded_nanogpt"),
            description="The modded-nanogpt record.",
        ),
        dg.define_asset_job("everything", description="Every asset, if that is within the cap."),
    ]


def schedules(catalog: Catalog) -> list[dg.ScheduleDefinition]:
    return [
        _rerun(catalog, "nightly", "0 3 * * *", False, "Trains only what has gone stale."),
        _rerun(catalog, "weekly", "0 4 * * 0", True, "Trains again, and warns of any drift."),
    ]


def leaderboard_sensor() -> dg.AutomationConditionSensorDefinition:
    return dg.AutomationConditionSensorDefinition(
        "refresh_leaderboard",
        target=dg.AssetSelection.assets(LEADERBOARD),
        description="Redraws the leaderboard when a result lands. It trains nothing.",
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _rerun(
    catalog: Catalog, name: str, cron: str, force: bool, description: str
) -> dg.ScheduleDefinition:
    @dg.schedule(
        name=name,
        cron_schedule=os.environ.get(f"SPEEDRUN_{name.upper()}_CRON") or cron,
        job_name="everything",
        description=f"{description} It covers the assets that you have trained before.",
        default_status=dg.DefaultScheduleStatus.STOPPED,
    )
    def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest:
        keys = [dg.AssetKey(subject) for subject in catalog.subjects]
        latest = context.instance.get_latest_materialization_events(keys)
        return dg.RunRequest(
            asset_selection=[key for key in keys if latest.get(key)]
            or [dg.AssetKey("tyler_step_3")],
            run_config={"resources": {"speedrun": {"config": {"force": force}}}},
        )

    return request
