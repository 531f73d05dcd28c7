"""The workbench through the command line, with real jobs at smoke scale."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog, toml
from speedrun_assets.evaluation import PROMPTS
from speedrun_assets.graph import build_definitions
from tests.support import cli
from tests.support.hub import LoopbackHub
from training_code.errors import SpeedrunError
from training_code.evaluation import hellaswag
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, events, layout
from training_code.runs.jobs import Job

pytestmark = pytest.mark.xdist_group("workbench")

FILE = """
[recipes.bolder]
parent = "tyler_step_3"
set = { adam_lr = 0.02, steps = 2 }

[recipes.grid]
parent = "bolder"
sweep.muon_lr = [0.001, 0.002]

[scripts.unigram]
script = "train_unigram.py"
args = ["--hang-while", '%(hang)s']

[scripts.crashes]
script = "train_unigram.py"
args = ["--crash-rank", "0"]

[scripts.trails_off]
script = "train_unigram.py"
args = ["--no-final-loss"]

[comparisons.mirror]
baseline = "bolder"
candidate = "bolder"
runs = 3

[comparisons.duel]
baseline = "bolder"
candidate = "unigram"
runs = 2
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workbench")
    shutil.copy(Path(cli.__file__).with_name("train_unigram.py"), folder)
    (folder / toml.FILE).write_text(FILE % {"hang": folder / "hang"})
    return folder / "home"


@pytest.fixture(scope="module")
def series(home):
    return cli.invoke("run", "bolder", "--runs", 2, "--seed", 5, "--json", home=home).lines


def finished(home, *assets):
    """The assets' finished runs' folders, in the order in which they ended."""
    results = (path for a in assets for path in home.glob(f"{layout.RUNS}/{a}/*/{layout.RESULT}"))
    return [path.parent for path in sorted(results, key=lambda path: path.stat().st_mtime_ns)]


def stream(run_dir):
    return events.parse((run_dir / layout.EVENTS).read_bytes())


def test_the_file_adds_assets_and_can_take_no_name_that_the_graph_has(home, tmp_path):
    definitions = build_definitions(Catalog.load(home.parent), Settings())
    graph = definitions.resolve_asset_graph()
    parents = {n.key.path[0]: {key.path[0] for key in n.parent_keys} for n in graph.asset_nodes}
    assert parents["grid_muon_lr_0p002"] == parents["unigram"] == {"fineweb_shards"}
    assert parents["duel"] >= {"bolder", "unigram"}
    assert parents["leaderboard"] >= {"grid_muon_lr_0p001", "unigram"}

    for name in (*Catalog.load(tmp_path).names, *(job.name for job in definitions.jobs)):
        (tmp_path / toml.FILE).write_text(f'[recipes.{name}]\nparent = "tyler_step_1"')
        with pytest.raises(SpeedrunError, match="already belongs"):
            toml.load(tmp_path / toml.FILE, EXPERIMENTS)


def test_a_series_trains_each_seed_and_keeps_them_all(home, series):
    assert [run["seed"] for run in series] == [5, 6]
    assert series[0]["val_loss"] != series[1]["val_loss"]
    again = cli.invoke("run", "bolder", "--runs", 2, "--seed", 5, "--json", home=home).lines
    assert [run["reused"] for run in again] == [True, True]


@pytest.mark.exhaustive
def test_a_recipe_does_not_beat_itself(home):
    verdict = cli.invoke("run", "mirror", "--json", home=home).json
    assert (verdict["verdict"], verdict["baseline"]["n"], verdict["candidate"]["n"]) == (
        "no_win",
        3,
        3,
    )
    assert verdict["baseline"]["mean_val_loss"] != verdict["candidate"]["mean_val_loss"]

    folders = (Path(verdict["dir"], name) for name in ("baseline", "this_pr"))
    from_logs = cli.invoke("compare", *folders, "--json", home=home).json
    assert (from_logs["verdict"], from_logs["caveats"]) == ("no_win", [])
    for role in ("baseline", "candidate"):
        loss = pytest.approx(verdict[role]["mean_val_loss"], abs=1e-4)
        assert (from_logs[role]["n"], from_logs[role]["mean_val_loss"]) == (3, loss)


@pytest.mark.soak
def test_a_comparison_interleaves_and_continues_after_an_interruption(home):
    def script_is_half_way():
        paths = home.glob(f"{layout.RUNS}/unigram/*/{layout.EVENTS}")
        return any(event.data.get("step") == 3 for p in paths for event in stream(p.parent))

    earlier = finished(home, "bolder")
    hang = home.parent / "hang"
    hang.touch()
    command = [cli.BIN / "speedrun", "run", "duel"]
    with subprocess.Popen(command, env=cli.environment(home), cwd=home.parent) as client:
        try:
            while client.poll() is None and not script_is_half_way():
                time.sleep(0.2)
            assert cli.invoke("cancel", "unigram", home=home).code == 0
        finally:
            hang.unlink()
    assert client.returncode == 1
    [first] = finished(home, "bolder", "unigram")[len(earlier) :]
    written_ns = (first / layout.RESULT).stat().st_mtime_ns

    verdict = cli.invoke("run", "duel", "--json", home=home).json
    runs = finished(home, "bolder", "unigram")[len(earlier) :]
    assert [run.parent.name for run in runs] == ["bolder", "unigram"] * 2
    assert len({codec.read(Job, run / layout.JOB).seed for run in runs}) == 4
    assert (first / layout.RESULT).stat().st_mtime_ns == written_ns
    assert verdict["candidate"]["mean_val_loss"] < verdict["baseline"]["mean_val_loss"]
    story = [(e.kind, e.data["step"]) for e in stream(runs[1]) if e.kind in ("start", "val")]
    attempt = [("start", 0), ("val", 0), ("val", 2), ("val", 4), ("val", 6)]
    assert story == attempt[:3] + attempt

    by_name = cli.invoke("compare", "bolder", "unigram", "--json", home=home).json
    assert by_name["candidate"] == verdict["candidate"]
    assert cli.invoke("compare", "duel", "--json", home=home).json.items() <= verdict.items()
    assert by_name["baseline"]["n"] == len(earlier) + 2
    assert "is a script" in cli.invoke("sample", "unigram", home=home).refusal


@pytest.mark.parametrize(
    ("asset", "cause"), [("crashes", "model fell over"), ("trails_off", "printed no final loss")]
)
@pytest.mark.soak
def test_a_script_that_goes_wrong_fails_its_asset(home, asset, cause):
    assert cause in cli.invoke("run", asset, home=home).refusal
    assert not finished(home, asset)


@pytest.mark.soak
def test_samples_survive_an_unreachable_hub_and_a_score_is_computed_once(home, series, monkeypatch):
    def evaluate():
        return cli.invoke("run", "bolder_eval", "--json", home=home, HF_ENDPOINT=hub.url).json

    with LoopbackHub() as hub:
        without = evaluate()
        assert hellaswag.REPO in without["problem"]
        assert len(without["samples"]) == 3

        rows = [{"ctx": "It is", "endings": ["a", "b", "c", "d"], "label": n} for n in "0123"]
        pq.write_table(pa.Table.from_pylist(rows), file := pa.BufferOutputStream())
        content = file.getvalue().to_pybytes()
        hub.add(hellaswag.REPO, {hellaswag.FILE: content}, commit=hellaswag.REVISION)
        scored = evaluate()
        assert (scored["problem"], scored["samples"]) == (None, without["samples"])
        assert (scored["hellaswag_rows"], scored["hellaswag_accuracy"]) == (4, 0.25)

        monkeypatch.setattr("speedrun_assets.evaluation.ask", None)
        assert evaluate() == scored

    sampling = "--prompt", PROMPTS[1], "--max-tokens", 48, "--json"
    assert (
        cli.invoke("sample", scored["run"], *sampling, home=home).json["text"]
        == scored["samples"][1]
    )


FRESH_PROCESS = """
import json, sys, torch
from training_code.data.shards import open_shard
from training_code.evaluation import load_model
from pathlib import Path

model = load_model(sys.argv[1])
tokens = torch.tensor(open_shard(Path(sys.argv[2]))[: int(sys.argv[3]) + 1]).long()
logits = model.logits(tokens[:-1].view(-1, model.context)).flatten(0, 1)
loss = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
print(json.dumps([loss, model.generate("The", seed=3, max_tokens=9)]))
"""


@pytest.mark.exhaustive
def test_a_compiled_two_rank_checkpoint_works_in_a_fresh_process(home):
    settings = "--procs", 2, "--set", "compile=true", "--set", "precision=float32"
    run = cli.invoke("run", "tyler_step_2", *settings, "--json", home=home).json
    run_dir = Path(run["run_dir"])
    result = json.loads((run_dir / layout.RESULT).read_text())
    assert (result["ranks"], result["fallbacks"]) == (2, [])
    assert result["choices"]["graphs"] == "compiled"

    job = codec.read(Job, run_dir / layout.JOB)
    shard = home / layout.DATA / job.data.folder / job.data.val.name
    command = [sys.executable, "-c", FRESH_PROCESS, run_dir, shard, str(job.recipe.val_tokens)]
    loss, text = json.loads(subprocess.check_output(command))
    assert loss == pytest.approx(run["val_loss"], abs=1e-4)
    sampling = "--prompt", "The", "--seed", 3, "--max-tokens", 9
    assert cli.invoke("sample", "tyler_step_2", *sampling, home=home).out == f"{text}\n"
