"""A causal Transformer for the next item, with a prototype layer and a softmax over the whole catalogue."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk

ITEMS, LENGTH = 20_000, 32


class Original(nn.Module):
    def __init__(self, dim: int = 64, intents: int = 256) -> None:
        super().__init__()
        self.items = nn.Parameter(0.1 * torch.randn(ITEMS, dim))
        self.encoder = nn.TransformerEncoderLayer(dim, 4, 4 * dim, dropout=0.0, batch_first=True)
        self.prototypes = nn.Parameter(0.1 * torch.randn(dim, intents))
        self.gate = nn.Parameter(0.1 * torch.randn(2 * dim, dim))

    def forward(self, sequences: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, sequences.device)
        states = self.encoder(F.embedding(sequences[:, :-1], self.items), mask, is_causal=True)
        return self.loss(self.fuse(states.flatten(0, 1)), sequences[:, 1:].flatten())

    def fuse(self, x: Tensor) -> Tensor:
        z = torch.softmax(x @ self.prototypes, dim=1) @ self.prototypes.T
        return x + torch.sigmoid(torch.cat([x, z], dim=1) @ self.gate) * z

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(states @ self.items.T, targets)


class Swapped(Original):
    def fuse(self, x: Tensor) -> Tensor:
        return bk.intent_fusion(x, self.prototypes, self.gate)[0]

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return bk.linear_cross_entropy(states, self.items, targets)


def make_batch(size: int) -> tuple[Tensor, ...]:
    return (torch.randint(ITEMS, (size // LENGTH, LENGTH + 1)),)
