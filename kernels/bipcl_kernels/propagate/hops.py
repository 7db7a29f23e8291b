"""Plans one hop: which matrix is multiplied, and by which backend, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import cusparse, fallback
from .graph import CsrGraph

SUBGRAPH_SHARE = 0.15
"""Rows that hold less than this share of the entries are worth cutting out and transposing on the spot."""


class Hop(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]


def plan_hop(graph: CsrGraph, rows: Tensor | None, backend: str) -> Hop:
    if backend == "triton" and rows is not None:
        from . import kernel

        ends = graph.degrees.index_select(0, rows).cumsum(0, dtype=torch.int64)
        hop = partial(kernel.hop, graph, rows=rows, ends=ends)
        return Hop(partial(hop, transposed=False), partial(hop, transposed=True))

    multiply = cusparse.hop if backend == "cusparse" else fallback.hop
    if backend == "triton":
        from . import segments

        multiply = segments.hop
    if rows is None:
        return Hop(lambda x: multiply(graph, x), lambda y: multiply(graph.transposed, y))
    if backend == "torch" and graph.degrees[rows].sum() < SUBGRAPH_SHARE * graph.nnz:
        return plan_hop(graph.take_rows(rows), None, backend)
    pick = plan_picking(rows, graph.shape[0])
    return Hop(lambda x: pick.forward(multiply(graph, x)), lambda y: multiply(graph.transposed, pick.backward(y)))


def mean_of(full_hops: list[Hop], last_hop: Hop, rows: Tensor | None, size: int) -> Hop:
    """The mean of x and all its hops, by Horner's rule: x + A (x + A (x + …)), so that no hop is kept."""
    share, pick = 1 / (len(full_hops) + 2), plan_picking(rows, size)

    def forward(x: Tensor) -> Tensor:
        total = x = x * share  # Dividing first keeps half precision in range.
        for hop in full_hops:
            total = hop.forward(total).add_(x)
        return last_hop.forward(total).add_(x if rows is None else pick.forward(x))

    def backward(y: Tensor) -> Tensor:
        y = y * share
        total = first = last_hop.backward(y)
        for hop in full_hops:
            total = hop.backward(total).add_(first)
        return total.add_(y if rows is None else pick.backward(y))

    return Hop(forward, backward)


def plan_picking(rows: Tensor | None, size: int) -> Hop:
    if rows is None:
        return Hop(torch.clone, torch.clone)
    return Hop(lambda x: x.index_select(0, rows), lambda y: _scatter_rows(y, rows, size))


def _scatter_rows(y: Tensor, rows: Tensor, size: int) -> Tensor:
    """The transpose of picking `rows`, as a product too, so that repeated rows are summed in fp32."""
    offsets = torch.arange(len(rows) + 1, dtype=torch.int32, device=y.device)
    picker = CsrGraph(offsets, rows.int(), y.new_ones(len(rows)), (len(rows), size))
    return fallback.hop(picker.transposed, y)
