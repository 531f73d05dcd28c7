"""What a full home costs the commands that read it: CPU time at 3,000 runs, and at ten."""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.ratios import report
from modal_resources.planning.request import resolve
from modal_resources.runner import Runner
from modal_resources.settings import Settings
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.layout import RunId

SIZES = (3000, 10)
ROUNDS = 5
COMMANDS = ("ls", "plan tyler_step_3 --runs 20")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        homes = [Path(scratch, str(size)) for size in SIZES]
        _cpu_s("run tyler_step_3", first := Path(scratch, "first"))
        for home, size in zip(homes, SIZES, strict=True):
            _fill(home, size, first)
        for command in COMMANDS:
            rounds = [[_cpu_s(command, home) for home in homes] for _ in range(ROUNDS)]
            full, small = map(median, zip(*rounds, strict=True))
            report(f"{command}, at {SIZES[0]:,} runs", 1000 * full, 1000 * small, "ms", at_most=3)


def _fill(home: Path, size: int, first: Path) -> None:
    """With copies of the one real run in `first`: ten seeds at each of many learning rates."""
    settings = Settings(home=str(first), scale="smoke", runs=10)
    [real] = Runner(settings).runs.finished()
    for rate in range(size // 10):
        settings = replace(settings, overrides={"adam_lr": (rate + 1) / 10_000})
        for request in resolve(EXPERIMENTS[real.id.asset], settings):
            run = RunId(real.id.asset, request.key.fingerprint)
            job = replace(real.job, run=run, seed=request.seed, recipe=request.work)  # type: ignore[call-arg]
            files = {str(run.path / Path(p).name): d for p, d in real.result.files.items()}
            records = {layout.JOB: job, layout.RESULT: replace(real.result, files=files)}
            (home / run.path).mkdir(parents=True)
            for name, record in records.items():
                (home / run.path / name).write_text(codec.dumps(record))
            for file in (first / real.id.path).iterdir():
                if file.is_file() and file.name not in records:
                    os.link(file, home / run.path / file.name)


def _cpu_s(command: str, home: Path) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    clean = {k: v for k, v in os.environ.items() if not k.startswith(("SPEEDRUN_", "DAGSTER_"))}
    variables = clean | {"SPEEDRUN_HOME": str(home), "SPEEDRUN_SCALE": "smoke"}
    before = spent()
    done = subprocess.run(
        [sys.executable, "-m", "speedrun_assets", *command.split()],
        cwd=home.parent,
        env=variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return spent() - before


if __name__ == "__main__":
    main()
