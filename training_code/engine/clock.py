"""The one clock: every update is on it, and compiling, validating and saving are off it."""

import os
import time

from training_code.engine.runtime import Runtime
from training_code.runs import machine


class Clock:
    def __init__(self, runtime: Runtime, elapsed_s: float, queued_s: float = 0.0) -> None:
        self._runtime, self._banked_s = runtime, elapsed_s
        self._since: float | None = None
        self.queued_s, self._queued_before_s = queued_s, 0.0
        """Of its time, how long this rank's threads have waited for a core that others had."""

    @property
    def elapsed_s(self) -> float:
        """Exact when stopped. While it runs, a GPU may be a little behind this reading."""
        return self._banked_s + (0.0 if self._since is None else time.perf_counter() - self._since)

    def start(self) -> None:
        if self._since is None:
            self._runtime.synchronize()
            self._queued_before_s = machine.queued_s(os.getpid())
            self._since = time.perf_counter()

    def stop(self) -> None:
        self._runtime.synchronize()
        running, self._banked_s, self._since = self._since is not None, self.elapsed_s, None
        if running and machine.has_cores_of_its_own(self._runtime.device, self._runtime.ranks):
            self.queued_s += max(machine.queued_s(os.getpid()) - self._queued_before_s, 0.0)

    def set(self, elapsed_s: float) -> None:
        self._banked_s = elapsed_s
        self._since = self._since and time.perf_counter()
