"""A job has its cores or its GPUs to itself, or its time would say nothing."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from modal_resources.hardware.choose import Hardware
from modal_resources.local import locks
from training_code.runs.files import slug

_GPU_LOCKS = Path("/tmp")
"""Not in a home, since all of a machine's homes and users share its GPUs."""


def claim(hardware: Hardware, home: Path) -> Hardware | None:
    """With GPUs that this process holds from now on. None, holding nothing, if too few are free."""
    wanted, taken = max(len(hardware.uuids), 1), []
    with ExitStack() as unless_enough:
        for uuid in (*hardware.uuids, *hardware.spare_uuids) or ("",):
            gpu_lock = _GPU_LOCKS / f"speedrun-{slug(uuid)}.lock"
            descriptor = _open(gpu_lock if uuid else home / locks.FOLDER / "cores.lock")
            unless_enough.callback(os.close, descriptor)
            taken += [uuid] * locks.try_lock(descriptor)
            if len(taken) == wanted:
                unless_enough.pop_all()
                return replace(hardware, uuids=tuple(filter(None, taken)))
    return None


def _open(path: Path) -> int:
    """In /tmp, Linux refuses O_CREAT on another user's file unless O_EXCL comes with it."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o644)
    return os.open(path, os.O_RDONLY)
