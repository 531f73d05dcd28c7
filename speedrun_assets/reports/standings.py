"""The race, in the order of its history: what each recipe gains over the one before."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from speedrun_assets.reports.leaderboard import Entry
from training_code.recipes.experiment import Experiment


@dataclass(frozen=True, kw_only=True)
class Standing:
    """As in the contest, an entry is its whole schedule. One that misses has no figures."""

    asset: str
    name: str
    runs: int
    val_loss: float
    tokens: float | None
    seconds: float | None
    token_gain: float | None
    time_gain: float | None
    published_token_gain: float | None
    published_time_gain: float | None
    caveat: str


def standings(entries: Sequence[Entry]) -> list[Standing]:
    return [_standing(e, before) for e, before in zip(entries, (None, *entries), strict=False)]


def table(rows: Sequence[Standing]) -> tuple[Sequence[str], list[Sequence[str]]]:
    def times(gain: float | None) -> str:
        return f"{gain:.2f}×" if gain else ""

    headers = ("recipe", "val loss", "tokens", "gain", "published", "seconds", "gain", "published")
    return headers, [
        (
            row.name,
            f"{row.val_loss:.4f}",
            f"{row.tokens:,.0f}" if row.tokens else "missed",
            times(row.token_gain),
            times(row.published_token_gain),
            f"{row.seconds:,.1f}" if row.seconds else "",
            times(row.time_gain),
            times(row.published_time_gain),
        )
        for row in rows
    ]


def _standing(entry: Entry, before: Entry | None) -> Standing:
    tokens, seconds = _cost(entry)
    raced = _cost(before) if before and entry.latest.job.target_loss else (None, None)
    gains = published_gains(entry.experiment, before.experiment if before else None)
    return Standing(
        asset=entry.latest.id.asset,
        name=entry.name,
        runs=len(entry.runs),
        val_loss=entry.val_loss,
        tokens=tokens,
        seconds=seconds,
        token_gain=_ratio(raced[0], tokens),
        time_gain=_ratio(raced[1], seconds),
        published_token_gain=gains[0],
        published_time_gain=gains[1],
        caveat=entry.caveat,
    )


def _cost(entry: Entry) -> tuple[float | None, float | None]:
    """The first validation under the target would be up to a tenth off, by luck of the cadence."""
    if entry.latest.job.target_loss and not entry.finishes:
        return None, None
    return fmean(run.result.final.tokens or 0 for run in entry.runs), entry.time_s


def published_gains(
    new: Experiment | None, old: Experiment | None
) -> tuple[float | None, float | None]:
    """In tokens, and in time if both ran on the same hardware."""
    if not (new and new.published and old and old.published):
        return None, None
    old_tokens, new_tokens = (e.recipe.tokens_after(e.recipe.steps) for e in (old, new))
    alike = (old.published.gpu, old.published.gpus) == (new.published.gpu, new.published.gpus)
    time_gain = old.published.train_time_s / new.published.train_time_s
    return old_tokens / new_tokens, time_gain if alike else None


def _ratio(before: float | None, now: float | None) -> float | None:
    return before / now if before and now else None
