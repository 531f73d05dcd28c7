"""How progress reaches whoever is watching."""

from collections.abc import Mapping
from typing import Any

from training_code.runs.events import MEASUREMENTS, Event
from training_code.runs.layout import RunId


class Reporter:
    """This one shows nothing. The terminal and Dagster's log each have their own."""

    def say(self, message: str, *, warning: bool = False) -> None: ...

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Of preparing data."""

    def event(self, run: RunId, event: Event) -> None: ...

    def result(self, figures: Mapping[str, Any], text: str) -> None:
        """An asset's outcome, for programs and for people."""

    def failure(self, asset: str, error: str) -> None:
        """For programs. People hear of it when the command ends."""

    def summary(self, text: str) -> None:
        """Of several assets, to be shown after them all."""

    def wants_to_cancel(self, run: RunId, usd_per_hour: float) -> bool:
        """Asked when the client is interrupted during a cloud job. No leaves the job running."""
        return False


def describe(event: Event) -> str:
    data = event.data
    if event.kind in MEASUREMENTS:
        loss = data.get(name := f"{event.kind}_loss")
        shown = "" if loss is None else f"  {name} {loss:.4f}"
        return f"step {data['step']}/{data['steps']}{shown}  {data['train_time_s']:.1f} s"
    if event.kind == "checkpoint":
        return f"Saved a checkpoint at step {data['step']}."
    return str(data.get("message", event.kind))
