"""What changes from one update of the record to the next. Steps count from 0."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

EXTENSION = 3
"""The last stage: a few updates at the lowest learning rate, to adapt to the widest windows."""

_FIRST_ATTN_SCALE = 0.1
_MOMENTUM_DIP = 0.1
_LOOK_AHEAD = (1.0, 0.5, 0.25)


@dataclass(frozen=True, kw_only=True)
class Windows:
    """How many slots back attention looks."""

    short: int
    long: int
    growths: tuple[tuple[int, int], ...]
    """The long window before and after each widening so far, which YaRN makes up for."""

    @property
    def attn_scale(self) -> float:
        """A wider window spreads the softmax thinner, so each widening sharpens it."""
        gains = (1 + 0.2 * math.log(new / old) for old, new in self.growths)
        return _FIRST_ATTN_SCALE * math.prod(gains)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Three equal stages of growing batches and windows, then the extension."""

    scheduled_steps: int
    extension_steps: int
    momentum_warmup: int
    momentum_cooldown: int
    stage_micro_tokens: tuple[int, int, int]
    block: int
    short_windows: tuple[int, ...]
    long_windows: tuple[int, ...]
    final_window: int
    lr_peaks: tuple[float, ...]
    final_lr_share: float
    cooldown_share: float
    peak_momentum: float
    starts_tied: bool
    """Trained weights have an `embed` of their own, which tying would overwrite."""

    @property
    def steps(self) -> int:
        return self.scheduled_steps + self.extension_steps

    @property
    def stages(self) -> tuple[range, ...]:
        """The steps of each stage. A very short run leaves some empty."""
        starts = (-(-stage * self.scheduled_steps // 3) for stage in range(EXTENSION + 1))
        return tuple(range(*bounds) for bounds in pairwise((*starts, self.steps)))

    @property
    def untie_step(self) -> int:
        """The last update that `embed` shares with `head`. It is odd, as Adam's steps are."""
        return self.stages[2].start | 1 if self.starts_tied else -1

    def stage(self, step: int) -> int:
        return min(3 * step // self.scheduled_steps, EXTENSION)

    def micro_tokens(self, step: int) -> int:
        """Small batches learn the most per token at first, and large ones once gradients fade."""
        return self.stage_micro_tokens[min(self.stage(step), 2)]

    def windows(self, step: int) -> Windows:
        """Also for the validation after `step` updates. The last one looks further, unadapted."""
        stage = self.stage(step)
        longs = [long * self.block for long in self.long_windows[: stage + 1]]
        windows = Windows(
            short=self.short_windows[stage] * self.block,
            long=longs[-1],
            growths=tuple(pairwise(longs)),
        )
        if step < self.steps:
            return windows
        return replace(windows, long=self.final_window * self.block)

    def look_ahead(self, step: int) -> tuple[float, ...]:
        """Weights of the next three tokens as targets. The last fades out over each stage."""
        stage = self.stage(step)
        if stage >= 2:
            return _LOOK_AHEAD[:1]
        *kept, fading = _LOOK_AHEAD[: 3 - stage]
        return (*kept, fading * (stage + 1 - 3 * step / self.scheduled_steps))

    def lr_factor(self, step: int) -> float:
        """Rises with the batch, then falls in a line to the floor. There is no warm-up."""
        peak = self.lr_peaks[sum(3 * step > third * self.scheduled_steps for third in (1, 2))]
        left = (1 - step / self.scheduled_steps) / self.cooldown_share
        return self.final_lr_share + (peak - self.final_lr_share) * min(max(left, 0.0), 1.0)

    def momentum(self, step: int) -> float:
        """NorMuon's. It is lower at both ends, where old gradients go stale fastest."""
        low = max(self.peak_momentum - _MOMENTUM_DIP, 0.0)
        dip = self.peak_momentum - low
        if step < self.momentum_warmup:
            return low + dip * step / self.momentum_warmup
        if step > self.steps - self.momentum_cooldown:
            return low + dip * (self.steps - step) / self.momentum_cooldown
        return self.peak_momentum
