"""PyTorch Geometric's LightGCN, with its layers replaced by one call of `bk.propagate`."""

import torch
from torch import Tensor
from torch_geometric.nn import LightGCN
from torch_geometric.utils import is_sparse

import bipcl_kernels as bk


class FusedLightGCN(LightGCN):
    """It takes none of the options that the stock class passes on to `LGConv`."""

    def __init__(
        self, num_nodes: int, embedding_dim: int, num_layers: int, alpha: float | Tensor | None = None
    ) -> None:
        super().__init__(num_nodes, embedding_dim, num_layers, alpha)
        self.edges: Tensor | None = None

    def get_embedding(self, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        if is_sparse(edge_index) or edge_weight is not None or (self.alpha != self.alpha[0]).any():
            return super().get_embedding(edge_index, edge_weight)
        mean = bk.propagate(self.graph_of(edge_index), self.embedding.weight, self.num_layers, mean=True)
        return mean * self.alpha.sum()

    def graph_of(self, edge_index: Tensor) -> bk.CsrGraph:
        """Building a graph sorts its edges, so it is kept until they change."""
        if self.edges is None or self.edges.device != edge_index.device or not torch.equal(self.edges, edge_index):
            self.graph = bk.CsrGraph.from_edge_index(edge_index, self.num_nodes, normalize="symmetric")
            self.edges = edge_index.clone()
        return self.graph
