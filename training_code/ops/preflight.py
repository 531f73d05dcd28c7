"""A fast kernel must match its plain form on this device before a run chooses it.

That takes seconds and comes before the model's compilation, which takes minutes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HOPPER = (9, 0)

BFLOAT16_TOLERANCE = 0.02
"""A relative error. Rounding alone gives about 0.005."""


def capability(device: torch.device) -> tuple[int, int]:
    """The meta device stands in for an H100."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    return HOPPER if device.type == "meta" else (0, 0)


def fault(attempt: Callable[[], object]) -> str | None:
    """Why `attempt` fails, in a line."""
    try:
        attempt()
    except Exception as error:  # a missing module, library or instruction each has its own type
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None


def random_bfloat16(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes]


def compare(fast: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> float:
    """The largest relative error. Raises if it is beyond the tolerance."""
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(fast, plain, strict=True)])
    error = 0.0 if errors.is_meta else errors.max().item()  # meta tensors have only shapes
    if not error <= tolerance:
        raise ArithmeticError(f"it differs from the plain form by {error:.1%}")
    return error
