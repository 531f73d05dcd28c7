"""Runs that the first release finished are reused, and those that it began are resumed.

The fixture was written by that release's own code, and is never written again.
"""

import dataclasses
import shutil
from pathlib import Path

import pytest

from modal_resources.hardware import detect
from modal_resources.planning import request
from tests.support.cli import invoke
from tests.support.homes import finished, interrupted, request_for
from tests.support.hub import LoopbackHub
from tests.support.language_jobs import write_shards
from training_code.data import sources
from training_code.data.shards import write_shard
from training_code.data.spec import Need
from training_code.recipes import EXPERIMENTS
from training_code.recipes.ladder import LadderRecipe
from training_code.runs import codec, layout
from training_code.runs.fingerprint import identifying_fields

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = "--data shards --set vocab=128"
LADDER = f"tyler_step_3 {SMALL} --set eot_token=127 --set width=8 --set layers=1"
RECORD = f"modded_nanogpt {SMALL} --set bos=127 --set bigram_rows=16"


@pytest.fixture
def speedrun(tmp_path, monkeypatch):
    home = shutil.copytree(FIXTURES / "first_release", tmp_path / "home")
    shutil.copytree(FIXTURES / "format_1" / "shards", home / "shards")
    monkeypatch.setattr(detect, "processor", lambda: "AMD EPYC (2 cores)")
    return lambda line: invoke(*line.split(), "--json", home=home, cwd=home, SPEEDRUN_DEVICE="cpu")


@pytest.mark.parametrize(
    ("asked", "run"),
    [
        (LADDER, "tyler_step_3/0774b633af711a33"),
        (RECORD, "modded_nanogpt/7eacf6e16d631fca"),
        ("ddp_basic", "ddp_basic/3b4c6d356f7e0a95"),
        ("report --data shards", "report/cd60e6c3c427e0f6"),
    ],
)
def test_a_finished_run_of_each_family_is_reused(speedrun, asked, run):
    plan = speedrun(f"plan {asked}").json
    assert (plan["action"], plan["run"]) == ("reuse", run)


@pytest.mark.soak
def test_an_interrupted_run_resumes_and_its_time_is_kept_apart(speedrun):
    reused, resumed = speedrun(f"run {LADDER} --runs 2").lines
    assert (reused["reused"], reused["val_loss"]) == (True, 4.816548405215144)
    assert (resumed["fingerprint"], resumed["resumed_from_step"]) == ("44d2cee13fb2e4eb", 5)
    # The fixture is float32, and other hardware may go on in bf16.
    bound = 1e-4 if resumed["choices"]["precision"] == "float32" else 1e-2
    assert resumed["val_loss"] == pytest.approx(4.767086, abs=bound)

    then, now = resumed["build"].split("+")
    assert resumed["resume_changes"] == [f"build: {then} -> {now}"]
    assert then == reused["build"] != now
    verdict = speedrun("compare tyler_step_3/0774b633af711a33 tyler_step_3/44d2cee13fb2e4eb").json
    assert (verdict["baseline"]["n"], verdict["candidate"]["n"]) == (1, 1)
    assert verdict["verdict"] == "not_comparable"
    assert "build differs" in verdict["summary"]
    assert speedrun("run leaderboard").json["entries"] == 4  # with the record and the script


def test_a_new_field_counts_only_once_it_is_set():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(LadderRecipe):
        beta: float = 0.9

    recipe = EXPERIMENTS["tyler_step_3"].recipe
    assert identifying_fields(Later(**vars(recipe))) == identifying_fields(recipe)
    assert identifying_fields(Later(**vars(recipe), beta=0.8))["beta"] == 0.8


@pytest.mark.parametrize(
    ("name", "earlier", "said"),
    [
        ("code_version_of", lambda work: "0" * 16, "the numerical code (0000000000000000, now"),
        ("torch_version", lambda: "2.12.0", "torch's version (2.12.0, now 2.13.0)"),
    ],
)
def test_a_run_that_differs_only_in_code_or_torch_is_named(home, monkeypatch, name, earlier, said):
    with monkeypatch.context() as before:
        before.setattr(request, name, earlier)
        run = finished(home)

    plan = invoke("plan", "tyler_step_3", "--json", home=home).json
    assert plan["action"] == "start"  # it costs nothing here
    (note,) = plan["notes"]
    assert f"{run.id} is finished, and differs only in {said}" in note
    assert not invoke("plan", "tyler_step_3", "--seed", 1, "--json", home=home).json["notes"]


def test_a_run_under_a_corrected_data_version_opens_and_is_named(home, tmp_path, monkeypatch):
    with LoopbackHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add_official([[1] * 100_000] * 2)
        with monkeypatch.context() as before:
            before.setattr(request.sources, "narrowed", lambda source, need, root: source)
            run = finished(home, data="fineweb")
        plan = invoke("plan", "tyler_step_3", "--data", "fineweb", "--json", home=home).json

    assert invoke("ls", "--json", home=home).json["status"] == "finished"
    assert plan["action"] == "start"
    assert f"{run.id} is finished, and differs only in how its data" in plan["notes"][0]


def test_a_model_in_a_folder_is_known_by_its_files(home, tmp_path):
    (model := tmp_path / "model").mkdir()

    def fingerprint(weights):
        (model / "model.safetensors").write_text(weights)
        return request_for(home, "ddp_basic", overrides={"model": str(model)}).key.fingerprint

    assert fingerprint("a") != fingerprint("b") != fingerprint("a") == fingerprint("a")


def test_a_model_on_the_hub_is_known_by_its_commit(home, tmp_path, monkeypatch):
    def placed(home):
        return request_for(home, "ddp_basic", overrides={"model": "me/model"})

    with LoopbackHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        commit = hub.add("me/model", {"config.json": b"1"})
        first = placed(home)
        hub.add("me/model", {"config.json": b"2"})
        assert placed(home).work.revision == commit
        assert (
            placed(home).key.fingerprint
            == first.key.fingerprint
            != placed(tmp_path / "b").key.fingerprint
        )


def test_runs_on_large_shards_go_on_if_their_hashes_prove_the_data(home, tmp_path, monkeypatch):
    shards = write_shards(tmp_path)
    identify = request.sources.identify

    def known_by_time(version):
        def versions(*args, **options):
            source = identify(*args, **options)
            return dataclasses.replace(source, **{version: "by its time"})

        monkeypatch.setattr(request.sources, "identify", versions)

    known_by_time("version")
    for job in (finished(home, data=str(shards)).job, interrupted(home, data=str(shards), seed=1)):
        data = sources.prepare(identify(str(shards), tmp_path), Need(), tmp_path, print)
        codec.write(home / job.run.path / layout.JOB, dataclasses.replace(job, data=data))
    known_by_time("former_version")

    def plans():
        return invoke(
            "plan", "tyler_step_3", "--data", shards, "--runs", 2, "--json", home=home
        ).lines

    assert [plan["action"] for plan in plans()] == ["reuse", "resume"]
    write_shard(shards / "fineweb_train_000001.bin", [7] * 40_000)
    for plan, state in zip(plans(), ("finished", "interrupted"), strict=True):
        assert plan["action"] == "start"
        assert f"is {state}, and differs only in how its data" in plan["notes"][-1]


def test_a_hub_that_does_not_answer_hides_no_finished_run(home, no_hub):
    assert invoke("plan", "tyler_step_3", "--data", "fineweb", home=home).code == 0
    finished(home, data="fineweb")
    assert "Cannot fetch" in invoke("plan", "tyler_step_3", "--data", "fineweb", home=home).refusal
