"""A finished run as a folder for transformers. Writing one needs neither that library nor torch."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from training_code.data.spec import EOT
from training_code.errors import SpeedrunError
from training_code.export import architectures, tokenizer
from training_code.recipes.gpt import GPTRecipe
from training_code.runs.jobs import Job, TrainJob

_OWN_CODE = Path(__file__).with_name("modeling_speedrun.py")


def exportable(job: Job) -> GPTRecipe:
    """The run's recipe, or the reason why transformers cannot have its model."""
    recipe = job.recipe if isinstance(job, TrainJob) else None
    if not isinstance(recipe, GPTRecipe):
        reason = "its model is neither the ladder's nor track 3's, and no other has been ported"
    elif recipe.own_layers:
        reason = "its code replaces a layer, which transformers could neither cache nor pad"
    elif not job.data.vocab and recipe.vocab <= EOT:
        reason = "its tokens are not GPT-2's, so there is no tokenizer to go with it"
    else:
        return recipe
    raise SpeedrunError(
        f"{job.run.asset} cannot be exported to transformers: {reason}. "
        "Export a step of the ladder, track_3, or a recipe with their layers."
    )


def files_of(job: Job, weights: Path) -> dict[str, bytes]:
    """The folder's contents, by name."""
    recipe, eot = exportable(job), job.data.vocab - 1 if job.data.vocab else EOT
    config, tensors = architectures.convert(recipe, _read_as_float32(weights))
    ends = {"bos_token_id": eot, "eos_token_id": eot, "pad_token_id": eot}
    generation = {
        # As `LanguageModel.generate` has it: a sample is never empty, and padding spells nothing.
        "begin_suppress_tokens": [eot],
        "suppress_tokens": list(range(eot + 1, recipe.vocab)) or None,
    }
    documents = {
        # A padding id here would freeze the embedding of the token that opens every document.
        "config.json": config | ends | {"pad_token_id": None, "dtype": "float32"},
        "generation_config.json": generation | ends,
        "tokenizer_config.json": tokenizer.config(recipe.seq_len),
        "tokenizer.json": tokenizer.definition(eot),
    }
    tensors = {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()}
    return {
        "model.safetensors": safetensors.numpy.save(tensors, metadata={"format": "pt"}),
        **({_OWN_CODE.name: _OWN_CODE.read_bytes()} if "auto_map" in config else {}),
        **{name: f"{json.dumps(each, indent=2)}\n".encode() for name, each in documents.items()},
    }


def _read_as_float32(path: Path) -> architectures.Weights:
    weights = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        data = tensor["data"]
        if tensor["dtype"] == "BF16":  # numpy has no such type. It is a float32's upper half.
            data = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        weights[name] = np.frombuffer(data, np.float32).reshape(tensor["shape"])
    return weights
