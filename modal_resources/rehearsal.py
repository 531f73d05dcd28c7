"""A recipe's own code is tried on this machine before a GPU is paid for."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from modal_resources.backend import Environment
from modal_resources.supervisor.launchers import CODE_ROOT, python_path
from training_code.errors import SpeedrunError
from training_code.recipes.gpt import GPTRecipe
from training_code.runs import codec

_PATIENCE_S = 1800


def rehearse(recipe: GPTRecipe, environment: Environment) -> None:
    from modal_resources.cloud.images import pins

    assert recipe.code
    installed = {pin.partition("==")[0].replace("-", "_") for pin in pins("training")}
    missing = recipe.code.imports - installed - sys.stdlib_module_names - {"training_code"}
    if missing and not environment.dockerfile:
        raise SpeedrunError(
            f"{recipe.code.name} imports {', '.join(sorted(missing))}, which Modal's image lacks. "
            "Copy what it needs into the file, or install it with --dockerfile."
        )
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "error")
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-m", "training_code.ideas", report],
                input=codec.dumps(recipe).encode(),
                env=os.environ | {"PYTHONPATH": python_path(CODE_ROOT)},
                cwd=folder,
                capture_output=True,
                timeout=_PATIENCE_S,
            )
            cause = child.returncode and f"It ended with status {child.returncode}."
        except subprocess.TimeoutExpired:
            cause = f"It took over {_PATIENCE_S // 60} minutes."
        if cause:
            cause = report.read_text(encoding="utf-8") if report.exists() else cause
            raise SpeedrunError(f"Nothing was launched, because the rehearsal failed. {cause}")
