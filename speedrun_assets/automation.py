"""Jobs, schedules and the leaderboard's refresh. Whatever can spend money starts switched off."""

import os
from collections.abc import Sequence
from typing import Any

import dagster as dg

from modal_resources.planning.request import Trainable
from modal_resources.settings import Settings
from speedrun_assets.assets.declaration import SETTINGS, Namespace
from speedrun_assets.catalog import JOBS, LEADERBOARD, MISTAKE, SHARDS, Catalog, data_of
from speedrun_assets.shown import figures_of

_HISTORY = 100
_SCHEDULES = {
    "nightly": ("0 3 * * *", False, "Trains what is unfinished, or has another recipe or data."),
    "weekly": ("0 4 * * 0", True, "Trains again, and checks for drift."),
}
"""Each with its time, whether it forces, and its description."""


def jobs(catalog: Catalog, space: Namespace) -> list[Any]:
    return [_job(name, assets, JOBS[name], space) for name, assets in catalog.jobs.items()]


def _job(name: str, assets: Sequence[str], description: str, space: Namespace) -> Any:
    return dg.define_asset_job(
        space.name(name),
        [*map(space.key, assets)],
        description=description,
        executor_def=dg.in_process_executor,
    )


def schedules(
    catalog: Catalog, settings: Settings, assets: Sequence[dg.AssetsDefinition], space: Namespace
) -> list[dg.ScheduleDefinition]:
    mistake = [MISTAKE] * bool(catalog.mistake)  # so that a tick fails, and says why
    job = _job(
        "scheduled_training",
        [*catalog.trainables, *mistake],
        "Every recipe and script. A tick takes only those that you have materialized.",
        space,
    )

    def schedule(name: str, cron: str, force: bool, description: str) -> dg.ScheduleDefinition:
        @dg.schedule(
            name=space.name(name),
            cron_schedule=os.environ.get(f"SPEEDRUN_{name.upper()}_CRON") or cron,
            job=job,
            description=f"{description} It repeats each asset as you last materialized it.",
            default_status=dg.DefaultScheduleStatus.STOPPED,
        )
        def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
            per_asset = {
                name: recorded
                for name, trainable in catalog.trainables.items()
                if (recorded := _trained_with(trainable, settings, context.instance, space))
            }
            names = [*(per_asset or ["tyler_step_3"] * (settings.target == "local")), *mistake]
            if not names:
                return dg.SkipReason("No asset has been materialized on Modal yet.")
            # One Dagster run for all of them, so that one cap covers them.
            keys, config = [*map(space.key, names)], {"force": force, "per_asset": per_asset}
            return dg.RunRequest(
                asset_selection=keys,
                # The UI takes none to mean "no checks", which it cannot launch.
                asset_check_keys=[k for a in assets if a.key in keys for k in sorted(a.check_keys)],
                tags={"assets": ", ".join(names)},  # a preview shows tags, but no selection
                run_config={"resources": {space.name(SETTINGS): {"config": config}}},
            )

        return request

    return [schedule(name, *terms) for name, terms in _SCHEDULES.items()]


def leaderboard_sensor(space: Namespace) -> dg.AutomationConditionSensorDefinition:
    return dg.AutomationConditionSensorDefinition(
        space.name("refresh_leaderboard"),
        target=dg.AssetSelection.assets(space.key(LEADERBOARD)),
        description="Redraws the leaderboard when a result lands. It trains nothing.",
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _trained_with(
    trainable: Trainable, settings: Settings, instance: dg.DagsterInstance, space: Namespace
) -> dict[str, Any] | None:
    """The settings of its latest materialization on this target.

    One at the default scale and data goes first, so that a trial does not displace the real run.
    """
    records = instance.fetch_materializations(space.key(trainable.name), limit=_HISTORY).records
    pages = (figures_of(record.asset_materialization) for record in records)
    recorded = [p["settings"] for p in pages if "settings" in p and p["target"] == settings.target]
    if space.corpus:  # whose next value may be another
        recorded = [{k: v for k, v in run.items() if k != "data"} for run in recorded]
    usual = settings.to_repeat()
    keys = ("scale", "data") if data_of(trainable) == SHARDS else ("scale",)
    return max(
        recorded, key=lambda run: all(run.get(k, usual[k]) == usual[k] for k in keys), default=None
    )
