"""Running the `speedrun` and `dagster` commands as a user would."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from speedrun_assets.instance import HOOK, dagster_home

BIN = Path(sys.executable).parent


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        """Of a command that succeeded with `--json`."""
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        (only,) = self.lines
        return only

    @property
    def refusal(self):
        """The message of a command that failed as it should for a user's mistake."""
        assert self.code == 1, self.err
        assert "Traceback" not in self.err
        return self.err


def environment(home, **variables):
    ours = {"SPEEDRUN_HOME": str(home), "SPEEDRUN_SCALE": "smoke"}
    if not HOOK.exists():  # `make` did not set up this Python
        ours["DAGSTER_HOME"] = str(dagster_home(Path(home)))
        ours["DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME"] = "speedrun_assets"
    return os.environ | ours | variables


def _run(program, args, home, cwd, variables):
    done = subprocess.run(
        [BIN / program, *map(str, args)],
        env=environment(home, **variables),
        cwd=cwd or Path(home).parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def speedrun(*args, home, cwd=None, **variables):
    """In a process of its own, at smoke scale, in the folder that holds `home`."""
    return _run("speedrun", args, home, cwd, variables)


def dagster(*args, home, cwd=None, **variables):
    return _run("dagster", args, home, cwd, variables)


def invoke(*args, home, cwd=None, **variables):
    """Like `speedrun`, but in this process, which saves importing Dagster again."""
    from speedrun_assets.cli import main

    out, err, code = io.StringIO(), io.StringIO(), 0
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.dict(os.environ, environment(home, **variables)),
        mock.patch.object(sys, "argv", ["speedrun", *map(str, args)]),
        contextlib.chdir(cwd or Path(home).parent),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit_:
            code = exit_.code or 0
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
    return Outcome(code, out.getvalue(), err.getvalue())
