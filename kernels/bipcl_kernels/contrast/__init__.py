"""The tiled softmax cross-entropy under both `info_nce` and `sampled_softmax`. Not public.

For queries [G, N, d] and keys [G, M, d] with M ≥ N, key i is the positive of query i, and

    loss[g, i] = log(exp(s_ii) + Σ_j exp(s_ij)) − s_ii,     s_ij = query_i · key_j / temperature.

The sum runs over the negatives: the valid keys j ≥ first_negative whose id differs from that of key i.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import choose_backend, triton_row_obstacle
from ..precision import without_autocast
from . import fallback
from .problem import Problem

__all__ = ["Problem", "contrast"]


def contrast(queries: Tensor, keys: Tensor, problem: Problem, reduction: str, backend: str | None) -> Tensor:
    """The losses [G, N] in fp32 or wider, or their "mean" or "sum" [G] over the valid rows."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    implementation: ModuleType = fallback
    if choose_backend(backend, queries, triton=triton_row_obstacle) == "triton":
        from . import kernel

        implementation = kernel
    training = torch.is_grad_enabled() and (queries.requires_grad or keys.requires_grad)
    losses = _Contrast.apply(queries.contiguous(), keys.contiguous(), problem, training, implementation)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum(1)
    rows = losses.shape[1]
    return losses.sum(1) / (max(rows, 1) if problem.valid is None else problem.valid[:, :rows].sum(1).clamp(min=1))


class _Contrast(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, problem: Problem, training: bool, implementation: ModuleType
    ) -> Tensor:
        with without_autocast(queries):
            losses, *kept = implementation.forward(queries, keys, problem, training)
        ctx.save_for_backward(problem.ids, problem.valid, *kept)
        ctx.problem, ctx.implementation = problem, implementation
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        _, _, *kept = ctx.saved_tensors  # Saving the ids and the mask makes autograd notice if they changed.
        with without_autocast(grad_losses):
            return *ctx.implementation.backward(grad_losses, ctx.problem, *kept), None, None, None
