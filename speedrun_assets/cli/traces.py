"""`speedrun traces`: list, download, summarize and view profiler traces."""

import itertools
import shutil
import webbrowser
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer
from rich.filesize import decimal

from modal_resources.backend import FileEntry, Store
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption, open_runner
from speedrun_assets.traces import perfetto
from speedrun_assets.traces.reading import find_traces, is_trace_name, rank_in_name
from speedrun_assets.traces.summary import summarize
from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.files import publish, publishing

app = typer.Typer(help="List, download, summarize and view profiler traces.", no_args_is_help=True)

_RUN = "An asset or a fingerprint. Default: the newest traces."
_RUN_OR_PATH = "A trace file, a folder of them, an asset or a fingerprint. Default: the newest."


@app.command()
def ls(
    name: Annotated[str | None, typer.Argument(help="List only this asset's traces.")] = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs that have traces."""
    store = open_runner(target).store
    found = _stored(store, name)
    rows = []
    for run, files in found:
        size, folder = sum(file.size for file in files), store.locate(layout.TRACES / run)
        when = f"{datetime.fromtimestamp(_recorded_at(files)):%Y-%m-%d %H:%M}"
        rows.append((run, len(files), decimal(size), when, folder))
        if as_json:
            figures = {"asset": run.parent.name, "fingerprint": run.name, "dir": folder}
            paths = [store.locate(file.path) for file in files]
            output.print_json(figures | {"files": paths, "bytes": size})
    if not found:
        output.say("No such traces. Record some with: speedrun run ASSET --profiler")
    elif not as_json:
        output.print_table(("run", "files", "size", "recorded", "folder"), rows)


@app.command()
def get(
    name: Annotated[str | None, typer.Argument(help=_RUN)] = None,
    to: Annotated[Path, typer.Option(help="They go in TO/ASSET/FINGERPRINT.")] = Path("traces"),
    every: Annotated[
        bool, typer.Option("--all", help="Every run that matches, and not only the newest.")
    ] = False,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a run's traces to a folder on this machine."""
    store = open_runner(target).store
    runs = _matching(store, name)
    files = list(itertools.chain(*runs)) if every else runs[-1]
    for file, fetched in zip(files, store.fetch([file.path for file in files]), strict=True):
        with publishing(copy := to.expanduser() / file.path.relative_to(layout.TRACES)) as scratch:
            shutil.copyfile(fetched, scratch)
        output.print_result({"file": str(copy.absolute()), "bytes": file.size}, str(copy), as_json)


@app.command()
def show(
    names: Annotated[list[str] | None, typer.Argument(help=_RUN_OR_PATH)] = None,
    plot: Annotated[Path | None, typer.Option(help="Also write a plot to this PNG file.")] = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say where the time went."""
    wanted: list[str | None] = [*names] if names else [None]
    summary = summarize(path for name in wanted for path in _on_this_machine(name, target))
    if as_json:
        for figures in summary.figures():
            output.print_json(figures)
    else:
        output.print_text("\n".join(summary.remarks))
        for title, headers, rows in summary.tables():
            output.print_text(f"\n{title}")
            output.print_table(headers, rows)
    if plot:
        publish(plot.expanduser(), summary.plot())


@app.command("open")
def open_in_perfetto(
    name: Annotated[str | None, typer.Argument(help=_RUN_OR_PATH)] = None,
    rank: Annotated[int | None, typer.Option(help="Default: the first.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the address, or only print it.")] = True,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Perfetto fetches from 9001: tunnel to any other.")
    ] = perfetto.PORT,
    target: TargetOption = None,
) -> None:
    """View one rank's trace in ui.perfetto.dev, which reads it from this machine."""
    files = _on_this_machine(name, target)
    chosen = [file for file in files if rank is None or rank_in_name(file) == rank]
    if not chosen:
        listed = ", ".join(file.name for file in files)
        raise SpeedrunError(f"No file is named for rank {rank}: {listed}. Give one's path.")
    with perfetto.TraceServer(chosen[0], port) as server, suppress(KeyboardInterrupt):
        output.print_text(server.url)
        output.say(f"Serving {chosen[0]} to Perfetto. Press Ctrl-C once it has loaded.")
        if browser:
            webbrowser.open(server.url)
        server.serve_forever()


def _on_this_machine(name: str | None, target: str | None) -> list[Path]:
    if name and (path := Path(name).expanduser()).exists():
        return find_traces([path])
    store = open_runner(target).store
    return store.fetch([file.path for file in _matching(store, name)[-1]])


def _stored(store: Store, name: str | None) -> list[tuple[PurePosixPath, list[FileEntry]]]:
    """Each ASSET/FINGERPRINT that `name` matches, with its ranks' files. Oldest first."""
    wanted = name and name.rstrip("/").removesuffix("_traces")
    runs = defaultdict(list)
    for entry in store.entries(layout.TRACES, recursive=True):
        run = entry.path.parent.relative_to(layout.TRACES)
        matches = wanted is None or wanted in (str(run), *run.parts)
        if matches and not entry.is_dir and is_trace_name(entry.path.name):
            runs[run].append(entry)
    return sorted(runs.items(), key=lambda item: _recorded_at(item[1]))


def _matching(store: Store, name: str | None) -> list[list[FileEntry]]:
    """The files of at least one run, and of the newest last."""
    if found := _stored(store, name):
        return [files for _, files in found]
    what = f"{name} is not a path, and no run of that name has traces" if name else "No traces are"
    raise SpeedrunError(
        f"{what} in {store.locate(layout.TRACES)}. "
        "See `speedrun traces ls`, or record some with `speedrun run ASSET --profiler`."
    )


def _recorded_at(files: list[FileEntry]) -> float:
    return max(file.modified_at for file in files)
