"""A Transformer over histories."""

import torch
from torch import Tensor, nn

from .layers import Dropout, LayerNorm, Linear
from .layout import Layout


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, feed_forward: int, dropout: float, post_norm: bool) -> None:
        super().__init__()
        self.heads, self.post_norm = heads, post_norm
        self.attention_norm, self.qkv, self.attention_out = (LayerNorm(dim), Linear(dim, 3 * dim), Linear(dim, dim))
        self.feed_norm, self.widen, self.narrow = (LayerNorm(dim), Linear(dim, feed_forward), Linear(feed_forward, dim))
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.attention_out(layout.attend(self.qkv(x).unflatten(1, (3, self.heads, -1))))

        def feed(x: Tensor) -> Tensor:
            return self.narrow(self.widen(x).relu_())

        for branch, norm in ((attend, self.attention_norm), (feed, self.feed_norm)):
            x = norm(x + self.dropout(branch(x))) if self.post_norm else x + self.dropout(branch(norm(x)))
        return x


class Encoder(nn.Module):
    def __init__(
        self, dim: int, max_history: int, blocks: int, heads: int, feed_forward: int, dropout: float, post_norm: bool
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(max_history, dim))
        self.dropout = Dropout(dropout)
        self.blocks = nn.ModuleList(Block(dim, heads, feed_forward, dropout, post_norm) for _ in range(blocks))
        self.norm = nn.Identity() if post_norm else LayerNorm(dim)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[n, d] to the same shape. Every token sees its whole history."""
        x = self.dropout(tokens + self.positions.index_select(0, layout.ages).to(tokens.dtype))
        for block in self.blocks:
            x = block(x, layout)
        return self.norm(x)
