"""Running a user's modules inside our layers, compiled where that pays."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from training_code.engine.runtime import Runtime, compile_for_fixed_shapes
from training_code.recipes.gpt import GPTRecipe

_CPU_OPTIONS = {"cpp.vec_isa_ok": True}  # trying out each instruction set doubles a cold start
_MAX_CPU_OPERATIONS = 300  # a loop over tokens would compile for minutes


def run_module(module: nn.Module, x: Tensor) -> Tensor:
    """Its matmuls take the dtype of `x`, as those of the built-in layers do."""
    forward: Callable[[Tensor], Tensor] = module
    with torch.autocast(x.device.type, x.dtype) if x.dtype != torch.float32 else nullcontext():
        return forward(x)


@contextmanager
def deterministic() -> Iterator[None]:
    """A CPU's threads would add up the gradient of a lookup in any order."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def compile_layer(
    forward: Callable[..., Any], recipe: GPTRecipe, runtime: Runtime
) -> Callable[..., Any]:
    """For a GPU. A layer with a user's modules may break into several graphs.

    Their number is limited, or a counter or a shape that follows the data would compile anew at
    every update. The limit sticks to a function's code, so this model gets a copy of its own.
    """
    if not (recipe.own_layers and runtime.compiled and runtime.on_gpu):
        return runtime.compile(forward)
    own_copy = FunctionType(forward.__code__.replace(), forward.__globals__)
    config: Any = torch.compiler.config
    limited = config.patch(recompile_limit=2 * recipe.layers + 4)
    run: Callable[..., Any] = limited(compile_for_fixed_shapes(own_copy))
    return run


class CompiledAttention:
    """`run_module` for a user's attention on a CPU, where its small operations would cost a fifth.

    An MLP is mostly matmuls, and would not repay the wait. Unless one graph serves every update,
    it runs as written: which updates were compiled would otherwise depend on when a run resumed.
    """

    def __init__(self, remarks: set[str]) -> None:
        self._remarks = remarks
        self._compiled = compile_for_fixed_shapes(run_module, fullgraph=True, options=_CPU_OPTIONS)
        self._prepared: set[tuple[nn.Module, bool]] = set()

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        if not self._remarks:
            try:
                if (module, module.training) not in self._prepared:
                    self._prepare(module, x)
                with torch.compiler.set_stance("fail_on_recompile"):
                    return self._compiled(module, x)
            except Exception as error:  # if it is the user's mistake, it shows again below
                cause = re.split(r"\n|\. ", str(error).strip())[0][:200]
                self._remarks.add(f"attention() ran uncompiled, and so slower ({cause}).")
        return run_module(module, x)

    def _prepare(self, module: nn.Module, x: Tensor) -> None:
        """Compile both passes, after a plain call in which the module may fill its caches."""
        x = x.detach().requires_grad_(x.requires_grad)
        with _OperationLimit():
            run_module(module, x.clone())
        if (out := self._compiled(module, x.clone())).requires_grad:
            torch.autograd.grad(out, x, torch.ones_like(out))
        self._prepared.add((module, module.training))


class _OperationLimit(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if self.count > _MAX_CPU_OPERATIONS:
            raise OverflowError(f"It has over {_MAX_CPU_OPERATIONS} operations")
        return func(*args, **(kwargs or {}))
