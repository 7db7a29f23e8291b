"""What the paper's encoder and the causal one share: the Transformer, and the pooling of its states."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import bipcl_kernels as bk

from ..base import Histories
from ..layers import Dropout, LayerNorm, Linear
from ..layout import Layout, LengthStatistics, WindowLayout
from .settings import BipclSettings
from .views import Views


class Encoded(NamedTuple):
    """A batch before intent fusion. The clean pass comes first, and then each view of the first few targets."""

    users: Tensor
    """A pooled state for each target."""
    items: Tensor
    """Structure rows."""
    item_slots: Tensor | None
    """For each target, and then for each negative, its place among those. None if they are in that order."""


class Block(nn.Module):
    def __init__(self, settings: BipclSettings) -> None:
        super().__init__()
        dim, feed_forward, self.heads = settings.dim, settings.feed_forward, settings.heads
        self.attention_norm, self.qkv, self.attention_out = (LayerNorm(dim), Linear(dim, 3 * dim), Linear(dim, dim))
        self.feed_norm, self.widen, self.narrow = (LayerNorm(dim), Linear(dim, feed_forward), Linear(feed_forward, dim))

    def attend(self, x: Tensor, layout: Layout | WindowLayout) -> Tensor:
        return self.attention_out(self.mix(self.qkv(x), layout))

    def mix(self, qkv: Tensor, layout: Layout | WindowLayout) -> Tensor:
        return layout.attend(qkv.unflatten(1, (3, self.heads, -1)))

    def feed(self, x: Tensor, layout: Layout | WindowLayout) -> Tensor:
        return self.narrow(self.widen(x).relu_())


class Encoder(nn.Module, ABC):
    def __init__(self, settings: BipclSettings, block_type: type[Block]) -> None:
        super().__init__()
        self.settings, self.post_norm = settings, settings.norm == "post"
        self.dropout = Dropout(settings.dropout)
        self.blocks = nn.ModuleList(block_type(settings) for _ in range(settings.blocks))
        self.norm = nn.Identity() if self.post_norm else LayerNorm(settings.dim)

    @abstractmethod
    def encode_batch(self, batch: Any, views: Views, viewed: int, lengths: LengthStatistics | None) -> Encoded:
        """The clean pass and both views of the first `viewed` targets go through the Transformer as one batch."""

    @abstractmethod
    def encode_histories(self, histories: Histories, structure: Tensor) -> Tensor:
        """[B, d]: each history's pooled state, from every item's structure row."""

    def pool(self, states: Tensor, layout: Layout, newest: Tensor | int) -> Tensor:
        """Half of each history's mean state, and half of the one at the place `newest`. Without pooling, that one."""
        present = layout.present.to(torch.promote_types(states.dtype, torch.float32))
        mean_share = 0.5 if self.settings.pooling else 0.0
        is_newest = torch.arange(present.shape[1], device=present.device) == newest
        weights = present * (mean_share / present.sum(1, keepdim=True)) + (1 - mean_share) * is_newest
        return layout.pool(states, weights)

    def forward(self, x: Tensor, layout: Layout | WindowLayout) -> Tensor:
        """Tokens [n, d] to their states."""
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
