"""The Muon optimiser (Jordan et al., 2024).

PyTorch's own always works in bfloat16, which takes longer than all the rest of a training step on
a CPU that has no instructions for it. This one follows `torch.autocast`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalise(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """The same singular vectors, with singular values near 1: five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    (a, b, c) = _QUINTIC
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. Matrices are input × output."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for weight in group["params"]:
            mean = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(mean.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            widening = max(1, weight.shape[1] / weight.shape[0]) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(orthogonalise(update), alpha=group["lr"] * widening)
