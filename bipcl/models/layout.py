"""How a batch of ragged histories is laid out as tokens.

Training packs the real tokens. On a GPU it packs them into a fixed capacity, so that shapes never change and the step
can be replayed as a CUDA graph. The padded grid serves a single history, and ONNX, which has only standard operators.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import bipcl_kernels as bk

ROUNDING = 64
"""oneDNN compiles a product for each shape it meets, so filler tokens round the count up."""
OVERFLOW_CHANCE = 1e-9


class LengthStatistics(NamedTuple):
    """Of the histories that training draws."""

    mean: float
    variance: float


def needs_static_shapes(x: Tensor) -> bool:
    return not x.is_cpu or torch.compiler.is_compiling()


def token_capacity(present: Tensor, statistics: LengthStatistics | None, copies: dict[int, int]) -> int | None:
    """How many tokens a training batch is packed into, or None to leave that to `lay_out`.

    `copies[c]` of its histories were drawn independently and occur c times. By Bernstein's inequality, a batch
    overflows with less than OVERFLOW_CHANCE.
    """
    if statistics is None or not needs_static_shapes(present):
        return None
    surprise = -math.log(OVERFLOW_CHANCE)
    variance = statistics.variance * sum([count * times**2 for times, count in copies.items()])
    one_history = max([times for times, count in copies.items() if count]) * (present.shape[1] - statistics.mean)
    margin = math.sqrt(2 * surprise * variance) + 2 / 3 * surprise * one_history
    return min(_rounded_up(len(present) * statistics.mean + margin), present.numel())


def lay_out(present: Tensor, capacity: int | None = None) -> "Layout":
    """Without a capacity, training on a GPU has room for full histories. All else packs as many tokens as there are."""
    if torch.compiler.is_exporting() or len(present) == 1:
        return Padded(present)
    if capacity is None and needs_static_shapes(present) and torch.is_grad_enabled():
        capacity = present.numel()
    return Packed(present, capacity)


def _rounded_up(count: float) -> int:
    return math.ceil(count / ROUNDING) * ROUNDING


def _attend_in_rows(qkv: Tensor, length: int, mask: Tensor | None, causal: bool = False) -> Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in qkv.unflatten(0, (-1, length)).unbind(2))
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


class Layout(ABC):
    present: Tensor
    """[B, T]: the places that have a token."""
    owners: Tensor
    """[n]: the history that each token belongs to."""
    places: Tensor
    """[n]: each token's place in its history, from 0. `Histories` have their newest event there."""

    @abstractmethod
    def tokens(self, grid: Tensor) -> Tensor:
        """[n], from a value for each place [B, T]."""

    @abstractmethod
    def grid(self, values: Tensor) -> Tensor:
        """[B, T, c], from values [n, c]. Padding holds anything finite."""

    @abstractmethod
    def attend(self, qkv: Tensor, causal: bool = False) -> Tensor:
        """Self-attention within each history: [n, 3, heads, e] to [n, heads · e]. Causal: to earlier places only."""

    @abstractmethod
    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        """Each history's weighted sum: states [n, d] and weights [B, T], zero in padding, to [B, d]."""


class Padded(Layout):
    def __init__(self, present: Tensor) -> None:
        self.present = present
        self.owners = torch.arange(present.shape[0], device=present.device)[:, None].expand_as(present).flatten()
        self.places = torch.arange(present.shape[1], device=present.device).expand_as(present).flatten()

    def tokens(self, grid: Tensor) -> Tensor:
        return grid.flatten()

    def grid(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self.present.shape)

    def attend(self, qkv: Tensor, causal: bool = False) -> Tensor:
        mask = None if causal else self.present[:, None, None, :]  # Padding comes last, so no causal query sees it.
        return _attend_in_rows(qkv, self.present.shape[1], mask, causal)

    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        return (states.unflatten(0, weights.shape) * weights[:, :, None].to(states.dtype)).sum(1)


class Packed(Layout):
    """The histories end to end, and then filler. If they overflow `capacity`, the last lose their oldest events."""

    def __init__(self, present: Tensor, capacity: int | None = None) -> None:
        (n_histories, width), device = present.shape, present.device
        stops = present.sum(1).cumsum(0)
        if capacity is None:
            capacity = _rounded_up(int(stops[-1]))
        elif capacity < present.numel():
            stops = stops.minimum(torch.arange(capacity - n_histories + 1, capacity + 1, device=device))
            present = torch.arange(width, device=device) < stops.diff(prepend=stops.new_zeros(1))[:, None]
        self.present, self.offsets = present, F.pad(stops, (1, 0))

        tokens = torch.arange(capacity, device=device)
        self.is_real = tokens < stops[-1]
        self.owners = torch.searchsorted(stops, tokens, right=True).clamp_(max=n_histories - 1)
        self.places = (tokens - self.offsets.index_select(0, self.owners)) * self.is_real
        self.cells = self.places.add(self.owners, alpha=width)
        """[n]: each token's index in the flattened grid."""

    def tokens(self, grid: Tensor) -> Tensor:
        return grid.flatten().index_select(0, self.cells)

    def grid(self, values: Tensor) -> Tensor:
        spare = self.present.numel()  # Filler goes to a row past the grid.
        grid = values.new_zeros(spare + 1, values.shape[1]).index_add_(0, self.cells.where(self.is_real, spare), values)
        return grid[:spare].unflatten(0, self.present.shape)

    def attend(self, qkv: Tensor, causal: bool = False) -> Tensor:
        q, k, v = qkv.unbind(1)
        return bk.ragged_attention(q, k, v, self.offsets, self.present.shape[1], causal=causal).flatten(1)

    def pool(self, states: Tensor, weights: Tensor) -> Tensor:
        weighted = states * (self.tokens(weights) * self.is_real)[:, None]
        return weighted.new_zeros(len(weights), states.shape[1]).index_add_(0, self.owners, weighted).to(states.dtype)


class WindowLayout:
    """Windows that fill their tokens, oldest first."""

    def __init__(self, offsets: Tensor, n_tokens: int, max_length: int) -> None:
        self.offsets, self.max_length = offsets, max_length
        tokens = torch.arange(n_tokens, device=offsets.device)
        self.owners = torch.searchsorted(offsets[1:].contiguous(), tokens, right=True)
        self.firsts = offsets.index_select(0, self.owners)
        self.places = tokens - self.firsts
        """As in `Layout`, each token's place in its history."""

    def attend(self, qkv: Tensor, causal: bool = False) -> Tensor:
        if not causal or self._row_masks is None:
            q, k, v = qkv.unbind(1)
            return bk.ragged_attention(q, k, v, self.offsets, self.max_length, causal=causal).flatten(1)
        wide = qkv.to(torch.promote_types(qkv.dtype, torch.float32))  # In bf16, torch's backward pass is far slower.
        return _attend_in_rows(wide, self.max_length, self._row_masks.to(wide.dtype)).to(qkv.dtype)

    @cached_property
    def _row_masks(self) -> Tensor | None:
        """On a CPU, windows that lie within rows of `max_length` tokens attend in one call, under these masks."""
        length, tokens = self.max_length, self.places + self.firsts
        if needs_static_shapes(tokens) or len(tokens) % length or (self.places > tokens % length).any():
            return None
        owners = self.owners.view(-1, length)
        return torch.where((owners[:, :, None] == owners[:, None]).tril(), 0.0, -math.inf)[:, None]

    def running_mean(self, states: Tensor) -> Tensor:
        """[n, d]: the mean of each token's state and the earlier ones of its window."""
        # The differences of long sums cancel, so the sums are taken in fp32 at least.
        sums = F.pad(states.T.to(torch.promote_types(states.dtype, torch.float32)).cumsum(1).T, (0, 0, 1, 0))
        return ((sums[1:] - sums.index_select(0, self.firsts)) / (self.places + 1)[:, None]).to(states.dtype)


def distinct_items(items: Tensor, n_items: int) -> tuple[Tensor, Tensor]:
    """(rows, slots) with `rows[slots] == items`, where equal items share a slot."""
    flat = items.flatten()
    places, slots = torch.arange(len(flat), device=items.device), first_places(flat, n_items)
    is_first = slots == places
    if needs_static_shapes(items):
        # The slots of repeats go unused. They get arbitrary rows, so that no hub is computed many times.
        return torch.where(is_first, flat, places % n_items), slots.view_as(items)
    return flat[is_first], (is_first.cumsum(0) - 1).index_select(0, slots).view_as(items)


def rows_in_use(first_slots: Tensor) -> int:
    """How many of the rows of `distinct_items` it takes to serve the first few of its slots."""
    return len(first_slots) if needs_static_shapes(first_slots) else int(first_slots.max()) + 1


def first_places(items: Tensor, n_items: int) -> Tensor:
    """Where each entry's item first occurs."""
    places = torch.arange(len(items), device=items.device)
    return items.new_empty(n_items).scatter_reduce_(0, items, places, "amin", include_self=False).index_select(0, items)
