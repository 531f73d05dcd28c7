"""What a comparison found, as figures and in plain words."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from speedrun_assets.compare.rules import Rules
from speedrun_assets.compare.sides import Side, mean
from speedrun_assets.compare.statistics import Claim, Sample
from speedrun_assets.reports import markup

Word = Literal["win", "no_win", "too_few_runs", "not_comparable"]

# What a log rounds to.
_LOSS_RESOLUTION = 1e-4
_TIME_RESOLUTION_S = 1e-3


@dataclass(frozen=True)
class Figures:
    side: Side
    target_loss: float | None
    step: int | None = None
    margin: float | None = None
    valid: bool | None = None
    """These three are track 3's."""

    @functools.cached_property
    def loss(self) -> Sample | None:
        """None for fewer than two seeds that made a difference, or if a run diverged."""
        side = self.side
        spread = len(side.losses) > 1 and not (side.diverged or side.ignores_the_seed)
        return Sample.of(side.losses, _LOSS_RESOLUTION) if spread else None

    @functools.cached_property
    def time_s(self) -> Sample | None:
        times = self.side.times
        return Sample.of(times, _TIME_RESOLUTION_S) if len(times) > 1 else None

    @property
    def p_target(self) -> float | None:
        return Claim(self.loss, self.target_loss).p if self.loss and self.target_loss else None

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.side.name,
            "n": len(self.side.outcomes),
            "diverged": len(self.side.diverged),
            "stalled": sum(bool(run.stalls) for run in self.side.outcomes),
            "mean_val_loss": mean(self.side.losses),
            "std_val_loss": self.loss and self.loss.std,
            "mean_time_s": mean(self.side.times),
            "std_time_s": self.time_s and self.time_s.std,
            "p_target": self.p_target,
            **{name: getattr(self, name) for name in ("step", "margin", "valid")},
        }


@dataclass(frozen=True, kw_only=True)
class Verdict:
    verdict: Word
    summary: str
    baseline: Figures
    candidate: Figures
    caveats: tuple[str, ...] = ()
    rules: Rules = field(default_factory=Rules)
    p_faster: float | None = None
    p_lower_loss: float | None = None
    """Than the baseline's. It stands in for `p_target` where there is no target."""
    pairwise: float | None = None
    runs_needed: int | None = None
    """A side, in a new series."""

    @property
    def sides(self) -> dict[str, Figures]:
        return {"baseline": self.baseline, "candidate": self.candidate}

    @property
    def target_loss(self) -> float | None:
        return self.candidate.target_loss

    def as_json(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "rules"}
        rules = {name: getattr(self.rules, name) for name in ("track", "same_maths", "metric")}
        sides = {role: side.as_json() for role, side in self.sides.items()}
        return (
            figures | rules | sides | {"target_loss": self.target_loss, "caveats": [*self.caveats]}
        )

    def table(self) -> list[list[str]]:
        """The statistics as text, under a row of headings. An empty column is left out."""
        columns: dict[str, list[str]] = {}
        for role, figures in self.sides.items():
            values, in_track_3 = figures.as_json(), figures.margin is not None
            row = {
                "Side": role,
                "Name": values["name"],
                "Runs": str(values["n"]),
                "Step": str(figures.step or ""),
                "Val loss ± sd": _spread(values["mean_val_loss"], values["std_val_loss"], 4),
                "Time (s) ± sd": _spread(values["mean_time_s"], values["std_time_s"], 3),
                f"p (≤ {self.target_loss})": "" if in_track_3 else _spell(figures.p_target, ".4g"),
                "Margin": _spell(figures.margin, ".5f"),
                "Valid": {True: "yes", False: "no", None: ""}[figures.valid],
            }
            for heading, cell in row.items():
                columns.setdefault(heading, [heading]).append(cell)
        return [list(row) for row in zip(*(c for c in columns.values() if any(c[1:])), strict=True)]

    def text(self) -> str:
        headings, *rows = self.table()
        caveats = "".join(f"\n- {caveat}" for caveat in self.caveats)
        return f"{markup.text_table(headings, rows)}\n\n{self.summary}{caveats}"

    def markdown(self) -> str:
        headings, *rows = self.table()
        caveats = "\n".join(f"- {markup.markdown(caveat)}" for caveat in self.caveats)
        parts = markup.markdown(self.summary), markup.markdown_table(headings, rows), caveats
        return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _spell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _spread(middle: float | None, std: float | None, digits: int) -> str:
    return " ± ".join(f"{value:.{digits}f}" for value in (middle, std) if value is not None)
