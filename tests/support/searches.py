"""Searches whose trials are formulas, so that their logic is tested without training."""

import math
import random

from speedrun_assets.catalog import Catalog
from speedrun_assets.reports.search import SearchReport
from speedrun_assets.search.searcher import Searcher
from tests.support.homes import finished, interrupted, open_runner
from tests.support.language_jobs import write_shards
from training_code.runs import codec, layout
from training_code.runs.results import Attempt, Ending, Ledger

RATES = "adam_lr = { low = 1e-4, high = 0.1, log = true }"
TRIAL_S = 10.0


def bowl(recipe, seed):
    """Lowest at adam_lr=0.02 and muon_lr=0.002, with a seed's luck, and lower when longer."""
    off = math.log(recipe.adam_lr / 0.02) ** 2 + math.log(recipe.muon_lr / 0.002) ** 2
    luck = random.Random(seed).gauss(0, 0.01) if seed else -0.05
    return 5 + 0.05 * off - 0.5 * math.log(recipe.steps / 100) + luck


class Lab:
    """A home, and a worker that gives each run the loss of a formula. None is a divergence."""

    def __init__(self, home, loss=bowl, **options):
        self.home, self.loss, self.trained, self.caps = home, loss, [], []
        self.options = {"data": str(write_shards(home.parent))} | options
        self.usd_per_s, self.stop_after = 0.0, math.inf

    def searcher(self, space=RATES, **terms):
        lines = [f"{key} = {value!r}" for key, value in terms.items()]
        table = ["[searches.tune]", "parent = 'tyler_step_3'", f"space = {{ {space} }}", *lines]
        (self.home.parent / "speedrun.toml").write_text("\n".join(table))
        self.runner = open_runner(self.home, **self.options)
        self.runner.usd_per_s = lambda hardware: self.usd_per_s
        search = Catalog.load(self.home.parent).searches["tune"]
        return Searcher(search, self.runner.settings, self.runner)

    def search(self, space=RATES, **terms):
        searcher = self.searcher(space, **terms)
        list(searcher.run(self))
        return SearchReport(searcher)

    def provide(self, request):
        pass

    def carry_out(self, plan, cap_usd):
        request, folder = plan.request, self.home / plan.decision.run.path
        if plan.decision.action == "reuse":
            return
        start = 100.0 * len(self.trained)
        ledger = Ledger((Attempt(start, start + TRIAL_S, self.usd_per_s),))
        if len(self.trained) >= self.stop_after:
            interrupted(self.home, request=request)
            raise KeyboardInterrupt
        if (loss := self.loss(request.recipe, request.seed)) is None:
            interrupted(self.home, request=request, step=None)
            codec.write(folder / layout.ENDING, Ending("failed", "NaN.", "diverged"))
        else:
            losses = {0: 11.0, request.recipe.steps: loss}
            finished(self.home, request=request, losses=losses, time_s=TRIAL_S)
        codec.write(folder / layout.LEDGER, ledger)
        self.trained.append(request)
        self.caps.append(cap_usd)
