"""Samples and scores for a finished run, from a child process, since this one has no torch."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from modal_resources.backend import Store
from modal_resources.runs import FinishedRun
from modal_resources.settings import Settings
from modal_resources.supervisor.launchers import CODE_ROOT, python_path
from training_code.errors import SpeedrunError
from training_code.runs import codec, layout
from training_code.runs.eval_queries import Answer, HellaSwagQuery, Query, Sampling
from training_code.runs.files import sha256_of, short_hash

PROMPTS = ("The meaning of life is", "Here is how it works:", "def main():")
_SAMPLING = Sampling(max_tokens=48)
_DEFAULT_ROWS = {"smoke": 16, "tiny": 200, "sprint": 200, "full": 1000}
_FOLDER = "evaluations"


def evaluate(store: Store, run: FinishedRun, settings: Settings) -> Answer:
    """Samples, and a score on the HellaSwag file, or else the hub's. A whole answer is kept."""
    home, hellaswag, rows = settings.home_path, settings.hellaswag, settings.hellaswag_rows
    rows = _DEFAULT_ROWS[run.job.scale] if rows is None else rows
    file = Path(hellaswag).expanduser() if hellaswag else home / _FOLDER / "hellaswag.parquet"
    source = hellaswag  # an unreadable file is the child's to report, beside the samples
    with suppress(OSError):
        source = hellaswag and sha256_of(file)
    code = [sha256_of(path) for path in sorted(CODE_ROOT.glob("training_code/evaluation/*.py"))]
    asked = [run.result.weights_sha256, source, rows, PROMPTS, vars(_SAMPLING), code]
    kept = home / _FOLDER / run.id.asset / f"{run.id.name}-{short_hash(asked)}.json"
    with suppress(OSError, SpeedrunError):
        return codec.read(Answer, kept)

    run_dir = fetch_model(store, run)
    query = HellaSwagQuery(rows=rows, file=str(file), from_hub=not hellaswag) if rows else None
    answer = ask(run_dir, PROMPTS, _SAMPLING, query)
    if answer.problem is None:
        codec.write(kept, answer)
    return answer


def sample_of(store: Store, run: FinishedRun) -> str:
    return ask(fetch_model(store, run), ("We",), Sampling(temperature=0.7)).samples[0]


def fetch_model(store: Store, run: FinishedRun) -> Path:
    """A folder on this machine that `load_model` can open."""
    if run.result.weights_sha256 is None:
        raise SpeedrunError(
            f"{run.id.asset} is a script, whose model only it can load. Use a recipe."
        )
    try:
        files = store.fetch([run.id.path / n for n in (layout.JOB, layout.RESULT, layout.WEIGHTS)])
    except FileNotFoundError:
        raise SpeedrunError(
            f"{store.locate(run.id.path / layout.WEIGHTS)} has been deleted. "
            f"Train it again with `speedrun run {run.id.asset}`."
        ) from None
    return files[0].parent


def ask(
    run_dir: Path,
    prompts: tuple[str, ...],
    sampling: Sampling,
    hellaswag: HellaSwagQuery | None = None,
) -> Answer:
    """Raises unless there is at least a sample for each prompt."""
    query = Query(run_dir=str(run_dir), prompts=prompts, sampling=sampling, hellaswag=hellaswag)
    child = subprocess.run(
        [sys.executable, "-P", "-m", "training_code.evaluation"],
        input=codec.dumps(query).encode(),
        env=os.environ | {"PYTHONPATH": python_path(CODE_ROOT)},
        capture_output=True,
        check=False,
    )
    if child.returncode:
        complaint = child.stderr.decode(errors="replace").strip()[-2000:]
        raise SpeedrunError(
            f"Evaluating {run_dir} ended with status {child.returncode}. "
            + (complaint or "It may have run out of memory: close other programs and try again.")
        )
    answer = codec.loads(Answer, child.stdout, "The evaluation's answer")
    if not answer.samples:
        raise SpeedrunError(answer.problem)
    return answer
