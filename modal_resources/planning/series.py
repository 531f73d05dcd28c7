"""Whether the requests of a series can run as one job, and in which environments."""

from collections.abc import Sequence
from dataclasses import replace

from modal_resources.backend import Environment
from modal_resources.planning.request import RunRequest
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe


def share_a_machine(series: Sequence[RunRequest]) -> tuple[Environment, dict[str, Environment]]:
    """What all of a series' jobs run in, and what the jobs of each asset get on top of that."""
    wanted = {request.asset: request.environment for request in series}
    first, names = series[0].environment, " and ".join(wanted)
    if len(machines := dict.fromkeys(str(request.hardware) for request in series)) > 1:
        raise SpeedrunError(
            f"{names} need one machine, but ask for {' and '.join(machines)}. "
            "Choose one with --gpu or --procs."
        )
    if len({request.hardware.launcher for request in series}) > 1:
        raise SpeedrunError(f"{names} need one launcher, and one is a Ray job. Add --launcher ray.")
    if any(other.dockerfile != first.dockerfile for other in wanted.values()):
        raise SpeedrunError(
            f"{names} cannot share a machine, because they do not have the same Dockerfile. "
            "Give both one with --dockerfile, or list what differs as packages."
        )
    if all(isinstance(request.work, Recipe) for request in series):
        # A recipe ignores another's extras, and in one process the two compile only once.
        extras = dict.fromkeys(extra for other in wanted.values() for extra in other.extras)
        return replace(first, extras=tuple(extras)), {}
    if len(set(wanted.values())) == 1:
        return first, {}
    toolkits = dict.fromkeys(filter(None, (other.cuda for other in wanted.values())))
    if len(toolkits) > 1:
        raise SpeedrunError(
            f"{names} need one image, but ask for CUDA {' and '.join(toolkits)}. Choose one cuda."
        )
    shared = Environment(dockerfile=first.dockerfile, cuda=next(iter(toolkits), None))
    return shared, {asset: own for asset, own in wanted.items() if own.extras or own.packages}
