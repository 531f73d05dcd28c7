import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.cli import invoke
from tests.support.homes import finished
from tests.support.ladder import EXAMPLES
from tests.support.language_jobs import language_job
from training_code import loop
from training_code.engine.runtime import Runtime
from training_code.evaluation import load_model
from training_code.runs import codec, layout


def export(home, *args, to="my model"):
    return invoke("export", *args, "--format", "transformers", "--to", to, home=home)


def trained(home, asset="tyler_step_3", **changes):
    job = language_job(home, asset, precision="float32", **changes)
    job = replace(job, data=replace(job.data, name="/home/ada/diaries/[a]|b.txt"))
    codec.write(home / job.run.path / layout.JOB, job)
    return home / job.run.path, loop.train(job, home, Runtime(device=torch.device("cpu")))


def test_the_card_tells_the_run_and_nothing_of_the_users_is_lost(home):
    run_dir, result = trained(home, steps=2, code=str(EXAMPLES / "lion.py"))
    assert export(home, "tyler_step_3").out == "hf upload tyler_step_3 'my model' .\n"
    card = home.parent / "my model" / "README.md"
    text = card.read_text()
    told = [f"{result.final.val_loss:.4f}", r"| \[a\]\|b.txt, version 1 |", "| steps | 2 |", "lion"]
    assert [each for each in told if each not in text] == []
    assert "ada" not in text.replace("adam", "") and "trust_remote_code" not in text
    assert export(home, "tyler_step_3").code == 0

    card.write_text("mine")
    assert "README.md exists. Name another folder" in export(home, "tyler_step_3").refusal
    assert card.read_text() == "mine"
    assert export(home, "tyler_step_3", "--force").code == 0 and card.read_text() == text
    assert "is a run" in export(home, "tyler_step_3", "--force", to=run_dir).refusal
    (run_dir / layout.WEIGHTS).write_text("other")
    assert "has been altered" in export(home, "tyler_step_3").refusal


@pytest.mark.parametrize(
    ("asset", "overrides", "flags", "said"),
    [
        ("modded_nanogpt", {}, [], "neither the ladder's nor track 3's"),
        ("track_3", {"code": str(EXAMPLES / "gated_mlp.py")}, [], "its code replaces a layer"),
        ("track_3", {}, ["--set", "steps=3"], "ASSET/FINGERPRINT"),
        ("track_3", {}, ["--scale", "full"], "no finished run at full scale"),
    ],
)
def test_refusals_give_the_reason_and_write_nothing(home, asset, overrides, flags, said):
    finished(home, asset, overrides=overrides)
    assert said in export(home, asset, *flags).refusal
    assert not (home.parent / "my model").exists()


WITHOUT_US = """
import json, sys
sys.modules.update(dict.fromkeys(["training_code", "modal_resources", "speedrun_assets"]))
exec(sys.argv[1])
logits = model(**prompt).logits[0, :, ::100].tolist()
greedy = tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0], skip_special_tokens=True)
print(json.dumps([logits, greedy]))
"""


@pytest.mark.parametrize(
    "asset",
    [
        pytest.param(
            asset, marks=pytest.mark.soak if asset == "track_3" else pytest.mark.exhaustive
        )
        for asset in (*(f"tyler_step_{n}" for n in range(1, 7)), "track_3")
    ],
)
def test_the_cards_example_runs_where_speedrun_cannot_be_imported(home, asset):
    pytest.importorskip("transformers")
    ours = load_model(trained(home, asset)[0])
    assert export(home, asset).code == 0
    folder = home.parent / "my model"
    [example] = re.findall(r"```python(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home.parent / "empty")}
    command = [sys.executable, "-I", "-c", WITHOUT_US, example]
    printed = subprocess.check_output(command, cwd=folder, env=offline, stdin=subprocess.DEVNULL)
    logits, greedy = json.loads(printed.splitlines()[-1])

    prompt = "The meaning of life is"
    tokens = torch.tensor([[ours.tokenizer.eot_token, *ours.tokenizer.encode(prompt)]])
    assert (torch.tensor(logits) - ours.logits(tokens)[0, :, ::100]).abs().max() < 1e-4
    assert greedy == ours.generate(prompt, temperature=0, max_tokens=8)
