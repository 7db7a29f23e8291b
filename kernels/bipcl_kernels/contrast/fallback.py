"""A contrastive loss on the core's fallback, one group at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cross_entropy.checks import valid_negatives, valid_targets
from ..cross_entropy.fallback import mean_factor
from ..cross_entropy.fallback.one_way import Keys, Queries, one_way
from ..cross_entropy.fallback.two_way import Sides, two_way
from ..cross_entropy.reference import without_padding
from ..precision import cast, sum_dtype
from ..products import work_dtype
from .inputs import Contrast, Inputs
from .reference import lengths

ROWS = ("queries", "positives", "negatives")


def loss_and_gradients(
    contrast: Contrast, needed: frozenset[str], inputs: Inputs, grad_loss: Any
) -> tuple[Tensor, dict[str, Any]]:
    scale = _scale(contrast, inputs)
    if contrast.n_groups == 1:
        loss, gradients = _group(contrast, needed, _flattened(inputs), scale, grad_loss)
    else:
        grad_losses = grad_loss if isinstance(grad_loss, Tensor) else [grad_loss] * contrast.n_groups
        groups = [
            _group(contrast, needed, _group_of(inputs, index), scale, own) for index, own in enumerate(grad_losses)
        ]
        loss = torch.stack([loss for loss, _ in groups])
        gradients = {name: torch.stack([found[name] for _, found in groups]) for name in groups[0][1]}
        if "temperature" in gradients:
            gradients["temperature"] = gradients["temperature"].sum()
    if loss.shape != contrast.loss_shape or contrast.reduction == "none":
        loss = loss.reshape(contrast.loss_shape).clone()  # Autograd forbids changing a view in place.
    return loss, {name: _shaped_like(x, getattr(inputs, name)) for name, x in gradients.items()}


def _scale(contrast: Contrast, inputs: Inputs) -> Any:
    """1 / temperature: a number, or on a GPU a tensor."""
    if inputs.temperature is None:
        return 1 / contrast.temperature
    scale = inputs.temperature.to(sum_dtype(inputs.queries)).reciprocal().squeeze()
    return scale.item() if scale.is_cpu else scale


def _flattened(inputs: Inputs) -> Inputs:
    if inputs.queries.ndim == 2:
        return inputs
    named = inputs._asdict().items()
    return Inputs._make(x if x is None else x.flatten(0, -2 if name in ROWS else -1) for name, x in named)


def _group_of(inputs: Inputs, index: int) -> Inputs:
    return Inputs._make(x[index] if x is not None and x.ndim > 1 else x for x in inputs)


def _shaped_like(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient if gradient.shape == x.shape else gradient.reshape(x.shape)


class _Rows:
    """Rows as the softmax sees them: zero where they are not valid, and at unit length if cosines are wanted."""

    def __init__(self, rows: Tensor, valid: Tensor | None, normalize: bool) -> None:
        self.rows, self.lengths = without_padding(rows, valid), None
        if normalize:
            wide = cast(self.rows, sum_dtype(rows))
            self.lengths = lengths(wide)
            self.rows = wide / self.lengths

    def backward(self, gradient: Tensor) -> Tensor:
        """From the gradient of `rows`, which it overwrites, to that of the input."""
        if self.lengths is None:
            return gradient
        along = (gradient * self.rows).sum(-1, keepdim=True)
        return gradient.addcmul_(along, self.rows, value=-1).div_(self.lengths)


def _group(
    contrast: Contrast, needed: frozenset[str], inputs: Inputs, scale: Any, grad_loss: Any
) -> tuple[Tensor, dict[str, Any]]:
    if contrast.ignore_index is not None and inputs.ids is not None:
        inputs = inputs._replace(valid=valid_targets(inputs.ids, inputs.valid, contrast.ignore_index))

    factor: Any = 1 / contrast.sum_divisor if contrast.reduction == "sum" else 1.0
    if contrast.reduction == "mean":
        factor = mean_factor(_first(inputs.valid, contrast.n_rows), inputs.queries) / (1 + contrast.both_ways)
    weights = grad_loss.reshape(-1) if isinstance(grad_loss, Tensor) else grad_loss
    weights = None if weights is None else weights * factor

    losses, gradients = (_both_ways if contrast.both_ways else _one_way)(contrast, needed, inputs, scale, weights)
    return losses if contrast.reduction == "none" else losses.sum().mul_(factor), gradients


def _first(x: Any, count: int) -> Any:
    return x if x is None or x.shape[0] == count else x[:count]


def _temperature_gradient(rows: Tensor, gradient: Tensor, scale: Any) -> Tensor:
    """Scaling the queries and dividing the temperature have the same effect."""
    return (rows * gradient).sum().mul_(-scale)


def _both_ways(
    contrast: Contrast, needed: frozenset[str], inputs: Inputs, scale: Any, weights: Any
) -> tuple[Tensor, dict[str, Any]]:
    a, b, n_rows = inputs.queries, inputs.positives, contrast.n_rows
    sides = _Rows(torch.stack([a, b]).to(sum_dtype(a)), inputs.valid, contrast.normalize)
    if contrast.reduction == "none" and weights is not None:
        weights = weights.view(2, n_rows)
    losses, gradient = two_way(
        Sides(sides.rows, inputs.ids, inputs.valid, meet_themselves=contrast.own_side),
        scale,
        weights,
        are_units=contrast.normalize,
        work=work_dtype(a, n_rows * a.numel()),
    )
    if gradient is None:
        return losses, {}
    gradients = {}
    if "temperature" in needed:  # Each logit has reached the gradients of two rows.
        gradients["temperature"] = _temperature_gradient(sides.rows, gradient, scale / 2)
    gradients["queries"], gradients["positives"] = sides.backward(gradient).unbind()
    return losses, gradients


def _one_way(
    contrast: Contrast, needed: frozenset[str], inputs: Inputs, scale: Any, weights: Any
) -> tuple[Tensor, dict[str, Any]]:
    n_rows, normalize = contrast.n_rows, contrast.normalize
    valid = _first(inputs.valid, n_rows)
    queries, positives = _Rows(inputs.queries, valid, normalize), _Rows(inputs.positives, inputs.valid, normalize)
    negatives, keys = _negatives(contrast, inputs, "negatives" in needed)
    ids = _first(inputs.ids, n_rows)
    if contrast.in_batch:
        keys = _with_positives(keys, positives.rows, inputs, "positives" in needed)
        ids = torch.arange(n_rows, device=queries.rows.device) if ids is None else ids
    assert keys is not None

    positive_bias = None if inputs.positive_log_q is None else -inputs.positive_log_q
    asking = Queries(queries.rows, _first(positives.rows, n_rows), positive_bias, ids, valid)
    work = work_dtype(inputs.queries, keys.rows.numel() * n_rows)
    result = one_way(asking, keys, scale, weights, are_units=normalize, work=work)
    if weights is None:
        return result.losses, {}

    grad_positives, grad_negatives = result.positives, result.keys
    if contrast.in_batch and result.keys is not None:
        grad_positives, grad_negatives = result.keys.split_with_sizes([contrast.n_positives, contrast.n_negatives])
        _first(grad_positives, n_rows).add_(result.positives)
    gradients = {}
    if "temperature" in needed:
        gradients["temperature"] = _temperature_gradient(queries.rows, result.queries, scale)
    found = zip(ROWS, (queries, positives, negatives), (result.queries, grad_positives, grad_negatives), strict=True)
    return result.losses, gradients | {name: rows.backward(x) for name, rows, x in found if rows and name in needed}


def _negatives(contrast: Contrast, inputs: Inputs, needs_gradient: bool) -> tuple[_Rows | None, Keys | None]:
    if inputs.negatives is None:
        return None, None
    ids, bias, valid = inputs.negative_ids, None, None
    if inputs.negative_log_q is not None:
        bias = -inputs.negative_log_q.to(sum_dtype(inputs.queries))
    if contrast.ignore_index is not None and ids is not None and (valid := valid_negatives(ids)) is not None:
        bias = torch.where(valid, 0.0 if bias is None else bias, -math.inf)
    negatives = _Rows(inputs.negatives, valid, contrast.normalize)
    return negatives, Keys(negatives.rows, bias, ids, needs_gradient, with_positive=contrast.sums_positive)


def _with_positives(negatives: Keys | None, positives: Tensor, inputs: Inputs, needs_gradient: bool) -> Keys:
    bias = None if inputs.valid is None else torch.where(inputs.valid, 0.0, -math.inf)
    if negatives is None:
        return Keys(positives, bias, inputs.ids, needs_gradient)
    return Keys(
        rows=torch.cat([positives, negatives.rows]),
        bias=None if bias is None else F.pad(bias, (0, len(negatives.rows))),
        ids=None if inputs.ids is None or negatives.ids is None else torch.cat([inputs.ids, negatives.ids]),
        needs_gradient=needs_gradient or negatives.needs_gradient,
    )
