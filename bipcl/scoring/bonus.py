"""What is added to the network's dot product: a weighted sum of counts.

A vector of a few dozen numbers cannot remember which items followed which, nor which a user has had, nor what sells
this week. So the score has three kinds of term, whose weights are fitted on validation.

- Links: each of the last `lags` events adds to the items that it links to, by the link's kind and the event's age.
- Repeats: the history's own items gain or lose, by how often and how lately they occur in it.
- Popularity: each item gains or loses the same for all users.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.sequences import Sequences
from ..settings import Settings
from .counts import LINKS, POPULARITIES, Counts

REPEATS = ("seen", "count", "lately", "popular")
HALF_LIFE = 64
"""In events, for how lately an item has occurred."""
SHORT = 8
"""A history with fewer events than this is short."""
CACHED_LINKS = 1 << 16
"""A CPU weighs so many links at a time."""


class Events(NamedTuple):
    """Some histories' events. Each field is [events]."""

    owners: Tensor
    items: Tensor
    ages: Tensor
    """0 for a history's newest."""
    lengths: Tensor
    """Of the event's history. An event whose age is not below that is padding."""

    @classmethod
    def of(cls, histories: Sequences, most: int, device: torch.device) -> "Events":
        """The newest `most` of each history, oldest first."""
        lengths = histories.lengths.clip(max=most)
        kept = (
            histories.take(np.arange(len(histories)), histories.lengths - lengths)
            if (lengths < histories.lengths).any()
            else histories
        )
        owners = kept.owners()
        return cls(*torch.as_tensor(np.stack([owners, kept.items, kept.ages(), lengths[owners]]), device=device))

    @classmethod
    def of_grid(cls, items: Tensor, most: int) -> "Events":
        """From [histories, width], newest first and filled up with -1."""
        owners, ages = torch.arange(items.shape[0])[:, None], torch.arange(items.shape[1])
        lengths = (items >= 0).sum(1, keepdim=True).clamp(max=most)
        return cls(*(x.expand_as(items).flatten() for x in (owners, items.clamp(min=0), ages, lengths)))

    def split(self, size: int) -> "list[Events]":
        if len(self.items) <= size:
            return [self]
        return list(map(Events, *(field.split(size) for field in self)))

    def by_length(self, values: Tensor) -> Tensor:
        """For each event, `values[n - 1]` if its history has n events. Padding gets 0."""
        return values.index_select(0, (self.lengths - 1).clamp(min=0)) * (self.ages < self.lengths)


class Weights(NamedTuple):
    links: Tensor
    """[lags, LINKS], by the event's age."""
    scales: Tensor
    """[lags]: a factor for all links of a history of 1, 2, … events."""
    repeats: Tensor
    popularities: Tensor
    short_links: Tensor
    """[LINKS]: what is added to `links` for a short history, times its `short_scales`."""

    def describe(self) -> dict[str, dict[str, float]]:
        """The links' weights are those of the newest event."""
        groups = {
            "links": (LINKS, self.links[0]),
            "short_links": (LINKS, self.short_links),
            "repeats": (REPEATS, self.repeats),
            "popularity": (POPULARITIES, self.popularities),
        }
        return {group: dict(zip(names, weights.tolist(), strict=True)) for group, (names, weights) in groups.items()}


def short_scales(lags: int) -> Tensor:
    """[lags], for a history of 1, 2, … events. They fade to 0 where it is no longer short."""
    lengths = torch.arange(1.0, lags + 1)
    return (1 - lengths / min(SHORT, lags)).clamp(min=0) / lengths.sqrt()


def recency(ages: Tensor) -> Tensor:
    return 0.5 ** (ages / HALF_LIFE)


class Bonus:
    def __init__(self, counts: Counts, weights: Weights, settings: Settings) -> None:
        self.counts, self.weights, self.settings = counts, weights, settings
        self.short_scales = short_scales(settings.lags).to(weights.scales.device)

    def weighted(self, weights: Weights) -> "Bonus":
        return Bonus(self.counts, weights, self.settings)

    def item_gains(self) -> Tensor:
        """[items]."""
        return self.counts.popularities @ self.weights.popularities

    def link_gains(self, events: Events) -> tuple[Tensor, Tensor]:
        """Items and what they gain, both [events, 1 + links]. No event is older than `lags`."""
        strengths = self.counts.strengths.index_select(0, events.items).float()
        weights = self.weights.links.index_select(0, events.ages) * events.by_length(self.weights.scales)[:, None]
        weights = weights + self.weights.short_links * events.by_length(self.short_scales)[:, None]
        return self.counts.targets.index_select(0, events.items), (weights[:, None] @ strengths)[:, 0]

    def repeat_gains(self, events: Events) -> Tensor:
        """[events]: what each adds to its own item."""
        return self.repeat_features(events) @ self.weights.repeats

    def repeat_features(self, events: Events) -> Tensor:
        """[events, REPEATS]. An item's events in one history share its features equally."""
        is_real = (events.ages < events.lengths).float()
        keys, order = (events.owners * len(self.counts.targets) + events.items).sort()
        pairs = torch.empty_like(order).scatter_(0, order, (keys != torch.cat([keys[:1], keys[:-1]])).long().cumsum(0))

        def per_pair(values: Tensor) -> Tensor:
            return torch.zeros_like(values).scatter_add_(0, pairs, values).index_select(0, pairs)

        count, lately = per_pair(is_real).clamp(min=1), per_pair(is_real * recency(events.ages))
        return self.own_item_features(events.items, count, lately) * (is_real / count)[:, None]

    def own_item_features(self, items: Tensor, count: Tensor, lately: Tensor) -> Tensor:
        """[items, REPEATS], for items that occur `count` times. `lately` is the sum of `recency` over those."""
        popular = self.counts.popularities[:, 0].index_select(0, items)
        return torch.stack([torch.ones_like(count), count.log(), lately.log1p(), popular], dim=1)

    def terms(self, histories: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        """The links and repeats as `topk_scores` adds them: owners [rows], and items and gains [rows, 1 + links]."""
        device, width = self.counts.targets.device, self.counts.targets.shape[1]
        recent = Events.of(histories, self.settings.lags, device)
        is_same = self.settings.lags <= self.settings.repeats and histories.lengths.max() <= self.settings.lags
        record = recent if is_same else Events.of(histories, self.settings.repeats, device)
        parts = recent.split(CACHED_LINKS // width) if recent.items.is_cpu else [recent]
        linked = [self.link_gains(part) for part in parts]
        targets, gains = linked[0] if len(linked) == 1 else map(torch.cat, zip(*linked, strict=True))
        if is_same:  # An event's first link is to its own item.
            gains[:, 0] += self.repeat_gains(record)
            return recent.owners, targets, gains

        # Each history's repeats fill rows of their own. Events come oldest first, so a row ends at a round age.
        ends_row = record.ages % width == 0
        places = ends_row.cumsum(0) - ends_row.long(), record.ages % width
        owners = record.owners[ends_row]
        own_items = targets.new_zeros(len(owners), width).index_put_(places, record.items.int())
        own_gains = gains.new_zeros(len(owners), width).index_put_(places, self.repeat_gains(record))
        return torch.cat([recent.owners, owners]), torch.cat([targets, own_items]), torch.cat([gains, own_gains])
