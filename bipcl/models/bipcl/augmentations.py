"""The ways to make a contrastive view that BIPCL's paper compares its noise with. Shapes never depend on the draw."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import bipcl_kernels as bk

from ..layout import WindowLayout
from .views import Views


@dataclass
class GraphViews(Views):
    """Each view drops edges from the graph, and has no noise."""

    rate: float
    mirrors: Tensor

    def rows(self, clean: Tensor, items: Tensor) -> list[Tensor]:
        graphs = [drop_edges(self.structure.graph, self.mirrors, self.rate) for _ in range(2)]
        return [self.structure._replace(graph=graph).rows(items) for graph in graphs]


@dataclass
class SequenceViews(Views):
    """Each view disturbs the events. Its targets still get noise."""

    rate: float

    def histories(self, slots: Tensor, present: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
        return disturb_histories(slots, present, self.rate)

    def windows(self, slots: Tensor, offsets: Tensor) -> Tensor:
        return mask_events(slots, WindowLayout(offsets, len(slots), len(slots)).places, self.rate)


def mirror_entries(graph: bk.CsrGraph) -> Tensor:
    """For each entry (j, i) of the transposed graph, the place of (i, j). Rows are sorted."""
    return graph.columns.argsort(stable=True)


def drop_edges(graph: bk.CsrGraph, mirrors: Tensor, rate: float) -> bk.CsrGraph:
    values, transposed = F.dropout(graph.values, rate), graph.transposed
    thinned = bk.CsrGraph(graph.offsets, graph.columns, values, graph.shape)
    thinned.transposed = bk.CsrGraph(
        transposed.offsets, transposed.columns, values.index_select(0, mirrors), graph.shape
    )
    return thinned


def mask_events(slots: Tensor, places: Tensor, rate: float) -> Tensor:
    """For windows, whose positions must stay where they are: a share `rate` of events repeat the one before."""
    return torch.where((torch.rand(len(slots), device=slots.device) < rate) & (places > 0), slots.roll(1), slots)


def disturb_histories(items: Tensor, present: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Masks, crops or reorders a share `rate` of each history, choosing one of the three for each. None ends empty."""
    ages, lengths = torch.arange(items.shape[1], device=items.device), present.sum(1, keepdim=True)
    kind, start, rounding = torch.rand(3, len(items), 1, device=items.device)
    draws = torch.rand(items.shape, device=items.device)
    affected = (rate * lengths + rounding).floor().minimum(lengths - 1)

    def stretch(size: Tensor) -> Tensor:
        first = (start * (lengths - size + 1)).floor()
        return (first <= ages) & (ages < first + size)

    unmasked = draws.masked_fill(~present, 2).argsort(1).argsort(1) >= affected
    kept = present & torch.where(kind < 1 / 3, unmasked, stretch(lengths - affected) | (kind >= 2 / 3))
    shuffled = stretch(affected + 1) & (kind >= 2 / 3)
    keys = torch.where(shuffled, shuffled.byte().argmax(1, keepdim=True) + draws, ages)
    order = keys.masked_fill(~kept, torch.inf).argsort(1)
    return items.gather(1, order), kept.gather(1, order)
