"""Profiler traces of a few updates: one file a rank, small enough to open in a browser."""

import gzip
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import profile, schedule

from training_code.data.guard import DataGuard
from training_code.engine.checkpoints import read_weights
from training_code.engine.runtime import Runtime
from training_code.engine.wandb_tracker import Tracker
from training_code.families import build_trainer
from training_code.runs import layout, machine, trace_format
from training_code.runs.files import Digest, publish
from training_code.runs.jobs import TraceJob
from training_code.runs.results import TraceResult
from training_code.runs.trace_format import trace_files, trace_name

RECORDED_UPDATES = 4
"""Even, because the record's Adam steps on every other update."""
MAX_EVENTS = 200_000

# What the summary's figures rest on, so the last to go when a trace has too many events.
_ESSENTIAL = {trace_format.ANNOTATION, trace_format.KERNEL, *trace_format.TRANSFERS}


@contextmanager
def profiled(folder: Path, runtime: Runtime) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each update. Collective.

    The first update warms the profiler up, which would otherwise show as ranks that wait, and the
    next few are recorded. On leaving, rank 0 writes every rank's trace to `folder`.
    """
    updates = schedule(wait=0, warmup=1, active=RECORDED_UPDATES, repeat=1)
    with profile(schedule=updates, record_shapes=True) as profiler:

        def next_update() -> None:
            if profiler.step_num == 0:
                runtime.synchronize()  # leaves out the first update's queued kernels
            profiler.step()

        yield next_update
    if profiler.step_num > 1:
        _save(_export(profiler, runtime), folder, runtime)


def trace(job: TraceJob, home: Path, runtime: Runtime) -> TraceResult | None:
    """Profile a few updates from a finished run's weights. Only rank 0 returns the result."""
    if runtime.rank == 0:
        DataGuard(job.data, home)
    torch.manual_seed(job.seed)
    trainer = build_trainer(job.recipe, job.data, home, runtime)
    if runtime.compiled:
        trainer.warm_up()
    trainer.load_weights(read_weights(home / job.of.path / layout.WEIGHTS))
    folder = home / job.of.traces
    with profiled(folder, runtime) as next_update:
        for step in trainer.traced_steps(1 + RECORDED_UPDATES):
            trainer.update(min(step, job.recipe.steps - 1))  # schedules end with the run
            next_update()
    if runtime.rank != 0:
        return None
    tracker = Tracker(job.of, home)  # which adds the traces to the trained run
    tracker.close(summary={})
    if tracker.problem:
        print(tracker.problem, flush=True)
    return TraceResult(
        files={str(job.of.traces / path.name): Digest.of(path) for path in trace_files(folder)},
        device=machine.device_name(runtime.device),
        ranks=runtime.ranks,
        torch_version=str(torch.__version__),
    )


def _export(profiler: profile, runtime: Runtime) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(path))
        content = path.read_bytes()
    with suppress(ValueError):  # kept as it is, to fail the trace's asset and not the training
        document = trace_format.parse(content)
        events = _before(f"{trace_format.STEP_PREFIX}{profiler.step_num}", document["traceEvents"])
        document["traceEvents"] = _most_telling(events, MAX_EVENTS)
        document[trace_format.DROPPED_KEY] = max(0, len(events) - MAX_EVENTS)
        document.setdefault("distributedInfo", {"rank": runtime.rank, "world_size": runtime.ranks})
        content = json.dumps(document, allow_nan=False).encode()
    return gzip.compress(content, compresslevel=6)


def _before(unfinished: str, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the update that a short run never made, and the validation that ran in its place."""
    end = min((e["ts"] for e in events if e.get("name") == unfinished), default=math.inf)
    return [event for event in events if event["ph"] == "M" or event["ts"] < end]


def _most_telling(events: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    def worth(event: dict[str, Any]) -> tuple[bool, bool, float]:
        return event["ph"] == "M", event.get("cat") in _ESSENTIAL, event.get("dur", 0)

    return events if len(events) <= count else sorted(events, key=worth)[-count:]


def _save(own: bytes, folder: Path, runtime: Runtime) -> None:
    """Rank 0 writes for all, because the nodes of a cluster share no live file system."""
    traces = [own] * runtime.ranks
    if runtime.ranks > 1:
        dist.gather_object(own, traces if runtime.rank == 0 else None)
    if runtime.rank != 0:
        return
    for earlier in trace_files(folder):  # an earlier attempt may have had more ranks
        earlier.unlink()
    for rank, content in enumerate(traces):
        publish(folder / trace_name(rank), content)
