"""A model that sees the future predicts it very well. Most impossible gains come about that way."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from training_code.errors import SpeedrunError

_TOKENS = 128
_TOLERANCE = 1e-5
"""Of the largest output. A causal convolution by FFT rounds differently when later tokens do."""


@torch.no_grad()
def require_causal(
    hook: str, modules: Sequence[nn.Module], seq_len: int, width: int, device: torch.device
) -> None:
    """Change all that follows a position, the next row too, and see whether anything before does.

    Gradients would miss a leak through `detach` or a top-k. The layers share out the positions.
    """
    tokens = min(seq_len, _TOKENS)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        x, other = torch.randn(2, 2, tokens, width).to(device)
        for layer, module in enumerate(map(_awake, modules)):
            for training in (True, False):
                before = _output(hook, module.train(training), x)
                for seen in range(1 + layer % tokens, tokens + 1, len(modules)):
                    changed = other.clone()
                    changed[0, :seen] = x[0, :seen]
                    moved = (_output(hook, module, changed) - before)[0, :seen].abs().amax(-1)
                    if moved.max() > _TOLERANCE * before.abs().max():
                        raise _refusal(hook, layer, int(moved.argmax()), seen, tokens)


def _awake(module: nn.Module) -> nn.Module:
    """A copy in which no leak hides behind a weight that starts at zero."""
    module = copy.deepcopy(module)
    for weight in module.parameters():
        weight.add_(0.1 * torch.randn_like(weight) * (weight == 0))
    return module


def _output(hook: str, module: nn.Module, x: Tensor) -> Tensor:
    torch.manual_seed(0)  # dropout drops the same
    out = copy.deepcopy(module)(x.clone())  # and running statistics start from the same
    if not (isinstance(out, Tensor) and out.shape == x.shape):
        got = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise SpeedrunError(
            f"The module from {hook}() turns {list(x.shape)} into {got}. "
            "Make it return one tensor of the same shape, [rows, tokens, width]."
        )
    return out


def _refusal(hook: str, layer: int, position: int, seen: int, tokens: int) -> SpeedrunError:
    later = "the next row" if seen == tokens else f"those from {seen} on"
    return SpeedrunError(
        f"The model sees the future: in layer {layer}, the output of {hook}() at token {position} "
        f"depends on {later}. Make it causal: give attention is_causal=True, pad a convolution "
        "on the left only, and take no mean, norm or top-k across tokens or rows."
    )
