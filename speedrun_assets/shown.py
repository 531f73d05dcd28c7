"""What an asset's page shows: its latest materialization, read back from Dagster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modal_resources.hardware.choose import Target
from modal_resources.settings import Settings
from speedrun_assets.instance import dagster_home, opened
from training_code.runs.layout import RunId

if TYPE_CHECKING:
    import dagster as dg


@dataclass(frozen=True)
class Shown:
    """The run on an asset's page."""

    run: RunId
    target: Target
    folder: str
    settings: Mapping[str, Any]

    def suits(self, settings: Settings) -> bool:
        """Unless they ask for another run. A default asks for none."""
        usual = Settings()
        return self.target == settings.target and all(
            self.settings.get(name) == value
            for name, value in settings.to_repeat().items()
            if getattr(settings, name) != getattr(usual, name)
        )


def latest(instance: "dg.DagsterInstance", key: "dg.AssetKey") -> "dg.AssetMaterialization | None":
    event = instance.get_latest_materialization_event(key)
    return event.asset_materialization if event else None


def figures_of(page: "dg.AssetMaterialization | None") -> dict[str, Any]:
    return {name: each.value for name, each in page.metadata.items()} if page else {}


def shown_run(instance: "dg.DagsterInstance", key: "dg.AssetKey") -> Shown | None:
    """None for an asset that has not been materialized, or that is no single trained run."""
    page = figures_of(latest(instance, key))
    if not {"run_dir", "val_loss"} <= page.keys():
        return None
    run = RunId(key.path[-1], page["fingerprint"], page["take"])
    return Shown(run, page["target"], page["run_dir"], page.get("settings", {}))


def shown_in(home: Path) -> Callable[[str], Shown | None]:
    """By asset, for a command that has not opened Dagster."""

    def shown(asset: str) -> Shown | None:
        import dagster as dg

        with opened(dagster_home(home)) as instance:
            return shown_run(instance, dg.AssetKey(asset))

    return shown
