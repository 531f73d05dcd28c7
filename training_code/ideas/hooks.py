"""Running a recipe's code, and fitting its modules into a model."""

import copy
import linecache
import random
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from training_code.errors import USER_MODULE, SpeedrunError
from training_code.ideas.source import Source
from training_code.ops.attention import attend
from training_code.recipes.gpt import GPTRecipe
from training_code.runs.files import short_hash


def load(source: Source) -> ModuleType:
    """Anew each time, so that no run inherits the globals of the one before."""
    module = ModuleType(f"{USER_MODULE}{short_hash(source.text)}")
    sys.modules[module.__name__], file = module, f"{module.__name__}/{source.name}"
    module.__file__ = file
    # Tracebacks show the text that ran, whatever has become of its file.
    linecache.cache[file] = (len(source.text), None, source.text.splitlines(keepends=True), file)
    exec(compile(source.text, file, "exec", dont_inherit=True), vars(module))
    return module


class Hooks:
    """A recipe's code, run once for one model."""

    def __init__(self, recipe: GPTRecipe) -> None:
        self._options = copy.deepcopy(recipe.options or {})
        self._functions: dict[str, Callable[..., Any]] = {}
        if recipe.code:
            # The seed must decide whatever it draws, and alike on every rank.
            random.seed(torch.initial_seed())
            np.random.seed(torch.initial_seed() % 2**32)
            module = load(recipe.code)
            self._functions = {name: getattr(module, name) for name in recipe.code.hooks}

    def function(self, name: str) -> Callable[..., Any] | None:
        """With its options filled in."""
        function = self._functions.get(name)
        return function and (lambda *arguments: function(*arguments, self._options))

    def module(self, name: str, *sizes: int) -> nn.Module | None:
        if not (build := self.function(name)):
            return None
        if not isinstance(module := build(*sizes), nn.Module):
            raise SpeedrunError(
                f"{name}() returned a {type(module).__name__}. Make it return a torch.nn.Module."
            )
        for parameter in module.parameters():  # fused optimizers ignore strides
            parameter.data = parameter.data.contiguous()
        return module


def run_module(module: nn.Module, x: Tensor) -> Tensor:
    """Its matmuls take the dtype of `x`, as those of the built-in layers do."""
    forward: Callable[[Tensor], Tensor] = module
    with (
        torch.autocast(x.device.type, x.dtype) if x.dtype != torch.float32 else nullcontext(),
        _CpuAttention() if x.is_cpu else nullcontext(),
    ):
        return forward(x)


class _CpuAttention(TorchFunctionMode):
    """What `ops.attention.attend` does on a CPU, for code that calls torch's attention itself."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or _under_a_transform():
            return func(*args, **kwargs)
        query = args[0] if args else kwargs["query"]
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else query.dtype
        alike = len(args) == 3 and args[0].ndim == 4 and len({t.shape for t in args}) == 1
        with torch.autocast("cpu", enabled=False):
            if alike and kwargs.get("is_causal") and kwargs.keys() <= {"is_causal", "scale"}:
                return attend(args[0], args[1], args[2], None, kwargs.get("scale")).to(dtype)
            wide = {name: _widened(value) for name, value in kwargs.items()}
            return func(*map(_widened, args), **wide).to(dtype)


def _under_a_transform() -> bool:
    """Compiling, activation checkpointing and `vmap` must see torch's own operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or torch._C._are_functorch_transforms_active()
    )


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
