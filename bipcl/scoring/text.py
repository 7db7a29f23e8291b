"""All that the score takes from the items' text, in the form of its other counts."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.item_table import ItemTable, on_sale_dates
from ..data.likeness import DETAILS, most_alike
from ..data.sparse import by_chunks, entry_rows, normalized
from .counts import POPULARITIES, Counts, count_popularities, fill_links

TEXT_LINKS = ("name", "details", "very alike", "to new", "from new")
"""The kinds of link between alike items. An item is new if it has no training event."""
TEXT_TERMS = ("alike overall", "alike newer", "new item", "new item overall", "new item newer", "unsold")
"""What an item gains for all users. docs/items.md defines each."""

LARGE_CATALOGUE = 100_000
KNOWN_LINKS, NEW_LINKS = 96, 32
"""How many alike items of each kind an item links to. In a large catalogue it is a third as many."""
SHARPNESS = 3
"""Where an item borrows from alike ones, each counts by this power of its cosine."""
DONORS = 8
"""So many of the network's items lend their vectors to one that it has not learnt."""
NEIGHBOURS = 10
"""A network is told of so many alike items for each."""
FAIR_CHANCE = 0.02
"""Once this share of the log's events has passed without a sale, a new item begins to look like dead stock."""


def count_text(table: ItemTable, train: Interactions) -> Counts:
    n_items, rows = len(train.item_ids), positions_in(table.ids, train.item_ids)
    is_new = np.bincount(train.sequences.items, minlength=n_items) == 0
    fewer = 3 if n_items > LARGE_CATALOGUE else 1
    alike = most_alike(table, rows, is_new, KNOWN_LINKS // fewer, NEW_LINKS // fewer)
    width = 1 + int(np.diff(alike.names.indptr).max())
    targets = np.repeat(np.arange(n_items, dtype=np.int32)[:, None], width, axis=1)
    strengths = np.zeros((n_items, len(TEXT_LINKS), width), np.float16)
    sales = count_popularities(train)[:, [POPULARITIES.index("overall"), POPULARITIES.index("newer")]]

    def link(part: slice) -> np.ndarray:
        """Returns how the part's alike items sell."""
        links, details = alike.names[part], alike.details[part].data
        cosines, to_new = (links.data + DETAILS * details) / (1 + DETAILS), is_new[links.indices]
        from_new = is_new[part][entry_rows(links)]
        fill_links(
            targets[part],
            strengths[part],
            links,
            [links.data, details, cosines**SHARPNESS, cosines * to_new, cosines * from_new],
        )
        shares = csr_array((cosines**SHARPNESS * ~to_new, links.indices, links.indptr), links.shape)
        shares.eliminate_zeros()
        return normalized(shares) @ sales

    alike_sales = np.concatenate(by_chunks(n_items, link))
    unsold = np.log1p(_shares_since_listing(table, rows, train) / FAIR_CHANCE)
    terms = np.column_stack([alike_sales, is_new, is_new[:, None] * alike_sales, is_new * unsold]).astype(np.float32)
    return Counts(*map(torch.from_numpy, (targets, strengths, terms)))


def _shares_since_listing(table: ItemTable, rows: np.ndarray, train: Interactions) -> np.ndarray:
    """For each item, the share of the events that came after it went on sale, or else after its row was added."""
    dates = train.times.dates() if train.times else None
    if dates is None or not len(table):
        return np.zeros(len(rows))
    on_sale = on_sale_dates(table)
    since = np.where(np.isnat(on_sale), table.listed, on_sale)[rows]
    return (1 - np.searchsorted(np.sort(dates), since, "right") / len(dates)) * (rows >= 0)  # NaT sorts last.


def alike_graph(text: Counts, n_learnt: int) -> csr_array:
    """What `Model.alike` is set to."""
    items, shares = _nearest_learnt(text, slice(n_learnt), n_learnt, NEIGHBOURS)
    offsets = np.arange(n_learnt + 1) * items.shape[1]
    graph = csr_array((shares.flatten().numpy(), items.flatten().numpy(), offsets), (n_learnt, n_learnt))
    graph.eliminate_zeros()
    return graph


def _nearest_learnt(text: Counts, rows: slice, n_learnt: int, count: int) -> tuple[Tensor, Tensor]:
    """Items and their shares, largest first. Those sum to 1, or to 0 for an item that is like no other."""
    targets = text.targets[rows]
    strengths = text.strengths[rows, TEXT_LINKS.index("very alike")].float() * (targets < n_learnt)
    strengths, places = strengths.topk(min(count, targets.shape[1]))
    return targets.gather(1, places).where(strengths > 0, 0).long(), F.normalize(strengths, p=1)


class Donors(NamedTuple):
    """For each item that the network has not learnt, the most alike that it has. Both are [such items, DONORS]."""

    items: Tensor
    shares: Tensor

    @classmethod
    def of(cls, text: Counts, n_learnt: int) -> "Donors":
        return cls(*_nearest_learnt(text, slice(n_learnt, None), n_learnt, DONORS))

    def extend(self, vectors: Tensor) -> Tensor:
        """The network's item vectors, followed by the donors' mean for each other item."""
        return torch.cat([vectors, F.embedding_bag(self.items, vectors, per_sample_weights=self.shares, mode="sum")])

    def stand_ins(self, n_learnt: int) -> Tensor:
        """For each item of the catalogue, the one that the network reads in its place."""
        return torch.cat([torch.arange(n_learnt, device=self.items.device), self.items[:, 0]])
