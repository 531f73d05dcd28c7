"""Threads spin while they wait for each other only as long as no other program wants the cores.

No one spin count suits both cases: sleeping at once costs a quiet machine a third of its speed,
and on a busy one even a brief spin keeps the awaited thread from its core. libgomp reads its count
once, but cuts it to 100 while it has more threads than cores (its manual, under GOMP_SPINCOUNT).
So a second, idle team of threads is the switch. The working team stays, so no sum changes.
"""

import os
import threading
import time

import torch

from training_code.runs import machine

_WINDOW_S = 0.2
_BUSY_SHARE = 0.3
"""Of the time, waiting for a core. Quiet runs wait under a tenth, and crowded ones over half."""


class Spinning:
    def __init__(self) -> None:
        self._since, self._queued_s = time.monotonic(), machine.queued_s(os.getpid())
        self._idle_team: threading.Thread | None = None
        self._dismissed = threading.Event()

    def adapt(self) -> None:
        """Call it between updates."""
        now = time.monotonic()
        if now - self._since < _WINDOW_S:
            return
        queued_s = machine.queued_s(os.getpid())
        busy = queued_s - self._queued_s > _BUSY_SHARE * (now - self._since)
        if not busy:
            self.close()
        elif self._idle_team is None:
            self._dismissed.clear()
            self._idle_team = threading.Thread(target=self._hold_a_team, name="idle team")
            self._idle_team.start()
        self._since, self._queued_s = now, queued_s

    def close(self) -> None:
        if self._idle_team:
            self._dismissed.set()
            self._idle_team.join()
            self._idle_team = None

    def _hold_a_team(self) -> None:
        torch.ones(2**17)  # a thread's first parallel operator starts its team, which ends with it
        self._dismissed.wait()
