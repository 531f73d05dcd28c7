"""The flags that `run` and `plan` share."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from speedrun_assets.cli.output import JsonOption, TargetOption
from training_code.errors import SpeedrunError

Command = Callable[[list[str], dict[str, Any], bool], None]
"""Takes the assets' names, the resource's options, and whether to print JSON."""

ScaleOption = Annotated[str | None, Option(help="smoke, tiny (the local default) or full.")]
DataOption = Annotated[
    str | None, Option(help="builtin, fineweb, fineweb-edu, a path, a glob or an hf:// address.")
]
ShardTokensOption = Annotated[int | None, Option(help="Tokens in each shard of a corpus.")]


def with_run_options(command: Command) -> Callable[..., None]:
    """Each flag is the resource's field of the same name, and None leaves its default."""

    def parse(
        assets: Annotated[list[str], Argument(help="Such as tyler_step_3, or '*' for all.")],
        target: TargetOption = None,
        scale: ScaleOption = None,
        data: DataOption = None,
        pairs: Annotated[str | None, Option(help="Sentence pairs for ddp_basic.")] = None,
        shard_tokens: ShardTokensOption = None,
        overrides: Annotated[
            list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe field.")
        ] = None,
        seed: Annotated[int | None, Option(help="The first seed. Default: 0.")] = None,
        runs: Annotated[int | None, Option(help="Train this many seeds in one job.")] = None,
        notes: Annotated[str | None, Option(help="Kept with the result.")] = None,
        gpu: Annotated[str | None, Option(help="Type and count, such as H100:8.")] = None,
        procs: Annotated[int | None, Option(help="Ranks on each node.")] = None,
        nodes: Annotated[int | None, Option(help="Machines in the cluster.")] = None,
        launcher: Annotated[str | None, Option(help="torchrun (the default) or ray.")] = None,
        ray_dashboard: Annotated[
            bool | None, Option("--ray-dashboard", help="Make Ray's dashboard public.")
        ] = None,
        dockerfile: Annotated[str | None, Option(help="Build Modal's image from this.")] = None,
        max_cost_usd: Annotated[
            float | None, Option("--max-cost", metavar="USD", help="For all assets. Default: 20.")
        ] = None,
        prices: Annotated[str | None, Option(help="A TOML file of hourly prices.")] = None,
        timeout_s: Annotated[
            int | None, Option("--timeout", metavar="SECONDS", help="Save and stop after this.")
        ] = None,
        checkpoint_every: Annotated[
            int | None, Option(metavar="STEPS", help="Default: 30 s on CPUs, 120 s on GPUs.")
        ] = None,
        resume: Annotated[
            str | None, Option(metavar="FINGERPRINT", help="Continue that interrupted run here.")
        ] = None,
        force: Annotated[
            bool | None, Option("--force", help="Train again, and keep the earlier result.")
        ] = None,
        profiler: Annotated[
            bool | None, Option("--profiler", help="Also materialize the traces.")
        ] = None,
        hellaswag: Annotated[str | None, Option(help="A HellaSwag file, for NAME_eval.")] = None,
        hellaswag_rows: Annotated[int | None, Option(help="Rows to score, or 0.")] = None,
        as_json: JsonOption = False,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("assets", "as_json", "command")}
        command(assets, options | {"overrides": _pairs_of(overrides or [])}, as_json)

    parse.__doc__ = command.__doc__
    return parse


def _pairs_of(assignments: list[str]) -> dict[str, str]:
    pairs = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SpeedrunError(f"--set takes KEY=VALUE, such as steps=200, not {assignment!r}.")
        pairs[key.strip()] = value
    return pairs
