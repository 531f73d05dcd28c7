import pytest

from modal_resources.hardware import detect
from tests.support.cli import invoke
from training_code.runs import layout

PUBLISHED = {  # steps, tokens, passes over 12 shards
    "tyler_step_1": (24_576, 6_442_450_944, 5.4),
    "tyler_step_2": (9664, 5_066_719_232, 4.2),
    "tyler_step_3": (5800, 3_040_870_400, 2.5),
    "tyler_step_4": (6312, 3_309_305_856, 2.8),
    "tyler_step_5": (6120, 3_208_642_560, 2.7),
    "tyler_step_6": (3584, 1_879_048_192, 1.6),
}


@pytest.fixture(autouse=True)
def roomy_machine(monkeypatch):
    monkeypatch.setattr(detect, "memory_gib", lambda: 64.0)


def plan(*args, home):
    return invoke("plan", *args, "--json", home=home, SPEEDRUN_SCALE="")


def test_the_ladder_matches_the_published_table(home):
    lines = plan(*PUBLISHED, "--scale", "full", home=home).lines
    assert {
        p["asset"]: (p["steps"], p["tokens"], round(p["epochs"], 1)) for p in lines
    } == PUBLISHED
    assert {(p["train_shards"], p["action"], p["estimated_cost_usd"]) for p in lines} == {
        (12, "start", 0)
    }
    assert not (home / layout.RUNS).exists()


def test_it_says_the_same_in_words(home):
    said = invoke("plan", "tyler_step_3", "--scale", "full", home=home).out
    assert "5,800 steps and 3,040,870,400 tokens" in said
    assert "12 shards are passed over 2.5 times" in said


def test_the_record(home):
    planned = plan("modded_nanogpt", "--scale", "full", home=home).json
    assert (planned["steps"], planned["tokens"]) == (1575, 417_988_608)
    assert planned["train_shards"] == 6


def test_modal_is_priced_without_credentials_and_the_cap_covers_the_selection(home):
    one = plan("tyler_step_1", "--target", "modal", home=home).json
    assert (one["action"], one["hardware"]) == ("start", "8 x H100")
    assert 10 <= one["estimated_cost_usd"] <= 20
    assert "29,267 s" in one["estimate_basis"]

    def actions(*args):
        return {line["action"] for line in plan(*args, "--target", "modal", home=home).lines}

    assert actions(*PUBLISHED) == {"refuse"}
    assert actions(*PUBLISHED, "--max-cost", "100") == {"start"}
    assert actions("tyler_step_1", "--runs", "2") == {"refuse"}
    assert actions("tyler_step_1", "--profiler", "--max-cost", one["estimated_cost_usd"]) == {
        "refuse"
    }


def test_the_price_table_can_be_changed(home, tmp_path):
    (tmp_path / "prices.toml").write_text("H100 = 1.0")
    cheap = plan("tyler_step_1", "--target", "modal", "--prices", "prices.toml", home=home).json
    assert cheap["estimated_cost_usd"] < 6


def test_a_smaller_card_gets_smaller_micro_batches_of_the_same_recipe(home):
    big, small = (
        plan("tyler_step_3", "--target", "modal", "--gpu", gpu, home=home).json
        for gpu in ("H100:2", "L4:2")
    )
    assert big["tokens"] == small["tokens"]
    assert big["grad_accum"] < small["grad_accum"]
    assert small["peak_memory_gib"] < 22


@pytest.mark.parametrize("command", ["plan", "run"])
@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("tyler_stp_3", "Did you mean 'tyler_step_3'"),
        ("tyler_step_3 --set muonlr=1", "Did you mean 'muon_lr'"),
        ("tyler_step_3 --set steps", "KEY=VALUE"),
        ("tyler_step_3 --set steps=many", "steps must be a whole number"),
        ("tyler_step_3 --set width=33", "Set width=32"),
        ("tyler_step_3 --procs 3", "rows_per_step"),
        ("tyler_step_3 --gpu H10O", "Did you mean 'H100'"),
        ("tyler_step_3 --scale tiy", "Did you mean 'tiny'"),
        ("tyler_step_3 --target cloud", "local, modal"),
        ("tyler_step_3 --data nowhere.txt", "names no file"),
        ("tyler_step_3 --runs 0", "runs is 0"),
        ("tyler_step_3 --max-cost nan", "max_cost_usd"),
        ("tyler_step_3 --runs 1000000", "from 1 to 1000."),
        ("tyler_step_3 --procs 64", "from 1 to 32."),
        ("tyler_step_3 --monthly-budget -1", "monthly_budget_usd"),
        ("tyler_step_3 --timeout 0", "timeout_s is 0"),
        ("tyler_step_3 --resume abc", "no run to resume"),
        ("tyler_step_3 modded_nanogpt --set muon_lr=0.001 --procs 16", "1, 2, 4 or 8"),
    ],
)
def test_a_mistake_is_refused_before_any_job_starts(home, command, args, said):
    outcome = invoke(command, *args.split(), "--json", home=home)
    assert said in outcome.refusal
    assert outcome.out == ""
    assert not (home / layout.RUNS).exists()


def test_running_on_modal_without_credentials_names_the_command(home):
    assert (
        "modal token new" in invoke("run", "tyler_step_3", "--target", "modal", home=home).refusal
    )


def test_it_prints_the_difference_from_the_parent(home):
    changed = ("tyler_step_5", "--set", "layers=3")
    said = " ".join(invoke("plan", *changed, home=home).out.split())
    assert "It differs from tyler_step_4 in: " in said
    assert "layers 2 -> 3" in said and "logit_cap none -> 30" in said
    assert plan(*changed, home=home).json["difference_from_parent"]["logit_cap"] == [None, 30]


def test_the_local_default_is_a_sprint_on_the_speeches(home):
    line = invoke("plan", "tyler_step_3", "--json", home=home, SPEEDRUN_SCALE="").json
    assert (line["scale"], line["data"]) == ("sprint", "speeches")


def test_a_sweep_compiles_once_for_each_shape(home):
    (home.parent / "speedrun.toml").write_text(
        "[recipes.rates]\nparent = 'modded_nanogpt'\nsweep.adam_lr = [0.004, 0.006, 0.008, 0.01]\n"
        "[recipes.both]\nparent = 'modded_nanogpt'\nsweep = {adam_lr = [1, 2], max_doc = [8, 9]}"
    )

    def seconds(*args):
        return sum(p["estimated_time_s"] for p in plan(*args, "--target", "modal", home=home).lines)

    assert seconds("rates") == pytest.approx(seconds("modded_nanogpt", "--runs", 4))
    assert seconds("both") == pytest.approx(seconds("rates") + 420)
    said = invoke("plan", "rates", "--target", "modal", home=home, SPEEDRUN_SCALE="").out
    assert said.count("4 runs: start") == said.count("1,575 steps") == 1


def test_a_search_gets_the_cheapest_machine_that_its_budget_fits_and_stops_no_other(home):
    (home.parent / "speedrun.toml").write_text(
        "[searches.big]\nparent = 'modded_nanogpt'\nmax_cost_usd = 15\n"
        "space.muon_lr = { low = 0.01, high = 0.1 }"
    )
    assert plan("big", "--target", "modal", "--gpu", "cheapest", home=home).json["trials"] > 1
    here = invoke("plan", "big", "tyler_step_3", "--json", home=home).lines
    assert [line["action"] for line in here] == ["refuse", "start"]


def test_it_picks_the_cheapest_or_the_fastest_machine_that_fits(home):
    on_modal = ("modded_nanogpt", "--target", "modal")
    cheapest, fastest = (
        plan(*on_modal, "--gpu", g, home=home).json for g in ("cheapest", "FASTEST")
    )

    choices = cheapest["alternatives"]
    assert cheapest["hardware"] == "1 x H100"
    assert cheapest["estimated_cost_usd"] == min(each["estimated_cost_usd"] for each in choices)
    assert fastest["estimated_time_s"] == min(each["estimated_time_s"] for each in choices)
    assert not [each for each in choices if each["gpu"] in ("L4:1", "A10:1")]  # too little memory
    assert all(0 < each["compile_share"] < 1 for each in choices)
    assert "--target modal" in plan("modded_nanogpt", "--gpu", "cheapest", home=home).refusal


def test_a_refusal_names_a_machine_that_fits_if_there_is_one(home):
    def said(cap):
        return plan("modded_nanogpt", "--target", "modal", "--max-cost", cap, home=home).err

    assert "With --gpu H100:1 it fits, at about $1.44" in said(3)
    assert "over the cap" in said(1) and "it fits" not in said(1)


def test_it_times_a_run_on_cpus_and_warns_of_the_timeout(home):
    assert "timeout" not in plan("tyler_step_3", "--scale", "full", home=home).err
    planned = plan("tyler_step_3", "--scale", "full", "--timeout", 86_400, home=home)
    assert planned.json["estimated_time_s"] > 86_400
    assert "Longer than the timeout of 86,400 s: tyler_step_3" in planned.err


@pytest.mark.parametrize("asked", ["tyler_step_3", "modded_nanogpt --set heads=12500"])
def test_a_model_that_this_machine_cannot_hold_is_refused(home, asked):
    words = (asked + " --set width=100000" * (" " not in asked)).split()
    assert "GiB of memory" in invoke("plan", *words, home=home).err
    assert "and this machine has 64" in invoke("run", *words, home=home).refusal
    assert not (home / layout.RUNS).exists()
