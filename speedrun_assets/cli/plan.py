"""`speedrun plan`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modal_resources.planning.alternatives import Alternative
from modal_resources.planning.budget import Plan, describe, total_s
from modal_resources.planning.request import NO_SOURCE, RunRequest
from modal_resources.runner import Runner
from modal_resources.settings import Settings
from modal_resources.targets import has_modal_credentials
from speedrun_assets.cli import output
from speedrun_assets.cli.materialize import AssetsArgument, select
from speedrun_assets.cli.options import JsonOption
from speedrun_assets.reports.captions import difference, spell
from speedrun_assets.reports.markup import text_table
from speedrun_assets.selection import Selection
from speedrun_assets.shown import shown_in
from training_code.data import sources
from training_code.data.hub import pins
from training_code.data.hub.official import OFFICIAL
from training_code.errors import SpeedrunError
from training_code.recipes.base import Recipe
from training_code.recipes.experiment import Experiment
from training_code.runs.codec import encode

_LAUNCHES = ("start", "resume")
_CHOICES = 6


def plan(assets: AssetsArgument, options: dict[str, Any], as_json: JsonOption = False) -> None:
    """Say what `run` would do and what it would cost. Nothing is started."""
    catalog, names, settings = select(assets, options)
    runner = Runner(settings, offline=settings.target == "modal" and not has_modal_credentials())
    if runner.offline:
        output.say("Without Modal credentials, this assumes that nothing has run there yet.")
    selection, refusal = Selection(catalog, runner, names, shown_in(settings.home_path)), None
    cost_usd, left_usd = selection.cost_usd, _month_left_usd(runner)
    try:
        selection.require_budget()
    except SpeedrunError as error:
        refusal = str(error)

    for name in names:
        if name not in selection.plans:
            figures, text = _other(name, selection.traces_usd.get(name, 0.0))
            refused = {"action": "refuse"} if refusal else {}
            output.print_result(figures | refused, text, as_json)
        elif as_json:
            for figures in _lines(name, selection):
                if (refusal or name in selection.refusals) and figures["action"] in _LAUNCHES:
                    figures["action"] = "refuse"
                output.print_json(figures | {"month_left_usd": left_usd})
        elif name == selection.job_of(name)[0]:
            output.print_text(_in_words(selection.job_of(name), selection))
    if warning := _over_timeout(selection):
        output.say(warning, warning=True)
    for source in dict.fromkeys(series[0].request.source for series in selection.plans.values()):
        for news in pins.news(source, settings.data_path):
            output.say(news, warning=True)
    for reason in filter(None, (*selection.refusals.values(), refusal)):
        output.say(f"Refused. {reason}", warning=True)
    if cost_usd and not refusal:
        output.say(
            f"About ${cost_usd:.2f} in all, at {runner.prices.basis}. "
            f"The cap is ${settings.max_cost_usd:.2f}."
        )
    if left_usd is not None:
        budget_usd = settings.monthly_budget_usd
        output.say(f"${left_usd:.2f} is left of this month's budget of ${budget_usd:.2f}.")


def _month_left_usd(runner: Runner) -> float | None:
    applies = runner.settings.target == "modal" and runner.settings.monthly_budget_usd is not None
    return runner.budget.month_left_usd if applies else None


def _lines(name: str, selection: Selection) -> list[dict[str, Any]]:
    """One for each run. A search has one in all."""
    lines = [_training(name, plan, selection.runner.settings) for plan in selection.plans[name]]
    if name in selection.catalog.searches:
        searcher = selection.searcher(name)
        searcher.plan(selection.runner.planner())
        of_a_run = dict.fromkeys(("run", "fingerprint", "steps", "tokens", "epochs"))
        lines[0] |= of_a_run | {
            "trials": searcher.trials_left(),
            "trials_done": len(searcher.trials),
        }
    job = selection.job_of(name)
    if name == job[0] and job in selection.alternatives:
        lines[0]["alternatives"] = [
            {
                "gpu": each.gpu,
                "estimated_time_s": each.seconds,
                "estimated_cost_usd": each.cost_usd,
                "compile_share": each.compile_share,
            }
            for each in selection.alternatives[job]
        ]
    return lines


def _in_words(job: tuple[str, ...], selection: Selection) -> str:
    plans = [plan for name in job for plan in selection.plans[name]]
    first, *lines = describe(plans)
    if job[0] in selection.catalog.searches:
        (figures,) = _lines(job[0], selection)
        first = f"{job[0]}:{first.partition(':')[2]}"
        lines.append(
            "{trials_done} trials done and about {trials} to come, "
            "at {scale} scale on {data}".format(**figures)
        )
    else:
        experiments = {plan.request.key.experiment: plan for plan in plans}.values()
        sizes = (_training("", plan, selection.runner.settings) for plan in experiments)
        lines += dict.fromkeys(line for figures in sizes for line in _size(figures))
        if len(experiments) == 1:
            lines += _changes(plans[0].request)
    lines += dict.fromkeys(note for plan in plans for note in plan.notes)
    if job in selection.alternatives:
        lines += ["", *_choices(selection.alternatives[job]).splitlines()]
    return "\n  ".join([first, *lines])


def _choices(ranked: Sequence[Alternative]) -> str:
    """The best few, and any other that nothing beats in both time and cost."""
    rows = [
        (
            each.gpu,
            f"{each.seconds / 60:,.1f}",
            f"${each.cost_usd:.2f}",
            f"{each.compile_share:.0%}",
        )
        for place, each in enumerate(ranked)
        if place < _CHOICES
        or not any(o.seconds <= each.seconds and o.cost_usd < each.cost_usd for o in ranked)
    ]
    return text_table(("--gpu", "minutes", "cost", "compiling"), rows)


def _over_timeout(selection: Selection) -> str | None:
    timeout_s, late = selection.runner.settings.chosen_timeout_s or math.inf, []
    for job in selection.jobs:
        seconds = total_s([plan for name in job for plan in selection.plans[name]]) or 0.0
        name = selection.catalog.sweep_of[job[0]] if len(job) > 1 else job[0]
        late += [f"{name} (about {seconds:,.0f} s)"] * (seconds > timeout_s)
    if not late:
        return None
    return (
        f"Longer than the timeout of {timeout_s:,} s: {', '.join(late)}. "
        "A job stops there, unfinished, and the same command then continues it."
    )


def _training(name: str, plan: Plan, settings: Settings) -> dict[str, Any]:
    request = plan.request
    return {
        "asset": name,
        "action": plan.decision.action,
        "run": str(plan.decision.run),
        "fingerprint": request.key.fingerprint,
        "from_step": plan.decision.from_step,
        "scale": request.scale,
        "data": request.source.name,
        "seed": request.seed,
        "hardware": str(request.hardware),
        "difference_from_parent": encode(_from_parent(request)),
        **_work(request, settings.data_path),
        "estimated_time_s": plan.seconds,
        "estimated_cost_usd": plan.cost_usd,
        "spent_usd": plan.spent_usd,
        "estimate_basis": plan.basis,
        "notes": list(plan.notes),
    }


def _from_parent(request: RunRequest) -> dict[str, tuple[Any, Any]]:
    parent = isinstance(request.trainable, Experiment) and request.trainable.parent
    return difference(request.recipe, parent, request.scale) if parent else {}


def _changes(request: RunRequest) -> list[str]:
    if not (changes := _from_parent(request)):
        return []
    assert isinstance(request.trainable, Experiment) and request.trainable.parent
    width = max(map(len, changes))
    rows = (
        f"  {name:{width}}  {spell(old)} -> {spell(new)}" for name, (old, new) in changes.items()
    )
    return [f"It differs from {request.trainable.parent.name} in:", *rows]


def _size(figures: dict[str, Any]) -> list[str]:
    lines = []
    if figures["steps"]:
        lines.append(
            "{steps:,} steps and {tokens:,} tokens at {scale} scale on {data}".format(**figures)
        )
        lines.append(f"Micro-batches a step, on each rank: {figures['grad_accum']}")
    if figures["epochs"] is not None:
        lines.append(_passes(figures["epochs"], figures["train_shards"]))
    if figures["val_tokens_asked"]:
        lines.append(
            "Validation shrinks to {val_tokens:,} tokens, from {val_tokens_asked:,}".format(
                **figures
            )
        )
    if figures["peak_memory_gib"]:
        lines.append(f"About {figures['peak_memory_gib']:.0f} GiB of each GPU's memory")
    return lines


def _passes(epochs: float, shards: int | None) -> str:
    if epochs <= 1:
        source = f", from {shards} shard{'s' * (shards > 1)}" if shards else ""
        return f"It trains on {epochs:.1%} of the data{source}"
    what = f"{shards} shards are" if (shards or 1) > 1 else "The data is"
    return f"{what} passed over {epochs:,.1f} times"


def _work(request: RunRequest, root: Path) -> dict[str, Any]:
    """None stands for what is not known before the data is prepared, or the script has run."""
    recipe = request.work if isinstance(request.work, Recipe) else None
    need, ranks, on_gpu = request.work.need(), request.hardware.ranks, request.hardware.on_gpu
    shards: int | None = 0
    if official := OFFICIAL.get(request.source.name):
        shards = need.shards_read(official.sizes[1:])
    elif request.source != NO_SOURCE:
        shards = sources.train_shards(request.source, need, root)
    return {
        "steps": recipe and recipe.steps,
        "tokens": recipe and recipe.tokens_after(recipe.steps),
        "epochs": recipe and request.passes(root),
        "grad_accum": recipe and recipe.grad_accum(ranks),
        "peak_memory_gib": recipe.peak_memory_gib(ranks) if recipe and on_gpu else None,
        "val_tokens": need.val_tokens - 1 if recipe and recipe.language_model else None,
        "val_tokens_asked": recipe and request.val_tokens_asked,
        "train_shards": shards,
    }


def _other(name: str, cost_usd: float) -> tuple[dict[str, Any], str]:
    unknown = dict.fromkeys(("steps", "tokens", "train_shards", "epochs", "grad_accum"))
    figures = {"asset": name, "action": "start", **unknown, "estimated_cost_usd": cost_usd}
    return figures, f"{name}: no training; " + (
        f"about ${cost_usd:.2f}." if cost_usd else "no GPU."
    )
