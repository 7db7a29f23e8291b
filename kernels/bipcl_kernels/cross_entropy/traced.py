"""The losses' plans under the compiler.

The compiler must know what forward saves before a backend has been chosen, so these wrappers save nothing that
depends on the backend: either the finished gradients, or nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..op import Plan, Request
from .problem import Gradients, Inputs, Problem


def can_take_gradients_early(problem: Problem, inputs: Inputs, request: Request) -> bool:
    """Whether backward only has to scale gradients that forward took for a weight of 1."""
    if problem.reduction == "none" or (problem.loss_shape and "temperature" in request.needs_gradient):
        return False
    # float16 gradients would underflow before a GradScaler's factor reaches them.
    return all(getattr(inputs, name).dtype != torch.float16 for name in request.needs_gradient)


class EarlyGradients(Plan):
    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan = plan
        self.names = sorted(request.needs_gradient)

    def forward(self, inputs: Inputs) -> list[Tensor]:
        loss, *saved = self.plan.forward(inputs)
        gradients = Gradients._make(self.plan.backward(inputs, saved, [torch.ones_like(loss)]))
        return [loss, *(getattr(gradients, name) for name in self.names)]

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        (grad_loss,) = grad_outputs
        weight = grad_loss.view(-1, 1, 1) if grad_loss.ndim else grad_loss
        scaled = [torch.mul(gradient, weight, out=torch.empty_like(gradient)) for gradient in saved]
        return Gradients(**dict(zip(self.names, scaled, strict=True)))  # type: ignore[arg-type]


class Recomputed(Plan):
    def __init__(self, loss_only: Plan, training: Plan) -> None:
        self.loss_only = loss_only
        self.training = training

    def forward(self, inputs: Inputs) -> list[Tensor]:
        loss, *_ = self.loss_only.forward(inputs)
        return [loss]

    def backward(
        self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        _, *saved = self.training.forward(inputs)
        return self.training.backward(inputs, saved, grad_outputs)
