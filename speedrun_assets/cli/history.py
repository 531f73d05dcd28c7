"""The Dagster runs that `prune` may delete: those that no page and no schedule rests on."""

import os
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

import dagster as dg

from speedrun_assets.instance import DATABASES
from speedrun_assets.shown import figures_of

_PAGE = 200


def superseded(instance: dg.DagsterInstance, ours: Collection[str]) -> dict[str, int]:
    """The bytes of each, by its id. `ours` names speedrun's assets and jobs: no other run goes."""
    runs = instance.get_runs()  # the newest first
    kept = {run.run_id for run in runs[:1]} | set(_shown(instance))
    found = {}
    for run in runs:
        names = {key.to_user_string() for key in run.asset_selection or ()} or {run.job_name}
        if run.is_finished and run.run_id not in kept and names.issubset(ours):
            files = [
                f.stat() for path in _paths(instance, run.run_id) for f in (path, *path.rglob("*"))
            ]
            if all(file.st_uid == os.getuid() for file in files):
                found[run.run_id] = sum(file.st_size for file in files)
    return found


def delete(instance: dg.DagsterInstance, run_ids: Collection[str]) -> None:
    for run_id in run_ids:
        instance.delete_run(run_id)
        for path in _paths(instance, run_id):  # which Dagster empties at most
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in DATABASES:
        path = Path(instance.root_directory, name)
        # It needs room for a copy. Without that, the freed pages are at least used again.
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")


def _shown(instance: dg.DagsterInstance) -> Iterator[str]:
    """Each asset's latest on each target, scale and data, and that of each result on Modal."""
    for key in instance.get_asset_keys():
        seen, cursor, more = set(), None, True
        while more:
            records, cursor, more = instance.fetch_materializations(key, _PAGE, cursor)
            for record in records:
                page = figures_of(record.asset_materialization)
                paid = page.get("target") == "modal" and page.get("run_dir")
                kind = str([paid, *map(page.get, ("target", "scale", "data"))])
                if kind not in seen:
                    seen.add(kind)
                    yield record.run_id


def _paths(instance: dg.DagsterInstance, run_id: str) -> list[Path]:
    """Its own database of events, and what its steps printed."""
    root = Path(instance.root_directory)
    return [*root.glob(f"history/runs/{run_id}.db*"), *root.glob(f"storage/{run_id}")]
