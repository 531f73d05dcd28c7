"""A model that sees the future predicts it very well. Most impossible gains come about that way."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from training_code.errors import SpeedrunError
from training_code.ideas.running import run_module

_CUTS, _CPU_WORK = 128, 2**30
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6}
"""Of the largest output. A convolution by FFT, or an expert's batch, rounds with later tokens."""


@torch.no_grad()
def require_causal(hook: str, modules: Sequence[nn.Module], x: Tensor) -> None:
    """Change all that follows a position, the next row too, and see whether anything before does.

    Gradients would miss a leak through `detach` or a top-k. `x` stands for two rows of input, in
    their real length and dtype. The layers share out the positions.
    """
    _, tokens, width = x.shape
    cuts = min(_CPU_WORK // (tokens * width**2), _CUTS) if x.is_cpu else _CUTS
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []), _WithoutDropout():
        torch.default_generator.manual_seed(0)
        noise = torch.randn(2, *x.shape).to(x.device)
        # The first leaves the whole row, and changes only the next.
        positions = [
            tokens,
            *(1 + torch.randperm(tokens - 1))[: max(cuts, len(modules), 2) - 1].tolist(),
        ]
        for layer, module in enumerate(map(_awake, modules)):
            first, other = noise.to(_finest_dtype(module, noise[0], x.dtype))
            for training in (True, False):
                before = _output(hook, module.train(training), first)
                for seen in positions[layer :: len(modules)]:
                    changed = other.clone()
                    changed[0, :seen] = first[0, :seen]
                    moved = (_output(hook, module, changed) - before)[0, :seen].abs().amax(-1)
                    if moved.max() > _TOLERANCES[first.dtype] * before.abs().max():
                        raise _refusal(hook, layer, int(moved.argmax()), seen, tokens)


class _WithoutDropout(TorchFunctionMode):
    """Among experts, what it drops would depend on how later tokens are routed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


def _finest_dtype(module: nn.Module, x: Tensor, trained: torch.dtype) -> torch.dtype:
    """float32 shows the faintest leak, but some kernels take only the dtype that they train in."""
    try:
        _copy(module)(x.clone())
    except Exception:  # if it is a mistake, it shows again in that dtype
        return trained
    return torch.float32


def _awake(module: nn.Module) -> nn.Module:
    """A copy in which no leak hides behind a weight that starts at zero."""
    module = _copy(module)
    for weight in module.parameters():
        weight.add_(0.1 * torch.randn_like(weight) * (weight == 0))
    return module


def _copy(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a tensor that a forward pass has left behind."""
    kept = (value for part in module.modules() for value in (*vars(part).values(), *part.buffers()))
    inner = (t for value in kept for t in (value if isinstance(value, list | tuple) else [value]))
    detached = {id(t): t.detach().clone() for t in inner if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, detached)


def _output(hook: str, module: nn.Module, x: Tensor) -> Tensor:
    torch.manual_seed(0)  # it draws the same noise
    out = run_module(_copy(module), x.clone())  # and its running statistics start from the same
    if not (isinstance(out, Tensor) and out.shape == x.shape):
        got = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise SpeedrunError(
            f"The module from {hook}() turns {list(x.shape)} into {got}. "
            "Make it return one tensor of the same shape, [rows, tokens, width]."
        )
    return out.float()


def _refusal(hook: str, layer: int, position: int, seen: int, tokens: int) -> SpeedrunError:
    later = "the next row" if seen == tokens else f"those from {seen} on"
    return SpeedrunError(
        f"The model sees the future: in layer {layer}, the output of {hook}() at token {position} "
        f"depends on {later}. Make it causal: give attention is_causal=True, pad a convolution "
        "on the left only, and take no mean, norm or top-k across tokens or rows."
    )
