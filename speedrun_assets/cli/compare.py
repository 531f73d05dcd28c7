"""`speedrun compare`: does the candidate beat the baseline?"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from speedrun_assets.catalog import Catalog, find_run
from speedrun_assets.cli import output
from speedrun_assets.cli.options import JsonOption, TargetOption, open_runner
from speedrun_assets.compare.judge import judge
from speedrun_assets.compare.log_files import side_of_logs
from speedrun_assets.compare.rules import Rules
from speedrun_assets.compare.sides import Side
from speedrun_assets.compare.stored_runs import StoredSides
from speedrun_assets.compare.submission import write_submission
from training_code.errors import SpeedrunError, unknown

_ASSET = re.compile(r"\w+(/[0-9a-f]+(-\d+)?)?")
_SIDE = "An asset, ASSET/FINGERPRINT, a log, or a folder of logs."
_Step = Annotated[int | None, Option(help="The step that it claims. Default: its first valid one.")]


def compare(
    baseline: Annotated[str, Argument(help=f"{_SIDE} Or, alone, a declared comparison.")],
    candidate: Annotated[str | None, Argument(help=_SIDE)] = None,
    track: Annotated[int | None, Option(help="The contest's track: 1, 2 or 3.")] = None,
    same_maths: Annotated[
        bool, Option("--same-maths", help="Only systems changed, so waive the test of the loss.")
    ] = False,
    metric: Annotated[str | None, Option(help="A field of the log. Default: val_loss.")] = None,
    baseline_step: _Step = None,
    candidate_step: _Step = None,
    submission: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write the logs and the statistics there.")
    ] = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test whether the candidate beats the baseline. Trains nothing."""
    flags: dict[str, Any] = {
        "track": track,
        "same_maths": same_maths or None,
        "metric": metric and metric.lower(),
        "baseline_step": baseline_step,
        "candidate_step": candidate_step,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    if candidate is None:
        catalog, runner = Catalog.load(), open_runner(target)
        if not (declared := catalog.comparisons.get(baseline)):
            if not catalog.comparisons:
                raise SpeedrunError(f"Name a candidate too, as in: compare {baseline} CANDIDATE")
            raise SpeedrunError(
                f"{unknown('comparison', baseline, catalog.comparisons)} Or name two sides."
            )
        rules = replace(declared.rules, **given)
        stored = StoredSides(runner.runs, catalog, rules.metric)
        old, new = stored.latest_series(declared, runner.settings.scale)
    else:
        rules = Rules(**given)
        old, new = (_side(name, target, rules.metric) for name in (baseline, candidate))

    verdict = judge(old, new, rules)
    output.print_result(verdict.as_json(), verdict.text(), as_json)
    if submission:
        write_submission(verdict, submission.expanduser())
        output.say(f"The submission is in {submission}.")


def _side(name: str, target: str | None, metric: str) -> Side:
    """An asset goes before a folder of the same name, which `./NAME` still reaches."""
    path = Path(name).expanduser()
    is_asset = _ASSET.fullmatch(name) and (not path.exists() or name in Catalog.load().trainables)
    if not is_asset:
        return side_of_logs(path, metric)
    runner = open_runner(target)
    model = find_run(runner.runs, name, runner.settings.scale)
    return StoredSides(runner.runs, Catalog.load(), metric).like(model)
