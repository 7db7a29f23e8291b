"""One hop by cuSPARSE's SpMM, through torch's CSR product."""

from torch import Tensor

from .graph import CsrGraph


def hop(graph: CsrGraph, x: Tensor) -> Tensor:
    """A x."""
    return graph.to_torch(x.dtype) @ x
