import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.launches import eventually
from training_code.engine import spinning


@pytest.fixture
def wait(monkeypatch):
    """Lets a second pass, of which the threads spend a share waiting for a core."""
    clock = SimpleNamespace(now=0.0, queued_s=0.0)
    monkeypatch.setattr(spinning, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(spinning.machine, "queued_s", lambda _: clock.queued_s)

    def second(share):
        clock.now, clock.queued_s = clock.now + 1, clock.queued_s + share

    return second


def idle_teams():
    return sum(thread.name == "idle team" for thread in threading.enumerate())


def test_there_is_one_idle_team_while_the_machine_is_busy(wait):
    seen = []
    with closing(spinning.Spinning()) as switch:
        for share in (0.1, 0.8, 0.6, 0.02, 0.9):
            wait(share)
            switch.adapt()
            seen.append(idle_teams())
    assert (seen, idle_teams()) == ([0, 1, 1, 0, 1], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
def test_openmp_starts_threads_for_it_and_ends_them(wait, request):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    before = threads()
    with closing(spinning.Spinning()) as switch:
        wait(1.0)
        switch.adapt()
        eventually(lambda: len(threads() - before) >= 3, within_s=30)
        team = threads() - before
    eventually(lambda: len(team - threads()) >= 3, within_s=30)
