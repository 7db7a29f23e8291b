"""A Transformer over histories."""

from typing import Any

import torch
from torch import Tensor, nn

import bipcl_kernels as bk

from ..layers import Dropout, LayerNorm, Linear
from ..layout import Layout, WindowLayout
from .settings import BipclSettings


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, feed_forward: int, post_norm: bool, causal: bool) -> None:
        super().__init__()
        self.heads, self.post_norm = heads, post_norm
        self.attention_norm, self.qkv, self.attention_out = (LayerNorm(dim), Linear(dim, 3 * dim), Linear(dim, dim))
        self.feed_norm, self.widen, self.narrow = (LayerNorm(dim), Linear(dim, feed_forward), Linear(feed_forward, dim))
        self.log_slopes = nn.Parameter(torch.linspace(0, -4, heads)) if causal else None

    def attend(self, x: Tensor, layout: Layout | WindowLayout) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        if self.log_slopes is None:
            return self.attention_out(layout.attend(qkv))
        # A head's logits fall by its slope for each event of distance. A softmax ignores the query's own place, so the
        # slope times the key's place does the same, and fits in one coordinate of the queries and the keys.
        qkv[:, 0, :, 0] = self.log_slopes.exp() * qkv.shape[3] ** 0.5
        qkv[:, 1, :, 0] = layout.ages[:, None]
        return self.attention_out(layout.attend(qkv, causal=True))

    def feed(self, x: Tensor, layout: Layout | WindowLayout) -> Tensor:
        return self.narrow(self.widen(x).relu_())


class Encoder(nn.Module):
    def __init__(self, settings: BipclSettings) -> None:
        super().__init__()
        s, self.post_norm = settings, settings.norm == "post"
        self.positions = None if s.causal else nn.Parameter(0.02 * torch.randn(s.max_history, s.dim))
        self.dropout = Dropout(s.dropout)
        self.blocks = nn.ModuleList(
            Block(s.dim, s.heads, s.feed_forward, self.post_norm, s.causal) for _ in range(s.blocks)
        )
        self.norm = nn.Identity() if self.post_norm else LayerNorm(s.dim)

    def forward(self, tokens: Tensor, layout: Layout | WindowLayout) -> Tensor:
        """[n, d] to the same shape. If causal, tokens are oldest first. Otherwise each sees its whole history."""
        x = tokens if self.positions is None else tokens + self.positions.index_select(0, layout.ages).to(tokens.dtype)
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
