"""What a history's events add to some items' scores directly, beside the model's dot product.

A vector of a few dozen numbers cannot remember which items followed which, nor which a user has had. So each event
adds `link · share · strength` to the items that it links to, and `repeat + recent · share` to its own item, where
`share` falls with the event's age and `repeat` counts once for an item. The three weights are fitted on validation.
"""

import torch
from torch import Tensor, nn

from ..data.sequences import Sequences
from ..models.base import Histories
from .links import strongest_links

DECAY = 0.85
TERMS = ("link", "repeat", "recent")


class Bonus(nn.Module):
    targets: Tensor
    strengths: Tensor
    weights: Tensor

    def __init__(self, targets: Tensor, strengths: Tensor, weights: Tensor) -> None:
        super().__init__()
        for name, tensor in {"targets": targets, "strengths": strengths, "weights": weights}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def of(cls, train: Sequences, n_items: int, links: int) -> "Bonus":
        """With weights of 0."""
        targets, strengths = map(torch.from_numpy, strongest_links(train, n_items, min(links, n_items)))
        return cls(targets, strengths, torch.zeros(len(TERMS)))

    def forward(self, histories: Histories, places: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Items and what they gain, both [events, 1 + links], for all of the B · T places or for the given ones."""
        events = [x.flatten() for x in (histories.items, *describe_events(histories))]
        items, is_newest, shares = events if places is None else (x.index_select(0, places) for x in events)
        link, repeat, recent = self.weights.unbind()
        own, linked = (
            repeat * is_newest + recent * shares,
            self.strengths.index_select(0, items) * (link * shares)[:, None],
        )
        targets = torch.cat([items[:, None].int(), self.targets.index_select(0, items)], dim=1)
        return targets, torch.cat([own[:, None], linked], dim=1)

    def terms(self, histories: Histories, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """As `topk_scores` adds them. If only some items are ranked, `rows` gives each item's row, or -1."""
        places = histories.present.flatten().nonzero()[:, 0]
        items, gains = self(histories, places)
        if rows is not None:
            items = rows[items]
            items, gains = items.clamp(min=0), gains * (items >= 0)
        return places // histories.present.shape[1], items, gains


def describe_events(histories: Histories) -> tuple[Tensor, Tensor]:
    """For each place: whether it is its item's newest event, and its share of the history. Both are 0 in padding."""
    items, present = histories
    ages = torch.arange(items.shape[1], device=items.device)
    has_newer = ((items[:, :, None] == items[:, None, :]) & (ages[:, None] > ages)).any(2)
    shares = present * DECAY**ages
    return (present & ~has_newer).float(), shares / shares.sum(1, keepdim=True)
