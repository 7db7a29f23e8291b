"""Each validation user's likeliest items, and the counts that speak for each. Weights are fitted on these."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.holdout import Holdout
from ..data.sequences import Integers, Sequences
from .bonus import REPEATS, Bonus, Events
from .ranker import in_shares
from .scorer import Scorer

CANDIDATES = 100
SLOTS, GPU_SLOTS = 1 << 23, 1 << 27
"""The size of the table that finds an item among a user's candidates."""
MOST_USERS = 1024
"""At a time, on a CPU."""
GATHERED_USERS = 256
"""For so many at a time, the candidates' vectors are gathered."""


class Candidates(NamedTuple):
    """Of those users who have a target among them. The tensors are [users, CANDIDATES]."""

    histories: Sequences
    items: Tensor
    """-1 where a list has run out."""
    scores: Tensor
    dots: Tensor
    """The network's part of the scores."""
    credit: Tensor
    """Each item's share of its user's targets."""


def find_candidates(scorer: Scorer, valid: Holdout, filter_seen: bool, n_random: int = 0) -> Candidates:
    """No history is empty. The last `n_random` candidates are drawn from the whole catalogue, and have no score."""
    vectors = scorer.model.item_vectors

    def rank(histories: Sequences) -> tuple[np.ndarray, ...]:
        users = scorer.user_vectors(histories)
        scores, items = scorer.rank_known(histories, CANDIDATES, filter_seen, users)
        if n_random:
            scores = np.pad(scores, ((0, 0), (0, n_random)), constant_values=np.nan)
            items = np.hstack([items, _others(items, histories, len(vectors), n_random)])
        if not scorer.has_network:
            return scores, items, np.zeros_like(scores)
        ids = torch.as_tensor(items.clip(min=0), device=vectors.device)
        parts = zip(ids.split(GATHERED_USERS), users.split(GATHERED_USERS), strict=True)
        dots = torch.cat([(F.embedding(own, vectors) @ user.mT).amax(2) for own, user in parts])
        return scores, items, dots.cpu().numpy()

    scores, items, dots = in_shares(rank, valid.histories)
    credit = (valid.hits(items) / valid.target_counts[:, None]).astype(np.float32)
    rows = np.flatnonzero(credit.any(1))
    tensors = (torch.as_tensor(x[rows], device=vectors.device) for x in (items, scores, dots, credit))
    return Candidates(valid.histories.take(rows), *tensors)


def _others(listed: Integers, histories: Sequences, n_items: int, count: int) -> Integers:
    """[histories, count]: evenly spaced items from a random start, and -1 for any that is listed or seen."""
    starts = np.random.default_rng(0).integers(n_items, size=(len(listed), 1))
    others = (starts + np.arange(count) * n_items // count) % n_items
    is_listed = Sequences.from_lengths(listed.clip(min=0).ravel(), [listed.shape[1]] * len(listed)).holds(others)
    return np.where(is_listed | histories.holds(others) | (n_items < count), -1, others)


def count_features(bonus: Bonus, found: Candidates, groups: Tensor) -> Tensor:
    """[users, candidates, features]: the links by group of ages, the repeats and the popularities."""
    histories, items = found.histories, found.items.clamp(min=0)
    n_items, n_groups, device = len(bonus.counts.targets), int(groups.max()) + 1, items.device
    size = min(SLOTS // n_items, MOST_USERS) if items.is_cpu else GPU_SLOTS // n_items
    size = max(1, min(size, len(histories)))
    slots = torch.full((size * n_items,), -1, dtype=torch.int32, device=device)
    chunks = []
    for rows in histories.chunks(size):
        chunk, own = histories.take(rows), items[rows[0] : rows[-1] + 1]
        keys = (own + n_items * torch.arange(len(own), device=device)[:, None]).flatten()
        slots[keys] = torch.arange(len(keys), dtype=torch.int32, device=device)

        recent = Events.of(chunk, bonus.settings.lags, device)
        cells = bonus.counts.targets.index_select(0, recent.items) + (recent.owners * n_items).int()[:, None]
        linked = slots.index_select(0, cells.flatten()).view_as(cells)
        events, places = (linked >= 0).nonzero(as_tuple=True)
        scales = recent.by_length(bonus.weights.scales)
        strengths = bonus.counts.strengths[recent.items[events], :, places] * scales[events, None]
        links = strengths.new_zeros(len(keys) * n_groups, strengths.shape[1])
        links.index_add_(0, linked[events, places] * n_groups + groups[recent.ages[events]], strengths)

        record = Events.of(chunk, bonus.settings.repeats, device)
        repeated = slots[record.owners * n_items + record.items]
        repeats = links.new_zeros(len(keys), len(REPEATS))
        if (is_repeat := repeated >= 0).any():
            repeats.index_add_(0, repeated[is_repeat], bonus.repeat_features(record)[is_repeat])
        slots[keys] = -1
        parts = [links.view(*own.shape, -1), repeats.view(*own.shape, -1), bonus.counts.popularities[own]]
        chunks.append(torch.cat(parts, dim=2))
    return torch.cat(chunks)
