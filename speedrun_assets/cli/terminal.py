"""Progress bars and results, for a Dagster run that the command line started."""

import sys
import textwrap
from collections.abc import Mapping
from typing import Any

import typer
from rich import progress

from modal_resources.reporting import Reporter, describe
from speedrun_assets.cli import output
from speedrun_assets.reports.captions import caption
from speedrun_assets.reports.markup import plain
from training_code.runs.events import Event
from training_code.runs.layout import RunId


class Terminal(Reporter):
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._label: str | None = None
        self._summaries: list[str] = []
        self.results: list[Mapping[str, Any]] = []
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            progress.TimeRemainingColumn(),
            console=output.err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # drawing shares the cores with a timed run
            disable=not output.err.is_terminal,
        )

    def say(self, message: str, *, warning: bool = False) -> None:
        self.close()
        output.say(message, warning=warning)

    def progress(self, label: str, done: int, total: int | None) -> None:
        self._show(label, done, total, f"{done / total:.0%}" if total else f"{done:,}")

    def event(self, run: RunId, event: Event) -> None:
        if event.kind == "train":
            self._show(run.asset, event.data["step"], event.data["steps"], describe(event))
            return
        if self._label != run.asset:
            self.close()
        output.say(describe(event), warning=event.kind == "warning")

    def result(self, figures: Mapping[str, Any], text: str) -> None:
        self.close()
        self.results.append(figures)
        if self._as_json:
            output.print_json(figures)
        else:
            name = caption(figures["asset"], figures.get("changes", {}))
            output.out.print(plain(name), style="bold green")
            output.print_text(textwrap.indent(text, "  "))

    def failure(self, asset: str, error: str) -> None:
        if self._as_json:
            self.result({"asset": asset, "status": "failed", "error": error}, "")

    def summary(self, text: str) -> None:
        self._summaries.append(text)

    def sum_up(self) -> None:
        for text in self._summaries:
            (output.say if self._as_json else output.print_text)(text)

    def wants_to_cancel(self, run: RunId, usd_per_hour: float) -> bool:
        self.close()
        if not (sys.stdin.isatty() and output.err.is_terminal):
            return False
        question = f"\n{run} costs about ${usd_per_hour:.2f} an hour. Stop it? No leaves it running"
        try:
            return typer.confirm(question, default=None, err=True)
        except typer.Abort:
            return False

    def close(self) -> None:
        """Take down the bar."""
        if self._label is not None:
            self._bars.stop()
            self._bars.remove_task(self._bars.task_ids[0])
            self._label = None

    def _show(self, label: str, done: int, total: int | None, detail: str) -> None:
        if label != self._label:
            self.close()
            self._label = label
            self._bars.add_task(plain(label), total=total, completed=done, detail=detail)
            self._bars.start()
        self._bars.update(self._bars.task_ids[0], completed=done, total=total, detail=detail)
