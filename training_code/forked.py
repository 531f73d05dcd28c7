"""The entry point of a rank that torchrun has forked, and that so finds torch imported.

It is `python -m training_code`, made to begin and end as a process of its own would.
"""

import atexit
import gc
import os
import runpy
import signal
import traceback
from pathlib import Path

PROCESS_NAME = "speedrun-rank"
"""Tells it from torchrun. To other processes, a fork shows its parent's command and environment."""


def main() -> None:
    launcher = os.getppid()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    Path("/proc/self/comm").write_text(PROCESS_NAME)
    gc.freeze()  # a collection would write to the shared pages, and so copy them
    try:
        runpy.run_module("training_code", run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if leaving.code:  # without a failure, torchrun waits until its rank returns
            raise
    except BaseException:  # torchrun would bury an error in its log, and swallow an interrupt
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        atexit._run_exitfuncs()
    if os.getppid() != launcher:
        os._exit(0)  # a rank that returns waits until torchrun dismisses it


if __name__ == "__main__":
    main()
