"""Running a user's modules inside our layers, compiled where that pays."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from training_code.engine.runtime import Runtime, compile_for_fixed_shapes

# Inductor would try out each instruction set, which doubles a cold start.
_CPU_OPTIONS = {"cpp.vec_isa_ok": True}


def run_module(module: nn.Module, x: Tensor) -> Tensor:
    """Its matmuls take the dtype of `x`, as those of the built-in layers do."""
    forward: Callable[[Tensor], Tensor] = module
    with torch.autocast(x.device.type, x.dtype) if x.dtype != torch.float32 else nullcontext():
        return forward(x)


def compile_layer(forward: Callable[..., Any], runtime: Runtime, own: bool) -> Callable[..., Any]:
    """For a GPU. A layer with the user's `own` modules may break into several graphs."""
    if own and runtime.compiled and runtime.on_gpu:
        return _compiled_once(forward)
    return runtime.compile(forward)


class CompiledAttention:
    """`run_module` for a user's attention on a CPU, where its small operators would cost a fifth.

    An MLP is mostly matmuls, and would not repay the wait. Attention that is not one graph runs as
    written: its pieces would follow the data, and a resumed run would round differently.
    """

    def __init__(self, remarks: set[str]) -> None:
        self._remarks = remarks
        compiled = _compiled_once(run_module, fullgraph=True, options=_CPU_OPTIONS)
        self._by_mode: dict[bool, Callable[..., Tensor]] = dict.fromkeys((True, False), compiled)

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        if (run := self._by_mode[module.training]) is not run_module:
            try:
                return run(module, x)
            except Exception as error:  # if it is the user's mistake, it shows again below
                self._by_mode[module.training], cause = run_module, str(error).strip()
                cause = cause.partition("\n")[0][:200]
                self._remarks.add(f"attention() ran uncompiled, and so slower ({cause}).")
        return run_module(module, x)


def _compiled_once(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Only a module's first call in each mode compiles, which is off the clock.

    A counter, or a shape that follows the data, would otherwise compile anew at every update.
    """
    compiled, seen = compile_for_fixed_shapes(function, **options), set()

    def run(module: nn.Module, *arguments: Any) -> Any:
        again = (module, module.training) in seen
        seen.add((module, module.training))
        with torch.compiler.set_stance("eager_on_recompile") if again else nullcontext():
            return compiled(module, *arguments)

    return run
