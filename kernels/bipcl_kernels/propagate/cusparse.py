"""One hop by cuSPARSE's SpMM, through torch's CSR product."""

from torch import Tensor

from ..precision import sum_dtype
from .graph import CsrGraph


def hop(graph: CsrGraph, x: Tensor) -> Tensor:
    """A x. cuSPARSE sums a long row's parts in the output's dtype, so half precision is widened."""
    wide = sum_dtype(x)
    return (graph.to_torch(wide) @ x.to(wide)).to(x.dtype)
