"""`speedrun race`: the history of the speedrun, on this machine."""

from typing import Any

from modal_resources.runner import Runner
from modal_resources.settings import Settings
from speedrun_assets.cli import materialize, output
from speedrun_assets.cli.options import JsonOption
from speedrun_assets.reports import leaderboard, leaderboard_page, markup, standings
from training_code.recipes import EXPERIMENTS
from training_code.runs.files import publish
from training_code.runs.layout import RunId

RACERS = {
    name: each for name, each in EXPERIMENTS.items() if each.sprint and each.recipe.track == 1
}


def race(options: dict[str, Any], as_json: JsonOption = False) -> None:
    """Train the ladder and the record, and show what each gains over the one before."""
    results = materialize.run(list(RACERS), options, as_json)
    runner = Runner(Settings.from_env(**options))
    ids = (RunId(r["asset"], r["fingerprint"], r["take"]) for r in results if r["asset"] in RACERS)
    runs = list(map(runner.runs.require_finished, ids))
    entries = [
        leaderboard.Entry(tuple(run for run in runs if run.id.asset == name), experiment)
        for name, experiment in RACERS.items()
    ]
    rows, target = standings.standings(entries), runs[0].job.target_loss
    plot = runner.settings.home_path / "plots" / "race.png"
    publish(plot, leaderboard_page.plot(entries))
    if as_json:
        figures = {"target_loss": target, "standings": list(map(vars, rows)), "plot": str(plot)}
        output.print_json({"asset": "race", **figures})
        return
    title = (
        f"The race to a validation loss of {target}. A gain is over the line before."
        if target
        else "There is no target at this scale and on this data, so these are whole runs."
    )
    caveats = "".join(f"{row.name}: {row.caveat}\n" for row in rows if row.caveat)
    table = markup.text_table(*standings.table(rows))
    output.print_text(f"\n{title}\n\n{table}\n\n{caveats}plot: {markup.nearby(plot)}")
