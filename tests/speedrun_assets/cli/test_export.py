import ast
import subprocess
import sys

import pytest

from tests.support.cli import BIN, invoke
from tests.support.ladder import EXAMPLES, idea, toy
from tests.support.language_jobs import write_shards
from training_code.ideas.hooks import load
from training_code.recipes import EXPERIMENTS
from training_code.recipes.base import SCALES
from training_code.standalone import script_of

EXPORTABLE = [name for name, each in EXPERIMENTS.items() if hasattr(each.recipe, "code")]


def export(home, *args):
    return invoke("export", *args, "--format", "script", "--to", "train.py", home=home)


def test_step_3_is_short_and_holds_only_what_it_uses(home):
    assert "train_shards = 12" in export(home, "tyler_step_3", "--scale", "full").out
    text = (home.parent / "train.py").read_text()
    assert len(text.splitlines()) < 250
    assert [w for w in ("gelu", "tanh", "flex", "clip", "self.pos", "OPTIONS") if w in text] == []


def test_every_script_is_clean_and_needs_only_torch_and_numpy(tmp_path):
    ideas = ("gated_mlp.py", "lion.py", "smeared_keys.py")
    codes = [{}, *({"code": str(EXAMPLES / idea)} for idea in ideas)]
    for number, (name, scale) in enumerate((n, s) for n in EXPORTABLE for s in SCALES):
        recipe = EXPERIMENTS[name].resolve(scale, codes[(number + number // 4) % 4])
        script = script_of(recipe.fitted(1, None), name)
        assert script.imports - sys.stdlib_module_names == {"torch", "numpy"}
        names = [node.id for node in ast.walk(ast.parse(script.text)) if isinstance(node, ast.Name)]
        assert [name for name in names if name.isupper() and names.count(name) == 1] == ["GPT"]
        (tmp_path / f"{name}_{scale}.py").write_text(script.text)
    rules = "--isolated --select F --ignore F811"  # the user's code has its own imports
    subprocess.run([BIN / "ruff", "check", *rules.split(), tmp_path], check=True)


def test_the_users_names_do_not_clash_with_ours():
    code = idea("""
        Muon = norm = WIDTH = STEPS = "mine"

        def lr_share(step, steps, options):
            return len(Muon + norm + WIDTH)

        if __name__ == "__main__":
            raise SystemExit("a test of my own")
    """)
    script = script_of(toy(3, code=code).fitted(1, None), "mine")
    module = load(script)
    assert module.lr_share(0, 1, {}) == 12 and "a test of my own" not in script.text
    assert "{step}/{STEPS_}" in script.text
    assert len(module.build_optimizers(module.GPT())) == 2


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["modded_nanogpt"], "take train_gpt.py from"),
        (["tyler_step3"], "Did you mean 'tyler_step_3'"),
        (["tyler_step_2"], "train.py exists. Name another file, or add --force"),
    ],
)
def test_refusals_leave_the_file_alone(home, args, said):
    (home.parent / "train.py").write_text("mine")
    assert said in export(home, *args).refusal
    assert (home.parent / "train.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("asset", "procs"),
    [("tyler_step_3", 1), pytest.param("track_3", 2, marks=pytest.mark.exhaustive)],
)
def test_declared_as_a_script_it_ends_where_its_recipe_does(home, asset, procs):
    (home.parent / "speedrun.toml").write_text(export(home, asset).out)
    options = ("--data", write_shards(home.parent), "--seed", 3, "--procs", procs, "--json")
    recipe, script = invoke("run", asset, f"{asset}_script", *options, home=home).lines
    assert script["val_loss"] == pytest.approx(recipe["val_loss"], abs=0.01)
    assert script["val_loss"] < script["initial_val_loss"] - 0.1
