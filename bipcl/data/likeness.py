"""Finds each item's most alike items, by their words and by the user's own vectors."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import scipy.sparse
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

import bipcl_kernels as bk

from ..errors import InputError
from .item_table import ItemTable, columns_of, text_ranks, word_vectors_of
from .sequences import Integers
from .sparse import by_chunks, entry_rows, without_diagonal

DETAILS = 0.1
"""In the search for alike items, the cosine of the other columns counts so much against that of the names."""
PRODUCTS, ITEM_PRODUCTS = 200_000_000, 2000
"""A search may multiply so many pairs of words in all, or so many for each item if that is more."""
MOST_VECTORS = 200_000
"""The search among the user's vectors is exact, so its time grows with the square of their number."""


class Alike(NamedTuple):
    """Links from each item to its most alike. The matrices are [items, items], and have the same entries."""

    names: csr_array
    """The cosines of the names' words."""
    details: csr_array
    """Those of the other columns' words, or of the user's vectors, or the mean of the two."""


class _Texts(NamedTuple):
    """Of the items, in the order of their text."""

    names: csr_array
    details: csr_array
    vectors: Tensor | None

    def cosines(self, sources: Integers, targets: Integers) -> tuple[np.ndarray, np.ndarray]:
        """Those of `Alike`, for pairs of items."""
        names, details = (words[sources].multiply(words[targets]).sum(1) for words in (self.names, self.details))
        if self.vectors is None:
            return names, details
        by_vectors = torch.linalg.vecdot(self.vectors[sources], self.vectors[targets]).clamp(min=0).numpy()
        return names, (details + by_vectors) / 2 if self.details.nnz else by_vectors


def most_alike(table: ItemTable, rows: Integers, is_new: NDArray[np.bool_], n_known: int, n_new: int) -> Alike:
    """`rows` has each item's row of the table, or -1.

    Each item keeps its `n_known` nearest among the known items and its `n_new` nearest among the new ones, so that
    neither kind can crowd out the other.
    """
    if not len(items := np.flatnonzero(rows >= 0)):
        return Alike(*[csr_array((len(rows), len(rows)), dtype=np.float32)] * 2)
    items = items[np.argsort(text_ranks(table)[rows[items]], kind="stable")]
    names, details = (words[rows[items]] for words in word_vectors_of(table))
    texts = _Texts(names, details, _own_vectors(table, rows[items]))
    words = _with_common_terms_split(scipy.sparse.hstack([names, DETAILS**0.5 * details], format="csr"))
    pools = [(np.flatnonzero(is_new[items] == kind), count) for kind, count in ((False, n_known), (True, n_new))]
    searches = [_Search(words, texts.vectors, pool, count) for pool, count in pools if len(pool)]

    def find(part: slice) -> tuple[Integers, Integers, np.ndarray, np.ndarray]:
        first, *others = (search.nearest(part) for search in searches)
        links = sum(others, first)
        cosines = texts.cosines(entry_rows(links) + part.start, links.indices)
        return np.diff(links.indptr), items[links.indices].astype(np.int32), *cosines

    counts, targets, *cosines = map(np.concatenate, zip(*by_chunks(len(items), find), strict=True))
    offsets = np.pad(counts, 1).cumsum().astype(np.int32)  # The last row is for the items without text.
    places = np.full(len(rows), len(items))
    places[items] = np.arange(len(items))
    return Alike(*(csr_array((x, targets, offsets), (len(items) + 1, len(rows)))[places] for x in cosines))


class _Search:
    """Among the items of one pool."""

    def __init__(self, words: csr_array, vectors: Tensor | None, pool: Integers, count: int) -> None:
        self.words, self.vectors, self.pool = words, vectors, pool.astype(np.int32)
        self.count = count // 2 if vectors is not None and words.nnz else count
        """How many it takes by their words, and how many by their vectors."""
        self.by_term = scipy.sparse.csr_matrix(words[pool].T)
        self.pool_vectors = None if vectors is None else vectors[pool]

    def nearest(self, part: slice) -> csr_array:
        """[part, all items]. It asks for one more than is wanted, since an item finds itself."""
        from sparse_dot_topn import sp_matmul_topn

        shape = (part.stop - part.start, self.words.shape[0])
        best = sp_matmul_topn(scipy.sparse.csr_matrix(self.words[part]), self.by_term, self.count + 1)
        found = csr_array((best.data, self.pool[best.indices], best.indptr), shape)
        if self.vectors is not None and self.pool_vectors is not None:
            cosines, places = (x.numpy() for x in bk.topk_scores(self.vectors[part], self.pool_vectors, self.count + 1))
            offsets = np.arange(len(places) + 1) * places.shape[1]
            found += csr_array((cosines.clip(min=0).ravel(), self.pool[places].ravel(), offsets), shape)
        return without_diagonal(found, part.start)


def _with_common_terms_split(words: csr_array) -> csr_array:
    """A word that n items share costs n² products. Past the budget, it connects only runs of neighbouring rows.

    The rows are ordered by category and name, so neighbours are the likeliest to be alike.
    """
    counts = np.bincount(words.indices, minlength=words.shape[1])
    budget, longest = max(PRODUCTS, ITEM_PRODUCTS * words.shape[0]), int(counts.max(initial=0))
    run = longest
    while counts @ counts.clip(max=run) > budget and run > 2:
        run = run * 3 // 4
    if run == longest:
        return words
    by_term = words.tocsc()
    places = np.arange(by_term.nnz) - np.repeat(by_term.indptr[:-1], counts)
    offsets = np.append(np.flatnonzero(places % run == 0), by_term.nnz).astype(by_term.indptr.dtype)
    return csr_array((by_term.data, by_term.indices, offsets), (len(offsets) - 1, words.shape[0])).T.tocsr()


def _own_vectors(table: ItemTable, rows: Integers) -> Tensor | None:
    """Centred, since all vectors of a text model point much the same way, and then of length 1. Absent ones are 0."""
    if not (columns := columns_of(table, "vector")):
        return None
    if len(rows) > MOST_VECTORS:
        raise InputError(f"At most {MOST_VECTORS:,} items can have vectors, but the table has {len(rows):,}.")
    parts = []
    for column in (column.take(rows) for column in columns):
        vectors = np.zeros((len(rows), column.type.list_size), np.float32)
        vectors[np.flatnonzero(column.is_valid())] = pc.list_flatten(column).to_numpy().reshape(-1, vectors.shape[1])
        is_given = vectors.any(1, keepdims=True)
        parts.append(F.normalize(torch.from_numpy(is_given * (vectors - vectors.sum(0) / max(int(is_given.sum()), 1)))))
    return F.normalize(torch.cat(parts, dim=1))
