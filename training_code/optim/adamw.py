"""PyTorch's fused AdamW, with state that exists from the start and goes by parameter name.

`torch.optim.AdamW` would also import the compiler, which costs an uncompiled run seconds.
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim.adamw import adamw

from training_code.optim.gradients import grad_of


class AdamW:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        self._betas, self._eps, self._weight_decay = betas, eps, weight_decay
        self._weights = [parameter.detach() for parameter in parameters.values()]
        self._grads = [grad_of(parameter) for parameter in parameters.values()]
        self._means = [torch.zeros_like(weight) for weight in self._weights]
        self._squares = [torch.zeros_like(weight) for weight in self._weights]
        self._counts = [weight.new_zeros((), dtype=torch.float32) for weight in self._weights]
        kinds = {"mean": self._means, "square": self._squares, "count": self._counts}
        self.state = {
            f"{kind}.{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in zip(parameters, tensors, strict=True)
        }

    def step(self, lr: float) -> None:
        adamw(
            self._weights,
            self._grads,
            self._means,
            self._squares,
            [],
            self._counts,
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=self._weight_decay,
            eps=self._eps,
            maximize=False,
        )
