"""NorMuon: Muon's orthogonalised momentum, with the step evened out across neurons."""

import math

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime, to_device
from training_code.ops.cpu import library
from training_code.optim.newton_schulz import newton_schulz
from training_code.optim.sharding import Bank

POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
"""Newton–Schulz with the best polynomial for each iteration, so that five get closer."""

_ROW_BETA = 0.95
_NORM_MARGIN, _NORM_EPS = 1.02, 1e-6
"""The margin keeps rounding from pushing a singular value past 1, where the iteration diverges."""


class NorMuon:
    """Updates this rank's share of a bank of matrices, each on its own."""

    def __init__(
        self,
        bank: Bank,
        runtime: Runtime,
        *,
        lr: float,
        decay: float,
        iterations: int,
        gains: Tensor,
    ) -> None:
        """`gains` multiplies the learning rate of each matrix in the bank."""
        self.bank, self._device, self._lr = bank, runtime.device, lr
        self._decay, self._iterations = decay, iterations
        master = bank.own_weights.to(torch.float32, copy=True)
        self.state = {
            "master": master,
            "momentum": torch.zeros_like(master),
            "row_power": torch.zeros_like(master[..., :1]),
        }
        self._gains = torch.empty_like(master[:, :1, :1])
        bank.take_share(self._gains, gains.view(-1, 1, 1))
        self._update = _update_in_cpp if runtime.cpp_kernels else runtime.compile(_update)

    def step(self, lr_factor: float, momentum: float) -> None:
        scalars = to_device(
            torch.tensor((self._lr * lr_factor, momentum, self._decay)), self._device
        )
        weights, grad = self.bank.own_weights, self.bank.own_grad
        self._update(weights, grad, self._gains, self._iterations, scalars, **self.state)

    def adopt_weights(self) -> None:
        """After the model's weights were set from outside."""
        self.state["master"].copy_(self.bank.own_weights)


def _update(
    weights: Tensor,
    grad: Tensor,
    gains: Tensor,
    iterations: int,
    scalars: Tensor,
    *,
    master: Tensor,
    momentum: Tensor,
    row_power: Tensor,
) -> None:
    lr, beta, decay = scalars
    momentum.lerp_(grad.float(), 1 - beta)
    nesterov = grad.float().lerp(momentum, beta).to(weights.dtype)
    grad.zero_()
    direction = _orthogonalize(nesterov / (_NORM_MARGIN * _norm(nesterov) + _NORM_EPS), iterations)
    delta = _even_rows(direction, row_power).float()
    # Cautious decay shrinks only the weights that the update shrinks too, so the two never fight.
    shrink = decay * lr * master * (delta * master >= 0)
    master.sub_(lr * gains * (delta + shrink))
    weights.copy_(_truncated(master) if weights.dtype == torch.bfloat16 else master)


def _update_in_cpp(
    weights: Tensor, grad: Tensor, gains: Tensor, iterations: int, scalars: Tensor, **state: Tensor
) -> None:
    (lr, beta, decay), scaled = scalars.tolist(), torch.empty_like(weights)
    library.call("normuon_before", grad, state["momentum"], scaled, beta, _NORM_MARGIN, _NORM_EPS)
    tensors = (
        _orthogonalize(scaled, iterations),
        state["row_power"],
        state["master"],
        weights,
        gains,
    )
    library.call("normuon_after", *tensors, lr, decay, 1 - _ROW_BETA)


def _orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    return newton_schulz(matrices, (POLAR_EXPRESS + POLAR_EXPRESS[-1:] * iterations)[:iterations])


def _even_rows(direction: Tensor, row_power: Tensor) -> Tensor:
    """An orthogonal matrix can still move a few neurons most. Even them out, at the same norm."""
    power = direction.float().square().mean(dim=-1, keepdim=True)
    row_power.lerp_(power, 1 - _ROW_BETA)
    scale = row_power.clamp_min(1e-10).rsqrt()
    # Both norms follow from the rows' statistics, with no second pass over the matrix.
    root_width = math.sqrt(direction.size(-1))
    before, after = (root_width * _norm(power.sqrt() * factor) for factor in (1, scale))
    return direction * (scale * before / after.clamp_min(1e-10)).to(direction.dtype)


def _norm(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    return norms


def _truncated(master: Tensor) -> Tensor:
    """The model takes the master's top 16 bits, while updates too small for them add up below."""
    return (master.view(torch.int32) & -(1 << 16)).view(torch.float32)
