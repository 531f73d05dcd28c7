"""`--gpu cheapest` and `--gpu fastest`: one job, planned on each machine that Modal rents."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from modal_resources.hardware.gpus import GPUS
from modal_resources.planning.budget import Plan, total_s
from modal_resources.settings import Settings
from training_code.errors import SpeedrunError

CRITERIA = ("cheapest", "fastest")
_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Alternative:
    gpu: str
    """As `--gpu` takes it."""
    plans: Sequence[Plan]

    @property
    def seconds(self) -> float:
        return total_s(self.plans) or 0.0

    @property
    def cost_usd(self) -> float:
        return sum(plan.cost_usd for plan in self.plans)

    @property
    def compile_share(self) -> float:
        return sum(plan.compile_s for plan in self.plans) / (self.seconds or 1.0)

    @property
    def refused(self) -> bool:
        return any(plan.refusal for plan in self.plans)

    @property
    def runs_begun(self) -> int:
        return sum(plan.decision.action != "start" for plan in self.plans)


def criterion(settings: Settings) -> str | None:
    asked = (settings.gpu or "").strip().lower()
    if asked in CRITERIA and settings.target != "modal":
        raise SpeedrunError(f"--gpu {asked} chooses among Modal's GPUs. Add --target modal.")
    return asked if asked in CRITERIA else None


def alternatives(settings: Settings, plan: Callable[[str], Sequence[Plan]]) -> list[Alternative]:
    """The machines that the job fits, best first.

    One that holds its runs already goes before all others, or a new estimate could move the
    choice, and the same command would pay for them again.
    """
    found, misfit = [], None
    for gpu in _machines(settings):
        try:
            found.append(Alternative(gpu, plan(gpu)))
        except SpeedrunError as error:
            misfit = error
    if not found:
        raise misfit or SpeedrunError("No GPU suits --nodes and --procs. Leave out --procs.")

    def rank(each: Alternative) -> tuple[float, ...]:
        runs = sum(plan.runs for plan in each.plans)  # a budget buys more trials on some
        cost, time = each.cost_usd / runs, round(each.seconds) / runs
        order = (cost, time) if criterion(settings) == "cheapest" else (time, cost)
        late = each.seconds > (settings.chosen_timeout_s or math.inf)
        return (-each.runs_begun, each.refused, late, *order)

    best, *others = sorted(found, key=rank)
    return [best, *(each for each in others if not each.refused)]


def _machines(settings: Settings) -> Iterator[str]:
    # The T4 lacks bf16, so its peak says little about these recipes.
    for gpu in (gpu for gpu in GPUS.values() if not gpu.billed_as and gpu.name != "T4"):
        counts = [gpu.per_node] if (settings.nodes or 1) > 1 else _COUNTS
        for count in [settings.procs] if settings.procs else counts:
            if 0 < count <= gpu.per_node:
                yield f"{gpu.name}:{count}"
