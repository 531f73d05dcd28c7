import base64
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from training_code.data.shards import write_shard
from training_code.data.spec import Dataset
from training_code.errors import SpeedrunError
from training_code.logs import reading
from training_code.runs import codec, events, layout
from training_code.runs.jobs import ScriptJob
from training_code.runs.results import Result
from training_code.scripts.runner import run_script

UNIGRAM = (Path(__file__).parents[2] / "support" / "train_unigram.py").read_text()
FINAL = "print('step:2/2 val_loss:3.5 train_time:20ms')"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def make_job(home):
    tokens = np.random.default_rng(0).integers(0, 50, (4, 2000))
    val, *train, _unused = (
        write_shard(home / layout.DATA / "own" / f"own_{n}.bin", row)
        for n, row in enumerate(tokens)
    )
    data = Dataset(
        name="own", version="v", folder="own", val=val, train=tuple(train), pass_tokens=6000
    )

    def make_job(source, *args, seed=0, script="train.py", extra=()):
        files = {script: source.encode(), **dict(extra)}
        job = ScriptJob(
            run=layout.RunId("mine", f"{seed:016x}"),
            scale="smoke",
            data=data,
            hardware="a test",
            code_version="c",
            seed=seed,
            script=script,
            files={name: base64.b64encode(content).decode() for name, content in files.items()},
            args=args,
        )
        codec.write(home / job.run.path / layout.JOB, job)
        return job

    return make_job


@pytest.fixture
def run(home, monkeypatch):
    """Plays torchrun for one rank, in this process."""

    def run(job):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        launch = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
        for name, value in (launch | {"MASTER_PORT": store.port}).items():
            monkeypatch.setenv(name, str(value))
        return run_script(job, home)

    return run


def torchrun(home, *jobs):
    specs = [str(home / job.run.path / layout.JOB) for job in jobs]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, "-m", "training_code", *specs]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def story(home, job):
    stream = events.parse((home / job.run.path / layout.EVENTS).read_bytes())
    assert [event.seq for event in stream] == list(range(len(stream)))
    return [(e.kind, e.data["step"], e.data.get("val_loss")) for e in stream]


def test_a_scripts_lines_become_events_a_log_and_a_result(home, make_job, run):
    job = make_job(UNIGRAM, "--steps=4", seed=3, extra={"a.so": b"\0binary", "b.py": b"x = 1"})
    result = run(job)

    losses = [point.val_loss for point in result.curve]
    assert losses[0] == pytest.approx(np.log(50304), abs=1e-4)
    assert losses == sorted(losses, reverse=True)
    assert story(home, job) == [
        *(("start", 0, None), ("val", 0, losses[0]), ("train", 1, None), ("train", 2, None)),
        *(("val", 2, losses[1]), ("train", 3, None), ("train", 4, None), ("val", 4, losses[2])),
    ]
    run_dir = home / job.run.path
    text = (run_dir / layout.LOG).read_text()
    assert text.startswith(f"# train.py\n{UNIGRAM}")
    assert "x = 1" in text and "binary" not in text
    [log] = reading.parse(text.encode())
    assert (log.final.val_loss, log.setup.seed, log.setup.scale) == (losses[2], 3, "smoke")
    assert all(digest.matches(home / path) for path, digest in result.files.items())
    assert text.endswith((run_dir / "logs/run.txt").read_text())
    assert (run_dir / "files/logs/run.txt").exists()


def test_the_seed_reaches_the_script(make_job, run):
    first, again, other = (run(make_job(UNIGRAM, seed=seed)).final.val_loss for seed in (1, 1, 2))
    assert first == again != other


def test_a_script_finds_its_files_and_exactly_the_jobs_shards(make_job, run):
    source = f"""
import glob, os, helper
from pathlib import Path
expected = {{"fineweb_train_000001.bin": "own_1.bin", "fineweb_train_000002.bin": "own_2.bin",
            "fineweb_val_000000.bin": "own_0.bin"}}
for root in (".", "src", os.environ["DATA_PATH"]):
    paths = glob.glob(root + "/data/fineweb10B/*")
    found = {{Path(p).name: Path(p).resolve(strict=True).name for p in paths}}
    assert found == expected, found
{FINAL}
"""
    job = make_job(source, script="src/train.py", extra={"src/helper.py": b""})
    assert run(job).final.val_loss == 3.5


def test_a_progress_bar_does_not_hide_a_line(make_job, run):
    source = f"import sys; sys.stderr.write('\\r50%|## |'); sys.stderr.flush(); {FINAL}"
    assert run(make_job(source)).final.train_time_s == 0.02


@pytest.mark.parametrize(
    ("source", "args", "message"),
    [
        (UNIGRAM, ["--crash-rank=0"], "(?s)status 1 on rank 0.*The unigram model fell over"),
        (UNIGRAM, ["--no-final-loss"], "printed no final loss"),
        ("'''\nstep:2/2 val_loss:3.5 train_time:20ms\n'''", [], "printed no final loss"),
        (f"{FINAL}; import os; os.kill(os.getpid(), 9)", [], "killed by SIGKILL"),
        (FINAL.replace("3.5", "nan") + "; import time; time.sleep(999)", [], "diverged"),
    ],
    ids=["crash", "no final loss", "silent", "killed", "diverged"],
)
def test_a_script_that_goes_wrong_fails_its_run(make_job, run, source, args, message):
    with pytest.raises(SpeedrunError, match=message):
        run(make_job(source, *args))


def test_a_second_attempt_reports_every_step_anew(home, make_job, run):
    opening = "print('step:0/2 val_loss:{} train_time:0ms');"
    with pytest.raises(SpeedrunError):
        run(make_job(opening.format(9.0) + "exit(1)"))
    job = make_job(opening.format(8.0) + FINAL)
    assert [point.val_loss for point in run(job).curve] == [8.0, 3.5]
    assert story(home, job)[2:] == [("start", 0, None), ("val", 0, 8.0), ("val", 2, 3.5)]
    assert len(reading.parse((home / job.run.path / layout.LOG).read_bytes())) == 1


def test_every_attempts_files_are_kept_and_none_is_seen_by_the_next(home, make_job, run):
    save = "open('ckpt.pt', 'x').write('{}');"
    with pytest.raises(SpeedrunError):
        run(make_job(save.format("first") + "exit(1)"))
    run(job := make_job(save.format("second") + FINAL))
    kept = {p.parent.name: p.read_text() for p in (home / job.run.path).glob("*/ckpt.pt")}
    assert kept == {"files-attempt1": "first", "files": "second"}


@pytest.mark.soak
def test_two_ranks_run_a_series_until_one_of_them_fails(home, make_job, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    good, bad = make_job(UNIGRAM, seed=1), make_job(UNIGRAM, "--crash-rank=1", seed=2)
    ended = torchrun(home, good, bad)

    assert (home / good.run.path / layout.RESULT).exists(), ended.stderr
    result = codec.read(Result, home / good.run.path / layout.RESULT)
    assert (result.ranks, result.final.step) == (2, 6)
    assert ended.returncode != 0
    assert "train.py exited with status 1 on rank 1" in ended.stderr
    assert not (home / bad.run.path / layout.RESULT).exists()
