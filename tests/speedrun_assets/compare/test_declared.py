"""A declared comparison, over runs that are written straight to disk."""

import pytest

from modal_resources.runner import Runner
from tests.support.cli import invoke
from tests.support.homes import finished

DUEL = '[comparisons.duel]\nbaseline = "tyler_step_2"\ncandidate = "tyler_step_3"\nruns = 3\n'


@pytest.fixture
def trained(home, monkeypatch):
    """The runs that were asked for. The first of all stalls."""
    (home.parent / "speedrun.toml").write_text(DUEL)
    runs = []

    def carry_out(runner, plans, reporter, **options):
        for plan in (plan for plan in plans if plan.decision.launches):
            run, luck = plan.decision.run, plan.request.seed % 10 / 1000
            better = run.asset == "tyler_step_3"
            outcome = {"losses": {0: 11, 8: 7 - better + luck}, "time_s": 10 - better + luck}
            stalls = {"stalls": () if runs else ("it stalled",)}
            runs.append(
                finished(home, request=plan.request, take=run.take, result=stalls, **outcome).id
            )

    monkeypatch.setattr(Runner, "carry_out", carry_out)
    monkeypatch.setattr("speedrun_assets.assets.comparison.write_submission", lambda *_: None)
    return runs


def test_it_repeats_a_stalled_run_once_and_compare_shows_its_verdict(home, trained):
    assert "has not run here" in invoke("compare", "duel", home=home).refusal

    verdict = invoke("run", "duel", "--json", home=home).json

    assert len(trained) == 7 and trained[6].name == f"{trained[0].name}-2"
    assert (verdict["verdict"], verdict["baseline"]["stalled"]) == ("win", 0)
    assert invoke("run", "duel", "--json", home=home).json["reused"] and len(trained) == 7
    assert invoke("compare", "duel", "--json", home=home).json.items() <= verdict.items()
