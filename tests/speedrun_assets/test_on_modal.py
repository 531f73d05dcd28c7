"""The commands that users type, with real trainers, through the loopback Modal server."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
import pytest

from modal_resources.planning import request
from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from speedrun_assets.evaluation import fetch_model
from speedrun_assets.graph import build_definitions
from tests.support import cli
from tests.support.homes import finished, open_runner
from tests.support.language_jobs import write_shards
from tests.support.launches import eventually
from tests.support.modal_server import modal_cloud  # noqa: F401
from tests.support.namespaces import only_loopback
from training_code.runs import codec, events, layout
from training_code.runs.files import publish
from training_code.runs.results import Result

CHECKOUT = Path(__file__).parents[2]
LADDER = [f"tyler_step_{step}" for step in range(1, 7)]
ON_MODAL = ("--target", "modal", "--json")
shares_the_local_run = pytest.mark.xdist_group("two local ranks")


@pytest.fixture
def cloud(modal_cloud):  # noqa: F811
    return modal_cloud


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path)


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("local") / "home"
    return cli.invoke("run", "tyler_step_3", "--procs", 2, "--json", home=home).json


@contextmanager
def client(*args, home, **variables):
    command = [cli.BIN / "speedrun", *map(str, args)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=cli.environment(home, **variables), cwd=home.parent, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def await_message(process, text):
    said = ""
    while text not in said:
        line = process.stderr.readline()
        assert line, said
        said += line


def held_mid_run(call):
    """The job's one rank, suspended once it has made an update."""
    container = eventually(lambda: call.starts)[0][0]

    def has_trained():
        streams = container.file(layout.RUNS).glob(f"*/*/{layout.EVENTS}")
        return any(e.kind == "train" for s in streams for e in events.parse(s.read_bytes()))

    (rank,) = eventually(lambda: [p for p in container.children() if "RANK" in p.environ()])
    eventually(has_trained)
    rank.suspend()
    return rank


def has_a_signal_waiting(process):
    return "ShdPnd:\t0000000000000000" not in Path(f"/proc/{process.pid}/status").read_text()


@shares_the_local_run
def test_dagster_gives_the_local_targets_weights_and_then_reuses_them(cloud, home, local_run):
    config = {"resources": {"speedrun": {"config": {"gpu": "L4:2"}}}}
    select = ("-m", "speedrun_assets", "--select", "tyler_step_3")
    outcome = cli.dagster(
        *("asset", "materialize", *select, "--config-json", json.dumps(config)),
        home=home,
        SPEEDRUN_TARGET="modal",
    )
    assert outcome.code == 0, outcome.err
    (call,) = cloud.gpu_calls
    assert call.app.description == "tyler-nanogpt-speedrun"
    assert f"modal.com/id/{call.app_id}" in outcome.err
    assert "step 8/8  val_loss" in outcome.err

    again = ("tyler_step_3", "--gpu", "L4:2", *ON_MODAL)
    run = cli.invoke("run", *again, home=home).json
    assert run["weights_sha256"] == local_run["weights_sha256"]
    assert run["reused"]
    assert 0 < run["estimated_cost_usd"] < 0.5
    assert len(cloud.calls) == 1
    assert not [path for path in cloud.downloads if path.endswith((".safetensors", ".bin"))]

    cloud.write(run["checkpoint"].removeprefix("modal://"), b"altered")
    assert cli.invoke("plan", *again, home=home).json["action"] != "reuse"


@shares_the_local_run
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("torchrun", marks=pytest.mark.exhaustive),
        pytest.param("ray", marks=pytest.mark.soak),
    ],
)
def test_two_nodes_reach_the_loss_of_one_node_with_two_ranks(local_run, launcher):
    isolated = only_loopback() if launcher == "ray" else []  # Ray probes the network as it starts
    program = [sys.executable, "-m", "tests.support.modal_cluster", local_run["run_dir"], launcher]
    done = subprocess.run([*isolated, *program], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    result = codec.loads(Result, done.stdout.splitlines()[-1], "the result")
    assert (result.ranks, result.final.val_loss) == (2, local_run["val_loss"])
    assert ("Ray job" in done.stdout) == (launcher == "ray")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.soak
def test_two_clients_a_kill_and_a_preemption_cost_one_launch_and_no_update(cloud, home, shards):
    run = ("run", "tyler_step_3", "--data", shards, "--set", "steps=40")
    on_modal = (*run, "--gpu", "L4", *ON_MODAL)
    with client(*on_modal, home=home) as one, client(*on_modal, home=home.with_name("b")) as two:
        rank = held_mid_run(eventually(lambda: cloud.gpu_calls)[0])
        await_message(one, "step 0")
        await_message(two, "step 0")
    (call,) = cloud.gpu_calls  # both clients have been killed

    with client(*on_modal, home=home) as three:
        await_message(three, ": attach")
        call.preempt()
        eventually(lambda: has_a_signal_waiting(rank))
        rank.resume()
        out, err = three.communicate()
    assert three.returncode == 0, err

    result = json.loads(out)
    assert (len(cloud.gpu_calls), len(call.starts), call.survivors) == (1, 2, [])
    assert 0 < result["resumed_from_step"] < result["steps"] == 40
    unbroken = cli.invoke(*run, "--json", home=home).json
    assert result["weights_sha256"] == unbroken["weights_sha256"]


def test_an_interrupted_client_leaves_the_job_and_says_how_to_cancel_it(cloud, home, shards):
    run = ("run", "tyler_step_3", "--data", shards, "--max-cost", 2, *ON_MODAL)
    cloud.has_gpus = False
    with client(*run, home=home) as process:
        await_message(process, "The job's page")
        process.terminate()
        await_message(process, "keeps running on Modal, at about $33.38 an hour")
    (call,) = cloud.gpu_calls
    assert call.function.timeout_secs == 216 + 300  # what $2 buys, and the overhead

    assert "speedrun cancel" in cli.invoke(*run, "--set", "steps=9", home=home).refusal
    assert call.result is None
    assert cli.invoke("cancel", *ON_MODAL, home=home).json["asset"] == "tyler_step_3"
    assert cli.invoke("ls", *ON_MODAL, home=home).json["status"] == "stopped"
    assert cloud.gpu_calls == [call]
    assert call.terminated


@pytest.mark.soak
def test_a_teammates_job_and_uploads_are_left_alone(cloud, home, shards):
    cloud.has_gpus = False
    run = ("run", "tyler_step_3", "--data", shards, *ON_MODAL)
    with client(*run, home=home, SPEEDRUN_OWNER="ann@desk") as process:
        await_message(process, "The job's page")
    with client(*run, home=home) as process:
        await_message(process, "The job's page")
        process.terminate()
        await_message(process, "is ann@desk's, and keeps running")

    for name in ((), ("tyler_step_3",)):
        assert "is ann@desk's" in cli.invoke("cancel", *name, *ON_MODAL, home=home).refusal
    assert not cloud.calls[0].terminated
    assert cli.invoke("cancel", "--all", *ON_MODAL, home=home).code == 0
    assert cloud.calls[0].terminated

    assert cli.invoke("prune", "--yes", *ON_MODAL, home=home).lines == []
    freed = cli.invoke("prune", "--yes", *ON_MODAL, home=home, SPEEDRUN_OWNER="ann@desk").json
    assert freed["path"] == "modal://fineweb-data/uploads/ann-desk"
    assert not list(cloud.file(layout.DATA).rglob("*.bin"))


def test_a_downloaded_copy_is_never_a_second_run(cloud, home):
    cloud.volume(str(layout.RUNS))
    run = finished(cloud.file(""), target="modal", gpu="L4")
    assert cli.invoke("run", "tyler_step_3", "--gpu", "L4", *ON_MODAL, home=home).json["reused"]
    assert fetch_model(open_runner(home, target="modal").store, run).is_dir()
    assert not (home / layout.RUNS).exists()

    shutil.copytree(home / "downloads" / layout.RUNS, home / layout.RUNS)  # where 0.1.0 put it
    assert cli.invoke("ls", "--json", home=home).lines == []
    assert "no finished run" in cli.invoke("run", "tyler_step_3_traces", home=home).refusal
    assert cli.invoke("run", "leaderboard", home=home).code == 0
    page = (home / "leaderboard.html").read_text()
    assert (">1</td>" in page, ">2</td>" in page) == (True, False)


@pytest.mark.soak
def test_terminate_in_the_ui_stops_the_job(cloud, home, shards):
    cloud.has_gpus = False
    with client("run", "tyler_step_3", "--data", shards, *ON_MODAL, home=home) as process:
        await_message(process, "The job's page")
        # What Dagster's launcher does: mark the run, and then interrupt its process.
        instance = dg.DagsterInstance.from_config(str(home / "dagster"))
        instance.report_run_canceling(instance.get_runs()[-1])
        process.send_signal(signal.SIGINT)
        await_message(process, "Stopped.")
    assert cloud.gpu_calls[0].terminated


@pytest.mark.soak
def test_ctrl_c_in_a_terminal_shows_the_price_and_asks(cloud, home, shards):
    cloud.has_gpus = False
    keyboard, terminal = pty.openpty()
    command = [cli.BIN / "speedrun", "run", "tyler_step_3", "--data", shards, *ON_MODAL]

    def await_screen(text):
        shown = b""
        while text not in shown:
            shown += os.read(keyboard, 4096)

    with subprocess.Popen(
        command, env=cli.environment(home), stdin=terminal, stderr=terminal
    ) as process:
        os.close(terminal)
        await_screen(b"The job's page")
        process.send_signal(signal.SIGINT)
        await_screen(b"$33.38 an hour. Stop it?")
        assert not cloud.gpu_calls[0].terminated
        os.write(keyboard, b"y\n")
        await_screen(b"Stopped.")
    os.close(keyboard)
    assert (process.returncode, cloud.gpu_calls[0].terminated) == (130, True)


@pytest.mark.soak
def test_the_record_and_its_traces(cloud, home, shards):
    options = ("--data", shards, "--gpu", "H100", "--profiler", *ON_MODAL)
    trained, _ = cli.invoke("run", "modded_nanogpt", *options, home=home).lines
    assert trained["val_loss"] < trained["initial_val_loss"]
    assert [call.app.description for call in cloud.gpu_calls] == ["modded-nanogpt"] * 2
    assert "flash_attn_3" in " ".join(cloud.gpu_calls[0].image_steps)
    assert len(list(cloud.file(layout.TRACES).glob("modded_nanogpt/*/*.json.gz"))) == 1


@pytest.mark.soak
def test_ddp_basic_and_its_traces(cloud, home):
    lines = cli.invoke("run", "ddp_basic", "ddp_basic_traces", *ON_MODAL, home=home).lines
    assert [line["asset"] for line in lines] == ["ddp_basic", "ddp_basic_traces"]
    (call,) = cloud.gpu_calls
    gpu = call.function.resources.gpu_config
    assert (call.app.description, gpu.gpu_type, gpu.count) == ("ddp-training", "L40S", 2)

    shown = cli.invoke("traces", "show", "ddp_basic", *ON_MODAL, home=home).lines
    assert [line["rank"] for line in shown] == [0, 1]


@pytest.mark.soak
def test_a_script_from_speedrun_toml(cloud, home, shards, tmp_path):
    shutil.copy(CHECKOUT / "tests" / "support" / "train_unigram.py", tmp_path)
    toml = '[scripts.fork]\nscript = "train_unigram.py"\nminutes = 1\npackages = ["scipy"]\n'
    (tmp_path / "speedrun.toml").write_text(toml)
    trained = cli.invoke("run", "fork", "--data", shards, *ON_MODAL, home=home).json
    assert trained["steps"] == 6
    assert trained["val_loss"] < trained["initial_val_loss"]
    assert cloud.gpu_calls[0].starts[0][0].can_import("scipy")


FORK = {
    "train_gpt.py": """
import importlib.util, os, pathlib
import scipy
from speedy.kernels import TOOLKIT

loss = 4 + int(os.environ["SPEEDRUN_SEED"]) % 10 / 1000
lines = [f"found {TOOLKIT} {bool(importlib.util.find_spec('mypy'))} {os.environ['TRAIN_SEED']}"]
lines.append(f"step:1/1 val_loss:{loss:.4f} train_time:10ms")
pathlib.Path("logs").mkdir()
pathlib.Path("logs/own.txt").write_text("\\n".join(["my own log", *lines]))
print(*lines, sep="\\n")
""",
    "speedy/__init__.py": "",
    "speedy/kernels.py": "import os\nTOOLKIT = os.environ['CUDA_HOME']",
    "requirements.txt": "scipy\n",
    "base.py": """
import importlib.util, mypy
print("found", bool(importlib.util.find_spec("scipy")))
print("step:1/1 val_loss:4.0 train_time:10ms")
""",
    "speedrun.toml": """
[scripts.base]
script = "base.py"
packages = ["mypy"]
minutes = 1

[scripts.fork]
script = "train_gpt.py"
files = ["speedy"]
args = ["--lr", "0.05"]
env = { TRAIN_SEED = 7 }
requirements = "requirements.txt"
index_urls = ["https://download.pytorch.org/whl/cu128"]
cuda = "13.1"
minutes = 1

[comparisons.duel]
baseline = "base"
candidate = "fork"
runs = 2
""",
}


@pytest.mark.exhaustive
def test_a_fork_like_todays_record_runs_beside_a_baseline_with_other_packages(
    cloud, home, shards, tmp_path
):
    for name, text in FORK.items():
        publish(tmp_path / name, text)
    run = ("run", "duel", "--data", shards, "--gpu", "H100", *ON_MODAL)
    publish(tmp_path / "requirements.txt", "")
    assert "line 3: there is no module scipy" in cli.invoke(*run, home=home).refusal
    assert cloud.gpu_calls == []

    publish(tmp_path / "requirements.txt", FORK["requirements.txt"])
    submission = Path(cli.invoke(*run, home=home).json["dir"])

    (call,) = cloud.gpu_calls
    steps = "\n".join(call.image_steps)
    assert "FROM nvidia/cuda:13.1.0-devel-ubuntu24.04" in steps
    assert "--extra-index-url=https://download.pytorch.org/whl/cu128 -- scipy" in steps
    assert call.function.resources.gpu_config.gpu_type == "H100!"
    for folder, text in (
        ("baseline", "\nfound False\n"),
        ("this_pr", "my own log\nfound /usr/local/cuda False 7\n"),
    ):
        assert [text in log.read_text() for log in (submission / folder).iterdir()] == [True, True]
    page = (submission / "README.md").read_text()
    assert "| Arguments | base.py | train_gpt.py --lr 0.05 |" in page
    assert "| Environment |  | TRAIN_SEED=7 |" in page


@pytest.mark.soak
def test_the_docs_comparison_gets_both_images_additions(cloud, home, shards, tmp_path):
    (tmp_path / "fork.py").touch()
    (tmp_path / "Dockerfile").write_text("FROM python:3.12")
    fork = '[scripts.fork]\nscript = "fork.py"\nminutes = 1\npackages = ["kernels"]\n'
    duel = '[comparisons.duel]\nbaseline = "modded_nanogpt"\ncandidate = "fork"\nruns = 2\n'
    run = ("run", "duel", "--data", shards, "--gpu", "H100", *ON_MODAL)

    (tmp_path / "speedrun.toml").write_text(f'{fork}dockerfile = "Dockerfile"\n{duel}')
    assert "cannot share a machine" in cli.invoke(*run, home=home).refusal
    assert not cloud.apps

    (tmp_path / "speedrun.toml").write_text(fork + duel)
    cloud.has_gpus = False
    with client(*run, home=home) as process:
        await_message(process, "The job's page")
    steps = cloud.gpu_calls[0].image_steps
    installers = {
        name: [step.split()[1] for step in steps if name in step]
        for name in ("flash_attn_3", "kernels")
    }
    assert installers == {
        "flash_attn_3": ["/environments/modded_nanogpt/bin/python"],
        "kernels": ["/environments/fork/bin/python"],
    }


@pytest.mark.parametrize("asset", ["tyler_step_3", "duel"])
def test_paying_again_after_an_upgrade_takes_force(cloud, home, tmp_path, monkeypatch, asset):
    duel = '[comparisons.duel]\nbaseline = "tyler_step_3"\ncandidate = "tyler_step_5"\n'
    (tmp_path / "speedrun.toml").write_text(duel)
    cloud.volume(str(layout.RUNS))
    with monkeypatch.context() as before:
        before.setattr(request, "code_version_of", lambda work: "0" * 16)
        run = finished(cloud.file(""), target="modal", gpu="L4", seed=7000 * (asset == "duel"))
    asked = (asset, "--gpu", "L4", *ON_MODAL)

    finished(cloud.file(""), "tyler_step_4", target="modal", gpu="L4")
    outcome = cli.invoke("run", "tyler_step_4", *asked, home=home)
    reused, failed = sorted(map(json.loads, outcome.out.splitlines()), key=len, reverse=True)
    assert reused["reused"] and (failed["asset"], failed["status"]) == (asset, "failed")
    refusal = outcome.refusal
    assert f"{run.id} is finished, and differs only in the numerical code" in refusal
    assert "--force" in refusal
    assert not cloud.apps
    for flags, action in (((), "refuse"), (("--force",), "start")):
        plans = cli.invoke("plan", *asked, *flags, home=home).lines
        assert {plan["action"] for plan in plans} == {action}


def test_modals_own_prices_go_before_the_table_and_a_file_before_both(cloud, home, tmp_path):
    def usd_per_hour(*flags):
        plan = cli.invoke("plan", "tyler_step_3", "--gpu", "A10", *flags, *ON_MODAL, home=home)
        return 3600 * plan.json["estimated_cost_usd"] / plan.json["estimated_time_s"], plan.err

    (tmp_path / "prices.toml").write_text("A10 = 3")
    cloud.rates = {"gpu_hour_cost_a10g": "2", "cpu_hour_cost": "0.5", "mem_gib_hour_cost": "0"}
    price, said = usd_per_hour()
    assert (price, "Modal's current prices" in said) == (pytest.approx(2 + 1 + 0.128), True)
    assert usd_per_hour("--prices", "prices.toml")[0] == pytest.approx(3 + 1 + 0.128)
    cloud.contrary = True
    price, said = usd_per_hour()
    assert (price, "built-in prices" in said) == (pytest.approx(1.1 + 0.094 + 0.128), True)


def test_a_schedule_repeats_a_trial_as_it_was(cloud, home):
    cloud.volume(str(layout.RUNS))
    trials = {
        "tyler_step_3": {"gpu": "L4", "overrides": {"steps": "20"}},
        "tyler_step_5": {"gpu": "T4", "seed": 3},
    }
    for asset, trial in trials.items():
        finished(cloud.file(""), asset, target="modal", **trial)
    for flags in ("tyler_step_3 --gpu L4 --set steps=20", "tyler_step_5 --gpu T4 --seed 3"):
        assert cli.invoke("run", *flags.split(), *ON_MODAL, home=home).json["reused"]

    settings = Settings.from_env(home=str(home), target="modal")  # full scale, 8 H100s
    defs = build_definitions(Catalog.load(), settings)
    instance = dg.DagsterInstance.from_config(str(home / "dagster"))
    context = dg.build_schedule_context(instance, repository_def=defs.get_repository_def())
    (request,) = defs.resolve_schedule_def("nightly").evaluate_tick(context).run_requests
    result = defs.resolve_job_def("scheduled_training").execute_in_process(
        run_config=request.run_config, asset_selection=request.asset_selection, instance=instance
    )

    for asset, hardware in zip(trials, ("1 x L4", "1 x T4"), strict=True):
        shown = result.asset_observations_for_node(asset)[-1].metadata
        assert (shown["reused"].value, shown["hardware"].value) == (True, hardware)
    assert not cloud.apps


def test_a_plan_needs_no_account_and_the_whole_ladder_is_over_the_cap(home):
    def plan(*assets):
        return cli.invoke("plan", *assets, "--scale", "full", *ON_MODAL, home=home).lines

    (first,) = plan("tyler_step_1")
    assert first["action"] == "start"
    assert 10 <= first["estimated_cost_usd"] <= 20
    assert {line["action"] for line in plan(*LADDER)} == {"refuse"}
    assert "modal token new" in cli.invoke("run", "tyler_step_1", *ON_MODAL, home=home).refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (LADDER, "over the cap of $20.00"),
        (["tyler_step_3", "--gpu", "H10:8"], "Did you mean 'H100'"),
        (["tyler_step_3", "--gpu", "A10:8"], "1 to 4"),
        (["tyler_step_3", "--gpu", "H100:4", "--nodes", 2], "whole nodes"),
        (["tyler_step_3", "--timeout", 90_000], "24 hours"),
        (["tyler_step_3", "--gpu", "H100:7"], "does not divide among 7 ranks"),
    ],
)
def test_bad_input_is_refused_before_anything_is_created(cloud, home, arguments, message):
    outcome = cli.invoke(
        "run", "fineweb_shards", *arguments, "--scale", "full", *ON_MODAL, home=home
    )
    assert message in outcome.refusal
    assert not (cloud.apps or cloud.volumes or cloud.dicts)
