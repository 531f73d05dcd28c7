"""Runs the record's case. Its numbers come from modded-nanogpt's own code, at commit db2512c5."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from training_code.engine.runtime import Runtime
from training_code.families import build_trainer
from training_code.modded import rotary
from training_code.modded.embeddings import bigram_rows
from training_code.modded.trainer import ModdedTrainer
from training_code.recipes.modded import MICRO_BATCHES, ModdedRecipe
from training_code.verify.harness import Case, Deviation, deviations, write_dataset

_CASE_NAMES = {
    "smear.gate": "smear_gate",
    "smear.scale": "smear_scale",
    "out": "o",
    "head_gate": "attn_gate",
    "value_table": "value_embed",
}
_WEIGHT_SUM_BOUND = 1e-3


def compare(case: Case, full: ModdedRecipe, home: Path, runtime: Runtime) -> Iterator[Deviation]:
    """On any number of ranks. In bfloat16 the losses have a wider bound, and norms have none."""
    yield from _compare_full_size(case, full)

    sizes = dict(case["config"], fp8=False)
    sizes["steps"] = sizes.pop("scheduled_steps") + sizes["extension_steps"]
    recipe = full.changed(sizes)
    train, val = _tokens(case, 1, "train_length"), _tokens(case, 2, "val_length")
    trainer = build_trainer(recipe, write_dataset(home, val, [train]), home, runtime)
    assert isinstance(trainer, ModdedTrainer)
    weight_sum = _draw_weights(case, trainer)
    initial = _as_in_case(trainer.model.state_dict())
    start = trainer.state().on_host()

    first_inputs = trainer.loader.next_update(0)[:, :-1]
    checksums, own = case["checksums"], range(runtime.rank, MICRO_BATCHES, runtime.ranks)
    yield Deviation("weight_sum", abs(weight_sum - checksums["weight_sum"]), _WEIGHT_SUM_BOUND)
    yield from deviations("train_token_sum", sum(train), checksums["train_token_sum"])
    yield from deviations("val_token_sum", sum(val), checksums["val_token_sum"])
    input_sums = [checksums["first_step_input_sums"][index] for index in own]
    yield from deviations("first_step_input_sums", first_inputs.sum(axis=1), input_sums)

    trainer.load(start)
    grad_norms = _first_grad_norms(trainer)
    trainer.load(start)
    losses = {
        "val_loss_initial": trainer.validate(0)["val_loss"],
        "train_loss": [trainer.update(step)["look_ahead_loss"] for step in range(recipe.steps)],
        "val_loss_final": trainer.validate(recipe.steps)["val_loss"],
    }

    expected, bounds, exact = case["expected"], case["tolerance"], runtime.dtype == torch.float32
    loss_bound = bounds["loss_abs" if exact else "mixed_precision_loss_abs"]
    for name, loss in losses.items():
        yield from deviations(name, loss, expected[name], absolute=loss_bound)
    if exact:
        relative = bounds["grad_norm_rel"]
        yield from deviations("grad_norm", grad_norms, expected["grad_norm"], relative=relative)
        final = _as_in_case(trainer.model.state_dict())
        yield from deviations(
            "delta_norm",
            {name: (final[name] - initial[name]).norm() for name in final},
            expected["delta_norm"],
            absolute=bounds["delta_norm_abs"],
            relative=bounds["delta_norm_rel"],
        )


def _compare_full_size(case: Case, full: ModdedRecipe) -> Iterator[Deviation]:
    """What the small run cannot reach: the published schedule, YaRN's clamp, a hash overflow."""
    expected, schedule = case["full_size"], full.schedule
    relative = case["tolerance"]["full_size_rel"]
    for row in expected["schedule"]:
        step = row["step"]
        windows, look_ahead = schedule.windows(step), schedule.look_ahead(step)
        yield Deviation(f"len(mtp) at {step}", abs(len(look_ahead) - len(row["mtp"])), 0)
        got = {
            "lr_factor": schedule.lr_factor(step),
            "momentum": schedule.momentum(step),
            "micro_tokens": schedule.micro_tokens(step),
            "short_window": windows.short,
            "long_window": windows.long,
            "attn_scale": windows.attn_scale,
            "mtp": look_ahead,
        }
        for name, value in got.items():
            bound = 0 if isinstance(value, int) else relative
            yield from deviations(f"{name} at {step}", value, row[name], relative=bound)
    radians = rotary.frequencies(full.head_dim, schedule.windows(full.steps).growths)
    yield from deviations("frequencies", radians, expected["final_frequencies"], relative=relative)
    rows = bigram_rows(torch.tensor([expected["hash_tokens"]]), full.bigram_rows)
    yield from deviations("hash_rows", rows[0], expected["hash_rows"])


def _tokens(case: Case, seed_offset: int, length_key: str) -> list[int]:
    """Documents in which most tokens follow from the one before. It starts inside the first."""
    random = np.random.RandomState(case["seed"] + seed_offset)
    sizes, bos, skipped = case["tokens"], case["config"]["bos"], 3
    stream: list[int] = []
    while len(stream) < sizes[length_key] + skipped:
        count = random.randint(sizes["doc_min"], sizes["doc_max"])
        draws = zip(
            random.randint(0, bos, count).tolist(), random.random_sample(count), strict=True
        )
        stream.append(bos)
        for fresh, chance in draws:
            stream.append(
                fresh if stream[-1] == bos or chance < 0.3 else (5 * stream[-1] + 3) % bos
            )
    return stream[skipped:][: sizes[length_key]]


def _draw_weights(case: Case, trainer: ModdedTrainer) -> float:
    """Load the case's weights, and return their sum."""
    random, drawn = np.random.RandomState(case["seed"]), {}
    for entry in case["weights"]:
        for suffix in [f".{layer}" for layer in entry.get("layers", ())] or [""]:
            values = entry["mean"] + entry["std"] * random.standard_normal(entry["shape"])
            drawn[entry["name"] + suffix] = torch.from_numpy(values).float().flatten()
    total = sum(float(values.double().sum()) for values in drawn.values())
    drawn["embed"] = drawn["head"]

    weights = {name: torch.empty(w.shape) for name, w in trainer.model.state_dict().items()}
    for name, layer, view in _places(weights):
        view.copy_(drawn[name][layer].view_as(view))
    trainer.load_weights(weights)
    return total


def _first_grad_norms(trainer: ModdedTrainer) -> dict[str, Tensor]:
    trainer.backward(0)
    grads = _as_in_case(trainer.gradients())
    grads["head"] += grads.pop("embed")
    return {name: trainer.runtime.sum_over_ranks(grad).norm() for name, grad in grads.items()}


def _as_in_case(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flat float64 copies, under the case's names."""
    parts = defaultdict(list)
    for name, _, view in _places(tensors):
        parts[name].append(view.flatten().double())
    return {name: torch.cat(views) for name, views in parts.items()}


def _places(tensors: Mapping[str, Tensor]) -> Iterable[tuple[str, int | slice, Tensor]]:
    """Views of the model's tensors, each with its name in the case and its place under that name.

    The case keeps `q`, `k` and `v` apart, and each kind of layer scalar in one vector.
    """
    everything = slice(None)
    for path, tensor in tensors.items():
        parsed = re.fullmatch(r"(?:layers\.(\d+)\.(?:attention\.|mlp\.)?)?(.+?)(?:\.weight)?", path)
        assert parsed
        layer, name = parsed[1], _CASE_NAMES.get(parsed[2], parsed[2])
        if layer is None:
            yield name, everything, tensor
        elif tensor.ndim == 0:
            yield name, int(layer), tensor
        elif name == "qkv":
            for letter, part in zip(name, tensor.chunk(3), strict=True):
                yield f"{letter}.{layer}", everything, part
        else:
            yield f"{name}.{layer}", everything, tensor
