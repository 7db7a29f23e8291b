"""A Transformer over histories."""

from typing import Any

import torch
from torch import Tensor, nn

import bipcl_kernels as bk

from ..layers import Dropout, LayerNorm, Linear
from ..layout import Layout


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, feed_forward: int, post_norm: bool) -> None:
        super().__init__()
        self.heads, self.post_norm = heads, post_norm
        self.attention_norm, self.qkv, self.attention_out = (LayerNorm(dim), Linear(dim, 3 * dim), Linear(dim, dim))
        self.feed_norm, self.widen, self.narrow = (LayerNorm(dim), Linear(dim, feed_forward), Linear(feed_forward, dim))

    def attend(self, x: Tensor, layout: Layout) -> Tensor:
        return self.attention_out(layout.attend(self.qkv(x).unflatten(1, (3, self.heads, -1))))

    def feed(self, x: Tensor, layout: Layout) -> Tensor:
        return self.narrow(self.widen(x).relu_())


class Encoder(nn.Module):
    def __init__(
        self, dim: int, max_history: int, blocks: int, heads: int, feed_forward: int, dropout: float, post_norm: bool
    ) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.positions = nn.Parameter(0.02 * torch.randn(max_history, dim))
        self.dropout = Dropout(dropout)
        self.blocks = nn.ModuleList(Block(dim, heads, feed_forward, post_norm) for _ in range(blocks))
        self.norm = nn.Identity() if post_norm else LayerNorm(dim)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[n, d] to the same shape. Every token sees its whole history."""
        x = tokens + self.positions.index_select(0, layout.ages).to(tokens.dtype)
        blocks: Any = self.blocks
        steps = [step for b in blocks for step in ((b.attend, b.attention_norm), (b.feed, b.feed_norm))]
        if self.post_norm:
            x = self.dropout(x)
            for branch, norm in steps:
                x, _ = self._add_and_norm(branch(x, layout), x, norm)
            return x

        # Before each branch, the previous one's result joins the residual. The first to join is the input.
        residual = torch.zeros_like(x)
        for branch, norm in steps:
            normed, residual = self._add_and_norm(x, residual, norm)
            x = branch(normed, layout)
        normed, _ = self._add_and_norm(x, residual, self.norm)
        return normed

    def _add_and_norm(self, x: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        dropout = self.dropout.p if self.training else 0.0
        return bk.add_layer_norm(x, residual, norm.weight, norm.bias, dropout=dropout, eps=norm.eps)
