"""AdamW, and with `optimizer=muon` Muon for the hidden layers' matrices.

Muon (Jordan et al., 2024) moves a matrix equally far along all directions of its momentum, weak or strong.
`torch.optim.Muon` finds those in bfloat16, which on a processor without it takes longer than the rest of the step.
"""

from collections import defaultdict

import torch
from torch import Tensor

from ..models.base import Model

MOMENTUM = 0.95
ITERATIONS, POLYNOMIAL = 4, (3.4445, -4.775, 2.0315)
"""The coefficients of an odd quintic. Each iteration applies it to the singular values, which takes them towards 1."""
ADAM_STEP = 0.2
"""The typical size of an element of AdamW's update. Muon's is scaled to it, so that one learning rate serves both."""
BETAS = {"adamw": (0.9, 0.999), "muon": (0.9, 0.99)}

Moments = dict[str, Tensor]


class Optimizer:
    def __init__(self, model: Model) -> None:
        self.model, self.settings = model, model.settings
        matrices = model.hidden_matrices() if self.settings.optimizer == "muon" else []
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self.others = [weight for weight in model.parameters() if weight not in self.momenta]
        self.adam = torch.optim.AdamW(
            self.others,
            self.settings.learning_rate,
            BETAS[self.settings.optimizer],
            weight_decay=self.settings.weight_decay,
            fused=True,
            capturable=model.item_vectors.is_cuda,
        )

    def zero_grad(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        self.adam.step()
        by_shape = defaultdict(list)  # Matrices of one shape share their products.
        for matrix, momentum in self.momenta.items():
            if matrix.grad is not None:
                ahead = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)  # Nesterov's.
                by_shape[_wide(matrix).shape].append((_wide(matrix), _wide(ahead)))
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        for (_, width), pairs in by_shape.items():
            matrices, aheads = zip(*pairs, strict=True)
            for matrix, update in zip(matrices, orthogonalized(torch.stack(aheads)), strict=True):
                matrix.mul_(1 - rate * decay).sub_(update, alpha=rate * ADAM_STEP * width**0.5)

    def moments(self) -> list[Moments]:
        """For each of the model's weights. It is empty for one that AdamW has not stepped yet."""
        return [
            {"momentum": self.momenta[weight]} if weight in self.momenta else self.adam.state.get(weight, {})
            for weight in self.model.parameters()
        ]

    def restore(self, moments: list[Moments]) -> None:
        saved: dict[Tensor, Moments] = dict(zip(self.model.parameters(), moments, strict=True))
        for matrix, momentum in self.momenta.items():
            momentum.copy_(saved[matrix]["momentum"])
        copies = [{name: x.clone() for name, x in saved[weight].items()} for weight in self.others]
        state = {number: own for number, own in enumerate(copies) if own}
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})


def orthogonalized(matrices: Tensor) -> Tensor:
    """[count, height, width], with height ≤ width: the same singular vectors, with singular values near 1."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    linear, cubic, quintic = POLYNOMIAL
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
