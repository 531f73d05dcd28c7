"""One Dagster instance for `speedrun`, `dagster asset materialize` and `dagster dev`."""

import errno
import os
import re
import shlex
import sqlite3
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from filelock import FileLock

from modal_resources.home import keep_out_of_git
from speedrun_assets import environment
from training_code.errors import SpeedrunError
from training_code.runs import telemetry
from training_code.runs.files import publish, short_hash

if TYPE_CHECKING:
    from dagster import DagsterInstance

DATABASES = ("history/runs.db", "history/runs/index.db", "schedules/schedules.db")
"""In the order in which they are created."""
_ROOM_BYTES = 2**21  # about what one Dagster run adds to them

_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  runs:
    # speedrun limits its own jobs, with locks that a killed process cannot leave behind.
    max_concurrent_runs: -1
"""

HOOK = Path(sysconfig.get_path("purelib"), "speedrun_dagster.pth")
_HOOK_LINE = (
    "import os, sys; {'dagster', 'dg'} & {*map(os.path.basename, sys.orig_argv[1:3])}"
    " and __import__('speedrun_assets.instance').instance.point_dagster_here()\n"
)


class StorageError(SpeedrunError):
    """Dagster cannot keep its history."""

    def __init__(self, finding: str, mend: str) -> None:
        super().__init__(f"{finding} Run `{mend}`, and then the same command.")
        self.finding, self.mend = finding, mend


def own_folder(home: Path) -> Path:
    return home / "dagster"


def dagster_folder(home: Path) -> Path:
    """`DAGSTER_HOME` if it is set, and otherwise a folder in `home`."""
    return Path(os.environ.get("DAGSTER_HOME") or own_folder(home)).expanduser().absolute()


def dagster_home(home: Path) -> Path:
    """The same, set up on first use and known to work, by a path that Dagster can take."""
    keep_out_of_git(home)
    folder = dagster_folder(home)
    require_usable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = folder / "dagster.yaml"
    if not (settings.exists() or os.environ.get("DAGSTER_HOME")):
        publish(settings, _SETTINGS)
    stored_elsewhere = settings.exists() and b"storage:" in settings.read_bytes()
    with _creating(folder):
        complete = stored_elsewhere or all((folder / name).exists() for name in DATABASES)
    if not complete:
        with opened(folder):
            pass
    return _fit_for_an_address(folder)


@contextmanager
def opened(folder: Path, **overrides: Any) -> "Iterator[DagsterInstance]":
    """The instance in `folder`. A fault of its databases within the block becomes one message."""
    from dagster import DagsterInstance
    from dagster._core.instance.ref import InstanceRef
    from sqlalchemy.exc import DatabaseError

    reference = InstanceRef.from_dir(str(_fit_for_an_address(folder)), overrides=overrides)
    try:
        with _creating(folder):
            instance = DagsterInstance.from_ref(reference)
            _ = instance.run_storage, instance.event_log_storage, instance.schedule_storage
        with instance:
            yield instance
    except DatabaseError as error:
        require_usable(folder, thorough=True)
        raise SpeedrunError(
            f"Dagster cannot use its database for {folder}: {error.orig}. "
            "`speedrun doctor` checks the disk. Then run the same command."
        ) from None


def require_usable(folder: Path, *, thorough: bool = False) -> None:
    """`thorough` reads every page of the databases. It changes nothing."""
    databases = [folder / name for name in DATABASES if os.path.isfile(folder / name)]  # noqa: PTH113
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    variable = "DAGSTER_HOME" if os.environ.get("DAGSTER_HOME") else "SPEEDRUN_HOME"
    for path in (nearest, *databases, *(database.parent for database in databases)):
        if not os.access(path, os.W_OK):
            raise StorageError(f"{path} is read-only.", f"export {variable}=ANOTHER_FOLDER")
    try:
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(bytes(_ROOM_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"The disk is full at {nearest}.", "speedrun prune") from None
        finding = f"{nearest} cannot be written to: {error.strerror}."
        raise StorageError(finding, f"export {variable}=ANOTHER_FOLDER") from None
    for path in databases:
        if damage := _damage(path, thorough):
            raise StorageError(
                f"{path} is damaged: {damage}. It holds only Dagster's history, and no result.",
                shlex.join(["mv", str(path), f"{path}.damaged"]),
            )


def _damage(path: Path, thorough: bool) -> str | None:
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_master")
            if thorough and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return "a page is malformed"
    except sqlite3.OperationalError:  # it is busy, which says nothing about its contents
        return None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None


def _creating(folder: Path) -> FileLock:
    """Two first commands would race to create Dagster's tables."""
    return FileLock(folder / ".lock")


def _fit_for_an_address(folder: Path) -> Path:
    """Dagster pastes the path into a URL unquoted. If that would misread it, a link stands in."""
    if "?" not in str(folder) and unquote(str(folder)) == str(folder):
        return folder
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    link = caches / "speedrun" / f"dagster-{short_hash(str(folder))}"
    if not re.search("[?%]", str(link)):
        with suppress(OSError):  # it is there already, or the message below says what to do
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)
    if link.resolve() != folder.resolve():
        finding = (
            f"Dagster cannot keep its history in {folder}, because of the ? or % in that path."
        )
        raise StorageError(finding, "export DAGSTER_HOME=ANOTHER_FOLDER")
    return link


def point_dagster_here() -> None:
    """Give a plain `dagster` or `dg` our instance and our code. Python calls it at start-up.

    Dagster has no file that could say the same: `dagster asset materialize` ignores
    `workspace.yaml`, and reads `.env` too late.
    """
    try:
        os.environ.update(environment.from_file() | telemetry.OFF)
        home = Path(os.environ.get("SPEEDRUN_HOME") or ".speedrun").expanduser().absolute()
        os.environ["DAGSTER_HOME"] = str(dagster_home(home))
    except SpeedrunError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # this early, Python would print an exception and carry on
    if not {"-f", "--python-file", "--package-name"} & set(sys.orig_argv):
        os.environ.setdefault("DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME", "speedrun_assets")


if __name__ == "__main__":  # `make` runs this once, for its own virtual environment
    HOOK.write_text(_HOOK_LINE)
