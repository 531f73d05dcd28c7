"""`torchrun -m training_code JOB.json [JOB.json ...]`: run jobs in order, compiling once."""

import gc
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from training_code.engine import failures, job_queue
from training_code.errors import SpeedrunError, explain
from training_code.runs import codec, layout, machine
from training_code.runs.jobs import Job, ScriptJob, TraceJob, TrainJob
from training_code.runs.results import Result

# Long enough for a rank to compile while the others wait at a collective.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def main(specs: list[str]) -> None:
    """Without specs it is a warm worker, which takes jobs as its supervisor queues them."""
    if not specs and job_queue.FOLDER not in os.environ:
        raise SpeedrunError("No job was given. Run: torchrun -m training_code JOB.json")
    jobs = [_open(Path(spec).absolute()) for spec in specs]
    if os.environ.get("SPEEDRUN_DEVICE") == "cuda":
        machine.start_cuda()
    queue = iter(jobs) if jobs else map(_open, job_queue.specs())
    if first := next(queue, None):  # scripts and recipes never share a torchrun
        run = _run_scripts if isinstance(first[0], ScriptJob) else _run_recipes
        run(itertools.chain([first], queue))


def _open(spec: Path) -> tuple[Job, Path]:
    """A job, and the home that its paths are relative to."""
    job = codec.read(Job, spec)
    if not spec.parent.match(str(job.run.path)):
        raise SpeedrunError(f"{spec} is not in its run's folder. Move it to HOME/{job.run.path}.")
    if spec.with_name(layout.RESULT).exists():
        raise SpeedrunError(f"{spec.parent} is finished. Use --force to train it again.")
    return job, spec.parents[len(job.run.path.parts)]


def _run_scripts(jobs: Iterable[tuple[Job, Path]]) -> None:
    """A script sets up its own process group, so these ranks stay out of its way."""
    from training_code.scripts.runner import run_script

    for job, home in jobs:
        assert isinstance(job, ScriptJob)
        _record(run_script(job, home), home / job.run.path)


def _run_recipes(jobs: Iterable[tuple[Job, Path]]) -> None:
    import torch
    import torch.distributed as dist

    from training_code import loop
    from training_code.engine import profiling, stopping
    from training_code.engine.runtime import Runtime

    wanted = os.environ.get("SPEEDRUN_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    if wanted == "cuda" and not torch.cuda.is_available():
        raise SpeedrunError(
            f"This job is for a GPU, but torch {torch.__version__} finds none. Install a CUDA "
            "build of torch that suits the driver, or set SPEEDRUN_DEVICE=cpu."
        )
    if wanted == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=_COLLECTIVE_TIMEOUT, device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
    if dist.get_world_size() > 1:
        stopping.host_group(dist.group.WORLD)  # now, so that a bad interface fails before compiling

    for job, home in jobs:
        assert isinstance(job, TrainJob | TraceJob)
        runtime = Runtime.detect(job.recipe, device)
        if isinstance(job, TraceJob):
            _record(profiling.trace(job, home, runtime), home / job.run.path)
        else:
            try:
                loop.train(job, home, runtime)
            except stopping.StoppedError as stopped:
                print(stopped, flush=True)
        stop = torch.tensor(int(stopping.stop_requested.is_set()), device=device)
        dist.all_reduce(stop)
        if stop:
            break
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    dist.destroy_process_group()


def _record(result: Result | None, run_dir: Path) -> None:
    if result is not None:
        codec.write(run_dir / layout.RESULT, result)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(100_000)  # importing and tracing make millions of objects that all live on
    try:
        main(sys.argv[1:])
    except Exception as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or being stopped could cut the report short
        if not isinstance(error, SpeedrunError):
            traceback.print_exc()
        print(explain(error), file=sys.stderr, flush=True)
        failures.record(f"Rank {os.environ.get('RANK')}", explain(error))
        os._exit(1)  # a clean exit would wait for collectives that the other ranks never join
