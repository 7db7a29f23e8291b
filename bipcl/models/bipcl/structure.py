"""The items' structure rows: their embeddings, spread over the co-occurrence graph."""

from typing import NamedTuple

from torch import Tensor

import bipcl_kernels as bk


class Structure(NamedTuple):
    """Equation 3, for whichever rows are asked for."""

    graph: bk.CsrGraph
    embeddings: Tensor
    hops: int
    own_shares: Tensor | None
    """[items, 1]: how much of its own embedding each item adds to its row."""

    def rows(self, items: Tensor | None = None) -> Tensor:
        """Those of `items`, or of the whole catalogue."""
        spread = bk.propagate(self.graph, self.embeddings, self.hops, items, check_rows=False)
        if self.own_shares is None:
            return spread
        if items is None:
            return spread.addcmul(self.embeddings, self.own_shares)
        own_shares = self.own_shares.index_select(0, items).to(self.embeddings.dtype)
        return spread.addcmul(self.embeddings.index_select(0, items), own_shares)
