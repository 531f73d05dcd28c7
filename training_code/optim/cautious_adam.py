"""Adam with cautious weight decay, which is quadratic in the learning rate."""

import math

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime, to_device
from training_code.ops.cpu import library
from training_code.optim.sharding import Bank


class CautiousAdam:
    """Updates this rank's share of a flat bank, with no master copy."""

    def __init__(
        self,
        bank: Bank,
        runtime: Runtime,
        *,
        lr: float,
        decay: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        self.bank, self._device = bank, runtime.device
        self._lr, self._decay, self._betas, self._eps = lr, decay, betas, eps
        self.state = {
            name: torch.zeros_like(bank.own_weights, dtype=torch.float32)
            for name in ("mean", "power")
        }
        self.state["grad"] = bank.own_grad  # it carries over from a step with no update
        self._update = _update_in_cpp if runtime.cpp_kernels else runtime.compile(_update)

    def step(self, lr_factor: float, count: int) -> None:
        """`count` is the number of updates, this one included."""
        lr, (beta1, beta2) = self._lr * lr_factor, self._betas
        corrected = lr * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        scalars = torch.tensor((corrected, lr**2 * self._decay, 1 - beta1, 1 - beta2, self._eps))
        self._update(self.bank.own_weights, to_device(scalars, self._device), **self.state)


def _update(weights: Tensor, scalars: Tensor, *, grad: Tensor, mean: Tensor, power: Tensor) -> None:
    step_size, decay, mean_weight, power_weight, eps = scalars
    mean.lerp_(grad.float(), mean_weight)
    power.lerp_(grad.float().square(), power_weight)
    grad.zero_()
    delta, old = step_size * mean / (power.sqrt() + eps), weights.float()
    # The strict sign test spares the embeddings that have never had a gradient.
    weights.copy_(old - delta - decay * old * (delta * old > 0))


def _update_in_cpp(
    weights: Tensor, scalars: Tensor, *, grad: Tensor, mean: Tensor, power: Tensor
) -> None:
    library.call("cautious_adam", weights, grad, mean, power, *scalars.tolist())
