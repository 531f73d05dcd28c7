"""Jobs for `ddp_basic`, the quickest recipe that there is to train."""

import torch

from training_code import layout, records
from training_code.data import pairs
from training_code.jobs import TraceJob, TrainJob
from training_code.layout import RunId
from training_code.recipes.ddp_basic import DDP_BASIC
from training_code.runtime import Runtime

CPU = Runtime(device=torch.device("cpu"))


def pairs_job(home, fingerprint="a" * 16, changes=None, **fields):
    """A smoke-scale job, with its data and its job.json in `home`."""
    recipe, root = DDP_BASIC.resolve("smoke", changes), home / layout.DATA
    source = pairs.identify(None, "smoke", root)
    job = TrainJob(
        run=RunId("ddp_basic", fingerprint),
        scale="smoke",
        data=pairs.prepare(source, recipe.need(), root, print),
        hardware="a CPU",
        code_version="1",
        recipe=recipe,
        **fields,
    )
    records.write(home / job.run.path / layout.JOB, job)
    return job


def trace_job(trained):
    shared = ("scale", "data", "hardware", "code_version", "recipe")
    return TraceJob(
        run=RunId("ddp_basic_traces", trained.run.fingerprint),
        of=trained.run,
        **{name: getattr(trained, name) for name in shared},
    )
