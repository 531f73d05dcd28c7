"""`speedrun export`: an asset, in a form that needs no speedrun."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from modal_resources.runner import Runner
from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog, find_run
from speedrun_assets.cli import output
from speedrun_assets.cli.options import TargetOption
from speedrun_assets.evaluation import fetch_model
from speedrun_assets.reports.captions import caption, difference
from speedrun_assets.reports.model_card import model_card
from training_code.data.hub.official import OFFICIAL
from training_code.data.spec import SMALL_VOCABS
from training_code.errors import SpeedrunError, unknown
from training_code.runs import layout
from training_code.runs.codec import decode
from training_code.runs.files import publish

_H100_GIB = 80


def export(
    asset: Annotated[str, Argument(help="A recipe. For a model, also ASSET/FINGERPRINT.")],
    to: Annotated[Path, Option(help="The script's file, or the model's folder.")],
    options: dict[str, Any],
    format: Annotated[
        str, Option(help="script: one file, for torch and numpy. transformers: a trained model.")
    ] = "script",
    target: TargetOption = None,
) -> None:
    """Write a recipe as a standalone script, or its newest model as a folder for transformers."""
    decode(Literal["script", "transformers"], format, "format")
    write = _write_script if format == "script" else _write_model
    write(asset, to.expanduser(), Settings.from_env(**options, target=target))


def _write_model(name: str, to: Path, settings: Settings) -> None:
    from training_code.export import exportable, files_of  # numpy is slow to import

    if settings.overrides:
        raise SpeedrunError(
            "--set cannot change a trained model. Name its run as ASSET/FINGERPRINT, "
            "which `speedrun ls` shows."
        )
    runner = Runner(settings)
    run = find_run(runner.runs, name, settings.scale)
    if "/" not in name and settings.scale not in ("auto", run.job.scale):
        raise SpeedrunError(
            f"{name} has no finished run at {settings.scale} scale. Train one with "
            f"`speedrun run {name} --scale {settings.scale}`, or export {run.id}."
        )
    recipe = exportable(run.job)
    if to.is_file() or (to / layout.JOB).exists():
        raise SpeedrunError(f"{to} is {'a file' if to.is_file() else 'a run'}. Name a new folder.")
    if damage := runner.runs.damage(run.result):
        raise SpeedrunError(f"{damage}. Restore it, or train {run.id.asset} again.")
    files = files_of(run.job, fetch_model(runner.store, run) / layout.WEIGHTS)
    config = json.loads(files["config.json"])
    files["README.md"] = model_card(run, recipe, config).encode()
    _publish({to / file: content for file, content in files.items()}, "folder", settings.force)
    output.say(
        f"Wrote {run.id} ({run.job.scale} scale, val_loss {run.result.final.val_loss:.4f}) as "
        f"{config['architectures'][0]}. {to / 'README.md'} shows how to load it. To share it:"
    )
    output.print_text(shlex.join(["hf", "upload", run.id.asset, str(to), "."]))


def _write_script(asset: str, to: Path, settings: Settings) -> None:
    from training_code.standalone import script_of  # Jinja is slow to import

    experiments = Catalog.load().experiments
    if asset not in experiments:
        raise unknown("recipe", asset, experiments, listed=0)
    scale = settings.chosen_scale
    recipe = experiments[asset].resolve(scale, settings.overrides)
    if recipe.stop_at_target:
        raise SpeedrunError("A script trains to its last step. Add --set stop_at_target=false.")
    if recipe.init_from:
        raise SpeedrunError("A script starts from scratch. Add --set init_from=none.")
    changed = {k: new for k, (_, new) in difference(recipe, experiments[asset], scale).items()}
    name = caption(asset, changed).replace("\\", "/").replace('"', "'")  # for a docstring
    fitted = recipe.fitted(1, _H100_GIB if scale == "full" else None)
    text = script_of(fitted, f"{name}, at {scale} scale.").text
    if to.is_dir():
        raise SpeedrunError(f"{to} is a folder. Name a file, or add --format transformers.")
    _publish({to: text.encode()}, "file", settings.force)

    need = recipe.need()
    table = [f"[scripts.{asset}_script]", f"script = {json.dumps(str(to), ensure_ascii=False)}"]
    table += [f"vocab = {need.vocab}"] * (need.vocab in SMALL_VOCABS)
    if scale == "full":
        table.append(f"train_shards = {need.shards_read(OFFICIAL['fineweb'].sizes[1:])}")
    output.say(f"Wrote {len(text.splitlines())} lines. To race it, add this to speedrun.toml:")
    output.print_text("\n".join(table))


def _publish(files: dict[Path, bytes], kind: str, force: bool) -> None:
    """None of them, if one would replace something else."""
    for path, content in files.items():
        if path.exists() and not force and path.read_bytes() != content:
            raise SpeedrunError(f"{path} exists. Name another {kind}, or add --force.")
    for path, content in files.items():
        publish(path, content)
