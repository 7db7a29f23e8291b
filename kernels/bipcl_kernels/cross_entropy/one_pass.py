"""A loss as one function that gives its gradients together with its value.

The fallback is such a function, since it then takes each tile of logits only once. Under the compiler every backend is,
since the compiler must know what forward saves before a backend has been chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..nested_autograd import output_and_gradients
from ..op import Gradients, Plan, Request

LossAndGradients = Callable[[Any, Tensor | float | None], tuple[Tensor, Mapping[str, Any]]]
"""From the inputs and the loss's incoming gradient, to the loss and the inputs' gradients by name.

For an incoming gradient of None it takes no gradients. They may come in a wider dtype than their inputs'.
"""


def can_be_early(inputs: Any, options: Any, loss_shape: tuple[int, ...], request: Request) -> bool:
    """Whether forward can take the gradients for an incoming gradient of 1, so that backward only scales them."""
    needed = request.needs_gradient
    if not needed or options.reduction == "none":
        return False
    if loss_shape and "temperature" in needed:  # The groups would share one gradient.
        return False
    # float16 gradients would underflow before a GradScaler's factor reaches them.
    return all(getattr(inputs, name).dtype != torch.float16 for name in needed)


class OnePass(Plan):
    """If the gradients are not early, backward computes the loss again."""

    def __init__(self, compute: LossAndGradients, request: Request, is_early: bool) -> None:
        self.compute = compute
        self.early_names = sorted(request.needs_gradient) if is_early else []

    def forward(self, inputs: Any) -> list[Tensor]:
        loss, gradients = self.compute(inputs, 1.0 if self.early_names else None)
        return [loss, *(gradients[name] for name in self.early_names)]

    def backward(self, inputs: Any, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        (grad_loss,) = grad_outputs
        if self.early_names:
            factor = grad_loss.view(-1, 1, 1) if grad_loss.ndim else grad_loss
            gradients: Mapping[str, Any] = {name: x * factor for name, x in zip(self.early_names, saved, strict=True)}
        else:
            _, gradients = self.compute(inputs, grad_loss)
        return [gradients.get(name) for name in inputs._fields]


def of_plan(plan: Plan) -> LossAndGradients:
    def compute(inputs: Any, grad_loss: Tensor | float | None) -> tuple[Tensor, Mapping[str, Any]]:
        loss, *saved = plan.forward(inputs)
        if grad_loss is None:
            return loss, {}
        incoming = grad_loss if isinstance(grad_loss, Tensor) else torch.full_like(loss, grad_loss)
        gradients = plan.backward(inputs, saved, [incoming])
        return loss, dict(zip(inputs._fields, gradients, strict=True))

    return compute


def of_formula(formula: Callable[[Any], Tensor], request: Request) -> LossAndGradients:
    def compute(inputs: Any, grad_loss: Tensor | float | None) -> tuple[Tensor, Mapping[str, Any]]:
        if grad_loss is None:
            return formula(inputs), {}
        names = list(request.needs_gradient)
        loss, gradients = output_and_gradients(
            lambda *leaves: formula(inputs._replace(**dict(zip(names, leaves, strict=True)))),
            [getattr(inputs, name) for name in names],
            grad_loss,
        )
        return loss, dict(zip(names, gradients, strict=True))

    return compute
