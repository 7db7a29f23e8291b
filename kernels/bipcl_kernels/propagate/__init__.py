"""Repeated multiplication by a constant sparse matrix."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..backends import choose_backend, cusparse_obstacle, triton_obstacle
from ..checks import FLOATS, INDICES, check_count, check_range, check_tensor
from ..precision import without_autocast
from .graph import CsrGraph
from .hops import Hop, plan_hop

__all__ = ["CsrGraph", "GraphPropagation", "propagate"]


def propagate(
    graph: CsrGraph,
    x: Tensor,
    hops: int = 2,
    rows: Tensor | None = None,
    *,
    check_rows: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Returns `(A^hops x)[rows]`, in the dtype of x. The gradient flows to x.

    Args:
        graph: A. More than one hop needs it square.
        x: [columns of A, d].
        rows: integers [R], which may repeat. The last hop is computed only there.
        check_rows: on a GPU, checking that `rows` are in range waits for the device. Turn it off where they are
            right by construction, as capturing a CUDA graph requires.
        backend: "torch", "cusparse" or "triton" for every hop. None takes, on a GPU, cuSPARSE for the full hops
            and Triton for the hop onto `rows`.
    """
    if not isinstance(graph, CsrGraph):
        raise TypeError(f"graph must be a CsrGraph (see CsrGraph.from_scipy), got {type(graph).__name__}")
    check_tensor("x", x, FLOATS, graph.device)
    check_count("hops", hops, 0)
    if x.ndim != 2 or len(x) != graph.shape[1] or x.shape[1] == 0:
        raise ValueError(f"x must have shape [{graph.shape[1]}, d] with d ≥ 1, got {list(x.shape)}")
    if hops > 1 and graph.shape[0] != graph.shape[1]:
        raise ValueError(f"{hops} hops need a square graph, got shape {list(graph.shape)}")
    if rows is not None:
        check_tensor("rows", rows, INDICES, graph.device)
        if rows.ndim != 1:
            raise ValueError(f"rows must have shape [R], got {list(rows.shape)}")
        if check_rows:
            check_range("rows", rows, graph.shape[0] if hops else len(x))

    full = choose_backend(backend, x, cusparse=_cusparse_obstacle, triton=_triton_obstacle)
    if hops == 0:
        return x if rows is None else x.index_select(0, rows)
    last = full if rows is None else choose_backend(backend, x, triton=_triton_obstacle, cusparse=_cusparse_obstacle)
    plan = [plan_hop(graph, None, full)] * (hops - 1) + [plan_hop(graph, rows, last)]
    return _Propagate.apply(x, rows, plan)


def _triton_obstacle(x: Tensor) -> str | None:
    return _determinism_obstacle() or triton_obstacle(x)


def _cusparse_obstacle(x: Tensor) -> str | None:
    return _determinism_obstacle() or cusparse_obstacle(x)


def _determinism_obstacle() -> str | None:
    if torch.are_deterministic_algorithms_enabled():
        return "it sums in no fixed order, and torch.use_deterministic_algorithms is on"
    return None


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor | None, plan: list[Hop]) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.plan = plan
        with without_autocast(x):
            for hop in plan:
                x = hop.forward(x.contiguous())
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # Raises if `rows` changed since forward.
        with without_autocast(gradient):
            for hop in reversed(ctx.plan):
                gradient = hop.backward(gradient.contiguous())
        return gradient, None, None


class GraphPropagation(nn.Module):
    """`propagate` over a fixed graph. The graph follows the layer between devices and is not in its state_dict."""

    def __init__(self, graph: CsrGraph, hops: int = 2, *, backend: str | None = None) -> None:
        super().__init__()
        check_count("hops", hops, 0)
        self.graph, self.hops, self.backend = graph, hops, backend

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return propagate(self.graph, x, self.hops, rows, backend=self.backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Buffers would also follow .half(), and lose the edge weights' precision for good.
        self.graph = self.graph.to(fn(self.graph.offsets[:0]).device)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.graph}, hops={self.hops}"
