"""One hop in PyTorch. A CSR row is a weighted bag of embeddings, and `embedding_bag` is the best-tuned SpMM there."""

import torch.nn.functional as F
from torch import Tensor

from .graph import CsrGraph


def hop(graph: CsrGraph, x: Tensor) -> Tensor:
    """A x."""
    weights = graph.values_as(x.dtype)
    return F.embedding_bag(
        graph.columns, x.detach(), graph.offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
