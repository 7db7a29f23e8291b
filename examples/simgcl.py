"""A SimGCL-style recommender: LightGCN, with InfoNCE between two noisy passes over the user-item graph."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk

USERS, ITEMS, EVENTS, LAYERS = 20_000, 10_000, 300_000, 2


def make_graph() -> Tensor:
    pairs = torch.stack([torch.randint(USERS, (EVENTS,)), USERS + (ITEMS * torch.rand(EVENTS) ** 2).long()])
    edges = torch.cat([pairs, pairs.flip(0)], dim=1)
    weights = torch.bincount(edges[0]).float()[edges].prod(0).rsqrt()
    return torch.sparse_coo_tensor(edges, weights, (USERS + ITEMS,) * 2, check_invariants=True).to_sparse_csr()


class Original(nn.Module):
    adjacency: Tensor

    def __init__(self, dim: int = 64) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(0.1 * torch.randn(USERS + ITEMS, dim))
        self.register_buffer("adjacency", make_graph())

    def forward(self, users: Tensor, liked: Tensor, others: Tensor, noise: Tensor) -> Tensor:
        clean, first, second = self.encode(None), self.encode(noise[0]), self.encode(noise[1])
        ranking = -F.logsigmoid((clean[users] * (clean[liked] - clean[others])).sum(1)).mean()
        return ranking + 0.2 * sum(self.contrast(first[rows], second[rows]) for rows in (users, liked))

    def encode(self, noise: Tensor | None) -> Tensor:
        x: Tensor = self.embeddings
        total = torch.zeros_like(x)
        for layer in range(LAYERS):
            x = self.hop(x) if noise is None else self.hop(x) + noise[layer]
            total = total + x
        return total / LAYERS

    def hop(self, x: Tensor) -> Tensor:
        return self.adjacency @ x

    def contrast(self, a: Tensor, b: Tensor) -> Tensor:
        return F.cross_entropy(F.normalize(a) @ F.normalize(b).T / 0.2, torch.arange(len(a), device=a.device))


class Swapped(Original):
    def __init__(self) -> None:
        super().__init__()
        self.propagation = bk.GraphPropagation(bk.CsrGraph.from_torch(self.adjacency), hops=1)

    def hop(self, x: Tensor) -> Tensor:
        return self.propagation(x)

    def contrast(self, a: Tensor, b: Tensor) -> Tensor:
        return bk.info_nce(a, b, 0.2)


def make_batch(size: int) -> tuple[Tensor, ...]:
    noise = 0.1 * F.normalize(torch.randn(2, LAYERS, USERS + ITEMS, 64), dim=-1)
    return torch.randint(USERS, (size,)), *(USERS + torch.randint(ITEMS, (2, size))), noise
