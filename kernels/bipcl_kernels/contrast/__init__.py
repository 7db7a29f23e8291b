"""The tiled softmax cross-entropy under both `info_nce` and `sampled_softmax`. Not public.

For queries [G, N, d] and keys [G, M, d] with M ≥ N, key i is the positive of query i, and

    loss[g, i] = log(exp(s_ii) + Σ_j exp(s_ij)) − s_ii,     s_ij = query_i · key_j / temperature.

The sum runs over the negatives: the valid keys j ≥ first_negative whose id differs from that of key i.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backends import choose_backend, triton_product_obstacle
from ..precision import sum_dtype
from ..registry import define_op
from . import fallback
from .problem import Problem

__all__ = ["Problem", "contrast", "contrast_privately"]

BACKENDS = {"triton": partial(triton_product_obstacle, wide_dtypes=(torch.bfloat16, torch.float16))}


def contrast(queries: Tensor, keys: Tensor, problem: Problem, reduction: str, backend: str | None) -> Tensor:
    """The losses [G, N] in fp32 or wider, or their "mean" or "sum" [G] over the valid rows. G may be left out."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    training = torch.is_grad_enabled() and (queries.requires_grad or keys.requires_grad)
    return _op(queries, keys, *problem, reduction, training, backend)[0]


def contrast_privately(queries: Tensor, keys: Tensor, problem: Problem, reduction: str, backend: str | None) -> Tensor:
    """For queries [N, d], each with its own positive and negatives [N, M, d]: every query is a group."""
    losses = contrast(queries[:, None], keys, problem._replace(first_negative=1), reduction, backend).flatten()
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / (max(losses.shape[0], 1) if problem.valid is None else problem.valid[:, 0].sum().clamp(min=1))


def _unpack(queries: Tensor, keys: Tensor, *rest: Any) -> tuple[ModuleType, Tensor, Tensor, Problem, str, bool]:
    *fields, reduction, training, backend = rest
    implementation: ModuleType = fallback
    if choose_backend(backend, queries, **BACKENDS) == "triton":
        from . import kernel

        implementation = kernel
    if queries.ndim == 2:
        queries, keys = queries[None], keys[None]
    fields[:2] = (x if x is None else x.reshape(keys.shape[:2]).contiguous() for x in fields[:2])
    return implementation, queries.contiguous(), keys.contiguous(), Problem(*fields), reduction, training


def _count(problem: Problem, queries: Tensor) -> Tensor | int:
    rows = queries.shape[1]
    return max(rows, 1) if problem.valid is None else problem.valid[:, :rows].sum(1).clamp_(min=1)


def _forward(*arguments: Any) -> list[Tensor]:
    implementation, queries, keys, problem, reduction, training = _unpack(*arguments)
    losses, *kept = implementation.forward(queries, keys, problem, training)
    if reduction != "none":
        losses = losses.sum(1) if reduction == "sum" else losses.sum(1).div_(_count(problem, queries))
    return [losses if arguments[0].ndim == 3 else losses.squeeze_(0), *kept]


def _allocate(*arguments: Any) -> list[Tensor]:
    implementation, queries, keys, problem, reduction, training = _unpack(*arguments)
    losses = queries.new_empty(arguments[0].shape[: -1 if reduction == "none" else -2], dtype=sum_dtype(queries))
    return [losses, *(implementation.allocate(queries, keys, problem) if training else [])]


def _backward(gradients: list[Tensor | None], results: list[Tensor], *arguments: Any) -> list[Tensor]:
    implementation, queries, keys, problem, reduction, _ = _unpack(*arguments)
    weights = gradients[0]
    if weights is None:
        return [torch.zeros_like(x) for x in arguments[:2]]
    if reduction != "none":
        weights = (weights if reduction == "sum" else weights / _count(problem, queries)).unsqueeze(-1)
    found = implementation.backward(weights.expand(queries.shape[:2]), problem, queries, keys, *results)
    return list(found) if arguments[0].ndim == 3 else [gradient[0] for gradient in found]


_op = define_op(
    "contrast",
    "Tensor queries, Tensor keys, Tensor? ids, Tensor? valid, float temperature, bool normalize, "
    "SymInt first_negative, str reduction, bool training, str? backend",
    _forward,
    _allocate,
    _backward,
    inputs=2,
    outputs=1,
)
