import csv
import gzip
import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from speedrun_assets.cli.compare import compare
from training_code.data.spec import DataFile, Dataset
from training_code.errors import SpeedrunError
from training_code.logs import reading, writing
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout
from training_code.runs.jobs import TrainJob
from training_code.runs.results import Ending, Point, TrainResult

NAN = "nan train_time:18000ms"
MACHINE = {"device": "a CPU", "ranks": 1, "torch_version": "2.13.0"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def verdict(capsys):
    def verdict(*sides, **options):
        compare(*sides, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return verdict


def lines(loss, time_ms, steps=9):
    return (
        f"step:0/{steps} val_loss:10.8 train_time:0ms\n"
        f"step:{steps}/{steps} val_loss:{loss} train_time:{time_ms}ms\n"
    )


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def folders():
    for n in range(3):
        write(f"old/{n}.txt", lines(f"3.270{n}", 8000 + n))
        write(f"new/{n}.log", lines(f"3.270{n}", 7000 + n))


def store_run(asset, seed, *, take=1, finished_by=None, scale="smoke", at=0.0, **changes):
    """A run's records, as training leaves them."""
    shard = DataFile("val.bin", 9, "0")
    job = TrainJob(
        run=layout.RunId(asset, f"{seed:016x}", take),
        scale=scale,
        data=Dataset(name="text", version="1", folder="", val=shard, train=(), pass_tokens=9),
        hardware="a CPU",
        code_version="1",
        seed=seed,
        notes=f"seed {seed}",
        recipe=EXPERIMENTS[asset].resolve(scale, changes),
    )
    folder = Path(".speedrun") / job.run.path
    codec.write(folder / layout.JOB, job)
    if finished_by:
        codec.write(folder / layout.ENDING, Ending("failed", finished_by))
        return job
    gain = int(asset[-1])
    final = Point(8, 64, 10 - gain + seed / 100 + take / 1000, round(9 - gain + seed / 100, 4))
    result = TrainResult(files={}, curve=(final,), **MACHINE)
    codec.write(folder / layout.RESULT, replace(result, finished_at=at))
    steps = lines(final.val_loss, round(1000 * final.train_time_s), final.step)
    write(folder / layout.LOG, writing.header(job, cuda=None, **MACHINE) + steps)
    with zipfile.ZipFile(folder / layout.SOURCE, "w") as snapshot:
        snapshot.writestr("training_code/loop.py", "def train(): ...")
    return job


def test_a_real_records_runs_give_its_published_figures(real_data, verdict):
    with (real_data / "logs/record-2026-06-11-finals.csv").open() as table:
        for row in csv.DictReader(table):
            text = lines(row["val_loss"], row["train_time_ms"], row["final_step"])
            write(f"{row['group']}/{row['run']}.txt", text)
    found = verdict("baseline", "candidate")
    old, new = found["baseline"], found["candidate"]
    assert (found["verdict"], old["n"], new["n"]) == ("win", 10, 13)
    assert (round(old["p_target"], 5), round(new["p_target"], 6)) == (0.00471, 0.007803)
    assert (round(old["mean_time_s"], 2), round(new["mean_time_s"], 2)) == (80.61, 77.34)
    assert found["p_faster"] == pytest.approx(2.9e-19, rel=0.02, abs=0)
    assert verdict("candidate", "baseline")["verdict"] == "no_win"


def test_whatever_is_not_counted_is_reported(folders, capsys):
    write("new/cut.txt", lines(3.1, 1)[:-9])
    write("new/empty.txt", "")
    write("new/1 copy.log", Path("new/1.log").read_text())
    write("new/[red]\x1b.log.rar", "")
    write("new/README.md", "")
    compare("old", "new")
    printed = capsys.readouterr().out
    assert "A win." in printed
    assert "cut.txt was cut short at step 0" in printed
    assert "empty.txt was cut short before its first step" in printed
    assert "1.log is a copy of 1 copy.log" in printed
    assert r"Not read: [red]\x1b.log.rar." in printed


def test_single_logs_give_no_verdict(folders, verdict):
    assert verdict("old/0.txt", "new/0.log")["verdict"] == "too_few_runs"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("new/9.log", "Cannot read new/9.log"),
        ("notes.txt", "has no line like"),
        ("tyler_stp_3", "Did you mean 'tyler_step_3'"),
        ("tyler_step_3", "speedrun run tyler_step_3"),
    ],
)
def test_a_side_that_holds_nothing_is_refused(folders, name, message):
    write("notes.txt", "hello")
    with pytest.raises(SpeedrunError, match=message):
        compare("old", name)


def test_every_run_of_an_assets_newest_experiment_counts(verdict):
    Path("tyler_step_1").mkdir()
    for seed in range(3):
        store_run("tyler_step_1", seed)
        store_run("tyler_step_2", seed, at=1.0)
    store_run("tyler_step_2", 0, take=2)
    store_run("tyler_step_2", 3, finished_by="The disk is full.")
    other = store_run("tyler_step_2", 4, adam_lr=0.5)

    found = verdict("tyler_step_1", "tyler_step_2")
    assert (found["verdict"], found["baseline"]["n"], found["candidate"]["n"]) == ("win", 3, 4)
    caveats = " ".join(found["caveats"])
    assert "0000000000000003 has no result, so it is not counted. The disk is full." in caveats
    assert "Not counted: 1 with other settings" in caveats
    assert verdict("tyler_step_1", str(other.run))["candidate"]["n"] == 1

    store_run("tyler_step_2", 5, finished_by="Training diverged: train_loss is nan.")
    found = verdict("tyler_step_1", "tyler_step_2")
    assert (found["verdict"], found["candidate"]["diverged"]) == ("no_win", 1)


def test_the_chosen_scale_goes_before_a_newer_run(verdict, monkeypatch):
    for seed in range(2):
        store_run("tyler_step_1", seed)
        store_run("tyler_step_2", seed)
    store_run("tyler_step_2", 9, scale="tiny", at=1.0)
    assert verdict("tyler_step_1", "tyler_step_2")["verdict"] == "not_comparable"
    monkeypatch.setenv("SPEEDRUN_SCALE", "smoke")
    assert verdict("tyler_step_1", "tyler_step_2")["verdict"] == "win"


def test_a_submission_holds_the_source_and_reproduces_its_verdict(verdict):
    for seed in range(3):
        store_run("tyler_step_1", seed)
        store_run("tyler_step_2", seed)
    first = verdict("tyler_step_1", "tyler_step_2", submission=Path("out/pr"))

    log = Path("out/pr/this_pr/0000000000000002.txt").read_text()
    assert log.index('"adam_lr": 0.0018') < log.index("def train()") < log.index("Running PyTorch")
    assert (
        "| this_pr | 0000000000000002 | 8 | 7.0200 | 8.021 |"
        in Path("out/pr/README.md").read_text()
    )
    assert json.loads(Path("out/pr/verdict.json").read_text()) == first
    stored = (f".speedrun/speedrun-runs/tyler_step_{n}" for n in (1, 2))
    for sides in (("out/pr/baseline", "out/pr/this_pr"), stored):
        again = verdict(*sides)
        assert (again["verdict"], again["caveats"]) == ("win", [])
        assert again["p_faster"] == pytest.approx(first["p_faster"])


def test_a_submission_keeps_logs_that_were_cut_short_and_replaces_nothing(folders):
    write("new/cut.txt", lines(3.1, 1)[:-9])
    compare("old", "new", submission=Path("pr"))
    assert Path("pr/this_pr/cut.txt").read_text() == Path("new/cut.txt").read_text()
    assert len(list(Path("pr").glob("*/*.txt"))) == 7
    with pytest.raises(SpeedrunError, match="not empty"):
        compare("old", "new", submission=Path("old"))


def series(folder, losses, update_ms=1000, *, edit=lambda run, text: text, header="", steps=40):
    """Logs with a line for each update. `edit` may spoil them."""
    for run, loss in enumerate(losses):
        rows = [f"step:0/{steps} val_loss:10.8 train_time:0ms"]
        for step in range(1, steps + 1):
            value = f" val_loss:{loss + (steps - step) / 100:.4f}" * (step % 10 == 0)
            rows.append(f"step:{step}/{steps}{value} train_time:{step * (update_ms + run)}ms")
        write(f"{folder}/{run}.txt", edit(run, header + "\n".join(rows) + "\n"))


def shifted(ms, after):
    def edit(run, text):
        head, mark, tail = text.partition(f"step:{after}/")
        return head + mark + re.sub(r"time:(\d+)", lambda m: f"time:{int(m[1]) + ms}", tail)

    return edit


LOSSES = [3.2701, 3.2705, 3.2708, 3.2703]
ON = "Running PyTorch 2.11.0 compiled for CUDA 12.8 on NVIDIA H100 with world_size {}\n"
AGAIN = "Running PyTorch 2.11.0\nstep:21/"


@pytest.mark.parametrize(
    ("old", "new", "word", "said"),
    [
        ({}, {"update_ms": 900}, "win", "A win"),
        (
            {"header": ON.format(2)},
            {"header": ON.format(8), "update_ms": 300},
            "not_comparable",
            "2 x NVIDIA H100 and 8 x NVIDIA H100",
        ),
        ({"edit": shifted(15_000, 17)}, {}, "not_comparable", "stalled for 15.0 s at step 17"),
        ({}, {"edit": shifted(-20_000, 21)}, "not_comparable", "its clock restarts"),
        (
            {},
            {"edit": lambda n, t: shifted(-20_000, 21)(n, t).replace("step:21/", AGAIN)},
            "not_comparable",
            "its clock restarts",
        ),
        (
            {"edit": lambda n, t: re.sub(r"step:\S+ train.*\n", "", shifted(15_000, 25)(n, t))},
            {},
            "not_comparable",
            "stalled for 15.0 s at step 30",
        ),
        (
            {},
            {"edit": lambda n, t: t[: t.index("step:21/")] + "step:21/40 loss:nan" if n else t},
            "no_win",
            "diverged in 1.txt",
        ),
        (
            {},
            {"update_ms": 900, "edit": lambda n, t: t[: t.index("step:21/")] if n > 1 else t},
            "win",
            "2.txt was cut short at step 20",
        ),
        (
            {},
            {"update_ms": 900, "edit": lambda n, t: re.sub(r"(?s)3\.47.*", NAN, t) if n > 1 else t},
            "no_win",
            "diverged in 2.txt, 3.txt",
        ),
        (
            {},
            {"update_ms": 900, "edit": lambda n, t: t.replace("/40", "/50")},
            "win",
            "at step 40. That is taken to be on purpose",
        ),
    ],
)
def test_what_may_and_may_not_win(verdict, old, new, word, said):
    series("old", LOSSES, **old)
    series("new", LOSSES, **new)
    found = verdict("old", "new")
    assert found["verdict"] == word
    assert said in " ".join([found["summary"], *found["caveats"]])
    assert (found["p_faster"] is None) == (word != "win")


def test_one_stalled_run_is_left_out_of_the_time_alone(verdict):
    series("old", LOSSES, edit=lambda run, text: text if run else shifted(9000, 17)(run, text))
    series("new", LOSSES, 900)
    old = verdict("old", "new")["baseline"]
    assert (old["n"], old["stalled"], old["mean_time_s"]) == (4, 1, pytest.approx(40.08))


def test_captured_output_is_a_copy_even_if_it_is_packed_or_only_a_part(verdict):
    series("old", LOSSES)
    series("new", LOSSES[:3], 900, header=ON.format(8))
    for run in range(3):
        text = Path(f"new/{run}.txt").read_text().removeprefix(ON.format(8))
        text = (text.replace("step:", "0: step:"), *text.split("step:31/40"))[run]
        Path(f"new/slurm-{run}.out.gz").write_bytes(gzip.compress(text.encode()))
    found = verdict("old", "new")
    assert found["candidate"]["n"] == 3
    assert sum(f"is a copy of {run}.txt" in c for run in range(3) for c in found["caveats"]) == 3


def track_3(folder, curves, seconds=1):
    for run, curve in enumerate(curves):
        rows = (
            f"step:{step}/3000 val_loss:{loss:.5f} ema:{loss - 0.01:.5f} "
            f"train_time:{step * seconds + run}.000s\n"
            for step, loss in curve.items()
        )
        write(f"{folder}/{run}.txt", "".join(rows))


def test_track_3_counts_updates_at_one_step_for_all_runs(verdict):
    track_3("old", [{2800: 3.3, 2900: 3.29, 3000: 3.277 + n / 1000} for n in range(2)])
    track_3("new", [{2800: 3.285, 2900: 3.275 + n / 500, 3000: 3.27} for n in range(2)], seconds=9)
    track_3("new/../cut", [{2800: 3.285, 2900: 3.279}])
    Path("cut/0.txt").rename("new/cut.txt")

    found = verdict("old", "new", track=3)

    old, new = found["baseline"], found["candidate"]
    assert (found["verdict"], old["step"], new["step"], new["n"]) == ("win", 3000, 2900, 3)
    assert (old["valid"], new["valid"]) == (False, True)
    assert new["margin"] == pytest.approx(0.003 * 3**0.5)
    assert found["pairwise"] == pytest.approx((0.0005 + 0.0045) / (1 / 2 + 1 / 3) ** 0.5)
    assert verdict("old", "new", track=3, candidate_step=2800)["verdict"] == "no_win"
    assert verdict("old", "new", track=3, metric="ema")["candidate"]["step"] == 2800
    unasked = verdict("new", "old")
    assert unasked["verdict"] != "win" and "--track 3" in unasked["caveats"][0]
    with pytest.raises(SpeedrunError, match="such as 2800, 2900, 3000"):
        verdict("old", "new", track=3, baseline_step=2950)
    with pytest.raises(SpeedrunError, match="Did you mean 'ema'"):
        verdict("old", "new", metric="emma")


def test_track_3s_published_results(real_data, verdict):
    if not (folder := real_data.with_name("track3") / "logs").is_dir():
        pytest.skip("needs track 3's logs beside the real data")
    expected = json.loads((folder / "expected.json").read_text())
    sets = expected["sets"]
    for name, wanted in sets.items():
        for step, figures in (
            (None, wanted),
            (wanted["step_before"]["step"], wanted["step_before"]),
        ):
            sides = str(folder / name), str(folder / name)
            found = verdict(*sides, track=3, metric=wanted["metric"], candidate_step=step)[
                "candidate"
            ]
            assert (found["step"], found["n"]) == (step or wanted["claimed_step"], wanted["n"])
            assert found["valid"] == figures["valid"]
            assert found["margin"] == pytest.approx(figures["margin"], abs=1e-6)
        assert found["mean_val_loss"] == pytest.approx(figures["mean_loss"], abs=1e-6)
    for pair in expected["pairs"]:
        sides = (str(folder / pair[role]) for role in ("baseline", "candidate"))
        found = verdict(*sides, track=3, metric=sets[pair["candidate"]]["metric"])
        assert found["pairwise"] == pytest.approx(pair["statistic"], abs=1e-5)
        assert (found["verdict"] == "win") == (pair["verdict"] == "better")
    for name, wanted in expected["files"].items():
        logs = reading.parse((folder / name).read_bytes())
        hardware = wanted["gpu"] and f"{wanted['gpus']} x {wanted['gpu']}"
        assert {(n.setup.hardware, n.setup.torch_version) for n in logs} == {
            (hardware, wanted["torch"])
        }
        assert [(n.setup.seed, n.validations[-1].val_loss) for n in logs] == [
            (run["seed"], run["final_val_loss"]) for run in wanted["runs"]
        ]
