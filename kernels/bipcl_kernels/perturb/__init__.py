"""Randomly perturbed views of embeddings, all at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..checks import FLOATS, check_count, check_number, check_shape, check_tensor
from ..op import Gradients, Plan, Request
from ..precision import sum_dtype
from ..trial import KernelOp
from . import fallback, reference

BACKENDS = {"triton": triton_row_obstacle}


def perturb(
    x: Tensor,
    epsilon: float = 0.1,
    views: int = 2,
    *,
    generator: torch.Generator | None = None,
    noise: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Returns [views, ..., d]: `x + epsilon · sign(x) ⊙ ξ / ‖ξ‖`, with a Gaussian ξ for each view and row.

    Args:
        x: [..., d].
        epsilon: the length of the step that is added to each row.
        views: how many perturbed copies to make.
        generator: the source of ξ; by default torch's global one, which `torch.manual_seed` seeds.
        noise: ξ itself, [views, ..., d], in place of a draw.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    if noise is None:
        check_tensor("x", x, FLOATS, None)
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        noise = torch.randn((check_count("views", views, 1), *x.shape), device=x.device, dtype=sum_dtype(x), **source)
    elif getattr(noise, "requires_grad", False):
        noise = noise.detach()
    return OP(Inputs(x, noise), Options(epsilon, views, backend))


class Inputs(NamedTuple):
    x: Tensor
    noise: Tensor


class Options(NamedTuple):
    epsilon: float
    views: int
    backend: str | None


class PerturbPlan(Plan):
    is_differentiable = True

    def __init__(self, make_views: Callable[[Inputs], Tensor]) -> None:
        self.make_views = make_views

    def forward(self, inputs: Inputs) -> tuple[Tensor]:
        return (self.make_views(inputs),)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        (grad_views,) = grad_outputs
        return grad_views.sum(0), None  # The step has no gradient.


class PerturbOp(KernelOp):
    name = "perturb"
    inputs_type = Inputs
    options_type = Options
    unsaved_inputs = Inputs._fields

    def check(self, inputs: Inputs, options: Options) -> Options:
        x, noise = inputs
        check_tensor("x", x, FLOATS, None)
        if x.ndim == 0:
            raise ValueError("x must have shape [..., d], got a scalar")
        views = check_count("views", options.views, 1)
        check_tensor("noise", noise, FLOATS, x.device)
        check_shape("noise", noise, (views, *x.shape))
        return Options(check_number("epsilon", options.epsilon), views, options.backend)

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        plan = trusted_kernel_plan(self, triton_row_obstacle, inputs, options, request)
        return plan or PerturbPlan(lambda inputs: fallback.forward(inputs.x, options.epsilon, inputs.noise))

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        return [inputs.x.new_empty(inputs.noise.shape)]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import Views

        return PerturbPlan(Views(inputs, options.epsilon))

    def variant(self, inputs: Inputs, options: Options) -> tuple[int]:
        return (inputs.x.shape[-1],)

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        x, *noise = torch.randn(3, 50, max(inputs.x.shape[-1], 1), generator=generator)
        return Inputs(x, torch.stack(noise)), options._replace(epsilon=x.shape[-1] ** 0.5, views=2)

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor]:
        return (reference.perturb(inputs.x, options.epsilon, inputs.noise),)


OP = PerturbOp()
