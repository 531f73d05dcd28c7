"""Dagster runs whose command is gone, which would otherwise stay started for ever."""

import os
import socket
import sys
from contextlib import suppress

import dagster as dg
import psutil

_TAG = "speedrun/process"


def tags() -> dict[str, str]:
    """For a run that this process executes."""
    return {_TAG: f"{socket.gethostname()} {os.getpid()}"}


def take_over(context: dg.AssetExecutionContext) -> None:
    """Closes those before this run, and marks it in turn, unless its steps have processes apart."""
    if "in_process" in context.job_def.executor_def.name:
        context.instance.add_run_tags(context.run.run_id, tags())
        close(context.instance)


def close(instance: dg.DagsterInstance, gone: int | None = None) -> None:
    """Fails those whose process has ended, or has the id `gone`."""
    for record in instance.get_run_records(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED])):
        host, _, pid = record.dagster_run.tags.get(_TAG, "").partition(" ")
        if host != socket.gethostname():
            continue
        if int(pid) == gone or not _is_at_work(int(pid), record.start_time or 0):
            instance.report_run_failed(
                record.dagster_run,
                "Its terminal was closed, or its command killed. Any job that it had started "
                "carries on: materialize the same assets to follow it.",
            )


def _is_at_work(pid: int, since: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        is_another = process.create_time() > since + 5
        return not is_another and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":  # takes the place of a command whose terminal has been closed
    close(dg.DagsterInstance.from_config(sys.argv[1]), gone=os.getpid())
    sys.exit(129)
