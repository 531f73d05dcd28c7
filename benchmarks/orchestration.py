"""What the machinery around training costs: reusing a result, and saving checkpoints."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from speedrun_assets.instance import dagster_home
from training_code.runs import events, layout

ROUNDS = 5
_EMPTY_ASSET = "import dagster as dg\n\n@dg.asset\ndef empty() -> None: ...\n"


def main() -> None:
    os.environ.pop("DAGSTER_HOME", None)  # these runs do not belong in the user's history
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "nothing.py").write_text(_EMPTY_ASSET)
        first_s = _materialize(folder, "speedrun_assets", "tyler_step_3")
        (stream,) = (folder / "home").glob(f"{layout.RUNS}/*/*/{layout.EVENTS}")
        history = events.parse(stream.read_bytes())
        rounds = [
            (
                _materialize(folder, "speedrun_assets", "tyler_step_3"),
                _materialize(folder, "nothing", "empty"),
            )
            for _ in range(ROUNDS)
        ]

    saves = [event.data["seconds"] for event in history if event.kind == "checkpoint"]
    train_s = max(event.data.get("train_time_s", 0.0) for event in history)
    again_s, empty_s = map(median, zip(*rounds, strict=True))
    print(f"tyler_step_3 from nothing: {first_s:.0f} s, {train_s:.0f} s of it training")
    print(f"Saving {len(saves)} checkpoints: {sum(saves) / train_s:.2%} of the training time")
    print(
        f"Materializing it again: {again_s:.2f} s, against {empty_s:.2f} s for an empty asset: "
        f"{again_s / empty_s:.2f}"
    )


def _materialize(folder: Path, module: str, asset: str) -> float:
    home = folder / "home"
    clean = {k: v for k, v in os.environ.items() if not k.startswith("SPEEDRUN_")}
    variables = clean | {"SPEEDRUN_HOME": str(home), "DAGSTER_HOME": str(dagster_home(home))}
    command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", module]
    began = time.perf_counter()
    done = subprocess.run(
        [*command, "--select", asset], cwd=folder, env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
