"""What the contrastive losses share: each query has a row of `positives`. Not public."""

import functools
from abc import abstractmethod
from typing import Any

import torch

from .. import trial
from ..checks import FLOATS, INDICES, check_floats, check_optional, check_shape, check_temperature
from ..cross_entropy import Extent, Loss
from ..cross_entropy.checks import check_reduction
from ..cross_entropy.one_pass import LossAndGradients
from ..op import Plan, Request
from . import fallback
from .inputs import Contrast, Inputs

__all__ = ["Contrast", "ContrastLoss", "Inputs", "check_common", "check_pairs", "temperature_of"]


def check_common(inputs: Inputs, options: Any) -> Any:
    """Checks the temperature, in either form, and the reduction. Returns the options."""
    check_reduction(options.reduction)
    check_optional("temperature", inputs.temperature, FLOATS, inputs.queries.device, (), (1,))
    temperature = check_temperature(options.fixed_temperature)
    return options if temperature is options.fixed_temperature else options._replace(fixed_temperature=temperature)


def check_pairs(inputs: Inputs, ranks: int = 1) -> None:
    """Checks the two sides `a` and `b` of an in-batch loss, and what they have for each pair of rows."""
    a, b = inputs.queries, inputs.positives
    check_floats(a=a, b=b)
    if a.ndim not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [N, d] or [G, N, d] with d ≥ 1, got {list(a.shape)}")
    check_shape("b", b, (*a.shape[:-2], ranks * a.shape[-2], a.shape[-1]))
    check_optional("ids", inputs.ids, INDICES, a.device, b.shape[-2:-1], b.shape[:-1])
    check_optional("valid", inputs.valid, (torch.bool,), a.device, b.shape[-2:-1], b.shape[:-1])


def temperature_of(inputs: Inputs, options: Any) -> Any:
    return options.fixed_temperature if inputs.temperature is None else inputs.temperature


class ContrastLoss(Loss):
    """A loss adds its options, its checks and its formula, and says which `Contrast` a call is."""

    inputs_type = Inputs
    autocast = ("queries", "positives", "negatives")

    @abstractmethod
    def contrast(self, inputs: Inputs, options: Any) -> Contrast: ...

    def extent(self, inputs: Inputs, options: Any) -> Extent:
        contrast = self.contrast(inputs, options)
        sides = 2 if contrast.own_side else 1
        n_keys = contrast.n_negatives + (sides * contrast.n_positives if contrast.in_batch else 0)
        return Extent(contrast.n_groups, sides * contrast.n_rows, n_keys, contrast.loss_shape)

    def by_tiles(self, inputs: Inputs, options: Any, needs_gradient: frozenset[str]) -> LossAndGradients:
        return functools.partial(fallback.loss_and_gradients, self.contrast(inputs, options), needs_gradient)

    def kernel_plan(self, inputs: Inputs, options: Any, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(self.contrast(inputs, options), inputs, request.needs_gradient)

    def variant(self, inputs: Inputs, options: Any) -> tuple[Any, ...]:
        contrast = self.contrast(inputs, options)
        return inputs.queries.shape[-1], contrast.reduction, contrast.normalize, contrast.in_batch, contrast.both_ways

    def sample(self, inputs: Inputs, options: Any, generator: torch.Generator) -> tuple[Inputs, Any]:
        contrast, dim = self.contrast(inputs, options), inputs.queries.shape[-1]
        groups = () if contrast.ignore_index is not None else (2,)
        rows = (*groups, trial.streamed_rows(dim))

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator)

        ids = torch.randint(1000, rows, generator=generator)
        if contrast.ignore_index is not None:
            ids[::7] = contrast.ignore_index
        queries = normal(*rows, dim)
        sample = Inputs(
            queries=queries,
            positives=(0.1 * queries + normal(*rows, dim)) / dim**0.5,
            negatives=normal(*rows, dim) / dim**0.5,
            temperature=torch.tensor(0.25),
            ids=ids,
            valid=normal(*rows) < 1,
            negative_ids=torch.randint(1000, rows, generator=generator),
            positive_log_q=normal(*rows),
            negative_log_q=normal(*rows),
        )
        return sample, options._replace(fixed_temperature=0.25 if inputs.temperature is None else 1.0)
