"""An update of the record: eight micro-batches, then NorMuon, and Adam if the step is odd."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from training_code.data.shards import Tokens, validation_sequences
from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime, to_device
from training_code.families import State, Trainer
from training_code.modded.head import CAP, Fp8Loss, look_ahead
from training_code.modded.loader import Cursor, PackingLoader
from training_code.modded.model import ModdedGPT
from training_code.modded.optimizer import ModdedOptimizer
from training_code.modded.parts import Table
from training_code.modded.preflight import choose_attention, choose_head
from training_code.modded.windowed import Windowed
from training_code.ops.cpu.operators import with_kernels
from training_code.ops.loss import FusedLoss, Head
from training_code.ops.mlp import choose_mlp, fused_mlp, plain_mlp
from training_code.optim.gradients import add_gradients
from training_code.recipes.modded import MICRO_BATCHES, ModdedRecipe
from training_code.runs.trace_format import BACKWARD, DATA, FORWARD, HEAD, OPTIMIZER, SYNC


class ModdedTrainer(Trainer):
    model: ModdedGPT
    choices: dict[str, str]

    def __init__(
        self, recipe: ModdedRecipe, data: Dataset, data_dir: Path, runtime: Runtime
    ) -> None:
        self.recipe, self.runtime = recipe.fitted(runtime.ranks, None), runtime
        self._schedule, self._pass_tokens = recipe.schedule, data.pass_tokens
        self._attention, attention_name = choose_attention(recipe, runtime)
        fp8, head_name = choose_head(recipe, runtime)
        self.loader = PackingLoader(recipe, data, data_dir, runtime.rank, runtime.ranks)
        self._val = validation_sequences(
            data_dir / data.val.name, recipe.val_tokens, recipe.val_micro_tokens
        )

        self.choices = {
            "precision": runtime.precision,
            "graphs": "compiled" if runtime.compiled else "uncompiled",
            "attention": attention_name,
            "head": head_name,
        }

        model, self.optimizer = self._build()
        self.model, self._loss = model, FusedLoss(runtime, CAP)
        head_grad = self.optimizer.grads[model.head]
        self._fp8_loss = Fp8Loss(model.head, head_grad, runtime) if fp8 else None
        self._reach = functools.lru_cache(maxsize=1)(model.reach)
        self._forward = runtime.compile(model.forward)  # a static graph for each stage

    def _build(self) -> tuple[ModdedGPT, ModdedOptimizer]:
        recipe, runtime = self.recipe, self.runtime
        fused, choice = choose_mlp(runtime, recipe.width)
        self.choices |= choice
        with runtime.device:
            model = ModdedGPT(recipe, runtime.dtype, fused_mlp if fused else plain_mlp)
        tables = [module for module in model.modules() if isinstance(module, Table)]
        # A GPU adds rows in any order, which only float32 makes harmless.
        in_float32 = [model.head, *(table.weight for table in tables if runtime.on_gpu)]
        optimizer = ModdedOptimizer(model, recipe, runtime, in_float32)
        for table in tables:
            table.grad = optimizer.grads[table.weight]
        return model, optimizer

    @with_kernels
    def update(self, step: int) -> Mapping[str, Tensor | float]:
        losses = self.backward(step)
        with record_function(SYNC):
            self.optimizer.start_sync(step, losses)
        with record_function(OPTIMIZER):
            self.optimizer.step(step)
        lr_factor = self._schedule.lr_factor(step)
        return {
            "train_loss": losses[0],
            "look_ahead_loss": losses[1],
            "lr": self.recipe.adam_lr * lr_factor,
            "lr_schedule": lr_factor,
        }

    def backward(self, step: int) -> Tensor:
        """Add this rank's part of the gradient.

        Returns its part of two means per token: the next token's loss, and the trained one.
        """
        tokens = self._schedule.micro_tokens(step)
        with record_function(DATA):
            batch = self.loader.next_update(step)
            passes = [
                self._prepare(part, longest=min(self.recipe.max_doc, tokens))
                for part in np.split(batch, self.recipe.grad_accum(self.runtime.ranks))
            ]
            # The loss is summed over a micro-batch, and averaged over the eight.
            shares = torch.tensor(self._schedule.look_ahead(step)) / MICRO_BATCHES
            shares = to_device(shares, self.runtime.device)

        score, losses = self._training_loss(), []
        for inputs, next_tokens, attend in passes:
            with record_function(FORWARD):
                reach = self._reach(self._schedule.windows(step), tokens)
                hidden = self._forward(inputs, reach, attend).flatten(0, 1)
            with record_function(HEAD):
                targets, weights = look_ahead(next_tokens, shares)
                nll, d_hidden = score(hidden.detach(), targets=targets, weights=weights)
                losses.append(torch.stack((nll[:, 0].sum() / MICRO_BATCHES, (nll * weights).sum())))
            with record_function(BACKWARD):
                add_gradients(hidden, d_hidden, self.optimizer.grads)
        return torch.stack(losses).sum(0) / tokens

    def gradients(self) -> dict[str, Tensor]:
        """What `backward` has added since the last reduction, by parameter."""
        return {name: self.optimizer.grads[p] for name, p in self.model.named_parameters()}

    def _training_loss(self) -> Callable[..., tuple[Tensor, Tensor]]:
        """With the head's weight as it is now."""
        if self._fp8_loss:
            self._fp8_loss.quantize()
            return self._fp8_loss
        head = Head(self.model.head, self.runtime.dtype, self.optimizer.grads[self.model.head])
        return functools.partial(self._loss.with_gradients, head=head)

    @with_kernels
    @torch.no_grad()
    def validate(self, step: int) -> Mapping[str, float]:
        """Uncompiled: it is off the clock, and its graphs would add to the wait at the start."""
        runtime, tokens = self.runtime, self.recipe.val_micro_tokens
        reach = self.model.reach(self._schedule.windows(step), tokens)
        head = Head(self.model.head, runtime.dtype)
        nats = torch.zeros((), dtype=torch.float64, device=runtime.device)
        for sequence in self._val[runtime.rank :: runtime.ranks]:
            inputs, targets, attend = self._prepare(sequence[None], longest=tokens)
            hidden = self.model(inputs, reach, attend)[0]
            nats += self._loss.nll(hidden, head, targets.T).sum(dtype=torch.float64)
        return {"val_loss": runtime.sum_over_ranks(nats).item() / self.recipe.val_tokens}

    def state(self) -> State:
        weights = {f"model.{name}": weight for name, weight in self.model.state_dict().items()}
        loader = dataclasses.asdict(self.loader.position)
        return State(weights | self.optimizer.state(), {"loader": loader})

    def load(self, state: State) -> None:
        for name, weight in self.model.state_dict().items():
            weight.copy_(state.tensors[f"model.{name}"])
        self.optimizer.load(state.tensors)
        self.loader.seek(Cursor(**state.values["loader"]))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        position = self.loader.position
        with self.optimizer.unchanged():
            yield
        self.loader.seek(position)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(weights)
        self.optimizer.adopt_weights()

    def epochs(self, step: int) -> float:
        """The dropped tails of documents count as read."""
        return self.loader.position.tokens_read / self._pass_tokens

    def warm_up(self) -> None:
        """An update of each stage, and one with Adam."""
        for step in sorted({1, *(stage.start for stage in self._schedule.stages if stage)}):
            self.loader.seek(Cursor())  # a run resumed near its end has little data left
            self.update(step)

    def traced_steps(self, count: int) -> Sequence[int]:
        first = self._schedule.stages[1].start
        return range(first, first + count)

    def _prepare(self, batch: Tokens, longest: int) -> tuple[Tensor, Tensor, Windowed]:
        """Inputs, targets and attention. The host finds the documents, so it never has to wait."""
        tokens, device = torch.from_numpy(batch.astype(np.int64)), self.runtime.device
        attend = self._attention(self.model.document_starts(tokens[:, :-1]), longest, device)
        tokens = to_device(tokens, device)
        return tokens[:, :-1], tokens[:, 1:], attend


TRAINER = ModdedTrainer
