"""`speedrun sample` and `get`: text from a trained model, and its files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from speedrun_assets.catalog import Catalog, find_run
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption, open_runner
from speedrun_assets.evaluation import ask, fetch_model
from speedrun_assets.outputs import Run, download
from speedrun_assets.reports.captions import caption, overrides
from speedrun_assets.reports.markup import nearby
from speedrun_assets.shown import shown_in
from training_code.runs.eval_queries import Sampling
from training_code.runs.results import ScriptResult


def sample(
    asset: Annotated[str, Argument(help="An asset, for its newest run, or ASSET/FINGERPRINT.")],
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = Sampling.seed,
    temperature: Annotated[
        float, Option(help="Higher is wilder. 0 takes the likeliest token.")
    ] = Sampling.temperature,
    top_k: Annotated[int, Option(help="Draw among this many tokens. 0 is all.")] = Sampling.top_k,
    max_tokens: Annotated[int, Option(help="Stop after this many.")] = Sampling.max_tokens,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text from a checkpoint, on this machine's CPU. Trains nothing."""
    sampling = Sampling(max_tokens=max_tokens, seed=seed, temperature=temperature, top_k=top_k)
    runner = open_runner(target)
    run = find_run(runner.runs, asset, runner.settings.scale)
    run_dir = fetch_model(runner.store, run)
    changes = overrides(run.job, Catalog.load().trainables.get(run.id.asset))
    source_run = caption(nearby(run_dir), changes)
    output.say(f"{source_run}: {run.job.scale} scale, val_loss {run.result.final.val_loss:.4f}")
    [text] = ask(run_dir, (prompt,), sampling).samples
    source = {"asset": run.id.asset, "fingerprint": run.id.fingerprint}
    output.print_result({**source, "prompt": prompt, **vars(sampling), "text": text}, text, as_json)


def get(
    asset: Annotated[
        str, Argument(help="An asset, for the run that its page shows, or ASSET/FINGERPRINT.")
    ],
    to: Annotated[Path | None, Option(metavar="FOLDER", help="Default: ./ASSET.")] = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a run's weights, result and logs to a folder on this machine."""
    runner = open_runner(target)
    name = asset.partition("/")[0]
    named = (run for run in runner.runs.all(name) if asset in (name, str(run.id)))
    newest = max(named, key=lambda run: run.result.finished_at if run.result else 0, default=None)
    if newest and isinstance(newest.result, ScriptResult):  # no loss, so only files
        folder = download(runner.runs, newest, to or name)
        found = {"asset": name, "fingerprint": newest.id.fingerprint, "dir": str(folder)}
        output.print_result(found, f"{newest.id} is in {nearby(folder)}", as_json)
        return
    shown = shown_in(runner.settings.home_path)(name)
    if shown and asset in (shown.run.asset, str(shown.run)) and target in (None, shown.target):
        run = Run.shown(shown, runner.settings)
    else:
        run = Run.of(find_run(runner.runs, asset, runner.settings.scale), runner)
    folder = run.download(to or run.asset)
    said = f"{nearby(run.run_dir)}, of {run.scale} scale, is in {nearby(folder)}"
    output.print_result(run.figures | {"dir": str(folder)}, said, as_json)
