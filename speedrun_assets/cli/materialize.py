"""`speedrun run`, `data` and `ui`: the same assets and the same instance as Dagster's commands."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modal_resources.settings import Settings
from speedrun_assets.catalog import PAIRS, SHARDS, Catalog, data_of
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption
from speedrun_assets.cli.terminal import Terminal
from speedrun_assets.instance import dagster_home, opened
from speedrun_assets.names import expand

if TYPE_CHECKING:
    import dagster as dg

AssetsArgument = Annotated[
    list[str],
    typer.Argument(help="Assets, sweeps, jobs, groups or selections: ladder, +tyler_step_3, '*'."),
]
# Dagster would otherwise take over this process's output, and the progress bar with it.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


def run(
    assets: AssetsArgument, options: dict[str, Any], as_json: JsonOption = False
) -> list[Mapping[str, Any]]:
    """Materialize assets: reuse, attach to, resume or start each one's job."""
    import dagster as dg

    from speedrun_assets import abandoned
    from speedrun_assets.graph import build_definitions

    catalog, selection, settings = select(assets, options)
    _answer_signals()
    with (
        closing(Terminal(as_json=as_json)) as terminal,
        opened(dagster_home(settings.home_path), compute_logs=_NO_CAPTURE) as instance,
        _outliving_the_terminal(instance.root_directory),
    ):
        defs = build_definitions(catalog, settings, display=terminal)
        result = defs.resolve_implicit_global_asset_job_def().execute_in_process(
            instance=instance,
            tags=abandoned.tags(),
            asset_selection=[dg.AssetKey(name) for name in selection],
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            raise_on_error=False,
        )
    terminal.sum_up()
    _exit_as(result)
    return terminal.results  # the figures that it printed


def select(assets: list[str], options: dict[str, Any]) -> tuple[Catalog, list[str], Settings]:
    """What a command line asks for."""
    catalog = Catalog.load()
    selection = expand(catalog, assets)
    on_pairs = {PAIRS} | {
        name + suffix
        for name, experiment in catalog.experiments.items()
        for suffix in ("", "_traces")
        if data_of(experiment) == PAIRS
    }
    if on_pairs.issuperset(selection) and not options.get("pairs"):
        options = options | {"pairs": options.get("data")}
    settings = Settings.from_env(**options)
    settings.check()
    if settings.profiler:
        traced = [name for name, of in catalog.traces.items() if of.name in selection]
        selection = expand(catalog, selection + traced)
    return catalog, selection, settings


def data(options: dict[str, Any], as_json: JsonOption = False) -> None:
    """Download or tokenize the shards."""
    run([SHARDS], options, as_json)


def ui(
    port: Annotated[int, typer.Option(help="To listen on, on this machine only.")] = 3000,
) -> None:
    """Open Dagster's UI, which shows the runs made from the command line too."""
    from speedrun_assets import abandoned

    _answer_signals()
    settings = Settings.from_env()
    settings.check()  # a mistake is easier to read here than in the UI's log
    with opened(folder := dagster_home(settings.home_path)) as instance:
        abandoned.close(instance)
    variables = {"DAGSTER_HOME": str(folder), "SPEEDRUN_HOME": str(settings.home_path)}
    command = ["dagster", "dev", "-m", "speedrun_assets", "-d", str(Path.cwd()), "-p", str(port)]
    os.execve(sys.executable, [sys.executable, "-P", "-m", *command], os.environ | variables)


def _answer_signals() -> None:
    """A shell's background job ignores SIGINT, and Dagster treats SIGTERM as it finds that."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextmanager
def _outliving_the_terminal(dagster_folder: str) -> Iterator[None]:
    """A hang-up ends this command at once, as ever, but by way of one that ends its Dagster run."""
    command = [sys.executable, "-P", "-m", "speedrun_assets.abandoned", dagster_folder]

    def hand_over(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell and the kernel may each send one
        os.execv(sys.executable, command)

    if (before := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, hand_over)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


def _exit_as(result: "dg.ExecuteInProcessResult") -> None:
    failed = {
        f"{check.asset_key.to_user_string()}: the check {check.check_name} failed. "
        f"{check.description}": check.blocking
        for check in result.get_asset_check_evaluations()
        if not check.passed
    }
    for message in (message for message, blocking in failed.items() if not blocking):
        output.say(message, warning=True)
    if result.success:
        return
    blocking = [message for message in failed if failed[message]]
    causes = [_cause(event, bool(blocking)) for event in result.get_step_failure_events()]
    if None in causes or not causes:
        raise typer.Exit(130)
    for cause in dict.fromkeys(filter(None, (*blocking, *causes))):
        output.complain(cause)
    raise typer.Exit(1)


def _cause(event: "dg.DagsterEvent", checks_say_why: bool) -> str | None:
    """Our own message, or a bug's whole traceback. None for an interruption."""
    failure = event.step_failure_data
    if failure.user_failure_data:
        return failure.user_failure_data.description
    assert failure.error
    error = failure.error.cause or failure.error
    if error.cls_name == "DagsterAssetCheckFailedError":
        return "" if checks_say_why else error.message
    interrupted = failure.error_source and failure.error_source.name == "INTERRUPT"
    return None if interrupted else error.to_string()
