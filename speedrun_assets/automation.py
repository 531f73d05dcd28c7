"""Jobs, schedules and the leaderboard's refresh. Whatever can spend money starts switched off."""

import os
from typing import Any

import dagster as dg

from modal_resources.orders import Subject
from modal_resources.resource import SpeedrunResource
from speedrun_assets.catalog import LEADERBOARD, SHARDS, Catalog, is_language_model

_HISTORY = 100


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


def schedules(catalog: Catalog, settings: SpeedrunResource) -> list[dg.ScheduleDefinition]:
    return [
        _rerun(
            catalog, settings, "nightly", "0 3 * * *", False, "Trains only what has gone stale."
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
    settings: SpeedrunResource,
    name: str,
    cron: str,
    force: bool,
    description: str,
) -> dg.ScheduleDefinition:
    @dg.schedule(
        name=name,
        cron_schedule=os.environ.get(f"SPEEDRUN_{name.upper()}_CRON") or cron,
        job_name="everything",
        description=f"{description} It covers the assets that you have trained before.",
        default_status=dg.DefaultScheduleStatus.STOPPED,
    )
    def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        subjects = catalog.subjects.values()
        names = [s.name for s in subjects if _was_trained(s, settings, context.instance)]
        if not names and settings.target == "modal":
            return dg.SkipReason("Nothing has been trained on Modal at this scale, on this data.")
        return dg.RunRequest(
            asset_selection=[dg.AssetKey(name) for name in names or ["tyler_step_3"]],
            run_config={"resources": {"speedrun": {"config": {"force": force}}}},
        )

    return request


def _was_trained(
    subject: Subject, settings: SpeedrunResource, instance: dg.DagsterInstance
) -> bool:
    """As a rerun would train it: a smoke test must not bring on a nightly run at full scale."""
    wanted: dict[str, str] = {"target": settings.target, "scale": settings.chosen_scale}
    if is_language_model(subject):
        wanted["data"] = settings.chosen_data
    records = instance.fetch_materializations(dg.AssetKey(subject.name), limit=_HISTORY).records
    recorded = (r.asset_materialization.metadata for r in records if r.asset_materialization)
    return any(all(k in m and m[k].value == v for k, v in wanted.items()) for m in recorded)
