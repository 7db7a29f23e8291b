"""Keeps a bestseller off most product pages. Precision alone would put it on nearly all of them."""

import numpy as np
import torch
from torch import Tensor

from ..data.sequences import Sequences
from .scorer import Scorer

LIST_LENGTH = 10
PAGES, DEPTH = 2500, 100
"""How many pages stand for each way of weighing them, and how many of a page's best items can move up."""
ROUNDS, SLACK = 30, 1.03


def crowding_penalties(scorer: Scorer, most_share: float) -> Tensor:
    """[items]: what to take off each item's score, so that it is in no more than `most_share` of one-item lists.

    That holds both among all items' pages, and among pages that are visited in proportion to their item's sales.
    """
    sales = scorer.popular.counts
    marks = (np.arange(PAGES) + 0.5) / PAGES
    samples = [np.searchsorted(weights.cumsum() / weights.sum(), marks) for weights in (np.ones(len(sales)), sales)]
    pages, rows = np.unique(samples, return_inverse=True)
    scores, items = scorer.rank_distributed(Sequences.of_each(pages), DEPTH, filter_seen=True)
    penalties, most = np.zeros(len(sales), np.float32), int(most_share * PAGES)
    for _ in range(ROUNDS if len(sales) * most_share > LIST_LENGTH else 0):
        before = penalties.copy()
        for sample in rows.reshape(len(samples), PAGES):
            penalties += _excess(scores[sample] - penalties[items[sample]], items[sample], most, len(sales))
        if np.array_equal(before, penalties):
            break
    return torch.as_tensor(penalties, device=scorer.model.item_vectors.device)


def _excess(scores: np.ndarray, items: np.ndarray, most: int, n_items: int) -> np.ndarray:
    """For each item, how far its score must fall for it to stay in only `most` of the lists."""
    first_left_out = -np.partition(-scores, LIST_LENGTH, axis=1)[:, LIST_LENGTH]
    leads = scores - first_left_out[:, None]
    listed, leads = items[leads > 0], leads[leads > 0]
    excess = np.zeros(n_items, np.float32)
    for item in np.flatnonzero(np.bincount(listed) > SLACK * most):
        excess[item] = np.sort(leads[listed == item])[-most]
    return excess
