"""`speedrun`: a thin convenience over the Dagster assets, with flags and a progress bar."""

import sys

import typer

from speedrun_assets import environment
from speedrun_assets.cli import (
    compare,
    doctor,
    export,
    manage,
    materialize,
    models,
    output,
    plan,
    race,
    traces,
)
from speedrun_assets.cli.options import RUN_FLAGS, with_flags
from training_code.errors import SpeedrunError, explain

_DATA_FLAGS = ("data", "text_column", "encoding", "num_chunks", "shard_tokens", "scale", "target")

app = typer.Typer(
    help="A lab for the NanoGPT speedrun. Start with: speedrun run tyler_step_3",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(with_flags(materialize.run, *RUN_FLAGS))
app.command()(with_flags(plan.plan, *RUN_FLAGS))
app.command()(with_flags(race.race, *RUN_FLAGS))
app.command()(with_flags(materialize.data, *_DATA_FLAGS))
app.command()(manage.ls)
app.command()(manage.attach)
app.command()(manage.cancel)
app.command()(manage.prune)
app.add_typer(traces.app, name="traces")
app.command()(compare.compare)
app.command()(models.sample)
app.command()(models.get)
app.command()(with_flags(export.export, "scale", "overrides", "force"))
app.command()(doctor.doctor)
app.command()(materialize.ui)


def main() -> None:
    try:
        environment.load()
        app(prog_name="speedrun")
    except (SpeedrunError, OSError) as error:
        output.complain(explain(error))
        sys.exit(1)
