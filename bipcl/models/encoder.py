"""A Transformer over histories. Its fp32 weights are cast to the activations' dtype where they are used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layout import Layout


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:  # Only there may the weights be wider than the input.
            return super().forward(x)
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Dropout(nn.Dropout):
    """On the CPU torch draws 64 bits for each element. This draws 8, so the rate is rounded to 256ths."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and self.training and self.p):
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * 256), 255)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped).to(x.dtype)
        return (x * kept).mul_(256 / (256 - dropped))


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
