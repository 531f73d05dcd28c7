"""A user's script loses nothing, sees only what its table names, and publishes only its code."""

import base64
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from modal_resources.local import LocalStore
from modal_resources.runs import Run, Runs
from speedrun_assets.catalog import Catalog
from speedrun_assets.catalog.requirements import read_requirements
from speedrun_assets.compare.log_files import side_of_logs
from speedrun_assets.compare.stored_runs import StoredSides
from tests.support.cli import invoke
from tests.support.language_jobs import write_shards
from tests.support.launches import job
from tests.support.modal_server import modal_cloud  # noqa: F401
from training_code.logs import reading, writing
from training_code.runs import codec, layout
from training_code.runs.layout import RunId
from training_code.runs.results import Attempt, Ledger
from training_code.scripts.check import problems

SCRIPT = """
import os, pathlib
try:
    from dotenv import load_dotenv
    load_dotenv()
except ImportError:
    pass
pathlib.Path("out").mkdir()
pathlib.Path("out/ckpt.pt").write_text("weights")
names = ("LR", "DECAY", "HF_TOKEN", "WANDB_API_KEY")
print("sees", *(os.environ.get(name) for name in names))
print("step:0/1 val_loss:5.0 train_time:0ms")
print("step:1/1 val_loss:4.0 train_time:10ms")
"""
KEYS = {"HF_TOKEN": "hub-key", "WANDB_API_KEY": "wandb-key"}
ON_MODAL = ("--target", "modal")


@pytest.fixture
def cloud(modal_cloud):  # noqa: F811
    return modal_cloud


@pytest.fixture
def fork(home, tmp_path):
    """Declares the script with some further lines, and runs a command on it."""
    (folder := tmp_path / "fork").mkdir()
    (folder / "train.py").write_text(SCRIPT)
    shards = write_shards(tmp_path)

    def command(verb, *flags, table="minutes = 10", asset="fork", **variables):
        heading = '[scripts.fork]\nfolder = "fork"\nscript = "train.py"\n'
        (tmp_path / "speedrun.toml").write_text(heading + table)
        return invoke(verb, asset, "--data", shards, "--json", *flags, home=home, **variables)

    return command


@pytest.mark.parametrize("target", ["local", pytest.param("modal", marks=pytest.mark.soak)])
def test_it_keeps_its_files_and_gets_only_what_its_table_names(fork, cloud, home, tmp_path, target):
    cloud.secrets |= {"HF_TOKEN": {"HF_TOKEN": "hub-key"}, "wandb-secret": {"WANDB_API_KEY": "w"}}
    (tmp_path / "fork" / "secrets.yaml").write_text("password: hunter2")
    table = 'minutes = 1\nfiles = ["."]\nenv = { DECAY = 0.1 }\nsecrets = ["HF_TOKEN"]'
    (tmp_path / ".env").write_text("LR=0.5\nWANDB_API_KEY=wandb-key")
    run = fork("run", "--target", target, table=table, **KEYS).json

    path = RunId("fork", run["fingerprint"]).path
    folder = home / path if target == "local" else cloud.file(path)
    assert (folder / "files" / "out" / "ckpt.pt").read_text() == "weights"
    assert not list(folder.rglob("*.bin"))
    log = (folder / layout.LOG).read_text()
    assert "\nsees None 0.1 hub-key None\n" in log
    assert "hunter2" not in log
    assert f"secrets.yaml (SHA-256 {hashlib.sha256(b'password: hunter2').hexdigest()})" in log
    assert "hub-key" not in (folder / layout.JOB).read_text()
    assert all("WANDB_API_KEY" not in call.env for call in cloud.calls)


@pytest.mark.exhaustive
def test_one_that_stops_early_on_purpose_is_whole_and_tells_its_track(fork, home, tmp_path):
    text = SCRIPT.replace("/1 ", "/9 ").replace("4.0 train_time:10ms", "4.00000 train_time:0.010s")
    (tmp_path / "fork" / "train.py").write_text(text)
    run = fork("run").json
    assert side_of_logs(Path(run["run_dir"])).outcomes[0].steps == run["steps"] == 1
    assert "--track 3" in invoke("compare", "fork", "fork", home=home).out


def test_only_the_tables_variables_enter_the_fingerprint(fork):
    def fingerprint(table="", **variables):
        return fork("plan", table=table, **variables).json["fingerprint"]

    assert fingerprint() == fingerprint(LR="0.5") == fingerprint('secrets = ["HF_TOKEN"]')
    assert len({fingerprint(), fingerprint("env.LR = 0.1"), fingerprint("env.LR = 0.5")}) == 3


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("", ON_MODAL, "needs `minutes` to run on Modal"),
        ("minutes = 10", (*ON_MODAL, "--timeout", 300), "takes 600 s, by its `minutes`"),
        ('minutes = 1\nsecrets = ["KEY"]', ON_MODAL, "modal secret create KEY KEY="),
        ('secrets = ["KEY"]', (), "lists KEY in its secrets, and it is not set"),
        ('secrets = ["*"]', (), "Name a variable"),
        ("env.SPEEDRUN_SEED = 1", (), "set by speedrun itself"),
        ("", ("--set", "steps=3"), "Set env.NAME=VALUE, or args"),
        ("cuda = 13", (), 'a version like "13.1"'),
        ('index_urls = ["https://me:key@example.com"]', (), "holds a password"),
        ('packages = ["p @ https://me:key@example.com/p.whl"]', (), "holds a password"),
        ('requirements = "train.py"', (), "not a package, an index or -r FILE"),
        ("env.LR = [1]", (), "Give text or a number"),
        ('packages = ["--index-url=x"]', (), "List each as pip takes it"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(fork, cloud, table, flags, message):
    assert message in fork("run", *flags, table=table).refusal
    assert not cloud.calls


def test_set_and_sweeps_reach_its_variables_and_arguments(fork):
    def fingerprint(table, *flags):
        return [line["fingerprint"] for line in fork("plan", *flags, table=table).lines]

    declared = fingerprint('env.LR = 0.1\nargs = ["--lr", "a b"]')
    assert fingerprint("", "--set", "env.LR=0.1", "--set", "args=--lr 'a b'") == declared
    swept = fingerprint('sweep = { env.LR = [0.1, 0.2], args = [["--lr", "a b"]] }')
    assert swept[:1] == declared != swept[1:]
    assert "does not apply to fork" in fork("plan", "--profiler").json["notes"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_as_people_save_it(tmp_path, encoding):
    text = (
        "# pinned\r\n--extra-index-url https://download.pytorch.org/whl/cu128\r\n\r\n"
        "torch==2.10  # for CUDA 12.8\r\nkernels==0.16.1 \\\r\n  --hash=sha256:0a\r\n-r more.txt"
    )
    (tmp_path / "more.txt").write_text("tqdm")
    (tmp_path / "all.txt").write_bytes(text.encode(encoding))
    assert read_requirements(tmp_path / "all.txt") == (
        ["torch==2.10", "kernels==0.16.1", "tqdm"],
        ["https://download.pytorch.org/whl/cu128"],
    )


def test_the_check_follows_its_own_imports_and_spares_optional_ones():
    files = {
        "train.py": "import os, pkg.model\ntry:\n  import absent_a\nexcept ImportError:\n  pass",
        "pkg/__init__.py": "",
        "pkg/model.py": "from . import kernels",
        "pkg/kernels.py": "import json\nfrom absent_b.c import d",
        "tools/plot.py": "import absent_c",
        "tools/old.py": "print 1",
    }
    encoded = {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}
    found = list(problems(replace(job("fork", script=True), files=encoded)))
    assert [problem.partition(":")[0] for problem in found] == [
        "tools/old.py, line 1",
        "pkg/kernels.py, line 2",
    ]


@pytest.mark.soak
def test_a_search_reaches_its_variables(fork, tmp_path):
    loss = "4 + (float(os.environ['LR']) - 0.2) ** 2"
    (tmp_path / "fork" / "train.py").write_text(
        SCRIPT.replace('"step:1/1 val_loss:4.0', f'f"step:1/1 val_loss:{{{loss}:.4f}}')
    )
    search = (
        '[searches.tune]\nparent = "fork"\ntrials = 3\nconfirm = 0\nspace.env.LR = [0.1, 0.2, 1]'
    )
    found = fork("run", table=f"env.LR = 0.1\n{search}", asset="tune").json
    assert (found["trials"], found["best"]) == (3, {"env.LR": 0.2})
    assert found["recipe_toml"] == "# in [scripts.fork]\nenv.LR = 0.2"


def test_a_link_that_leaves_the_folder_is_refused(fork, tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "id.py").write_text("KEY = 1")
    (tmp_path / "fork" / "helpers").symlink_to(tmp_path / "keys")
    assert "outside the script's folder" in fork("plan", table='files = ["."]').refusal


def test_a_start_that_cannot_outlast_the_last_attempt_is_refused(fork, cloud):
    full = (*ON_MODAL, "--scale", "full")
    asset, name = fork("plan", *full).json["run"].split("/")
    ledger = Ledger((Attempt(0.0, 2130.0, 33.38 / 3600),))  # it met the cap of $20
    cloud.write(RunId(asset, name).path / layout.LEDGER, codec.dumps(ledger).encode())

    refusal = fork("run", *full, "--max-cost", 30).refusal
    assert "starts over, and its last attempt ran 2,130 s without finishing" in refusal
    assert "--max-cost well above $39.7" in refusal
    assert "--timeout" in fork("run", *full, "--max-cost", 60, "--timeout", 2000).refusal
    assert not cloud.calls
    assert fork("plan", *full, "--max-cost", 60).json["action"] == "start"


@pytest.mark.exhaustive
def test_a_stopped_script_is_told_that_it_starts_over(fork, tmp_path):
    (tmp_path / "fork" / "train.py").write_text("import time; time.sleep(600)")
    refusal = fork("run", "--timeout", 1).refusal
    assert "starts over" in refusal
    assert "resume" not in refusal
    assert "Raise --timeout" in fork("run", "--timeout", 1).refusal


@pytest.mark.parametrize(
    ("table", "flags", "hardware"),
    [
        ("", (), "1 x L4"),
        ('gpu = "A10:2"', (), "2 x A10"),
        ("", ("--gpu", "H100:2"), "2 x H100"),
        ("", ("--scale", "full"), "8 x H100"),
    ],
)
def test_a_trial_gets_one_cheap_gpu_and_so_does_its_rival(fork, table, flags, hardware):
    duel = '[comparisons.duel]\nbaseline = "tyler_step_3"\ncandidate = "fork"'
    table = f"minutes = 1\n{table}\n{duel}"
    assert fork("plan", *ON_MODAL, *flags, table=table).json["hardware"] == hardware
    if "full" not in flags:  # which these few tokens cannot fill
        plans = fork("plan", *ON_MODAL, *flags, table=table, asset="duel").lines
        assert {plan["hardware"] for plan in plans} == {hardware}


def test_a_log_of_the_first_release_is_handed_in_without_its_other_files(tmp_path):
    home = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "first_release", tmp_path / "h")
    (run,) = (runs := Runs(LocalStore(home))).finished("report")
    files = run.job.files | {"secrets.yaml": base64.b64encode(b"password: hunter2").decode()}
    path, rule = home / run.id.path / layout.LOG, f"{writing.RULE}\n"
    path.write_text(
        path.read_text().replace(rule, f"{rule}# secrets.yaml\npassword: hunter2\n{rule}", 1)
    )

    leaky = Run(run.id, replace(run.job, files=files), run.result)
    side = StoredSides(runs, Catalog.load(tmp_path)).of("report", [leaky])
    handed_in = side.logs[run.id.name]()
    codec.write(path.with_name(layout.JOB), replace(run.job, files=files))
    assert side_of_logs(path).logs[layout.LOG]() == handed_in
    assert b"hunter2" not in handed_in
    assert b"# secrets.yaml (SHA-256" in handed_in
    assert reading.parse(handed_in)[0].final.val_loss == 4.8
