"""Loading a recipe's code, and calling its functions."""

import copy
import linecache
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from training_code.engine.runtime import Runtime
from training_code.errors import USER_MODULE, SpeedrunError
from training_code.ideas.running import CompiledAttention, run_module
from training_code.ideas.source import Source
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

    def __init__(self, recipe: GPTRecipe, runtime: Runtime) -> None:
        self._options = copy.deepcopy(recipe.options or {})
        self._functions: dict[str, Callable[..., Any]] = {}
        if recipe.code:
            # The seed must decide whatever it draws, and alike on every rank.
            random.seed(torch.initial_seed())
            np.random.seed(torch.initial_seed() % 2**32)
            module = load(recipe.code)
            self._functions = {name: getattr(module, name) for name in recipe.code.hooks}
        self.remarks: set[str] = set()
        self.run_attention: Callable[[nn.Module, Tensor], Tensor] = run_module
        if runtime.cpp_kernels and "attention" in self._functions:
            self.run_attention = CompiledAttention(self.remarks)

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
