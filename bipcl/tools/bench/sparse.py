"""Graph propagation on torch's CSR product, as a careful user would write it without our op."""

from typing import Any

import torch
from torch import Tensor

import bipcl_kernels as bk


class SparseProduct(torch.autograd.Function):
    """`matrix @ x`, given the transpose. torch's own backward pass would build the transpose in every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed @ gradient, None, None


def hop(graph: bk.CsrGraph, x: Tensor) -> Tensor:
    """The graph builds its transpose when a gradient is first needed, and keeps it."""
    if not x.requires_grad:
        return graph.to_torch(x.dtype) @ x
    return SparseProduct.apply(x, graph.to_torch(x.dtype), graph.transposed.to_torch(x.dtype))


def careful_propagate(graph: bk.CsrGraph, x: Tensor, hops: int, rows: Tensor | None, skips_rows: bool) -> Tensor:
    """With `skips_rows`, the last hop multiplies only the chosen rows, which are cut out anew in every call."""
    dtype = x.dtype
    if x.is_cpu and x.element_size() == 2:  # torch has no CSR product in half precision on the CPU.
        x = x.float()
    for _ in range(hops - 1):
        x = hop(graph, x)
    if rows is None:
        x = hop(graph, x)
    elif skips_rows:
        x = hop(graph.take_rows(rows), x)
    else:
        x = hop(graph, x).index_select(0, rows)
    return x.to(dtype)
