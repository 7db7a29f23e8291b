"""From a loss's inputs to the rows that the fallback multiplies, and from those rows' gradients back."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...precision import sum_dtype
from ..problem import SMALLEST_NORM, Gradients, Inputs, Pairing, Problem, check_targets

LEFT_OUT = -1e30
"""The bias of a key that is no negative for anyone. It is finite, so that a softmax over only such keys is no NaN."""


class Operands(NamedTuple):
    """Matrices, or batches of them if there are several groups. Rows that are not valid are zero."""

    queries: Tensor
    """[N, d]. For a two-way loss [2N, d], and they are the keys too."""
    keys: Tensor
    """[M, d]."""
    positives: Tensor | None = None
    """[N, d], unless they are among the keys."""
    query_ids: Tensor | None = None
    key_ids: Tensor | None = None
    valid: Tensor | None = None
    """[N]."""
    key_bias: Tensor | None = None
    positive_bias: Tensor | None = None
    query_inverse_norms: Tensor | None = None
    key_inverse_norms: Tensor | None = None
    positive_inverse_norms: Tensor | None = None


class OperandGradients(NamedTuple):
    queries: Tensor
    keys: Tensor | None = None
    positives: Tensor | None = None
    key_bias: Tensor | None = None


def to_operands(problem: Problem, inputs: Inputs) -> Operands:
    return (_unit_rows if problem.cosine else _raw_rows)(problem, inputs)


def _rows(problem: Problem, x: Any, count: int) -> Tensor:
    """[count, d], or [groups, count, d]."""
    if problem.n_groups == 1:
        return x if x.ndim == 2 else x.reshape(count, x.shape[-1])
    return x.reshape(problem.n_groups, count, x.shape[-1])


def _per_row(problem: Problem, x: Tensor | None, count: int) -> Any:
    """[count], or [groups, count]."""
    if x is None or (problem.n_groups == 1 and x.ndim == 1):
        return x
    shape = (count,) if problem.n_groups == 1 else (problem.n_groups, count)
    return x.reshape(shape) if x.numel() == problem.n_groups * count else x.expand(shape)


def _raw_rows(problem: Problem, inputs: Inputs) -> Operands:
    n_rows, n_negatives = problem.n_rows, problem.n_negatives
    queries, keys = _rows(problem, inputs.queries, n_rows), _rows(problem, inputs.negatives, n_negatives)
    positives = None if inputs.positives is None else _rows(problem, inputs.positives, n_rows)
    ids, valid = _per_row(problem, inputs.ids, n_rows), _per_row(problem, inputs.valid, n_rows)
    key_ids = _per_row(problem, inputs.negative_ids, n_negatives)
    key_bias, positive_bias = inputs.bias, None
    if inputs.negative_log_q is not None:
        key_bias = -_per_row(problem, inputs.negative_log_q, n_negatives).to(sum_dtype(queries))
    if inputs.positive_log_q is not None:
        positive_bias = -_per_row(problem, inputs.positive_log_q, n_rows).to(sum_dtype(queries))
    if key_ids is not None and key_ids.numel() and not (key_ids.is_cpu and int(key_ids.min()) >= 0):
        key_bias = torch.where(key_ids < 0, LEFT_OUT, 0.0 if key_bias is None else key_bias)

    if ids is not None and check_targets(problem, ids, valid):
        is_target = ids != problem.ignore_index
        valid = is_target if valid is None else is_target & valid
    if valid is not None:
        queries = queries.where(valid.unsqueeze(-1), 0)
        positives = None if positives is None else positives.where(valid.unsqueeze(-1), 0)
        positive_bias = None if positive_bias is None else positive_bias.where(valid, 0)
        ids = None if ids is None else ids.where(valid, 0)
    return Operands(queries, keys, positives, ids, key_ids, valid, key_bias, positive_bias)


def _unit_rows(problem: Problem, inputs: Inputs) -> Operands:
    n_rows, n_positives, n_negatives = problem.n_rows, problem.n_positives, problem.n_negatives
    a, b = _rows(problem, inputs.queries, n_rows), _rows(problem, inputs.positives, n_positives)
    key_ids, key_valid = _per_row(problem, inputs.ids, n_positives), _per_row(problem, inputs.valid, n_positives)
    if problem.is_two_way:
        ids, valid = (x if x is None else torch.cat([x, x], -1) for x in (key_ids, key_valid))
        units, inverse_norms = _normalize(torch.cat([a, b], -2), valid)
        return Operands(units, units, None, ids, ids, valid, _leaving_out(valid), query_inverse_norms=inverse_norms)

    ids = None if key_ids is None else key_ids.narrow(-1, 0, n_rows)
    valid = None if key_valid is None else key_valid.narrow(-1, 0, n_rows)
    negative_ids = _per_row(problem, inputs.negative_ids, n_negatives)
    positives = positive_inverse_norms = None
    if problem.pairing is Pairing.SEPARATE:
        positives, positive_inverse_norms = _normalize(b, valid)
        b, key_ids, key_valid = _rows(problem, inputs.negatives, n_negatives), negative_ids, None
    elif inputs.negatives is not None:
        b = torch.cat([b, _rows(problem, inputs.negatives, n_negatives)], -2)
        key_ids = None if key_ids is None else torch.cat([key_ids, negative_ids], -1)
        key_valid = None if key_valid is None else F.pad(key_valid, (0, n_negatives), value=True)
    queries, query_inverse_norms = _normalize(a, valid)
    keys, key_inverse_norms = _normalize(b, key_valid)
    return Operands(
        queries=queries,
        keys=keys,
        positives=positives,
        query_ids=ids,
        key_ids=key_ids,
        valid=valid,
        key_bias=_leaving_out(key_valid),
        query_inverse_norms=query_inverse_norms,
        key_inverse_norms=key_inverse_norms,
        positive_inverse_norms=positive_inverse_norms,
    )


def _leaving_out(valid: Tensor | None) -> Tensor | None:
    return None if valid is None else torch.where(valid, 0.0, LEFT_OUT)


def _normalize(x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows at unit length, and the factors [..., 1] that took them there."""
    x = x.to(sum_dtype(x)).contiguous()
    if valid is not None:
        x = x.where(valid.unsqueeze(-1), 0)
    norms = torch.linalg.vector_norm(x, 2, -1, True)
    inverse_norms = torch.threshold_(norms, SMALLEST_NORM, math.inf).reciprocal_()
    return x * inverse_norms, inverse_norms


def _through_normalize(gradient: Any, units: Any, inverse_norms: Any) -> tuple[Tensor, Tensor]:
    """The gradient of the rows before normalisation, and each unit row's product with its own gradient."""
    gradient = gradient.to(units.dtype).contiguous()
    if not units.numel():
        return gradient, inverse_norms
    if units.ndim == 3:
        gradient, units, inverse_norms = (x.flatten(0, 1) for x in (gradient, units, inverse_norms))
    # Weight normalisation's backward is this very formula, in one pass.
    ones = torch.ones_like(inverse_norms)
    return torch.ops.aten._weight_norm_interface_backward.default(gradient, units, inverse_norms, ones, 0)


def to_input_gradients(
    problem: Problem, inputs: Inputs, operands: Operands, found: OperandGradients, scale: Any, needed: frozenset[str]
) -> Gradients:
    queries, negatives, positives, bias = found
    along_queries = None
    if problem.cosine:
        queries, along_queries = _through_normalize(queries, operands.queries, operands.query_inverse_norms)
        if negatives is not None:
            negatives, _ = _through_normalize(negatives, operands.keys, operands.key_inverse_norms)
        if positives is not None:
            positives, _ = _through_normalize(positives, operands.positives, operands.positive_inverse_norms)
        if problem.is_two_way:
            queries, positives = _rows(problem, queries, 2 * problem.n_rows).split_with_sizes([problem.n_rows] * 2, -2)
        elif problem.pairing is Pairing.IN_BATCH and negatives is not None:
            positives, sizes = negatives, [problem.n_positives, problem.n_negatives]
            if inputs.negatives is not None:
                positives, negatives = _rows(problem, negatives, sum(sizes)).split_with_sizes(sizes, -2)

    temperature = None
    if "temperature" in needed:
        # It is −Σ query · its gradient / temperature. In a two-way loss each logit has reached two queries.
        along_queries = queries * operands.queries if along_queries is None else along_queries
        temperature = _like(along_queries.sum() * (scale * (-0.5 if problem.is_two_way else -1)), inputs.temperature)
    return Gradients(
        queries=_like(queries, inputs.queries) if "queries" in needed else None,
        positives=_like(positives, inputs.positives) if "positives" in needed else None,
        negatives=_like(negatives, inputs.negatives) if "negatives" in needed else None,
        temperature=temperature,
        bias=_like(bias, inputs.bias) if "bias" in needed else None,
    )


def _like(gradient: Any, x: Any) -> Tensor:
    gradient = gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)
    return gradient if gradient.shape == x.shape else gradient.reshape(x.shape)
