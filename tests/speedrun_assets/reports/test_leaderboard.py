import html.parser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from modal_resources.home import USED_MODAL
from speedrun_assets.reports import leaderboard, leaderboard_page, markup
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted, open_runner
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.results import Ending

pytestmark = pytest.mark.usefixtures("no_hub")

HOSTILE = "<script>x</script> | **b** [l](u) $a$ \x1b[31m"


def rows(group):
    return [dict(zip(leaderboard.COLUMNS, row, strict=True)) for row in group.rows]


def test_results_are_ranked_only_within_one_scale_data_and_hardware(home):
    runs = [
        finished(home, "tyler_step_2", losses={0: 11, 8: 8.0}, time_s=10.0),
        finished(home, "tyler_step_3", losses={0: 11, 8: 7.0}, time_s=12.0),
        finished(home, "tyler_step_3", losses={0: 11, 8: 7.5}, time_s=12.0, seed=1),
        finished(home, "tyler_step_3", losses={0: 11, 8: 9.0}, overrides={"adam_lr": 0.5}),
        finished(home, "tyler_step_3", procs=2),
        finished(home, "tyler_step_3", data="fineweb"),
        finished(home, "tyler_step_3", scale="tiny"),
        finished(home, "ddp_basic"),
    ]
    groups = leaderboard.group(runs, EXPERIMENTS)

    assert sorted(len(group.entries) for group in groups) == [1, 1, 1, 3]
    assert groups[0].title.startswith("tiny")
    first, second, third = rows(max(groups, key=lambda group: len(group.entries)))
    assert (first["asset"], first["runs"], first["val loss"]) == ("tyler_step_3", "2", "7.2500")
    assert (first["loss vs parent"], first["time vs parent"]) == ("-0.7500", "+20%")
    assert second["asset"] == "tyler_step_2"
    assert (third["asset"], third["loss vs parent"]) == ("tyler_step_3 (adam_lr=0.5)", "")


def test_an_entry_with_a_diverged_seed_comes_last_and_a_stalled_time_is_left_out(home):
    lucky, lost = finished(home, losses={0: 11, 8: 5.0}), interrupted(home, seed=1, step=None)
    codec.write(home / lost.run.path / layout.ENDING, Ending("failed", "NaN.", "diverged"))
    stalled = finished(home, "tyler_step_2", seed=1, time_s=99.0, result={"stalls": ("a pause",)})
    runs = [lucky, finished(home, "tyler_step_2"), stalled]

    (group,) = leaderboard.group(runs, EXPERIMENTS, open_runner(home).runs.diverged())

    assert [(row["asset"], row["time"], row["notes"]) for row in rows(group)] == [
        ("tyler_step_2", "10.0 s", "1 of 2 stalled"),
        ("tyler_step_3", "10.0 s", "1 of 2 diverged"),
    ]


def test_losses_on_other_validation_tokens_are_not_ranked_together(home):
    runs = [finished(home), finished(home, overrides={"val_tokens": 64})]
    assert len(leaderboard.group(runs, EXPERIMENTS)) == 2


def test_full_scale_results_stand_beside_the_published_ones(home):
    full = {"target": "modal", "scale": "full"}
    on_h100s = {"device": "NVIDIA H100 80GB HBM3", "ranks": 8, "estimated_cost_usd": 9.5}
    runs = [
        finished(
            home, "tyler_step_3", losses={0: 11, 5800: 3.2}, time_s=900.0, result=on_h100s, **full
        ),
        finished(
            home, "tyler_step_6", losses={0: 11, 3584: 3.27}, time_s=500.0, result=on_h100s, **full
        ),
    ]
    (group,) = leaderboard.group(runs, EXPERIMENTS)
    first, second = rows(group)

    assert (first["asset"], first["time to target"]) == ("tyler_step_6", "500.0 s")
    assert second["published"] == "3.2844 in 16,303 s on 2 x RTX 4090"
    assert (second["MFU"], second["cost"]) == ("34%", "$9.50")
    assert leaderboard_page.plot(group.entries).startswith(b"\x89PNG")


def test_a_changed_run_is_never_captioned_as_its_asset(home):
    finished(home, overrides={"muon_lr": None})
    name = "tyler_step_3 (muon_lr=none)"

    ((row,),) = map(rows, leaderboard.group(open_runner(home).runs.finished(), EXPERIMENTS))

    assert (row["asset"], row["change"]) == (name, "tyler_step_3 with muon_lr=none.")
    assert name in invoke("ls", home=home).out
    assert name in invoke("run", "tyler_step_3", "--set", "muon_lr=none", home=home).out


@pytest.mark.parametrize(("losses", "time"), [((3.90, 3.94), "10.0 s"), ((3.92, 3.96), "")])
def test_seeds_meet_the_target_by_their_mean(home, losses, time):
    steps = EXPERIMENTS["tyler_step_4"].resolve("sprint").steps
    runs = [
        finished(home, "tyler_step_4", scale="sprint", seed=seed, losses={0: 7.6, steps: loss})
        for seed, loss in enumerate(losses)
    ]
    ((row,),) = map(rows, leaderboard.group(runs, EXPERIMENTS))
    assert row["time to target"] == time
    assert row["at this size"] == EXPERIMENTS["tyler_step_4"].sprint.caveat != ""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_keeps_notes_as_text_and_trains_nothing(home):
    assert invoke("run", "leaderboard", "--json", home=home).json["entries"] == 0
    assert not (home / layout.RUNS).exists()
    finished(home, notes=HOSTILE)

    figures = invoke("run", "leaderboard", "--json", home=home).json

    page = Page((home / "leaderboard.html").read_text())
    assert figures["entries"] == 1
    assert markup.plain(HOSTILE) in page.text
    assert "script" not in page.tags
    assert [address[:22] for address in page.addresses] == ["data:image/png;base64,"]


@given(st.text(alphabet="ab 1.-=*_`[]()<>|!#&;\\~:/\n\x1b", min_size=1) | st.just(HOSTILE))
def test_any_text_in_a_markdown_table_is_shown_as_it_is(text):
    page = Page(
        MarkdownIt("js-default", {"html": True}).render(markup.markdown_table([""], [[text]]))
    )
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert page.text.split() == markup.plain(text).split()


def test_modal_is_consulted_once_it_has_been_used_and_may_be_out_of_reach(home):
    finished(home)
    (home / USED_MODAL).touch()
    outcome = invoke("run", "leaderboard", "--json", home=home)
    assert outcome.json["entries"] == 1
    assert "The results on Modal are left out" in outcome.err
