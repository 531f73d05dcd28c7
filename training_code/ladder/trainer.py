"""An update of the ladder: accumulate the gradient, sum it over ranks once, and step."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from training_code.data.shards import Tokens, validation_sequences
from training_code.data.spec import Dataset
from training_code.engine.runtime import Runtime, to_device
from training_code.errors import SpeedrunError
from training_code.families import State, Trainer
from training_code.ideas.causality import require_causal
from training_code.ideas.optimizers import OwnOptimizers
from training_code.ideas.running import CompiledAttention, deterministic
from training_code.ladder.loader import TrainLoader
from training_code.ladder.model import GPT
from training_code.ops.cpu.operators import with_kernels
from training_code.ops.loss import FusedLoss, Head
from training_code.optim.adamw import AdamW
from training_code.optim.gradients import Gradients
from training_code.optim.muon import Muon, ladder_rule
from training_code.recipes.gpt import GPTRecipe, largest_divisor
from training_code.recipes.ladder import LadderRecipe
from training_code.runs.trace_format import BACKWARD, DATA, FORWARD, HEAD, OPTIMIZER, SYNC


class GPTTrainer(Trainer):
    """Track 3 shares it. A recipe's code may replace layers, optimizers and the schedule."""

    model: Any

    def __init__(self, recipe: GPTRecipe, data: Dataset, data_dir: Path, runtime: Runtime) -> None:
        self.recipe, self.runtime = recipe, runtime
        self._micro_batch = recipe.fitted(runtime.ranks, None).micro_batch or 1
        self._pass_tokens = data.pass_tokens
        shards = [data_dir / shard.name for shard in data.train]
        self.loader = TrainLoader(
            shards, recipe, runtime.rank, runtime.ranks, preload=runtime.on_gpu
        )
        val = validation_sequences(data_dir / data.val.name, recipe.val_tokens, recipe.seq_len)
        # Batches of one size need one graph. Ranks may then get unequal numbers of them.
        self._val_batches = np.split(val, len(val) // largest_divisor(len(val), self._micro_batch))

        self.model = model = self._new_model()
        self.compiles_on_cpu = isinstance(model.hooks.run_attention, CompiledAttention)
        self._require_causal()
        self._loss = FusedLoss(runtime, model.cap)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        prefixes = [f"layers.{layer}." for layer in range(recipe.layers)]
        groups = [[p for name, p in trained.items() if not name.startswith("layers.")]]
        groups += [[p for name, p in trained.items() if name.startswith(to)] for to in prefixes]
        self._gradients = Gradients(groups, runtime, recipe.width)

        build = model.hooks.function("optimizers")
        self._own = OwnOptimizers(build, trained) if build else None
        rest = {
            name: p for name, p in trained.items() if not (self._own and name in self._own.names)
        }
        for_muon = recipe.muon_lr is not None
        matrices = {
            name: p for name, p in rest.items() if for_muon and p.ndim == 2 and "layers." in name
        }
        others = {name: p for name, p in rest.items() if name not in matrices}
        self._optimizers = list(self._new_optimizers(matrices, others))
        self._own_schedule = model.hooks.function("lr_share")
        for step in range(recipe.steps) if self._own_schedule else ():
            self._lr_share(step)  # a mistake in its last phase must not wait until then

        self.choices = {
            "precision": runtime.precision,
            "graphs": "compiled" if runtime.compiled else "uncompiled",
            "attention": model.attention,
        }
        if recipe.code:
            self.choices |= dict.fromkeys(recipe.code.hooks, recipe.code.name)

    @abstractmethod
    def _new_model(self) -> Any:
        """With `layers`, `hooks`, the `cap` of its logits and the name of its `attention`."""

    @abstractmethod
    def _head(self) -> Head:
        """Of the weights as they are now. It adds into their gradients."""

    @abstractmethod
    def _new_optimizers(
        self, matrices: Mapping[str, nn.Parameter], others: Mapping[str, nn.Parameter]
    ) -> Iterator[tuple[AdamW | Muon, float]]:
        """Each with its peak learning rate. `matrices` are Muon's."""

    @with_kernels
    def update(self, step: int) -> Mapping[str, Tensor | float]:
        recipe = self.recipe
        with record_function(DATA):
            batches = self._to_device(self.loader.sequences(step)).split(self._micro_batch)

        self._gradients.zero()
        head = self._head()
        with deterministic() if recipe.own_layers and not self.runtime.on_gpu else nullcontext():
            nats = torch.stack([self._accumulate(b, head, last=b is batches[-1]) for b in batches])

        with record_function(SYNC):
            loss = self.runtime.sum_over_ranks(nats.sum()) / recipe.tokens_after(1)
            self._gradients.wait()
            self._average_buffers()

        with record_function(OPTIMIZER):
            norm, share = self._gradients.clip(recipe.clip_norm), self._lr_share(step)
            for optimizer, peak_lr in self._optimizers:
                optimizer.step(peak_lr * share)
            if self._own:
                self._own.step(step, share)

        lr = recipe.adam_lr * share
        return {"train_loss": loss, "grad_norm": norm, "lr": lr, "lr_schedule": share}

    def _accumulate(self, batch: Tensor, head: Head, last: bool) -> Tensor:
        """Add a micro-batch's part of the gradient, and return its summed loss."""
        with record_function(FORWARD):
            hidden, targets = self._forward(batch)
        with record_function(HEAD):
            weights = torch.full_like(targets, self.recipe.token_weight, dtype=torch.float32)
            nll, d_hidden = self._loss.with_gradients(hidden.detach(), head, targets, weights)
        with record_function(BACKWARD), self._gradients.reducing() if last else nullcontext():
            hidden.backward(d_hidden)
        return nll.sum()

    def validate(self, step: int) -> Mapping[str, float]:
        nats = self._validation_nats(self._val_batches[self.runtime.rank :: self.runtime.ranks])
        return {"val_loss": self.runtime.sum_over_ranks(nats).item() / self.recipe.val_tokens}

    @with_kernels
    @torch.no_grad()
    def _validation_nats(self, batches: Sequence[Tokens]) -> Tensor:
        nats, head = torch.zeros((), dtype=torch.float64, device=self.runtime.device), self._head()
        self.model.eval()
        for batch in batches:
            hidden, targets = self._forward(self._to_device(batch))
            nats += self._loss.nll(hidden, head, targets).sum(dtype=torch.float64)
        self.model.train()
        return nats

    def state(self) -> State:
        own = self._own.state() if self._own else State({}, {})
        return State(self._live_tensors() | own.tensors, own.values)

    def load(self, state: State) -> None:
        if self._own:
            self._own.rebuild()
            self._own.load(state)
        for name, tensor in self._live_tensors().items():
            if name not in state.tensors or state.tensors[name].shape != tensor.shape:
                raise SpeedrunError(
                    f"{name} appears or changes shape during training, so no checkpoint can hold "
                    "it. Create it in __init__, or register it with persistent=False."
                )
            tensor.copy_(state.tensors[name])

    def epochs(self, step: int) -> float:
        return self.recipe.tokens_after(step) / self._pass_tokens

    def warm_up(self) -> None:
        """On a CPU, where an update repeats to the bit, it also proves that the code resumes."""

        def update() -> State:
            torch.manual_seed(0)
            self.update(0)
            return self.state().on_host()

        self.update(0)
        if self.recipe.own_layers:  # they may need another graph after an update or a validation
            self._validation_nats(self._val_batches[:1])
            self.update(0)
        if not self.recipe.code or self.runtime.on_gpu:
            return
        first, second = self.state().on_host(), update()
        self.load(first)
        again = update().tensors
        for name, tensor in second.tensors.items():
            if not torch.allclose(tensor, again[name], rtol=0, atol=0, equal_nan=True):
                raise SpeedrunError(
                    f"{self.recipe.code.name} would not resume exactly: an update from the same "
                    f"checkpoint gave another {name}. Keep what changes in a module's buffers or "
                    "an optimizer's state, and draw random numbers from torch."
                )

    def report(self) -> Sequence[str]:
        self._require_causal()  # again, since training may have opened a gate
        return sorted(self.model.hooks.remarks)

    @property
    def _own_modules(self) -> dict[str, list[nn.Module]]:
        found = {
            n: [getattr(layer, n) for layer in self.model.layers] for n in ("attention", "mlp")
        }
        return {name: modules for name, modules in found.items() if modules[0] is not None}

    def _average_buffers(self) -> None:
        """Statistics that a user's module keeps, so that all ranks go on with one model."""
        ranks = self.runtime.ranks
        saved = self.model.state_dict() if ranks > 1 and self.recipe.own_layers else {}
        for buffer in (buffer for name, buffer in self.model.named_buffers() if name in saved):
            if buffer.is_floating_point():
                total = self.runtime.sum_over_ranks(buffer.detach().double().contiguous())
                buffer.detach().copy_(total / ranks)
            else:
                dist.broadcast(buffer, src=0)

    def _require_causal(self) -> None:
        shape, runtime = (2, self.recipe.seq_len, self.recipe.width), self.runtime
        for name, modules in self._own_modules.items():
            require_causal(
                name, modules, torch.empty(shape, dtype=runtime.dtype, device=runtime.device)
            )

    def _lr_share(self, step: int) -> float:
        if not self._own_schedule:
            return self.recipe.lr_share(step)
        share = self._own_schedule(step, self.recipe.steps)
        if not (hasattr(share, "__float__") and 0 <= share < math.inf):
            raise SpeedrunError(
                f"lr_share() returned {share!r:.40} at step {step}. Make it a number, 0 or more."
            )
        return float(share)

    def _adamw(self, parameters: Mapping[str, nn.Parameter]) -> AdamW:
        recipe = self.recipe
        betas = recipe.adam_beta1, recipe.adam_beta2
        return AdamW(parameters, betas, recipe.adam_eps, recipe.weight_decay)

    def _live_tensors(self) -> dict[str, Tensor]:
        tensors = {f"model.{name}": weight for name, weight in self.model.state_dict().items()}
        for optimizer, _ in self._optimizers:
            tensors |= optimizer.state
        return tensors

    def _forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].reshape(-1, 1)

    def _to_device(self, batch: Tokens) -> Tensor:
        return to_device(torch.from_numpy(batch.astype(np.int64)), self.runtime.device)


class LadderTrainer(GPTTrainer):
    recipe: LadderRecipe
    model: GPT

    def __init__(self, recipe: GPTRecipe, data: Dataset, data_dir: Path, runtime: Runtime) -> None:
        super().__init__(recipe, data, data_dir, runtime)
        self.choices = {**self.choices, **self.model.mlp_choice}

    def _new_model(self) -> GPT:
        return GPT(self.recipe, self.runtime)

    def _head(self) -> Head:
        return Head(self.model.embed, self.runtime.dtype, self.model.embed.grad)

    def _new_optimizers(
        self, matrices: Mapping[str, nn.Parameter], others: Mapping[str, nn.Parameter]
    ) -> Iterator[tuple[AdamW | Muon, float]]:
        recipe = self.recipe
        yield self._adamw(others), recipe.adam_lr
        stacked = {f"layers.{layer}.qkv": 3 for layer in range(recipe.layers)}
        rule = ladder_rule(recipe.muon_momentum, recipe.muon_iterations)
        yield Muon(matrices, self.runtime, rule, stacked), recipe.muon_lr or 0.0


TRAINER = LadderTrainer
