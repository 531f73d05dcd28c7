"""A finished run's network, of any family: logits, likelihoods and generated text."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from training_code.data.spec import EOT
from training_code.data.text.tokenizer import gpt2
from training_code.engine import checkpoints
from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError
from training_code.ladder.model import GPT
from training_code.modded.model import ModdedGPT
from training_code.recipes.gpt import GPTRecipe
from training_code.recipes.modded import ModdedRecipe
from training_code.runs import codec, layout
from training_code.runs.eval_queries import Sampling
from training_code.runs.jobs import Job, TrainJob
from training_code.runs.results import TrainResult
from training_code.track3.model import Track3GPT


@dataclass(frozen=True)
class LanguageModel:
    """A network in two halves, because the head costs the most and few positions need it."""

    network: nn.Module
    body: Callable[[Tensor], Tensor]
    """[B, T] tokens to [B, T, D] states, causally."""
    head: Callable[[Tensor], Tensor]
    context: int
    """The most tokens that it is shown at once."""
    vocab: int | None = None
    """Set if it knows only the first so many of GPT-2's tokens."""

    @property
    def tokenizer(self) -> tiktoken.Encoding:
        return gpt2(self.vocab)

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor:
        """[B, T] tokens to [B, T, V] logits of the next token, over the padded vocabulary."""
        return self.head(self.body(tokens))

    @torch.no_grad()
    def generate(self, prompt: str = "", **settings: Any) -> str:
        """The prompt and what follows it, up to the end of the document. See `Sampling`."""
        sampling = Sampling(**settings)
        generator = torch.Generator().manual_seed(sampling.seed)
        tokens, eot = self._document(prompt), self.tokenizer.eot_token
        for count in range(sampling.max_tokens):
            hidden = self.body(torch.tensor([tokens[-self.context :]]))
            logits = self.head(hidden[0, -1])[: eot + 1]  # padding spells nothing
            if count == 0:
                logits[eot] = -math.inf  # an empty sample shows nothing
            token = _draw(logits, sampling, generator)
            if token == eot:
                break
            tokens.append(token)
        return self.tokenizer.decode(tokens[1:])

    @torch.no_grad()
    def ending_losses(self, beginning: str, endings: Sequence[str]) -> list[Tensor]:
        """The loss at each token of each ending. A beginning that does not fit loses its start."""
        opening = self._document(beginning)
        spelled = [self.tokenizer.encode_ordinary(ending)[: self.context] for ending in endings]
        inputs = [torch.tensor((opening + ending)[-self.context - 1 :]) for ending in spelled]
        hidden = self.body(pad_sequence([ids[:-1] for ids in inputs], batch_first=True))
        lengths = [len(ending) for ending in spelled]
        states = [h[: len(ids) - 1][-n:] for h, ids, n in zip(hidden, inputs, lengths, strict=True)]
        targets = torch.tensor([token for ending in spelled for token in ending])
        losses = F.cross_entropy(self.head(torch.cat(states)), targets, reduction="none")
        return list(losses.split(lengths))

    def _document(self, text: str) -> list[int]:
        """As in training, where every document opens with the end-of-text token."""
        return [self.tokenizer.eot_token, *self.tokenizer.encode_ordinary(text)]


def load_model(run_dir: str | Path) -> LanguageModel:
    """A finished run's model, in float32 on the CPU, wherever it was trained.

    If its recipe has `code`, this runs that code, as the run kept it.
    """
    folder = Path(run_dir).expanduser()
    if not ((folder / layout.JOB).is_file() and (folder / layout.RESULT).is_file()):
        raise SpeedrunError(
            f"{folder} is not a finished run: it lacks {layout.JOB} or {layout.RESULT}. "
            "Name the run_dir that `speedrun run` prints."
        )
    job = codec.read(Job, folder / layout.JOB)
    recipe = job.recipe if isinstance(job, TrainJob) else None
    if not isinstance(recipe, GPTRecipe | ModdedRecipe) or not (
        job.data.vocab or recipe.vocab > EOT
    ):
        raise SpeedrunError(
            f"{job.run.asset} is not a built-in language model of GPT-2's tokens. "
            "Choose a step of the ladder, modded_nanogpt, track_3, or a recipe derived from one."
        )
    weights = folder / layout.WEIGHTS
    digest = codec.read(TrainResult, folder / layout.RESULT).files.get(
        str(job.run.path / layout.WEIGHTS)
    )
    if not (digest and digest.matches(weights)):
        raise SpeedrunError(
            f"{weights} is missing or has been altered. Restore it, or train {job.run.asset} again."
        )
    with torch.random.fork_rng(devices=[]):  # drawing initial weights must not disturb the caller
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(job.seed)  # a module may draw what it never saves
        model = replace(_build(recipe), vocab=job.data.vocab)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    model.network.eval().load_state_dict(checkpoints.read_weights(weights))
    return model


def _build(recipe: GPTRecipe | ModdedRecipe) -> LanguageModel:
    if isinstance(recipe, GPTRecipe):
        family: Any = {"ladder": GPT, "track3": Track3GPT}[recipe.kind]
        gpt = family(recipe, Runtime(device=torch.device("cpu")))
        return LanguageModel(gpt, gpt, gpt.logits, recipe.seq_len)
    modded = ModdedGPT(recipe)
    return LanguageModel(modded, modded.hidden, modded.logits, recipe.max_doc)


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / sampling.temperature).softmax(0)
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
