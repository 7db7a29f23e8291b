"""Khosla's supervised contrastive loss, in memory linear in the batch.

An anchor's mean logit over its positives is its logit with their mean. The core therefore needs only one positive for
each anchor, which stays out of the log-sum-exp because the positives are among the keys already.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FLOATS, INDICES, check_shape, check_tensor
from ..contrast import Contrast, ContrastLoss, Inputs, check_common, temperature_of
from ..contrast.reference import unit_rows
from ..cross_entropy.reference import reduced
from ..precision import sum_dtype


def supervised_contrastive(
    features: Tensor, labels: Tensor, temperature: float | Tensor = 0.1, *, backend: str | None = None
) -> Tensor:
    """Each row must find the other rows of its label among all other rows, by cosine. The loss is in fp32 or wider.

    It is the mean over the rows that have such a positive, and 0 if none has.

    Args:
        features: [N, d]. For several views of each sample, stack them along N and repeat the labels.
        labels: integers [N].
        temperature: a positive number, or a tensor of one such number, which gets its gradient.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    check_tensor("features", features, FLOATS, None)
    if features.ndim != 2 or features.shape[1] == 0:
        raise ValueError(f"features must have shape [N, d] with d ≥ 1, got {list(features.shape)}")
    check_tensor("labels", labels, INDICES, features.device)
    check_shape("labels", labels, features.shape[:1])

    units = unit_rows(features.to(sum_dtype(features)))
    labels = labels.contiguous()
    ordered = labels.sort().values
    label_places = torch.searchsorted(ordered, labels)
    n_positives = torch.searchsorted(ordered, labels, right=True) - label_places - 1
    label_sums = torch.zeros_like(units).index_add(0, label_places, units).index_select(0, label_places)
    mean_positives = (label_sums - units) / n_positives.clamp(min=1).unsqueeze(1)

    number, tensor = (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)
    units, places = units.to(features.dtype), torch.arange(labels.shape[0], device=labels.device)
    inputs = Inputs(units, mean_positives.to(features.dtype), units, tensor, places, n_positives > 0, places)
    return OP(inputs, Options(number, "mean", backend))


class Options(NamedTuple):
    fixed_temperature: float
    reduction: str
    backend: str | None


class SupervisedContrastive(ContrastLoss):
    name = "supervised_contrastive"
    options_type = Options

    def check(self, inputs: Inputs, options: Options) -> Options:
        return check_common(inputs, options)

    def contrast(self, inputs: Inputs, options: Options) -> Contrast:
        n_rows = inputs.queries.shape[0]
        return Contrast(
            n_groups=1,
            n_rows=n_rows,
            n_positives=n_rows,
            n_negatives=n_rows,
            loss_shape=(),
            reduction=options.reduction,
            temperature=options.fixed_temperature,
            normalize=False,
            in_batch=False,
            sums_positive=False,
        )

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        sample, options = super().sample(inputs, options, generator)
        return Inputs._make(x[0] if x is not None and x.ndim else x for x in sample), options

    def formula(self, inputs: Any, options: Options) -> tuple[Tensor]:
        queries = inputs.queries / temperature_of(inputs, options)
        is_left_out = (inputs.ids[:, None] == inputs.negative_ids) & inputs.valid[:, None]
        logits = (queries @ inputs.negatives.T).masked_fill(is_left_out, -torch.inf)
        return (reduced(logits.logsumexp(1) - (queries * inputs.positives).sum(1), inputs.valid, options.reduction),)


OP = SupervisedContrastive()
