"""What is added to the network's dot product: a weighted sum of counts.

A vector of a few dozen numbers cannot remember which items followed which, nor which a user has had, nor what sells
this week. So the score has three kinds of term, whose weights are fitted on validation.

- Links: each of the last `lags` events adds to the items that it links to, by the link's kind and the event's age.
- Repeats: the history's own items gain or lose, by how often and how lately they occur in it.
- Popularity: each item gains or loses the same for all users.

The items' text adds more kinds of link, and more terms like popularity.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.sequences import Sequences
from ..settings import Settings
from .counts import LINKS, POPULARITIES, Counts
from .text import TEXT_LINKS, TEXT_TERMS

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
    """[lags, kinds], by the event's age. The kinds are LINKS, and with text also TEXT_LINKS."""
    scales: Tensor
    """[lags]: a factor for all links of a history of 1, 2, … events."""
    repeats: Tensor
    popularities: Tensor
    """For POPULARITIES, and with text also TEXT_TERMS."""
    short_links: Tensor
    """[kinds]: what is added to `links` for a short history, times its `short_scales`."""

    def describe(self) -> dict[str, dict[str, float]]:
        """The links' weights are those of the newest event."""
        groups = {
            "links": (LINKS + TEXT_LINKS, self.links[0]),
            "short_links": (LINKS + TEXT_LINKS, self.short_links),
            "repeats": (REPEATS, self.repeats),
            "popularity": (POPULARITIES + TEXT_TERMS, self.popularities),
        }
        return {group: dict(zip(names, weights.tolist(), strict=False)) for group, (names, weights) in groups.items()}

    def scaled(self, factor: float) -> "Weights":
        return self._replace(**{name: getattr(self, name) * factor for name in self._fields if name != "scales"})

    def with_text(self, links: Tensor, terms: Tensor) -> "Weights":
        """Appends the weights of TEXT_LINKS and TEXT_TERMS."""
        return self._replace(
            links=torch.cat([self.links, links], dim=1),
            popularities=torch.cat([self.popularities, terms]),
            short_links=torch.cat([self.short_links, torch.zeros_like(links[0])]),
        )


def with_text_guess(guess: Weights, shares: Tensor) -> Weights:
    """Appends a first guess for the text. It stays where validation has no case that could teach a weight."""
    links = torch.tensor(
        [{"name": 2.0, "details": 1.0, "to new": 2.0, "from new": 6.0}.get(kind, 0.0) for kind in TEXT_LINKS]
    )
    terms = torch.tensor([{"unsold": -1.0}.get(term, 0.0) for term in TEXT_TERMS])
    return guess.with_text(shares[:, None] * links, terms)


def short_scales(lags: int) -> Tensor:
    """[lags], for a history of 1, 2, … events. They fade to 0 where it is no longer short."""
    lengths = torch.arange(1.0, lags + 1)
    return (1 - lengths / min(SHORT, lags)).clamp(min=0) / lengths.sqrt()


class Bonus:
    def __init__(self, counts: Counts, weights: Weights, settings: Settings, text: Counts | None = None) -> None:
        self.counts, self.weights, self.settings, self.text = counts, weights, settings, text
        self.tables = [counts] if text is None else [counts, text]
        self.n_items = len(counts.targets)
        self.width = sum(table.targets.shape[1] for table in self.tables)
        """How many links an item has, with that to itself."""
        self.short_scales = short_scales(settings.lags).to(weights.scales.device)

    def weighted(self, weights: Weights) -> "Bonus":
        return Bonus(self.counts, weights, self.settings, self.text)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Bonus":
        """With `change` applied to each tensor of its tables."""
        counts, text = (table and Counts(*map(change, table)) for table in (self.counts, self.text))
        assert counts is not None
        return Bonus(counts, self.weights, self.settings, text)

    def events_of(self, histories: Sequences) -> tuple[Events, Events]:
        """Those that the links look at, and those that the repeats do. Often they are one object."""
        settings, device = self.settings, self.weights.scales.device
        recent = Events.of(histories, settings.lags, device)
        is_same = settings.lags <= settings.repeats and histories.lengths.max() <= settings.lags
        return recent, recent if is_same else Events.of(histories, settings.repeats, device)

    def item_gains(self) -> Tensor:
        """[items]."""
        weights = self.weights.popularities.split([table.popularities.shape[1] for table in self.tables])
        return torch.stack([table.popularities @ own for table, own in zip(self.tables, weights, strict=True)]).sum(0)

    def link_gains(self, events: Events) -> tuple[Tensor, Tensor]:
        """Items and what they gain, both [events, width]. No event is older than `lags`."""
        weights = self.weights.links.index_select(0, events.ages) * events.by_length(self.weights.scales)[:, None]
        weights = weights + self.weights.short_links * events.by_length(self.short_scales)[:, None]
        by_table = weights[:, None].split([table.strengths.shape[1] for table in self.tables], dim=2)
        targets, gains = [], []
        for table, own in zip(self.tables, by_table, strict=True):
            targets.append(table.targets.index_select(0, events.items))
            gains.append((own @ table.strengths.index_select(0, events.items).float())[:, 0])
        return (targets[0], gains[0]) if self.text is None else (torch.cat(targets, 1), torch.cat(gains, 1))

    def repeat_gains(self, events: Events) -> Tensor:
        """[events]: what each adds to its own item."""
        return self.repeat_features(events) @ self.weights.repeats

    def repeat_features(self, events: Events) -> Tensor:
        """[events, REPEATS]. An item's events in one history share its features equally."""
        is_real = (events.ages < events.lengths).float()
        keys, order = (events.owners * self.n_items + events.items).sort()
        pairs = torch.empty_like(order).scatter_(0, order, (keys != torch.cat([keys[:1], keys[:-1]])).long().cumsum(0))

        def per_pair(values: Tensor) -> Tensor:
            return torch.zeros_like(values).scatter_add_(0, pairs, values).index_select(0, pairs)

        count, lately = per_pair(is_real).clamp(min=1), per_pair(is_real * 0.5 ** (events.ages / HALF_LIFE))
        popular = self.counts.popularities[:, 0].index_select(0, events.items)
        features = torch.stack([torch.ones_like(count), count.log(), lately.log1p(), popular], dim=1)
        return features * (is_real / count)[:, None]

    def terms(self, recent: Events, record: Events) -> tuple[Tensor, Tensor, Tensor]:
        """The links and repeats as `topk_scores` adds them: owners [rows], and items and gains [rows, width]."""
        width = self.width
        parts = recent.split(CACHED_LINKS // width) if recent.items.is_cpu else [recent]
        linked = [self.link_gains(part) for part in parts]
        targets, gains = linked[0] if len(linked) == 1 else map(torch.cat, zip(*linked, strict=True))
        if record is recent:  # An event's first link is to its own item.
            gains[:, 0] += self.repeat_gains(record)
            return recent.owners, targets, gains

        # Each history's repeats fill rows of their own. Events come oldest first, so a row ends at a round age.
        ends_row = record.ages % width == 0
        places = ends_row.cumsum(0) - ends_row.long(), record.ages % width
        owners = record.owners[ends_row]
        own_items = targets.new_zeros(len(owners), width).index_put_(places, record.items.int())
        own_gains = gains.new_zeros(len(owners), width).index_put_(places, self.repeat_gains(record))
        return torch.cat([recent.owners, owners]), torch.cat([targets, own_items]), torch.cat([gains, own_gains])
