"""`speedrun ls`, `attach`, `cancel` and `prune`: the runs that exist."""

import sys
from contextlib import closing, suppress
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from modal_resources import dispatch
from modal_resources.pruning import Pruner
from modal_resources.runner import Runner
from modal_resources.runs import Run
from speedrun_assets.catalog import Catalog
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption, open_runner
from speedrun_assets.cli.terminal import Terminal
from speedrun_assets.listing import known_trainables, listing
from speedrun_assets.names import expand
from speedrun_assets.reports.captions import caption
from training_code.errors import SpeedrunError
from training_code.runs.layout import RunId

RunArgument = Annotated[
    str | None, typer.Argument(help="An asset or a fingerprint. Needed if several jobs run.")
]
_NAMED = 8
AllOption = Annotated[bool, typer.Option("--all", help="Other people's too.")]


def ls(
    asset: Annotated[
        str | None, typer.Argument(help="List only the runs of this asset or sweep.")
    ] = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List runs and their results."""
    runner, trainables, named = open_runner(target), known_trainables(), {asset}
    with suppress(SpeedrunError):
        sweep = Catalog.load().sweeps.get(asset) if asset else None
        named |= set(sweep.assets if sweep else ())
    runs = [run for run in runner.runs.all() if asset is None or run.id.asset in named]
    listed = [listing(run, runner, trainables.get(run.id.asset)) for run in runs]
    if as_json:
        for figures in listed:
            output.print_json(figures)
        return
    if not listed:
        output.say("No such runs. Start one with: speedrun run " + (asset or "tyler_step_3"))
        return
    headers = (
        "asset",
        "fingerprint",
        "status",
        "scale",
        "seed",
        "step",
        "val_loss",
        "time",
        "notes",
    )
    output.print_table(headers, map(_row, listed))
    for figures in listed:
        if figures["problem"]:
            output.say(f"{figures['asset']}/{figures['name']}: {figures['problem']}", warning=True)


def _row(figures: dict[str, Any]) -> list[Any]:
    loss = f"{figures['val_loss']:.4f}" if "val_loss" in figures else None
    time = f"{figures['train_time_s']:.1f} s" if "train_time_s" in figures else None
    name = caption(figures["asset"], figures.get("changes", {}))
    keys = ("name", "status", "scale", "seed", "steps")
    return [name, *map(figures.get, keys), loss, time, figures.get("notes")]


def attach(name: RunArgument = None, target: TargetOption = None) -> None:
    """Watch a running job, whatever settings started it. Ctrl-C leaves it running."""
    runner = open_runner(target)
    run, *_ = _running([name] if name else [], runner)
    with closing(Terminal(as_json=False)) as terminal:
        dispatch.watch(runner.backend, run, terminal)
    output.print_text(f"{run} has finished. Materialize it to record it in Dagster.")


def cancel(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="What `run` takes, or fingerprints. Needed if several jobs run."),
    ] = None,
    everybodys: AllOption = False,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop jobs of yours. A recipe saves a checkpoint, and resumes when it is materialized."""
    runner = open_runner(target)
    owner = None if everybodys else runner.settings.chosen_owner
    for run in _running(names or [], runner, owner):
        if not runner.backend.is_live(run):  # it shared a job with one before it
            continue
        output.say(f"Stopping {run}.")
        runner.backend.cancel(run)
        if as_json:
            step = runner.runs.checkpoint_step(run)
            output.print_json({"asset": run.asset, "fingerprint": run.fingerprint, "steps": step})
        else:
            output.print_text(f"Stopped. Materializing it again {runner.runs.outlook(run)}.")


def _running(names: list[str], runner: Runner, owner: str | None = None) -> list[RunId]:
    """The live runs that `names` cover. Of a job's runs, the one that has begun comes first."""
    live, target = dispatch.live_runs(runner.backend), runner.settings.target
    covered = {name for name in names if any(name in _names_of(run) for run in live)}
    others = f" These are: {_a_few(live)}." if live else ""
    hint = " For a cloud job, add --target modal." * (target == "local")
    what = f"No job called {' '.join(names)!r}" if names else "No job"
    nothing = f"{what} is running on the {target} target.{others}{hint}"
    if selections := [name for name in names if name not in covered]:
        try:
            covered.update(expand(Catalog.load(), selections))
        except SpeedrunError as error:
            raise SpeedrunError(f"{nothing} {error}") from None
    if not (named := [run for run in live if not names or covered & _names_of(run)]):
        raise SpeedrunError(nothing)
    if not (ours := [run for run in named if owner is None or run.belongs_to(owner)]):
        theirs = f"{named[0].id} is {named[0].owner or 'somebody'}'s"
        raise SpeedrunError(f"{theirs}, and you are {owner}. To stop it anyway, add --all.")
    if not names and len({runner.backend.job_of(run.id) for run in ours}) > 1:
        raise SpeedrunError(f"Several jobs are running. Name one: {_a_few(ours)}.")
    ids = [run.id for run in ours]
    return sorted(ids, key=lambda run: -len(runner.runs.ledger(run).attempts))


def _names_of(run: Run) -> set[str | None]:
    part_of = run.job.part_of if run.job else None
    return {run.id.asset, run.id.name, run.id.fingerprint, str(run.id), part_of}


def _a_few(runs: list[Run]) -> str:
    more = f" and {len(runs) - _NAMED} more" * (len(runs) > _NAMED)
    return ", ".join(str(run.id) for run in runs[:_NAMED]) + more


def prune(
    interrupted: Annotated[
        bool, typer.Option("--interrupted", help="Also delete what interrupted runs resume from.")
    ] = False,
    everybodys: AllOption = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Free the space of your old checkpoints, caches and uploads. Results and weights stay."""
    runner = open_runner(target)
    owner = None if everybodys else runner.settings.chosen_owner
    pruner = Pruner(backend=runner.backend, runs=runner.runs, owner=owner, interrupted=interrupted)
    found = pruner.find()
    rows = [(runner.store.locate(item.path), item.size, item.reason) for item in found]
    if as_json:
        for row in rows:
            output.print_json(dict(zip(("path", "bytes", "reason"), row, strict=True)))
    elif rows:
        output.print_table(("size", "what", "path"), [(decimal(s), r, p) for p, s, r in rows])
    if not found:
        output.say("There is nothing to prune.")
    if dry_run or not found:
        return
    if not yes and not sys.stdin.isatty():
        raise SpeedrunError("Nothing was deleted, since there is no terminal to ask in. Add --yes.")
    if yes or typer.confirm(f"Delete {decimal(sum(item.size for item in found))}?", err=True):
        output.say(f"Freed {decimal(pruner.remove(found))}.")
