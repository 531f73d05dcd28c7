"""The README of an exported model. It will be shared, so it names no folder of the user's."""

from pathlib import PurePath
from typing import Any

from modal_resources.runs import FinishedRun
from speedrun_assets.reports.captions import spell
from speedrun_assets.reports.figures import bits_per_byte
from speedrun_assets.reports.markup import markdown, markdown_table
from training_code.recipes.gpt import GPTRecipe
from training_code.runs.jobs import TrainJob

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- nanogpt
- speedrun
---

# {name}

A GPT of {parameters:,} parameters, trained with speedrun. It continues text, and follows no
instructions. It was trained to see at most {context:,} tokens at once.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

source = "."  # this folder, or its name on the hub
tokenizer = AutoTokenizer.from_pretrained(source{trust})
model = AutoModelForCausalLM.from_pretrained(source{trust})
prompt = tokenizer("The meaning of life is", return_tensors="pt")
tokens = model.generate(**prompt, do_sample=True, max_length={length})
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
```

## Training

{training}

## Recipe

The weights were rearranged for `{architecture}`, which gives the same logits.

{recipe}
"""


def model_card(run: FinishedRun, recipe: GPTRecipe, config: dict[str, Any]) -> str:
    job, final, bits = run.job, run.result.final, bits_per_byte(run)
    training = {
        "Validation loss": f"{final.val_loss:.4f}, over {recipe.val_tokens:,} tokens",
        "Bits per byte": bits and f"{bits:.4f}",
        "Data": f"{_without_folders(job.data.name)}, version {job.data.version}",
        "Tokenizer": f"GPT-2's first {job.data.vocab:,} tokens" if job.data.vocab else "GPT-2's",
        "Started from": isinstance(job, TrainJob)
        and job.origin
        and f"the weights of {job.origin.run}",
        "Trained on": f"{final.tokens:,} tokens, in {final.step:,} updates",
        "Passes over the data": run.result.epochs and f"{run.result.epochs:.3g}",
        "Time": f"{final.train_time_s:,.1f} s on {job.hardware}",
        "Run": f"{run.id}, at {job.scale} scale with seed {job.seed}",
    }
    fields = [(k, _without_folders(spell(v))) for k, v in recipe.values.items() if v is not None]
    return _CARD.format(
        name=markdown(run.id.asset),
        parameters=recipe.parameters,
        context=recipe.seq_len,
        length=min(recipe.seq_len, 100),
        trust=", trust_remote_code=True" * ("auto_map" in config),
        architecture=config["architectures"][0],
        training=markdown_table(("Figure", "Value"), (row for row in training.items() if row[1])),
        recipe=markdown_table(("Field", "Value"), fields),
    )


def _without_folders(text: str) -> str:
    return text if text.startswith("hf://") else PurePath(text).name or text
