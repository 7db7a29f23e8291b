"""A small neural network over the score's terms, which reorders a history's best items.

The sum of the terms cannot say that one counts more where another is absent, as text does for an item without links.
The blend can. It only ever adds to a score, so the items that it does not look at stay behind those that it does.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bonus import Bonus, Events
from .features import count_features

LIFTED = 100
"""How many items it looks at: those with the highest sum in the whole catalogue."""
AGE_GROUPS = (0, 1, 3)
"""Where each group of ages begins."""


class Layers(NamedTuple):
    hidden: Tensor
    """[units, features]."""
    hidden_bias: Tensor
    output: Tensor
    """[units]."""
    output_bias: Tensor
    scale: Tensor
    """The score that one logit is worth."""

    def lifts(self, features: Tensor) -> Tensor:
        """[...], from [..., features]."""
        units = F.linear(features, self.hidden, self.hidden_bias).relu()
        return self.scale * F.softplus(units @ self.output + self.output_bias)


@dataclass(frozen=True, eq=False)
class Blend:
    layers: Layers
    skips_seen: bool
    """Whether a history's own items are left out of those that it looks at."""


class Best(NamedTuple):
    """Each history's best items by the sum of the terms. All fields are [histories, LIFTED]."""

    items: Tensor
    """-1 where a list has run out."""
    scores: Tensor
    dots: Tensor
    """The network's part of the scores."""


def blend_features(bonus: Bonus, recent: Events, record: Events, best: Best) -> Tensor:
    """[histories, LIFTED, features]."""
    ages = torch.arange(bonus.settings.lags, device=best.items.device)
    groups = (ages[:, None] >= ages.new_tensor(AGE_GROUPS[1:])).sum(1)
    counts = count_features(bonus, recent, record, best.items, groups, len(AGE_GROUPS))
    is_event = (recent.ages < recent.lengths).float()
    lengths = is_event.new_zeros(best.items.shape[0]).scatter_add_(0, recent.owners, is_event)
    scores = best.scores.where(best.items >= 0, 0)
    others = [scores, scores - scores[:, :1], best.dots, lengths.log()[:, None].expand_as(scores)]
    return torch.cat([counts, torch.stack(others, dim=2)], dim=2)


def dots_of(users: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
    """Of `users` [histories, K, d] with their `items`: the best of the K."""
    return (F.embedding(items.clamp(min=0), vectors) @ users.mT).amax(2)
