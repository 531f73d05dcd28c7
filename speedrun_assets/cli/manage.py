"""`speedrun ls`, `attach`, `cancel` and `prune`: the runs that exist."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from modal_resources import dispatch
from modal_resources.pruning import Pruner
from modal_resources.runner import Runner
from modal_resources.runs import Run
from speedrun_assets.catalog import JOBS, Catalog
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption, open_runner
from speedrun_assets.cli.terminal import Terminal
from speedrun_assets.instance import DATABASES, opened, own_folder
from speedrun_assets.listing import brief, known_trainables, listing
from speedrun_assets.names import expand
from speedrun_assets.reports.captions import caption
from training_code.errors import SpeedrunError, explain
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
    runner, catalog = open_runner(target), Catalog.despite_mistakes()  # which must hide no run
    trainables, sweep = known_trainables(catalog), catalog.sweeps.get(asset or "")
    named = {asset, *(sweep.assets if sweep else ())}
    runs = [run for run in runner.runs.all() if asset is None or run.id.asset in named]
    describe = listing if as_json else brief
    listed = [describe(run, runner, trainables.get(run.id.asset)) for run in runs]
    if as_json:
        for figures in listed:
            output.print_json(figures)
        return
    if not listed:
        output.say("No such runs. Start one with: speedrun run " + (asset or "tyler_step_3"))
        return
    rows = list(map(_row, listed))
    output.print_table(list(rows[0]), (list(row.values()) for row in rows))
    for figures in listed:
        if figures["problem"]:
            output.say(f"{figures['asset']}/{figures['name']}: {figures['problem']}", warning=True)


def _row(figures: dict[str, Any]) -> dict[str, Any]:
    seconds = figures.get("train_time_s", figures.get("time_s"))
    return {
        "asset": caption(figures["asset"], figures.get("changes", {})),
        "fingerprint": figures["name"],
        "status": figures["status"],
        "scale": figures.get("scale"),
        "seed": figures.get("seed"),
        "step": figures.get("steps"),
        "val_loss": f"{figures['val_loss']:.4f}" if "val_loss" in figures else None,
        "time": None if seconds is None else f"{seconds:.1f} s",
        "notes": figures.get("notes"),
    }


def attach(name: RunArgument = None, target: TargetOption = None) -> None:
    """Watch a running job, whatever settings started it. Ctrl-C leaves it running."""
    runner = open_runner(target)
    live = dispatch.live_runs(runner.backend)
    named = filter(_chosen([name] if name else [], live, runner), live)
    run = max((run.id for run in named), key=lambda run: _last_at_work(run, runner))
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
    live = dispatch.live_runs(runner.backend)
    covers = _chosen(names or [], live, runner, owner)
    while named := _in_order(filter(covers, live), runner):
        for run in filter(runner.backend.is_live, named):  # it may share a job with one before it
            output.say(f"Stopping {run}.")
            runner.backend.cancel(run)
            if as_json:
                step = runner.runs.checkpoint_step(run)
                figures = {"asset": run.asset, "fingerprint": run.fingerprint, "steps": step}
                output.print_json(figures)
            else:
                output.print_text(f"Stopped. Materializing it again {runner.runs.outlook(run)}.")
        live = dispatch.live_runs(runner.backend)  # another may have been launched meanwhile


def _chosen(
    names: list[str], live: list[Run], runner: Runner, owner: str | None = None
) -> Callable[[Run], bool]:
    """Tells the runs that `names` cover, of which at least one is live."""
    target = runner.settings.target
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
    covered = covered or {str(run.id) for run in ours}
    return lambda run: bool(covered & _names_of(run)) and (not owner or run.belongs_to(owner))


def _in_order(runs: Iterable[Run], runner: Runner) -> list[RunId]:
    """Waiting jobs first, or each would start as the one before it stops.

    Of a job's runs, the one at work comes first.
    """
    jobs = defaultdict(list)
    for run in sorted((run.id for run in runs), key=lambda run: -_last_at_work(run, runner)):
        jobs[runner.backend.job_of(run)].append(run)
    return [run for job in reversed(jobs.values()) for run in job]


def _last_at_work(run: RunId, runner: Runner) -> float:
    return max((attempt.seen_at for attempt in runner.runs.ledger(run).attempts), default=0)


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
    """Free the space of old checkpoints, corpora, caches and history. Results and weights stay."""
    runner = open_runner(target)
    owner = None if everybodys else runner.settings.chosen_owner
    pruner = Pruner(backend=runner.backend, runs=runner.runs, owner=owner, interrupted=interrupted)
    found, history = pruner.find(), _old_history(runner)
    rows = [(runner.store.locate(item.path), item.size, item.reason) for item in found]
    if history:
        reason = f"{len(history)} of the runs in Dagster's history"
        rows.append((str(own_folder(runner.settings.home_path)), sum(history.values()), reason))
    if as_json:
        for row in rows:
            output.print_json(dict(zip(("path", "bytes", "reason"), row, strict=True)))
    elif rows:
        output.print_table(("size", "what", "path"), [(decimal(s), r, p) for p, s, r in rows])
    if not rows:
        output.say("There is nothing to prune.")
    if dry_run or not rows:
        return
    if not yes and not sys.stdin.isatty():
        raise SpeedrunError("Nothing was deleted, since there is no terminal to ask in. Add --yes.")
    if yes or typer.confirm(f"Delete {decimal(sum(size for _, size, _ in rows))}?", err=True):
        freed = pruner.remove(found)  # first, since a database needs room even to shrink
        if history:
            from speedrun_assets.cli.history import delete

            with opened(own_folder(runner.settings.home_path)) as instance:
                delete(instance, history)
        output.say(f"Freed {decimal(freed + sum(history.values()))}.")


def _old_history(runner: Runner) -> dict[str, int]:
    """Only in the home: a `DAGSTER_HOME` of the user's own is theirs to tend."""
    folder = own_folder(runner.settings.home_path)
    if runner.settings.target != "local" or not (folder / DATABASES[0]).exists():
        return {}
    from speedrun_assets.cli.history import superseded  # Dagster is slow to import

    ours = {*JOBS, *(run.asset for run in runner.runs.ids())}
    with suppress(SpeedrunError):
        ours.update(Catalog.load().names)
    try:
        with opened(folder) as instance:
            return superseded(instance, ours)
    except (SpeedrunError, OSError) as error:
        output.say(f"Dagster's history is left out this time. {explain(error)}", warning=True)
        return {}
