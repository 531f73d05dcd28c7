"""A folder to hand in: every log, and the statistics."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

from speedrun_assets.compare.sides import Side
from speedrun_assets.compare.verdict import Verdict
from speedrun_assets.reports import markup
from training_code.errors import SpeedrunError

_FOLDERS = {"baseline": "baseline", "candidate": "this_pr"}
"""As upstream's records name them."""


def write_submission(verdict: Verdict, folder: Path) -> None:
    """The folder appears whole or not at all, and never replaces one that holds anything."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise SpeedrunError(f"{folder} is not empty. Name a new folder for the submission.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            draft = Path(scratch, "submission")
            _write(verdict, draft)
            draft.replace(folder)
    except OSError as error:
        raise SpeedrunError(f"Cannot write {folder}: {error}. Name another folder.") from None


def _write(verdict: Verdict, folder: Path) -> None:
    rows = []
    facts: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(_FOLDERS.values(), ""))
    for role, figures in verdict.sides.items():
        side, place = figures.side, _FOLDERS[role]
        (folder / place).mkdir(parents=True)
        for name, read in side.logs.items():
            with (folder / place / _file_name(name)).open("xb") as file:
                file.write(read())
        for fact, value in _facts(side).items():
            facts[fact][place] = value
        for run in side.outcomes:
            time = "" if run.train_time_s is None else f"{run.train_time_s:.3f}"
            rows.append([place, run.name, run.steps, f"{run.val_loss:.4f}", time])

    rules = verdict.rules
    title = f"{verdict.candidate.side.name} against {verdict.baseline.side.name}"
    terms = f"Track {rules.track}, judged by {rules.metric}." + rules.same_maths * (
        " This change is to systems alone and leaves the maths as it was, so the test of the loss "
        "is waived."
    )
    stated = [[fact, *by_side.values()] for fact, by_side in facts.items() if any(by_side.values())]
    sections = (
        f"# {markup.markdown(title)}",
        markup.markdown(terms),
        verdict.markdown().strip(),
        "## Set-up\n\n" + markup.markdown_table(["", *_FOLDERS.values()], stated) if stated else "",
        "## Runs\n\n" + markup.markdown_table(["Folder", "Run", "Steps", "Loss", "Time (s)"], rows),
    )
    (folder / "README.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")
    (folder / "verdict.json").write_text(json.dumps(verdict.as_json(), indent=2) + "\n")


def _facts(side: Side) -> dict[str, str]:
    def stated(field: str) -> str:
        values = (getattr(run.setup, field) for run in side.outcomes)
        return ", ".join(dict.fromkeys(str(value) for value in values if value is not None))

    setup = {"Hardware": "hardware", "PyTorch": "torch_version", "Seeds": "seed"}
    return side.facts | {fact: stated(field) for fact, field in setup.items()}


def _file_name(name: str) -> str:
    """Upstream's logs end in .txt, and the folders of a nested name become a prefix."""
    return name.removesuffix(".txt").replace("/", "-") + ".txt"
