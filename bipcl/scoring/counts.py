"""All that the score counts from the training events: links between items, and how popular each has been."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..data.interactions import Interactions
from ..data.sequences import Sequences
from ..data.sparse import by_chunks, entry_rows, largest, normalized, pair_counts, values_at, without_diagonal

LINKS = ("next", "after", "before", "walk", "together", "same")
"""The kinds of link from an item to another. The last is its link to itself."""
POPULARITIES = ("overall", "lateness", "newest", "newer", "new")

WINDOW = 15
FALL = 0.7
"""A pair of events at distance d within the window counts `d ** -FALL`."""
BACKWARD = 0.3
"""For the walk: what an item that came before counts, against one that came after."""
SECOND_STEP = 0.7
"""The chance that the walk takes a second step."""
BRANCHES = 32
"""A walk of two steps follows only this many of each item's likeliest edges."""
FAINT = 3e-4
"""Chances well below this add next to nothing to a score."""
LOOSE = 3e-3
"""Likewise for how often two items occur together, over the geometric mean of how often each occurs with any."""
HALF_LIVES = (0.02, 0.08, 0.32)
"""Of recent popularity, as shares of the log's events."""


class Counts(NamedTuple):
    targets: Tensor
    """int32 [items, 1 + links]: each item itself, and then those that its walk most often reaches."""
    strengths: Tensor
    """fp16 [items, LINKS, 1 + links], none below 0. Spare places have only zeros."""
    popularities: Tensor
    """[items, POPULARITIES]."""


def count_events(train: Interactions, links: int) -> Counts:
    n_items = len(train.item_ids)
    targets, strengths = _links(train.sequences, n_items, min(links, n_items))
    return Counts(*map(torch.from_numpy, (targets, strengths, count_popularities(train))))


def _links(train: Sequences, n_items: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    direct = pair_counts(train, n_items, [1])
    after = pair_counts(train, n_items, [distance**-FALL for distance in range(1, WINDOW + 1)])
    before = after.T.tocsr()
    roots = np.sqrt(after.sum(1) + before.sum(1)).clip(min=1e-3)

    def first_step(rows: slice) -> csr_array:
        return normalized(after[rows] + BACKWARD * before[rows])

    def link(rows: slice) -> None:
        # One product gives the sum over both lengths of walk, in half the time of a product and a sum.
        chances = scipy.sparse.hstack([SECOND_STEP * branches[rows], (1 - SECOND_STEP) * first_step(rows)]) @ onward
        walk = largest(without_diagonal(chances, rows.start), count)
        sources, ends = entry_rows(walk), walk.indices
        found = {
            name: values_at(x[rows], sources, ends)
            for name, x in (("next", direct), ("after", after), ("before", before))
        }
        found["walk"] = walk.data / FAINT
        found["together"] = (found["after"] + found["before"]) / (roots[rows][sources] * roots[ends] * LOOSE)
        fill_links(targets[rows], strengths[rows], walk, [np.log1p(found[name]) for name in LINKS[:-1]])

    branches = scipy.sparse.vstack(by_chunks(n_items, lambda rows: largest(first_step(rows), BRANCHES)), format="csr")
    onward = scipy.sparse.vstack([branches, scipy.sparse.eye_array(n_items, dtype=np.float32, format="csr")])
    targets, strengths = empty_links(n_items, len(LINKS), count)
    by_chunks(n_items, link)
    return targets, strengths


def empty_links(n_items: int, n_kinds: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The targets and strengths of `Counts`, with only each item's link to itself."""
    targets = np.repeat(np.arange(n_items, dtype=np.int32)[:, None], 1 + count, axis=1)
    strengths = np.zeros((n_items, n_kinds, 1 + count), np.float16)
    strengths[:, -1, 0] = 1
    return targets, strengths


def fill_links(targets: np.ndarray, strengths: np.ndarray, links: csr_array, kinds: list[np.ndarray]) -> None:
    """Writes some items' `links` to their rows. Each of `kinds` has a strength for each link."""
    is_link = np.arange(targets.shape[1] - 1) < np.diff(links.indptr)[:, None]
    targets[:, 1:][is_link] = links.indices
    for kind, values in enumerate(kinds):
        strengths[:, kind, 1:][is_link] = (
            torch.from_numpy(values).half().numpy()
        )  # NumPy's own cast is ten times slower.


def count_popularities(train: Interactions) -> np.ndarray:
    """Logarithms of the item's count, and of how much of that is recent, less their means. Without events, all are 0.

    Lateness is how near the end of their users' histories an item's events are, which needs no clock.
    """
    sequences, n_items = train.sequences, len(train.item_ids)
    overall = np.bincount(sequences.items, minlength=n_items)

    def share(weights: np.ndarray) -> np.ndarray:
        # An item with few events is taken to be nearly average.
        usual = weights.mean()
        return np.log((np.bincount(sequences.items, weights, n_items) + 1) / (usual * overall + 1))

    columns = [np.log1p(overall), share(0.5 ** sequences.ages())]
    if (newer_share := train.newer_shares()) is None:
        columns += [np.zeros(n_items)] * len(HALF_LIVES)
    else:
        columns += [share(0.5 ** (newer_share / half_life)) for half_life in HALF_LIVES]
    popularities = np.stack(columns, axis=1)
    has_events = overall > 0
    return ((popularities - popularities[has_events].mean(0)) * has_events[:, None]).astype(np.float32)
