"""The loss on the core's fallback. The classes are the keys, and a row's positive is the class of its target."""

import math
from typing import Any

import torch
from torch import Tensor

from ..cross_entropy.checks import valid_targets
from ..cross_entropy.fallback import mean_factor
from ..cross_entropy.fallback.one_way import Keys, Queries, one_way
from ..products import work_dtype
from .inputs import Inputs, Options


def loss_and_gradients(
    options: Options, needed: frozenset[str], inputs: Inputs, grad_loss: Any
) -> tuple[Tensor, dict[str, Any]]:
    weight, bias = inputs.linear_weight, inputs.linear_bias
    rows, targets = inputs.input.reshape(-1, weight.shape[1]), inputs.target.flatten().long()
    valid = valid_targets(targets, None, options.ignore_index, n_classes=weight.shape[0])
    targets = targets if valid is None else targets.where(valid, 0)

    factor = mean_factor(valid, rows) if options.reduction == "mean" else 1.0
    weights = grad_loss.flatten() if isinstance(grad_loss, Tensor) else grad_loss
    result = one_way(
        Queries(rows, weight.index_select(0, targets), None if bias is None else bias[targets], targets, valid),
        Keys(weight, bias, needs_gradient="linear_weight" in needed, bias_needs_gradient="linear_bias" in needed),
        scale=1.0,
        weights=None if weights is None else weights * factor,
        are_units=False,
        work=work_dtype(weight, rows.shape[0] * weight.numel()),
    )

    if options.reduction == "none":
        loss = result.losses.reshape(inputs.target.shape).clone()  # Autograd forbids changing a view in place.
    else:
        loss = result.losses.sum().mul_(factor)
    if options.reduction == "mean" and valid is not None:
        loss = torch.where(valid.any(), loss, math.nan)  # That is torch's mean of no targets.
    if weights is None:
        return loss, {}
    return loss, {
        "input": result.queries.view(inputs.input.shape),
        "linear_weight": None if result.keys is None else result.keys.index_add_(0, targets, result.positives),
        "linear_bias": None
        if result.key_bias is None
        else result.key_bias.index_add_(0, targets, result.positive_bias),
    }
