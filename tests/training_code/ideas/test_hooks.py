import json
import re

import pytest
import torch
import torch.multiprocessing

from tests.support.ladder import (
    CPU,
    EXAMPLES,
    idea,
    skewed_data,
    toy,
    toy_track_3,
    train,
    train_as_rank,
    trainer_for,
)
from tests.support.language_jobs import language_job
from training_code import loop
from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError, explain
from training_code.evaluation import load_model
from training_code.families import State
from training_code.ideas.__main__ import rehearse
from training_code.ops.emulation import EmulatedBfloat16
from training_code.runs import layout

SAME_MLP = """
class MLP(nn.Module):
    def __init__(self, width, power):
        super().__init__()
        self.up, self.power = nn.Linear(width, 4 * width, bias=False), power
        bound = (4 * width) ** -0.5
        self.down = nn.Parameter(torch.empty(4 * width, width).uniform_(-bound, bound))

    def forward(self, x):
        return self.up(x).relu() ** self.power @ self.down

def mlp(width, options):
    return MLP(width, options.get("power", 2))
"""
SAME_ADAMW = """
def optimizers(parameters, options):
    betas = (options.get("beta", 0.9), 0.95)
    return [torch.optim.AdamW([parameters["embed"]], 0.0036, betas, weight_decay=0)]
"""
SAME_SCHEDULE = """
def lr_share(step, steps, options):
    return min(1, (steps - step) / options.get("warmdown", 2))
"""
ODD_SHAPES = """
class Odd(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(width, width, 3, groups=2), nn.LayerNorm(width)
        self.scale, self.unused = nn.Parameter(torch.tensor(0.5)), nn.Linear(7, 3)
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)

    def forward(self, x):
        mixed = self.conv(nn.functional.pad(x.mT, (2, 0))).mT
        return self.scale * self.norm(mixed + self.frozen)

def mlp(width, options):
    return Odd(width)
"""
NADAM = """
def optimizers(parameters, options):
    return [torch.optim.NAdam([p for n, p in parameters.items() if n != "embed"], 0.003, eps=1e-4)]
"""
UNRULY = """
class Unruly(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "dtype": torch.bfloat16})
        self.count, self.best, self.weights = 0, float("inf"), [p.data for p in parameters]
        self.inner = torch.optim.SGD(parameters, 0.01, momentum=0.9)

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.inner.step()
        for weight, p in zip(self.weights, self.param_groups[0]["params"]):
            sums = self.state[p].setdefault("sums", [torch.zeros_like(p, dtype=torch.bfloat16)])
            sums[0] += p.grad + torch.randn_like(p)
            weight -= self.param_groups[0]["lr"] / self.count * sums[0]
        self.zero_grad()

def optimizers(parameters, options):
    parameters["embed"].data = 2 * parameters["embed"].data
    return Unruly([p for name, p in parameters.items() if name.startswith("layers.0.")])

def mlp(width, options):
    return nn.Sequential(nn.Linear(width, width), nn.Dropout(0.5))
"""


AWKWARD = """
import numpy as np
depth = 0

class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        global depth
        self.scale = (depth := depth + 1) ** -0.5
        self.turn = nn.Parameter(torch.tensor(np.random.randn(width, width)).float().T / 9)
        self.register_buffer("load", torch.zeros(()))

    def forward(self, x):
        out, chosen = x @ self.turn, x[..., 0] > 0
        self.last = out.square().mean()
        self.load += chosen.float().mean() * self.training
        for rows in (chosen, ~chosen):
            out = out.index_put((rows,), nn.functional.dropout(out[rows], 0.1, self.training))
        return self.scale * out

def mlp(width, options):
    return Experts(width)
"""


def module(hook, body):
    sizes = "width, heads" if hook == "attention" else "width"
    return idea(f"""
        class Own(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.zero = nn.Parameter(torch.zeros(width))

            def forward(self, x):
                return {body}

        def {hook}({sizes}, options):
            return Own(width)
    """)


@pytest.mark.parametrize(
    ("text", "change"),
    [(SAME_MLP, {"power": 3}), (SAME_ADAMW, {"beta": 0.5}), (SAME_SCHEDULE, {"warmdown": 6})],
    ids=["mlp", "optimizers", "lr_share"],
)
def test_a_restatement_trains_like_the_built_in_and_a_change_does_not(text, change, tmp_path):
    recipes = toy(3), toy(3, code=idea(text)), toy(3, code=idea(text), options=change)
    built_in, restated, changed = (train(trainer_for(r, tmp_path), range(8)) for r in recipes)
    assert restated == pytest.approx(built_in, rel=1e-5)
    assert changed != pytest.approx(built_in, rel=1e-5)


def test_parameters_of_any_shape_train(tmp_path):
    trainer = trainer_for(toy(3, code=idea(ODD_SHAPES)), tmp_path)
    before = trainer.state().on_host().tensors
    train(trainer, range(2))
    after = trainer.state().tensors
    still = [n for n in before if n.startswith("model.layers.0") and after[n].equal(before[n])]
    assert [name.partition("mlp.")[2] for name in still] == [
        "frozen",
        "unused.weight",
        "unused.bias",
    ]


@pytest.mark.parametrize("text", [NADAM, UNRULY], ids=["torch's", "unruly"])
@pytest.mark.parametrize("family", [lambda **own: toy(3, **own), toy_track_3], ids=["3", "track"])
def test_any_optimizer_resumes_bit_for_bit(family, text, tmp_path):
    def run(trainer, steps):
        for step in steps:
            torch.manual_seed(step)
            trainer.update(step)
        return trainer.state().on_host()

    whole, resumed = (trainer_for(family(code=idea(text)), tmp_path) for _ in range(2))
    loop.warm_up(resumed)
    midway = run(whole, range(3))
    resumed.load(State(midway.tensors, json.loads(json.dumps(midway.values, allow_nan=False))))
    ours, theirs = run(resumed, range(3, 6)), run(whole, range(3, 6))

    assert ours.values == theirs.values
    torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)
    assert not ours.tensors["model.embed"].equal(midway.tensors["model.embed"])


@pytest.mark.soak
def test_two_ranks_agree_with_one(tmp_path):
    recipe, data = toy(3, code=idea(ODD_SHAPES + NADAM)), skewed_data(tmp_path)
    noisy = toy(3, code=idea(UNRULY + AWKWARD))
    torch.multiprocessing.spawn(train_as_rank, ([(2, recipe), (2, noisy)], tmp_path, data), 2)

    figures, _ = torch.load(tmp_path / "0-0.pt")
    assert figures == pytest.approx(train(trainer_for(recipe, tmp_path), range(8)), rel=1e-5)
    for number in range(2):
        (_, first), (_, second) = (torch.load(tmp_path / f"{number}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hook", "body"),
    [
        ("attention", "nn.functional.scaled_dot_product_attention(x, x, x)"),
        ("attention", "x.roll(-1, 1).detach()"),
        ("attention", "x + self.zero * x.mean(1, keepdim=True)"),
        ("mlp", "x.flip(0)"),
        ("mlp", "x.roll(-1, 1) if not self.training else x"),
        ("mlp", "x + 1e-3 * x[:, 6:7] * (torch.arange(x.size(1)) == 5)[:, None]"),
        ("mlp", "x * (x >= x.topk(4, dim=1).values[:, -1:])"),
    ],
)
def test_a_model_that_sees_the_future_is_refused(hook, body, tmp_path):
    with pytest.raises(SpeedrunError, match=rf"sees the future.*{hook}\(\)"):
        trainer_for(toy(3, code=module(hook, body)), tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "nn.functional.dropout(x.cumsum(1), 0.5, self.training)",
        "torch.fft.irfft(torch.fft.rfft(x, 2 * x.size(1), 1), dim=1)[:, : x.size(1)]",
    ],
)
def test_dropout_and_rounding_are_no_leak(body, tmp_path):
    trainer = trainer_for(toy(3, code=module("attention", body)), tmp_path)
    assert trainer.validate(0) == trainer.validate(0)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (module("mlp", "x[..., :3]"), r"turns \[2, 16, 32\] into \[2, 16, 3\]"),
        (module("mlp", "x @ x"), r"^idea.py, line 10: return x @ x\nRuntimeError"),
        (idea("def mlp(width, options): pass"), "returned a NoneType"),
        (idea("def optimizers(parameters, options): return [1]"), "returned a int"),
        (idea("def lr_share(step, steps, options): return -1"), "returned -1 at step 0"),
        (idea("def lr_share(step, steps, options): return options['x']"), "line 3.*\nKeyError"),
        (
            idea("def optimizers(_, options): return torch.optim.SGD([torch.ones(1)], 1)"),
            "none of the model's",
        ),
        (
            idea("import random\ndef lr_share(step, steps, options): return random.random()"),
            "would not resume exactly",
        ),
    ],
)
def test_a_mistake_is_named(code, said, tmp_path):
    with pytest.raises(Exception) as raised:
        loop.warm_up(trainer_for(toy(3, code=code), tmp_path))
    assert re.search(said, explain(raised.value))


def test_a_leak_that_only_long_rows_show_is_refused(tmp_path):
    code = module("attention", "x if x.size(1) <= 256 else x.roll(-1, 1)")
    recipe = toy(3, code=code, seq_len=512, rows_per_step=1, val_tokens=512)
    with pytest.raises(SpeedrunError, match="sees the future"):
        trainer_for(recipe, tmp_path)


def test_awkward_but_ordinary_code_trains_alike_every_time(tmp_path):
    recipe = toy(3, muon_lr=None, code=idea(AWKWARD))
    first = trainer_for(recipe, tmp_path)
    losses = train(first, [0])
    assert train(trainer_for(recipe, tmp_path), [0]) == losses
    first.report()

    own = trainer_for(recipe, tmp_path)
    weight = own.model.layers[0].mlp.turn
    before = weight.detach().clone()
    own.update(0)
    assert ((before - weight).sign() == weight.grad.sign()).all()


def test_a_rehearsal_has_a_gpus_dtypes_and_the_whole_schedule(tmp_path):
    in_float32 = """
        class Own(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    torch.zeros(p.shape).lerp_(p.grad, 0.1)

        def optimizers(parameters, options):
            return Own(parameters.values(), {})
    """
    rehearse(toy(3, code=idea(in_float32)), tmp_path)
    rehearse(toy_track_3(code=idea(AWKWARD)), tmp_path)
    with pytest.raises(RuntimeError, match="BFloat16"):
        rehearse(toy_track_3(code=idea(in_float32)), tmp_path)
    late = "def lr_share(step, steps, options): return 1 if step < 5 else math.cos(step)"
    with pytest.raises(NameError):
        rehearse(toy(3, code=idea(late)), tmp_path)


def test_its_modules_take_the_precision_of_the_built_in_ones(tmp_path):
    recipe = toy(3, code=str(EXAMPLES / "smeared_keys.py"))
    mixed = trainer_for(recipe, tmp_path, Runtime(device=CPU, dtype=torch.bfloat16))
    seen = set()
    mixed.model.layers[0].attention.o.register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    with EmulatedBfloat16():
        losses = train(mixed, range(2))
    assert seen == {torch.bfloat16}
    assert losses == pytest.approx(train(trainer_for(recipe, tmp_path), range(2)), rel=0.02)


def test_its_modules_train_alike_among_the_kernels(tmp_path):
    recipe = toy(3, code=str(EXAMPLES / "gated_mlp.py"))
    compiled = trainer_for(recipe, tmp_path, Runtime(device=CPU, compiled=True))
    expected = train(trainer_for(recipe, tmp_path), range(2))
    assert train(compiled, range(2)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("asset", ["tyler_step_3", "track_3"])
def test_a_run_keeps_its_code_and_loads_without_the_file(asset, home, tmp_path):
    (file := tmp_path / "idea.py").write_text(text := (EXAMPLES / "gated_mlp.py").read_text())
    job = language_job(home, asset, code=str(file), steps=2, precision="float32")
    file.unlink()

    loop.train(job, home, Runtime(device=CPU))

    model = load_model(home / job.run.path)
    assert type(model.network.layers[0].mlp).__name__ == "GatedMLP"
    assert model.generate("The", max_tokens=2).startswith("The")
    assert (home / job.run.path / layout.CODE / "idea.py").read_text() == text
