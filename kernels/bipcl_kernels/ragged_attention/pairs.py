"""Attention for short sequences on the CPU, where dense attention would run thousands of tiny padded products.

The (query, key) pairs are the entries of one block-diagonal sparse matrix: a sampled product gives the scores, and
`embedding_bag` mixes the values. Rows are [heads · tokens, e].
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import LOG2_E, SAFE_EXPONENT
from ..propagate.fallback import hop
from ..propagate.graph import CsrGraph


class Kept(NamedTuple):
    """What backward needs."""

    q: Tensor
    k: Tensor
    v: Tensor
    weights: Tensor
    dropped: Tensor
    """The weights after dropout."""


class Pairs:
    """The pattern, in CSR order. It is symmetric: pair `mirrors[p]` is pair p with query and key swapped."""

    def __init__(self, offsets: Tensor, is_taken: Tensor, n_tokens: int, heads: int, causal: bool) -> None:
        """Only the sequences that are taken have pairs. The other tokens' results are 0."""
        lengths = offsets.diff().int()
        owners = torch.repeat_interleave(lengths)
        starts = offsets.int().index_select(0, owners)
        widths = (lengths * is_taken).index_select(0, owners)
        firsts = widths.cumsum(0, dtype=torch.int32) - widths  # Each token's first pair.
        queries = torch.repeat_interleave(widths)
        n_pairs = len(queries)
        keys = (starts - firsts).index_select(0, queries) + torch.arange(n_pairs, dtype=torch.int32, device="cpu")
        mirrors = (firsts - starts).index_select(0, keys) + queries
        self.is_future = keys > queries if causal else None
        self.starts = starts

        # Every head repeats that pattern.
        head = torch.arange(heads, dtype=torch.int32, device="cpu")[:, None]
        firsts = F.pad(firsts, (0, n_tokens - len(firsts)), value=n_pairs)
        self.offsets = F.pad((firsts + head * n_pairs).flatten(), (0, 1), value=heads * n_pairs)
        self.queries = (queries + head * n_tokens).flatten()
        self.keys = (keys + head * n_tokens).flatten()
        self.mirrors = (mirrors + head * n_pairs).flatten()

    def softmax(self, q: Tensor, k: Tensor, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        """Each pair's share of its query's attention, and each query's log-sum-exp in base 2."""
        weights = self._dots(q, k, q.shape[1] ** -0.5 * LOG2_E)
        lowest, highest = map(float, weights.aminmax())
        if self.is_future is not None:
            weights.view(-1, len(self.is_future)).add_(torch.where(self.is_future, -math.inf, 0.0))
        shifts: Tensor | float = 0.0
        if not -SAFE_EXPONENT <= lowest <= highest <= SAFE_EXPONENT:
            shifts = self._by_query(weights, "max")
            weights -= self._by_pair(shifts)
        sum_exp = self._by_query(weights.exp2_(), "sum")
        lse = (sum_exp.log2() + shifts).masked_fill_(sum_exp == 0, 0) if with_lse else None
        return weights.div_(self._by_pair(sum_exp)), lse

    def own_draws(self, draws: Tensor) -> Tensor:
        """Each pair's byte, from the op's [tokens, heads, places]."""
        _, heads, width = draws.shape
        queries, keys = (x[: len(x) // heads] for x in (self.queries, self.keys))  # The first head's.
        places = keys - self.starts.index_select(0, queries)
        first_head = queries.long() * (heads * width) + places
        positions = first_head + torch.arange(heads, device="cpu")[:, None] * width
        return draws.flatten().index_select(0, positions.flatten())

    def backward(self, kept: Kept, grad_out: Tensor, grad_lse: Tensor | None) -> list[Tensor]:
        q, k, v, weights, dropped = kept
        scale = q.shape[1] ** -0.5
        grad_scores = self._dots(grad_out, v, scale).mul_(dropped)
        delta = self._by_query(grad_scores, "sum")
        if grad_lse is not None:
            delta -= scale * LOG2_E * grad_lse
        grad_scores.addcmul_(weights, self._by_pair(delta), value=-1)
        return [
            self.mix(grad_scores, k),
            self.mix(grad_scores.index_select(0, self.mirrors), q),
            self.mix(dropped.index_select(0, self.mirrors), grad_out),
        ]

    def _matrix(self, values: Tensor) -> CsrGraph:
        n_rows = len(self.offsets) - 1
        return CsrGraph(self.offsets, self.keys, values, (n_rows, n_rows))

    def _dots(self, left: Tensor, right: Tensor, scale: float) -> Tensor:
        """scale · left[query] · right[key], for each pair."""
        values = left.new_zeros(len(self.keys))
        pattern = self._matrix(values).to_torch()
        return torch.sparse.sampled_addmm(pattern, left, right.T, alpha=scale, out=pattern).values()

    def mix(self, weights: Tensor, rows: Tensor) -> Tensor:
        return hop(self._matrix(weights), rows)

    def _by_query(self, values: Tensor, reduction: str) -> Tensor:
        """Reduces the values of each query's pairs."""
        return torch.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True)

    def _by_pair(self, values: Tensor) -> Tensor:
        """Each pair gets its query's value."""
        return values.index_select(0, self.queries)
