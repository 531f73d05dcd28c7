"""NorMuon: Muon's orthogonalised momentum, with the step evened out across neurons."""

import math

import torch
from torch import Tensor

from training_code.engine.runtime import Runtime, to_device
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
        # On a CPU the matmuls are nearly all of the work, and compiling would not shorten them.
        self._update = runtime.compile(_update) if runtime.on_gpu else _update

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
    rounds = (POLAR_EXPRESS + POLAR_EXPRESS[-1:] * iterations)[:iterations]
    # The 1.02 keeps rounding from pushing a singular value past 1, where the iteration diverges.
    direction = newton_schulz(nesterov / (1.02 * _norm(nesterov) + 1e-6), rounds)
    delta = _even_rows(direction, row_power).float()
    # Cautious decay shrinks only the weights that the update shrinks too, so the two never fight.
    shrink = decay * lr * master * (delta * master >= 0)
    master.sub_(lr * gains * (delta + shrink))
    weights.copy_(_truncated(master) if weights.dtype == torch.bfloat16 else master)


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
