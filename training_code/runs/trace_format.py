"""What the writer and the reader of PyTorch's traces both know."""

import json
import re
from pathlib import Path
from typing import Any

STEP_PREFIX = "ProfilerStep#"
ANNOTATION, OPERATOR, KERNEL = "user_annotation", "cpu_op", "kernel"
TRANSFERS = ("gpu_memcpy", "gpu_memset")
DROPPED_KEY = "droppedEvents"

REGIONS = ("data_movement", "forward", "backward", "sync_grads", "opt_step")
"""The five parts of an update."""
DATA, FORWARD, BACKWARD, SYNC, OPTIMIZER = REGIONS
HEAD = "head_and_loss"
"""A language model's sixth: the head and the loss, which are fused with their gradients."""

_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_MISSING_VALUE = re.compile(r'": ,')


def trace_name(rank: int | str) -> str:
    return f"rank-{rank}.pt.trace.json.gz"


def trace_files(folder: Path) -> list[Path]:
    """The traces that a job left in `folder`."""
    return sorted(folder.glob(trace_name("*")))


def parse(content: bytes, **options: Any) -> Any:
    """JSON as the profiler writes it, which is without escaping or checking anything."""
    text = content.decode("utf-8-sig", errors="replace")
    try:
        return json.loads(text, strict=False, parse_constant=str, **options)
    except json.JSONDecodeError:
        text = _MISSING_VALUE.sub('": null,', _ESCAPE.sub(lambda m: m[1] or r"\\", text))
        return json.loads(text, strict=False, parse_constant=str, **options)
