"""How a batch of ragged histories is laid out as tokens.

The CPU pays for arithmetic, so it packs the real tokens. A GPU pays for launches, so it keeps the padded
grid, whose shape never changes and can be replayed as a CUDA graph.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

import bipcl_kernels as bk

from .packed_attention import Pairs, packed_attention


def needs_static_shapes(x: Tensor) -> bool:
    return not x.is_cpu or torch.compiler.is_exporting()


def lay_out(present: Tensor) -> "Layout":
    """A single history has nothing to gain from packing."""
    return Padded(present) if needs_static_shapes(present) or len(present) == 1 else Packed(present)


class Layout(ABC):
    def __init__(self, present: Tensor) -> None:
        self.present = present

    @abstractmethod
    def tokens(self, grid: Tensor) -> Tensor:
        """[n], from a value for each place [B, T]."""

    @abstractmethod
    def grid(self, values: Tensor) -> Tensor:
        """[B, T, c], from values [n, c]. Padding holds anything finite."""

    @abstractmethod
    def attend(self, qkv: Tensor) -> Tensor:
        """Self-attention within each history: [n, 3, heads, e] to [n, heads · e]."""

    @abstractmethod
    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        """Each history's weighted sum: states [n, d] and weights [B, T], zero in padding, to [B, d]."""

    @property
    def ages(self) -> Tensor:
        """How many events lie between each token and the newest of its history."""
        return self.tokens(torch.arange(self.present.shape[1], device=self.present.device).expand_as(self.present))

    @property
    def owners(self) -> Tensor:
        """The history that each token belongs to."""
        return self.tokens(
            torch.arange(self.present.shape[0], device=self.present.device)[:, None].expand_as(self.present)
        )


class Padded(Layout):
    def tokens(self, grid: Tensor) -> Tensor:
        return grid.flatten()

    def grid(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self.present.shape)

    def attend(self, qkv: Tensor) -> Tensor:
        queries, keys, values = (x.transpose(1, 2) for x in qkv.unflatten(0, self.present.shape).unbind(2))
        mixed = F.scaled_dot_product_attention(queries, keys, values, self.present[:, None, None, :])
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)

    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        return (states.unflatten(0, weights.shape) * weights[:, :, None].to(states.dtype)).sum(1)


class Packed(Layout):
    ROUNDING = 64
    """oneDNN compiles a product for each shape it meets, so filler tokens round the count up. Each stands alone."""

    def __init__(self, present: Tensor) -> None:
        super().__init__(present)
        self.lengths = present.sum(1)
        places = present.flatten().nonzero()[:, 0]
        self.n_real = len(places)
        self.places = F.pad(places, (0, -self.n_real % self.ROUNDING))

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs.within(F.pad(self.lengths, (0, len(self.places) - self.n_real), value=1))

    def tokens(self, grid: Tensor) -> Tensor:
        return grid.take(self.places)

    def grid(self, values: Tensor) -> Tensor:
        grid = values.new_zeros(self.present.numel(), values.shape[1])
        return grid.index_add_(0, self.places[: self.n_real], values[: self.n_real]).unflatten(0, self.present.shape)

    def attend(self, qkv: Tensor) -> Tensor:
        return packed_attention(qkv, self.pairs)

    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        values = self.tokens(weights)
        values[self.n_real :] = 0
        places = torch.arange(len(states) + 1, dtype=torch.int32)
        offsets = F.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        sums = bk.CsrGraph(offsets, places[: self.n_real], values[: self.n_real], (len(weights), len(states)))
        sums.transposed = bk.CsrGraph(places, self.owners.int(), values, sums.shape[::-1])
        return bk.propagate(sums, states, hops=1)


def distinct_items(items: Tensor, n_items: int) -> tuple[Tensor, Tensor]:
    """(rows, slots) with `rows[slots] == items`, where equal items share a slot."""
    flat = items.flatten()
    places, slots = torch.arange(len(flat), device=items.device), first_places(flat, n_items)
    is_first = slots == places
    if needs_static_shapes(items):
        # The slots of repeats go unused. They get arbitrary rows, so that no hub is computed many times.
        return torch.where(is_first, flat, places % n_items), slots.view_as(items)
    return flat[is_first], (is_first.cumsum(0) - 1).index_select(0, slots).view_as(items)


def first_places(items: Tensor, n_items: int) -> Tensor:
    """Where each entry's item first occurs."""
    places = torch.arange(len(items), device=items.device)
    return items.new_empty(n_items).scatter_reduce_(0, items, places, "amin", include_self=False).index_select(0, items)
