"""How a forked rank ends, with stand-ins for the trainer and for torchrun."""

import subprocess
import sys

import pytest

from training_code import forked

_LAUNCHER = """
import multiprocessing, runpy, signal, sys

def rank():
    runpy.run_path(sys.argv[1], run_name="__main__")
    print("returned")

signal.signal(signal.SIGTERM, signal.SIG_IGN)
process = multiprocessing.get_context("fork").Process(target=rank)
process.start()
process.join()
print(process.exitcode)
"""
_ORPHANED = """
parent = os.getppid()
os.kill(parent, 9)
while os.getppid() == parent: pass
print("saved")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")
@pytest.mark.parametrize(
    ("trainer", "printed", "error"),
    [
        ("print(open('/proc/self/comm').read())", f"{forked.PROCESS_NAME} returned 0", ""),
        ("atexit.register(print, 'tidied')", "tidied returned 0", ""),
        ("sys.exit()", "returned 0", ""),
        ("sys.exit(3)", "3", ""),
        ("os.kill(os.getpid(), 15)", "-15", ""),
        ("raise KeyboardInterrupt", "1", "KeyboardInterrupt"),
        ("import absent", "1", "ModuleNotFoundError: No module named 'absent'"),
        (_ORPHANED, "saved", ""),
    ],
)
def test_a_rank_returns_or_fails_and_never_leaves_its_launcher_waiting(
    tmp_path, trainer, printed, error
):
    (package := tmp_path / "training_code").mkdir()
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(f"import atexit, os, sys\n{trainer}")
    command = [sys.executable, "-u", "-c", _LAUNCHER, forked.__file__]

    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.stdout.split() == printed.split()
    assert ended.stderr.rstrip().rpartition("\n")[2] == error
    assert "Process ForkProcess" not in ended.stderr, "the launcher had to catch it"
