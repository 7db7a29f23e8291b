"""The counts that speak for each of a few candidate items, before they are weighted."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..data.sequences import Sequences
from .bonus import REPEATS, Bonus, Events

NO_SLOT = 255
"""A history has fewer candidates than this, so that a byte says which of them an item is."""
SLOTS, GPU_SLOTS = 1 << 25, 1 << 29
"""The size of the table that finds an item among its history's candidates."""
MOST_HISTORIES = 1024
"""At a time, on a CPU."""


def in_chunks(bonus: Bonus, histories: Sequences) -> Iterator[tuple[slice, Events, Events]]:
    """As many histories at a time as `count_features` should get, with their `events_of`."""
    is_on_cpu = bonus.weights.scales.is_cpu
    size = max(1, min(SLOTS // bonus.n_items, MOST_HISTORIES) if is_on_cpu else GPU_SLOTS // bonus.n_items)
    for rows in histories.chunks(size):
        yield slice(rows[0], rows[-1] + 1), *bonus.events_of(histories.take(rows))


def count_features(
    bonus: Bonus, recent: Events, record: Events, items: Tensor, groups: Tensor, n_groups: int
) -> Tensor:
    """[histories, candidates, features]: the links by group of ages, the repeats and the popularities.

    `recent` and `record` are the events that the links and the repeats look at. `items` are the candidates, with -1
    where a history has fewer, and `groups` has each age's group.
    """
    (n_histories, n_candidates), stride = items.shape, bonus.n_items + 1
    slots = torch.full((n_histories, stride), NO_SLOT, dtype=torch.uint8, device=items.device)
    numbers = torch.arange(n_candidates, device=items.device).to(torch.uint8).expand_as(items)
    slots = slots.scatter_(1, items.where(items >= 0, bonus.n_items), numbers).flatten()

    scales, links = recent.by_length(bonus.weights.scales), []
    for table in bonus.tables:
        cells = table.targets.index_select(0, recent.items) + (recent.owners * stride).int()[:, None]
        linked = slots.index_select(0, cells.flatten()).view_as(cells)
        events, places = (linked != NO_SLOT).nonzero(as_tuple=True)
        strengths = table.strengths[recent.items[events], :, places] * scales[events, None]
        candidates = recent.owners[events] * n_candidates + linked[events, places]
        sums = _sums(strengths, candidates * n_groups + groups[recent.ages[events]], items.numel() * n_groups)
        links.append(sums.view(n_histories, n_candidates, n_groups, -1))

    repeated = slots[record.owners * stride + record.items]
    repeats = scales.new_zeros(items.numel(), len(REPEATS))
    if torch.compiler.is_exporting() or (repeated != NO_SLOT).any():
        own = bonus.repeat_features(record) * (repeated != NO_SLOT)[:, None]
        repeats = _sums(own, record.owners * n_candidates + repeated.where(repeated != NO_SLOT, 0), items.numel())
    popularities = [table.popularities[items.clamp(min=0)] for table in bonus.tables]
    return torch.cat([torch.cat(links, 3).flatten(2), repeats.view(n_histories, n_candidates, -1), *popularities], 2)


def _sums(values: Tensor, rows: Tensor, n_rows: int) -> Tensor:
    return values.new_zeros(n_rows, values.shape[1]).scatter_add_(0, rows[:, None].expand_as(values), values)
