"""BIPCL as the paper prints it, in eager PyTorch: the tests' oracle and the benchmarks' baseline.

It has the weights of `Bipcl` and none of its methods' shortcuts: whole catalogue, padded histories, three passes.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.perturb.reference import perturb
from bipcl_kernels.propagate.reference import propagate
from bipcl_kernels.sampled_softmax.reference import sampled_softmax

from ..base import Batch, Histories, Windows
from .causal import CausalBlock
from .encoder import Block
from .model import Bipcl
from .paper import PaperEncoder


class PlainBipcl(Bipcl):
    def loss(self, batch: Batch | Windows, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
        """Computes in the dtype of the weights."""
        s, targets, negatives = self.settings, batch.targets, batch.negatives
        structure = self._whole_structure()
        item_h, _ = self._items(structure)
        user_h, _ = self._users(structure, batch, len(targets))
        scored = [self._for_scoring(h) for h in (user_h, item_h[targets], item_h[negatives])]
        loss = len(targets) * sampled_softmax(
            scored[0], scored[1], scored[2], s.temperature, targets, negatives
        )  # (13)
        if not s.contrast_weight:
            return loss

        (distinct, counts), views = self._distinct(targets[: s.contrast_batch]), []
        for k in range(2):
            view = perturb(structure, s.epsilon, torch.randn_like(structure) if noise is None else noise[k])  # (14)
            item_h, item_z = self._items(view)
            views.append([*self._users(view, batch, s.contrast_batch), item_h[distinct], item_z[distinct]])
        pairs = zip(*views, [None, None, counts, counts], strict=True)
        contrast = sum(info_nce(a, b, s.contrast_temperature, valid) for a, b, valid in pairs)  # (15, 16)
        return loss + s.contrast_weight * contrast  # (17)

    @torch.no_grad()
    def refresh(self) -> None:
        self.structure.copy_(self._whole_structure())
        self.item_vectors.copy_(self._for_scoring(self._items(self.structure)[0]))

    def user_vectors(self, histories: Histories) -> Tensor:
        return self._for_scoring(self._sequences(self.structure, histories)[0])

    def _distinct(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """The targets, and if some are repeats, which of them count."""
        return targets.unique(), None

    def _for_scoring(self, h: Tensor) -> Tensor:
        return h / h.norm(dim=-1, keepdim=True) if self.settings.cosine else h

    def _whole_structure(self) -> Tensor:
        structure = propagate(self.graph.to_torch(self.embeddings.dtype), self.embeddings, self.settings.hops)  # (3)
        return structure if self.own_shares is None else structure + self.own_shares * self.embeddings

    def _items(self, structure: Tensor) -> tuple[Tensor, Tensor]:
        return intent_fusion(structure, self.item_intents.prototypes, self.item_intents.gate_weight)  # (4–6)

    def _users(self, structure: Tensor, batch: Batch | Windows, count: int) -> tuple[Tensor, Tensor]:
        """h and z for the batch's first `count` targets."""
        histories = _one_history_each(batch) if isinstance(batch, Windows) else batch.histories
        return self._sequences(structure, histories.take(slice(count)))

    def _sequences(self, structure: Tensor, histories: Histories) -> tuple[Tensor, Tensor]:
        items, present = histories
        states = self._transformer(structure[items], present[:, None])  # (7)
        mean = (states * present[:, :, None]).sum(1) / present.sum(1, keepdim=True)
        pooled = states[:, 0] / 2 + mean / 2 if self.settings.pooling else states[:, 0]  # (8)
        return intent_fusion(pooled, self.user_intents.prototypes, self.user_intents.gate_weight)  # (9–11)

    def _transformer(self, x: Tensor, is_key: Tensor) -> Tensor:
        """`is_key` is [B, T or 1, T]: for each event, those of its own history."""

        def dropout(x: Tensor) -> Tensor:
            return F.dropout(x, self.settings.dropout, self.training)

        x = dropout(x + self.encoder.positions[: x.shape[1]] if isinstance(self.encoder, PaperEncoder) else x)
        for block in cast(list[Block], self.encoder.blocks):
            attention_input = x if self.encoder.post_norm else block.attention_norm(x)
            q, k, v = block.qkv(attention_input).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            if not isinstance(block, CausalBlock):
                mixed = F.scaled_dot_product_attention(q, k, v, is_key[:, None])
            else:
                mixed = _causal_attention(q, k, v, is_key, block.log_slopes.exp())
            x = x + dropout(block.attention_out(mixed.transpose(1, 2).flatten(2)))
            if self.encoder.post_norm:
                x = block.attention_norm(x)
                x = block.feed_norm(x + dropout(block.narrow(F.relu(block.widen(x)))))
            else:
                x = x + dropout(block.narrow(F.relu(block.widen(block.feed_norm(x)))))
        return self.encoder.norm(x)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, is_key: Tensor, slopes: Tensor) -> Tensor:
    """Events are newest first. A head's first coordinate is spent on its slope."""
    ages = torch.arange(q.shape[2], device=q.device)
    distances = ages - ages[:, None]
    logits = q[..., 1:] @ k[..., 1:].mT / q.shape[3] ** 0.5 - slopes[:, None, None] * distances
    is_visible = (distances == 0) | ((distances > 0) & is_key[:, None])
    return logits.masked_fill(~is_visible, -torch.inf).softmax(3) @ v


def _one_history_each(windows: Windows) -> Histories:
    """Every position of a window becomes a history of its own."""
    lengths = windows.offsets.diff()
    starts = windows.offsets[:-1].repeat_interleave(lengths)
    stops = torch.arange(1, len(starts) + 1, device=starts.device)
    return Histories.ending_at(windows.items, starts, stops, int(lengths.max()))
