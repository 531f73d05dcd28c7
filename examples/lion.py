"""Lion (Chen and colleagues, 2023) for the layers' matrices: each weight takes a step of one size.

The other parameters keep the recipe's optimizers.
"""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, decay):
        super().__init__(parameters, {"lr": lr, "decay": decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = momentum.lerp(weight.grad, 0.1).sign()
                weight.sub_(direction + group["decay"] * weight, alpha=group["lr"])
                momentum.lerp_(weight.grad, 0.01)


def optimizers(parameters, options):
    matrices = [p for name, p in parameters.items() if name.startswith("layers.") and p.ndim == 2]
    return [Lion(matrices, options.get("lr", 5e-4), options.get("decay", 0.1))]
