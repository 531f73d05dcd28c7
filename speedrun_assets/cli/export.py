"""`speedrun export`: an asset, in a form that needs no speedrun."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from speedrun_assets.cli import output
from speedrun_assets.reports.captions import caption, difference
from training_code.data.hub.official import OFFICIAL
from training_code.data.spec import SMALL_VOCABS
from training_code.errors import SpeedrunError, unknown
from training_code.runs.codec import decode
from training_code.runs.files import publish

_H100_GIB = 80


def export(
    asset: Annotated[str, Argument(help="A step of the ladder, track_3, or a recipe of yours.")],
    to: Annotated[Path, Option(help="The file to write.")],
    options: dict[str, Any],
    format: Annotated[str, Option(help="script: one file, for torch and numpy.")] = "script",
) -> None:
    """Write a recipe as a standalone script, to read or to hand in."""
    from training_code.standalone import script_of  # Jinja is slow to import

    decode(Literal["script"], format, "format")
    settings, experiments = Settings.from_env(**options), Catalog.load().experiments
    if asset not in experiments:
        raise unknown("recipe", asset, experiments, listed=0)
    scale = settings.chosen_scale
    recipe = experiments[asset].resolve(scale, settings.overrides)
    if recipe.stop_at_target:
        raise SpeedrunError("A script trains to its last step. Add --set stop_at_target=false.")
    changed = {k: new for k, (_, new) in difference(recipe, experiments[asset], scale).items()}
    name = caption(asset, changed).replace("\\", "/").replace('"', "'")  # for a docstring
    fitted = recipe.fitted(1, _H100_GIB if scale == "full" else None)
    text = script_of(fitted, f"{name}, at {scale} scale.").text
    if to.is_dir() or (to.exists() and to.read_bytes() != text.encode() and not settings.force):
        remedy = "Name a file." if to.is_dir() else "Name another file, or add --force."
        raise SpeedrunError(f"{to} exists. {remedy}")
    publish(to, text)

    need = recipe.need()
    table = [f"[scripts.{asset}_script]", f"script = {json.dumps(str(to), ensure_ascii=False)}"]
    table += [f"vocab = {need.vocab}"] * (need.vocab in SMALL_VOCABS)
    if scale == "full":
        table.append(f"train_shards = {need.shards_read(OFFICIAL['fineweb'].sizes[1:])}")
    output.say(f"Wrote {len(text.splitlines())} lines. To race it, add this to speedrun.toml:")
    output.print_text("\n".join(table))
