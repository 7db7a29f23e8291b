"""BIPCL: bilateral intent-enhanced sequential recommendation with perturbation-based contrastive learning.

Numbers in brackets are the paper's equations. A step computes only the rows that its batch touches; the loss and
its gradients are those of the paper's form, which is in reference.py.
"""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk

from ... import distributed
from ...data.graph import cooccurrence_graph
from ...data.sequences import Sequences
from ..base import Batch, Histories, Model
from ..layout import Layout, distinct_items, first_places, lay_out, token_capacity
from .augmentations import disturb_histories, drop_edges, mirror_entries
from .encoder import Encoder
from .settings import DEFAULT_SETTINGS, BipclSettings, paper_settings

LEVELS = {"both": slice(None), "final": slice(0, None, 2), "intent": slice(1, None, 2)}
"""Which of the contrasted pairs count: the users' h and z, then the targets' h and z."""


class Bipcl(Model):
    settings_type = BipclSettings
    item_weights = ("embeddings",)
    ablations: ClassVar = {
        "no intent": {"fusion": "none"},
        "no gate": {"fusion": "sum"},
        "no pooling": {"pooling": False},
        "graph augmentation": {"augmentation": "graph"},
        "sequence augmentation": {"augmentation": "sequence"},
        "no contrast": {"contrast_weight": 0},
        "no final contrast": {"contrast_levels": "intent"},
        "no intent contrast": {"contrast_levels": "final"},
    }
    settings: BipclSettings
    structure: Tensor
    graph: bk.CsrGraph

    def __init__(self, n_items: int, settings: BipclSettings) -> None:
        super().__init__(n_items, settings)
        s = settings
        self.embeddings = nn.Parameter(torch.empty(n_items, s.dim).normal_(std=0.1))
        self.item_intents, self.user_intents = (bk.IntentFusion(s.dim, s.intents), bk.IntentFusion(s.dim, s.intents))
        for intents in (self.item_intents, self.user_intents):
            intents.prototypes.data.mul_(s.prototype_scale / 0.1)
        self.encoder = Encoder(s.dim, s.max_history, s.blocks, s.heads, s.feed_forward, s.dropout, s.norm == "post")
        self.register_buffer("structure", torch.zeros(n_items, s.dim))
        self.register_buffer("item_vectors", torch.zeros(n_items, s.dim))

    @classmethod
    def preset(cls, name: str, n_items: int) -> dict[str, Any]:
        return super().preset(name, n_items) | (paper_settings(n_items) if name == "paper" else DEFAULT_SETTINGS)

    def batch_bytes(self, length: int) -> int:
        s = self.settings
        histories = s.batch_size + (2 * min(s.contrast_batch, s.batch_size) if s.contrast_weight else 0)
        a_token = 4 * (8 * s.dim + s.blocks * (10 * s.dim + 2 * s.feed_forward))
        attention = 4 * s.blocks * s.heads * length**2
        return super().batch_bytes(0) + histories * (length * a_token + attention)

    def prepare(self, train: Sequences) -> None:
        self.graph = cooccurrence_graph(train, self.n_items, self.settings.window).to(self.embeddings.device)  # (2)
        if self.settings.augmentation == "graph":
            self.mirrors = mirror_entries(self.graph)

    def loss(self, batch: Batch, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
        """`noise`, [2, items, d], stands in for the views' random draw."""
        s, size = self.settings, len(batch.targets)
        viewed = min(math.ceil(s.contrast_batch / distributed.world_size), size) if s.contrast_weight else 0
        histories, targets = batch.histories, batch.targets

        items = torch.cat([targets[:, None], histories.items * histories.present], dim=1)
        rows, slots = distinct_items(items, self.n_items)
        embeddings, touched, present = self.embeddings.to(dtype), torch.cat([batch.negatives, rows]), histories.present
        structure = bk.propagate(self.graph, embeddings, s.hops, touched, check_rows=False)  # (3)
        negatives, table = structure.split([len(batch.negatives), len(rows)])
        if viewed:  # The clean pass and both views go through the modules as one batch.
            table = torch.cat([table, *self._views_of_rows(table, embeddings, rows, noise)])
            views = [self._view_of_batch(slots[:viewed], present[:viewed], k * len(rows)) for k in (1, 2)]
            slots, present = map(torch.cat, zip((slots, present), *views, strict=True))

        capacity = token_capacity(present, self.history_lengths, copies={3: viewed, 1: size - viewed})
        layout = lay_out(present, capacity)
        picked = table.index_select(0, torch.cat([slots[:, 0], layout.tokens(slots[:, 1:])]))
        target_rows, tokens = picked.split([len(slots), len(picked) - len(slots)])
        user_h, user_z = self._fuse(self.user_intents, self._pooled(tokens, layout))  # (9–11)
        item_h, item_z = self._fuse(self.item_intents, torch.cat([target_rows, negatives]))  # (4–6)
        clean_users, *user_views = user_h.split([size, viewed, viewed])
        clean_targets, *target_views, negatives = item_h.split([size, viewed, viewed, len(negatives)])

        users, positives, negatives = map(self._for_scoring, (clean_users, clean_targets, negatives))
        ids: dict[str, Any] = {"positive_ids": targets, "negative_ids": batch.negatives}
        loss = bk.sampled_softmax(users, positives, negatives, s.temperature, **ids, reduction="sum")  # (12, 13)
        loss = loss * distributed.world_size
        if not viewed:
            return loss
        user_intents, target_intents = (z[size : size + 2 * viewed].chunk(2) for z in (user_z, item_z))
        first, second = map(torch.stack, zip(user_views, user_intents, target_views, target_intents, strict=True))
        # On the item side, a target that occurs twice counts once.
        firsts = first_places(distributed.all_rows(targets[:viewed]), self.n_items)
        is_first = distributed.own_rows(firsts == torch.arange(len(firsts), device=targets.device))
        every_user = torch.ones_like(is_first)
        valid = torch.stack([every_user, every_user, is_first, is_first])
        levels = LEVELS["final" if s.fusion == "none" else s.contrast_levels]
        options: dict[str, Any] = {"valid": valid[levels], "gather": distributed.world_size > 1}
        contrast = bk.info_nce(first[levels], second[levels], s.contrast_temperature, **options)  # (15, 16)
        return loss + s.contrast_weight * contrast.sum()  # (17)

    def _views_of_rows(self, table: Tensor, embeddings: Tensor, rows: Tensor, noise: Tensor | None) -> list[Tensor]:
        s = self.settings
        if s.augmentation == "graph":
            graphs = [drop_edges(self.graph, self.mirrors, s.augmented_share) for _ in range(2)]
            return [bk.propagate(graph, embeddings, s.hops, rows, check_rows=False) for graph in graphs]
        return [bk.perturb(table, s.epsilon, noise=None if noise is None else noise[:, rows]).flatten(0, 1)]  # (14)

    def _view_of_batch(self, slots: Tensor, present: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
        """Where a view's target and history are in the table, whose own rows begin at `first_slot`."""
        if self.settings.augmentation != "sequence":
            return slots + first_slot, present
        history, present = disturb_histories(slots[:, 1:], present, self.settings.augmented_share)
        return torch.cat([slots[:, :1] + first_slot, history], dim=1), present

    @torch.no_grad()
    def refresh(self) -> None:
        self.structure.copy_(bk.propagate(self.graph, self.embeddings, self.settings.hops))
        self.item_vectors.copy_(self._for_scoring(self._fuse(self.item_intents, self.structure)[0]))

    def user_vectors(self, histories: Histories) -> Tensor:
        return self._for_scoring(self._fuse(self.user_intents, self._encode(histories))[0])

    def intent_parts(self, histories: Histories) -> Tensor:
        x, (prototypes, gate_weight) = self._encode(histories), self.user_intents.parameters()
        h, z = self._fuse(self.user_intents, x)
        gate = torch.sigmoid(torch.cat([x, z], dim=1) @ gate_weight)
        if self.settings.fusion != "gate":
            gate.fill_(self.settings.fusion == "sum")
        scale = 1 / h.norm(dim=1, keepdim=True) if self.settings.cosine else 1
        return torch.softmax(x @ prototypes, dim=1)[:, :, None] * prototypes.T * (gate * scale)[:, None]

    def item_intent_vectors(self) -> Tensor:
        return self._fuse(self.item_intents, self.structure)[1]

    def _encode(self, histories: Histories) -> Tensor:
        layout = lay_out(histories.present)
        return self._pooled(self.structure.index_select(0, layout.tokens(histories.items)), layout)

    def _pooled(self, tokens: Tensor, layout: Layout) -> Tensor:
        states = self.encoder(tokens, layout)  # (7)
        present = layout.present.to(self.embeddings.dtype)
        mean_share = 0.5 if self.settings.pooling else 0.0
        weights = present * (mean_share / present.sum(1, keepdim=True))
        weights[:, 0] += 1 - mean_share
        return layout.pool(states, weights)  # (8)

    def _for_scoring(self, h: Tensor) -> Tensor:
        return F.normalize(h, dim=-1) if self.settings.cosine else h

    def _fuse(self, intents: bk.IntentFusion, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.fusion == "none":
            return x, torch.zeros_like(x)
        h, z = bk.intent_fusion(x, intents.prototypes.to(x.dtype), intents.gate_weight.to(x.dtype))
        return h if self.settings.fusion == "gate" else x + z, z
