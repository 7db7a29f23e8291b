"""Each validation user's likeliest items, and the counts that speak for each. Weights are fitted on these."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.holdout import Holdout
from ..data.sequences import Integers, Sequences
from .blend import LIFTED, dots_of
from .bonus import Bonus
from .features import count_features, in_chunks
from .ranker import in_shares
from .scorer import Scorer

CANDIDATES = LIFTED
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
    vectors = scorer.item_vectors

    def rank(histories: Sequences) -> tuple[np.ndarray, ...]:
        users = scorer.user_vectors(histories)
        scores, items = scorer.rank_known(histories, CANDIDATES, filter_seen, users)
        if n_random:
            scores = np.pad(scores, ((0, 0), (0, n_random)), constant_values=np.nan)
            items = np.hstack([items, _others(items, histories, len(vectors), n_random)])
        if not scorer.has_network:
            return scores, items, np.zeros_like(scores)
        ids = torch.as_tensor(items, device=vectors.device)
        parts = zip(ids.split(GATHERED_USERS), users.split(GATHERED_USERS), strict=True)
        dots = torch.cat([dots_of(user, vectors, own) for own, user in parts])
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


def candidate_features(bonus: Bonus, found: Candidates, groups: Tensor) -> Tensor:
    """The `count_features` of all candidates."""
    chunks, n_groups = in_chunks(bonus, found.histories), int(groups.max()) + 1
    return torch.cat(
        [count_features(bonus, recent, record, found.items[rows], groups, n_groups) for rows, recent, record in chunks]
    )
