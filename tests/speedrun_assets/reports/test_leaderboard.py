import html.parser
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from modal_resources.home import USED_MODAL
from modal_resources.planning.request import resolve
from modal_resources.runs import FinishedRun
from speedrun_assets.reports import leaderboard, leaderboard_page, markup
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted, open_runner
from training_code.recipes import EXPERIMENTS
from training_code.recipes.script import Script
from training_code.runs import codec, layout
from training_code.runs.results import Ending, Point

pytestmark = pytest.mark.usefixtures("no_hub")

HOSTILE = "<script>x</script> | **b** [l](u) $a$ \x1b[31m"


def rows(group):
    told = zip(leaderboard_page.rows(group), group.entries, strict=True)
    return [row | {"remarks": leaderboard_page.remarks(entry)} for row, entry in told]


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
    assert (first["asset"], first["runs"], first["val loss"]) == (
        "tyler_step_3",
        "2",
        "7.2500 ±0.3536",
    )
    assert (first["loss vs parent"], first["time vs parent"]) == ("-0.7500", "+20%")
    assert second["asset"] == "tyler_step_2"
    assert (third["asset"], third["loss vs parent"]) == ("tyler_step_3 (adam_lr=0.5)", "")


def test_an_entry_with_a_diverged_seed_comes_last_and_a_stalled_time_is_left_out(home):
    lucky, lost = finished(home, losses={0: 11, 8: 5.0}), interrupted(home, seed=1, step=None)
    codec.write(home / lost.run.path / layout.ENDING, Ending("failed", "NaN.", "diverged"))
    stalled = finished(home, "tyler_step_2", seed=1, time_s=99.0, result={"stalls": ("a pause",)})
    runs = [lucky, finished(home, "tyler_step_2"), stalled]

    (group,) = leaderboard.group(runs, EXPERIMENTS, open_runner(home).runs.diverged())

    assert [
        (row["asset"], row["time"], row["remarks"].partition(".")[0]) for row in rows(group)
    ] == [
        ("tyler_step_2 ⚠", "10.0 s", "⚠ 1 of 2 stalled"),
        ("tyler_step_3 ⚠", "10.0 s", "⚠ 1 of 2 diverged"),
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
    assert second["remarks"].endswith("Published: 3.2844 in 16,303 s on 2 x RTX 4090.")
    assert (second["MFU"], second["cost"]) == ("34%", "$9.50")
    assert leaderboard_page.plot(group.entries).startswith(b"\x89PNG")


def test_a_changed_run_is_never_captioned_as_its_asset(home):
    finished(home, overrides={"muon_lr": None})
    name = "tyler_step_3 (muon_lr=none)"

    ((row,),) = map(rows, leaderboard.group(open_runner(home).runs.finished(), EXPERIMENTS))

    assert (row["asset"], row["remarks"]) == (name, "tyler_step_3 with muon_lr=none.")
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
    assert row.get("time to target", "") == time
    assert "No gain here" in row["remarks"]
    _, _, said = invoke("run", "leaderboard", home=home).out.partition("at the target after ")
    assert said.partition("\n")[0] == time


def test_an_old_result_is_described_by_its_own_recipe(home):
    def mine(description, **changes):
        parent = EXPERIMENTS["tyler_step_3"]
        return replace(parent, name="mine", description=description, changes=(changes,))

    then = mine("A higher rate.", adam_lr=0.5)
    run = finished(home, request=resolve(then, open_runner(home).settings)[0])

    def told(**trainables):
        return leaderboard.group([run], trainables)[0].entries[0].description

    assert told(mine=then) == "A higher rate."
    since = [{"mine": mine("No Muon.", muon_lr=None)}, {"mine": mine("Too wide.", width=33)}, {}]
    assert [told(**each) for each in since] == ["tyler_step_3 with adam_lr=0.5."] * 3


def test_a_curve_is_the_mean_of_its_runs_within_their_range(home):
    runs = [
        finished(home, losses={0: 11, 4: 9.0, 8: 7.0}, time_s=10.0),
        finished(home, losses={0: 11, 4: 8.0, 8: 6.5}, time_s=14.0, seed=1),
    ]
    _, by_time = leaderboard_page.figure(leaderboard.group(runs, EXPERIMENTS)[0].entries).axes
    assert by_time.lines[0].get_xydata().tolist() == [[6.0, 8.5], [12.0, 6.75]]
    corners = {tuple(corner) for corner in by_time.collections[0].get_paths()[0].vertices}
    assert corners == {(6, 8), (6, 9), (12, 6.5), (12, 7)}


def test_a_script_is_drawn_by_its_steps_and_in_plain_seconds(home):
    script = Script(name="mine", description="Now.", script="t.py", files={"t.py": ""})
    job = interrupted(home, request=resolve(script, open_runner(home).settings)[0])
    curve = (Point(5, None, 0.25, 8.0), Point(10, None, 0.5, 7.0))
    run = FinishedRun(job.run, job, replace(finished(home).result, curve=curve))
    (group,) = leaderboard.group([run], {"mine": replace(script, files={"t.py": "Cg=="})})

    by_step, by_time = leaderboard_page.figure(group.entries).axes

    assert by_step.lines[0].get_xydata().tolist() == [[5, 8], [10, 7]]
    assert by_time.xaxis.get_major_formatter()(0.5, 0) == "0.5"
    assert rows(group)[0]["remarks"].startswith("t.py as it was")


def test_many_rows_fit_dagsters_dialog(home):
    long = {"activation": "gelu", "warmdown_share": 0.123456}
    runs = [
        finished(home, overrides=long | {"adam_lr": n / 100}, notes="x" * 300) for n in range(1, 13)
    ]
    (group,) = leaderboard.group(runs, EXPERIMENTS)

    figure = leaderboard_page.figure(group.entries)

    assert figure.bbox.width <= 984 and len(figure.axes[0].lines) == 10
    assert figure.get_suptitle().startswith("The first 10 of 12.")
    table = [line for line in leaderboard_page.as_markdown([group]).splitlines() if line[:1] == "|"]
    assert len(table) == 2 + 12 and max(len(word) for line in table for word in line.split()) < 30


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
