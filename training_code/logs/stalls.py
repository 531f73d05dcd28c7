"""Whether a run's time says anything about its code."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median

_NEIGHBOURS = 5
_SLOWER = 5
_MANY_UPDATES, _SLOWER_THAN_BOTH = 10, 1.3
_LEAST_S, _LEAST_SHARE = 1.0, 0.005
_QUEUED_SHARE = 0.25
_COMPILING_UPDATES = 3
_UNTIMED_UPDATES = 32


def in_updates(clock: Mapping[int, float], *, warmed_up: bool) -> list[str]:
    """`clock` is its reading after each step. Other people's code may compile on the clock."""
    intervals = list(pairwise(sorted(clock.items())))
    # Older records set the clock back after their first few updates, on purpose.
    untimed = min(_UNTIMED_UPDATES, max(clock, default=0) // 5)
    for (step, before), (later, after) in intervals:
        if after < before and (warmed_up or step > untimed):
            back = f"from {before:,.1f} s to {after:,.1f} s at step {later}"
            return [f"its clock restarts, {back}"]
    resets = [later for (_, before), (later, after) in intervals if after < before]
    first = max([0 if warmed_up else _COMPILING_UPDATES, *resets])
    timed = [(b - a, end - start, b) for (a, start), (b, end) in intervals if a >= first]

    lost = {}
    for index, (updates, seconds, step) in enumerate(timed):
        near = timed[max(index - _NEIGHBOURS, 0) : index] + timed[index + 1 :][:_NEIGHBOURS]
        usual_s = updates * median(s / n for n, s, _ in near) if near else seconds
        slow = seconds > _SLOWER * usual_s
        # Between two validations a pause is diluted. A new stage is slower than one side only.
        if updates >= _MANY_UPDATES and 0 < index < len(timed) - 1:
            beside = (s / n for n, s, _ in (timed[index - 1], timed[index + 1]))
            slow = seconds > _SLOWER_THAN_BOTH * (usual_s := updates * max(beside))
        if slow and _matters(seconds - usual_s, max(clock.values())):
            lost[step] = seconds - usual_s
    if not lost:
        return []
    worst = max(lost, key=lost.__getitem__)
    where = f"at step {worst}" if len(lost) == 1 else f"in {len(lost)} places, most at step {worst}"
    return [f"it stalled for {sum(lost.values()):,.1f} s {where}"]


def from_sharing(queued_s: float, clock_s: float) -> list[str]:
    """`queued_s` is how long its threads were ready to run, and had no core."""
    if queued_s > _QUEUED_SHARE * clock_s and _matters(queued_s, clock_s):
        return [f"it stalled: it shared its cores with other work, and waited {queued_s:,.1f} s"]
    return []


def warning(stall: str) -> str:
    return f"This run's time cannot be trusted, because {stall}. Its loss is not affected."


def _matters(lost_s: float, clock_s: float) -> bool:
    return lost_s > max(_LEAST_S, _LEAST_SHARE * clock_s)
