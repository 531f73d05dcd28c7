"""Code in a recipe, from `speedrun.toml` to a run."""

import subprocess

import psutil
import pytest

from speedrun_assets.catalog import Catalog
from speedrun_assets.reports import leaderboard
from speedrun_assets.reports.figures import record_obstacles
from tests.support import cli
from tests.support.homes import finished
from tests.support.ladder import EXAMPLES
from tests.support.language_jobs import write_shards
from tests.support.launches import eventually
from tests.support.modal_server import modal_cloud  # noqa: F401
from tests.support.searches import Lab
from training_code.recipes import EXPERIMENTS
from training_code.runs import layout

MINE = '[recipes.mine]\nparent = "tyler_step_3"\ncode = "idea.py"\noptions = { beta = 0.9 }\n'
ADAM = """import torch

def optimizers(parameters, options):
    return [torch.optim.Adam(parameters.values(), 0.003, (options["beta"], 0.95))]
"""


@pytest.fixture
def save(tmp_path):
    def save(code=ADAM, table=MINE, **encoding):
        (tmp_path / "idea.py").write_text(code, **encoding)
        (tmp_path / "speedrun.toml").write_text(table)

    return save


def fingerprints(home, *args):
    lines = cli.invoke("plan", *args, "--json", home=home).lines
    return [line["fingerprint"] for line in lines]


def test_code_and_options_enter_its_own_fingerprint_alone_and_planning_runs_nothing(home, save):
    parent = fingerprints(home, "tyler_step_3")
    save(code := f"{ADAM}\nraise SystemExit('it ran')\n")
    mine = fingerprints(home, "mine")
    assert fingerprints(home, "tyler_step_3") == parent != mine
    assert fingerprints(home, "mine", "--set", "options.beta=0.9") == mine
    assert fingerprints(home, "mine", "--set", "options.beta=0.8") != mine
    save(code, encoding="utf-8-sig", newline="\r\n")
    assert fingerprints(home, "mine") == mine
    save(code.replace("0.95", "0.99"))
    assert fingerprints(home, "mine") != mine


def test_options_can_be_swept_and_searched(home, save, monkeypatch):
    monkeypatch.chdir(home.parent)
    save(table=MINE + "[recipes.many]\nparent = 'mine'\nsweep = { options.beta = [0.5, 1] }")
    swept = Catalog.load(home.parent).experiments["many_options_beta_1"]
    assert repr(swept.resolve("smoke").options) == "{'beta': 1.0}"

    lab = Lab(home, lambda recipe, seed: 5 + (recipe.options["beta"] - 0.6) ** 2)
    lab.options["overrides"] = {"code": str(home.parent / "idea.py")}
    report = lab.search("options.beta = { low = 0, high = 0.99 }", trials=7, confirm=0)
    assert report.figures["best"]["options.beta"] == pytest.approx(0.6, abs=0.1)
    (home.parent / "speedrun.toml").write_text(report.recipe())
    pasted = Catalog.load(home.parent).experiments["tune_best"].resolve("smoke")
    assert pasted.options == {"beta": report.figures["best"]["options.beta"]}


@pytest.mark.parametrize(
    ("code", "table", "said"),
    [
        ("def optimiser(): ...", MINE, "defines none of mlp, attention, optimizers, lr_share"),
        ("import torch\ndef mlp(:", MINE, "idea.py, line 2"),
        (ADAM, MINE.replace("idea.py", "other.py"), "other.py: No such file"),
        (ADAM, MINE.replace('code = "idea.py"', ""), "Only a recipe's code reads options"),
        (ADAM, MINE.replace("0.9", "nan"), "Use finite numbers"),
        (
            ADAM,
            MINE.replace("tyler_step_3", "modded_nanogpt"),
            "a step of the ladder or to track_3",
        ),
        (ADAM, MINE + "set.activation = 'silu'", 'give the recipe code = "FILE"'),
    ],
)
def test_a_bad_table_or_file_is_refused(home, save, code, table, said):
    save(code, table)
    assert said in cli.invoke("plan", "mine", home=home).refusal


def test_the_examples_load():
    experiments = Catalog.load(EXAMPLES).experiments
    hooks = [
        experiments[name].resolve("sprint").code.hooks for name in ("gated", "smeared", "lion")
    ]
    assert hooks == [["mlp"], ["attention"], ["optimizers"]]


@pytest.mark.usefixtures("no_hub")
def test_track_3_is_ranked_apart_by_updates_and_within_its_rules(home):
    def run(steps, time_s, result=None, **overrides):
        options = {"target": "modal", "scale": "full", "overrides": overrides | {"steps": steps}}
        losses = {0: 11, steps: 3.279 if steps == 2900 else 3.27}
        return finished(home, "track_3", losses=losses, time_s=time_s, result=result, **options)

    slow, quick = run(3000, 900.0, {"resumed_from_step": 5}), run(3100, 100.0)
    lucky = run(2900, 10.0)
    wide = run(2000, 50.0, width=1536)
    other = finished(home, target="modal", scale="full")

    _, group = leaderboard.group([wide, quick, lucky, slow, other], EXPERIMENTS)

    assert [entry.latest for entry in group.entries] == [slow, quick, lucky, wide]
    assert list(map(record_obstacles, (slow, wide))) == [[], ["track 3 fixes width"]]


@pytest.mark.soak
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(home, save):
    save()
    args = ["run", "mine", "--data", write_shards(home.parent), "--set", "steps=24", "--json"]
    with subprocess.Popen(
        [cli.BIN / "speedrun", *args, "--checkpoint-every", "2"],
        env=cli.environment(home),
        cwd=home.parent,
    ) as client:
        markers = f"{layout.RUNS}/mine/*/{layout.CHECKPOINTS}/*/{layout.MARKER}"
        eventually(lambda: list(home.glob(markers)), unless=client)
        for process in psutil.Process(client.pid).children(recursive=True):
            if process.cmdline()[-3:-1] == ["-m", "training_code"]:
                process.kill()

    resumed, unbroken = (cli.invoke(*args, *force, home=home).json for force in ([], ["--force"]))

    assert resumed["resumed_from_step"] and not unbroken["resumed_from_step"]
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.soak
def test_on_modal_it_is_rehearsed_before_anything_is_launched(modal_cloud, home, save):  # noqa: F811
    args = ("run", "mine", "--data", write_shards(home.parent), "--target", "modal")
    args += ("--gpu", "L4", "--json")
    save(ADAM.replace('"beta"', '"betta"'))
    assert "idea.py, line 4: return [torch.optim.Adam" in cli.invoke(*args, home=home).refusal
    save(f"import einops\n{ADAM}")
    assert "imports einops, which Modal's image lacks" in cli.invoke(*args, home=home).refusal
    assert modal_cloud.gpu_calls == []

    save()
    assert cli.invoke(*args, home=home).json["choices"]["optimizers"] == "idea.py"
