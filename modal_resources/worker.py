"""Runs that are chosen one after another, on ranks that stay up between them."""

from pathlib import PurePosixPath
from types import TracebackType
from typing import Self

from modal_resources.planning.budget import Plan
from modal_resources.planning.request import NO_SOURCE, RunRequest
from modal_resources.reporting import Reporter
from modal_resources.runner import Runner
from training_code.runs.codec import encode
from training_code.runs.files import short_hash


class WarmWorker:
    """A client that comes back with the same `purpose` finds it again, while it still waits."""

    def __init__(self, runner: Runner, purpose: str, reporter: Reporter) -> None:
        self._runner, self._purpose, self._reporter = runner, purpose, reporter
        self._data: set[PurePosixPath] = set()
        self._name: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if self._name:  # after an interruption its job may have been left running
            self._runner.backend.dismiss(self._name, wait=kind is None)

    def provide(self, request: RunRequest) -> None:
        """Prepare data. A container sees only what was there when it started."""
        if request.source == NO_SOURCE:
            return
        need, progress = request.work.need(), self._reporter.progress
        self._data |= self._runner.backend.prepare(request.source, need, progress).hashes.keys()

    def carry_out(self, plan: Plan, cap_usd: float | None) -> None:
        """`cap_usd` covers this run and all that follow it."""
        request, runner = plan.request, self._runner
        if plan.decision.action == "reuse":
            return
        self.provide(request)
        machine = [encode(request.hardware), encode(request.environment), request.key.code]
        name = short_hash([self._purpose, *machine, sorted(map(str, self._data))])
        if self._name not in (None, name):
            runner.backend.dismiss(self._name, wait=True)
        self._name = name
        runner.carry_out([plan], self._reporter, carry_on=True, worker=name, max_cost_usd=cap_usd)
