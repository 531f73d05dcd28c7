"""The folder on this machine, beyond the three that a target's store has too."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from training_code.runs import layout

CACHE = PurePosixPath("cache")
DOWNLOADS = PurePosixPath("downloads")
"""Copies of files on Modal. They are kept apart, so that none passes for a run of this machine."""
USED_MODAL = ".used-modal"
"""In a home whose user has results there, which the leaderboard then looks for."""

# By name and not as `*`, because a home can be a folder that holds a project too.
_OURS = (
    *(*layout.VOLUMES, CACHE, DOWNLOADS, USED_MODAL, ".gitignore", "dagster", "evaluations"),
    *("leaderboard.html", "locks", "plots", "spending", "submissions"),
)


def keep_out_of_git(home: Path) -> None:
    """A home holds the user's corpora, and copies of their scripts' files."""
    with suppress(OSError):  # it has one, or whatever writes next will say what is wrong
        home.mkdir(parents=True, exist_ok=True)
        with (home / ".gitignore").open("x", encoding="utf-8") as file:
            file.writelines(f"/{name}\n" for name in _OURS)
