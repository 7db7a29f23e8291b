"""SimCLR's loss, in memory linear in the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contrast import Contrast, ContrastLoss, Inputs, check_common, check_pairs, temperature_of
from ..contrast.layer import TemperatureLoss
from . import reference


def nt_xent(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.5,
    *,
    ids: Tensor | None = None,
    valid: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Each of the 2N views must find its partner among the other 2N − 1, by cosine. The loss is in fp32 or wider.

    Args:
        a, b: the two views of each sample, [N, d] for one loss or [G, N, d] for G separate losses.
        temperature: a positive number, or a tensor of one such number, which gets its gradient.
        ids: integers [N] or [G, N]. Samples with equal ids are not used as each other's negatives.
        valid: booleans [N] or [G, N]. Samples marked False are padding, and may even hold NaN.
        reduction: "mean" or "sum" over the valid views (0 if there are none), or "none" for the 2N losses, a's first.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    number, tensor = (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)
    return OP(Inputs(a, b, temperature=tensor, ids=ids, valid=valid), Options(number, reduction, backend))


class Options(NamedTuple):
    fixed_temperature: float
    reduction: str
    backend: str | None


class NTXent(ContrastLoss):
    name = "nt_xent"
    options_type = Options

    def check(self, inputs: Inputs, options: Options) -> Options:
        check_pairs(inputs)
        return check_common(inputs, options)

    def contrast(self, inputs: Inputs, options: Options) -> Contrast:
        *groups, n_rows, _ = inputs.queries.shape
        return Contrast(
            n_groups=groups[0] if groups else 1,
            n_rows=n_rows,
            n_positives=n_rows,
            n_negatives=0,
            temperature=options.fixed_temperature,
            reduction=options.reduction,
            loss_shape=(*groups, 2 * n_rows) if options.reduction == "none" else tuple(groups),
            normalize=True,
            in_batch=True,
            both_ways=True,
            own_side=True,
        )

    def formula(self, inputs: Any, options: Options) -> tuple[Tensor, ...]:
        a, b, temperature = inputs.queries, inputs.positives, temperature_of(inputs, options)
        return (reference.nt_xent(a, b, temperature, inputs.valid, inputs.ids, reduction=options.reduction),)


OP = NTXent()


class NTXentLoss(TemperatureLoss):
    """`nt_xent` as a layer. If `learnable`, the temperature is the exponential of its parameter `log_temperature`."""

    def __init__(
        self,
        temperature: float = 0.5,
        *,
        learnable: bool = False,
        reduction: str = "mean",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(temperature, learnable, reduction, backend, device, dtype)

    def forward(self, a: Tensor, b: Tensor, valid: Tensor | None = None, *, ids: Tensor | None = None) -> Tensor:
        temperature = self.current_temperature()
        return nt_xent(a, b, temperature, ids=ids, valid=valid, reduction=self.reduction, backend=self.backend)
