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
from ..base import Batch, Histories, LogShape, Model, Windows
from ..layout import Layout, WindowLayout, distinct_items, first_places, lay_out, token_capacity
from .augmentations import disturb_histories, drop_edges, mask_events, mirror_entries
from .encoder import Encoder
from .settings import BipclSettings, default_settings, paper_settings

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
        self.encoder = Encoder(s)
        self.register_buffer("structure", torch.zeros(n_items, s.dim))
        self.register_buffer("item_vectors", torch.zeros(n_items, s.dim))

    @classmethod
    def preset_for(cls, name: str, shape: LogShape) -> dict[str, Any]:
        own = paper_settings(shape.items) if name == "paper" else default_settings(shape)
        return cls.preset(name, shape.items) | own

    def batch_bytes(self, length: int) -> int:
        s = self.settings
        histories = s.batch_size + (2 * min(s.contrast_batch, s.batch_size) if s.contrast_weight else 0)
        a_token = 4 * (8 * s.dim + s.blocks * (10 * s.dim + 2 * s.feed_forward))
        attention = 4 * s.blocks * s.heads * length**2
        a_history = length * a_token + attention
        return super().batch_bytes(0) + histories * (a_history // length if s.causal else a_history)

    def prepare(self, train: Sequences) -> None:
        graph = cooccurrence_graph(train, self.n_items, self.settings.window, self.settings.edges)  # (2)
        self.graph = graph.to(self.embeddings.device)
        if self.settings.own_row:  # The more events an item has, the less it needs its neighbours.
            counts = torch.bincount(torch.as_tensor(train.items), minlength=self.n_items).to(self.embeddings)
            self.own_shares = (counts / (counts + self.settings.own_row))[:, None]
        if self.settings.augmentation == "graph":
            self.mirrors = mirror_entries(self.graph)

    @property
    def learns_every_position(self) -> bool:
        return self.settings.causal

    def loss(self, batch: Batch | Windows, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
        """`noise`, [2, items, d], stands in for the views' random draw."""
        s, size = self.settings, len(batch.targets)
        viewed = min(math.ceil(s.contrast_batch / distributed.world_size), size) if s.contrast_weight else 0
        # The clean pass and both views of the first `viewed` targets go through the modules as one batch.
        if isinstance(batch, Windows):
            users, items = self._encode_windows(batch, self.embeddings.to(dtype), viewed, noise)
        else:
            users, items = self._encode_histories(batch, self.embeddings.to(dtype), viewed, noise)
        user_h, user_z = self._fuse(self.user_intents, users)  # (9–11)
        item_h, item_z = self._fuse(self.item_intents, items)  # (4–6)
        targets = batch.targets
        clean_users, *user_views = user_h.split([size, viewed, viewed])
        clean_targets, *target_views, negatives = item_h.split([size, viewed, viewed, len(batch.negatives)])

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

    def _encode_histories(
        self, batch: Batch, embeddings: Tensor, viewed: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Pooled states, and structure rows for the targets and then the negatives."""
        (items, present), targets = batch.histories, batch.targets
        rows, slots = distinct_items(torch.cat([targets[:, None], items * present], dim=1), self.n_items)
        structure = self._structure_rows(self.graph, embeddings, torch.cat([batch.negatives, rows]))
        negatives, table = structure.split([len(batch.negatives), len(rows)])
        if viewed:
            table = torch.cat([table, *self._views_of_rows(table, embeddings, rows, noise)])
            views = [self._view_of_batch(slots[:viewed], present[:viewed], k * len(rows)) for k in (1, 2)]
            slots, present = map(torch.cat, zip((slots, present), *views, strict=True))

        layout = lay_out(present, token_capacity(present, self.history_lengths, {3: viewed, 1: len(targets) - viewed}))
        picked = table.index_select(0, torch.cat([slots[:, 0], layout.tokens(slots[:, 1:])]))
        target_rows, tokens = picked.split([len(slots), len(picked) - len(slots)])
        return self._pooled(tokens, layout), torch.cat([target_rows, negatives])

    def _encode_windows(
        self, batch: Windows, embeddings: Tensor, viewed: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The same for every position. The views are of the first `viewed` tokens, which see no later ones."""
        s, size = self.settings, len(batch.items)
        rows, slots = distinct_items(torch.cat([batch.items, batch.targets, batch.negatives]), self.n_items)
        table = self._structure_rows(self.graph, embeddings, rows)
        clean_tokens, clean_targets, negative_slots = slots.split([size, size, len(batch.negatives)])
        token_slots, target_slots, offsets = [clean_tokens], [clean_targets], [batch.offsets]
        if viewed:
            shown, view_slots = distinct_items(torch.stack([clean_tokens[:viewed], clean_targets[:viewed]]), len(rows))
            views = self._views_of_rows(table.index_select(0, shown), embeddings, rows.index_select(0, shown), noise)
            table = torch.cat([table, *views])
            for view in range(2):
                view_tokens, view_targets = view_slots + len(rows) + view * len(shown)
                if s.augmentation == "sequence":
                    places = WindowLayout(batch.offsets, viewed, s.max_history).ages
                    view_tokens = mask_events(view_tokens, places, s.augmented_share)
                token_slots.append(view_tokens)
                target_slots.append(view_targets)
                offsets.append(batch.offsets[1 : viewed + 1].clamp(max=viewed) + size + view * viewed)

        n_tokens = size + 2 * viewed
        picked = table.index_select(0, torch.cat([*token_slots, *target_slots, negative_slots]))
        tokens, item_rows = picked.split([n_tokens, len(picked) - n_tokens])
        layout = WindowLayout(torch.cat(offsets), n_tokens, s.max_history)
        states = self.encoder(tokens, layout)  # (7)
        pooled = (states + layout.running_mean(states)) / 2 if s.pooling else states  # (8)
        return pooled, item_rows

    def _structure_rows(self, graph: bk.CsrGraph, embeddings: Tensor, rows: Tensor | None) -> Tensor:
        structure = bk.propagate(graph, embeddings, self.settings.hops, rows, check_rows=False)  # (3)
        if not self.settings.own_row:
            return structure
        if rows is None:
            return structure.addcmul(embeddings, self.own_shares)
        own_shares = self.own_shares.index_select(0, rows).to(embeddings.dtype)
        return structure.addcmul(embeddings.index_select(0, rows), own_shares)

    def _views_of_rows(self, table: Tensor, embeddings: Tensor, rows: Tensor, noise: Tensor | None) -> list[Tensor]:
        s = self.settings
        if s.augmentation == "graph":
            graphs = [drop_edges(self.graph, self.mirrors, s.augmented_share) for _ in range(2)]
            return [self._structure_rows(graph, embeddings, rows) for graph in graphs]
        return [bk.perturb(table, s.epsilon, noise=None if noise is None else noise[:, rows]).flatten(0, 1)]  # (14)

    def _view_of_batch(self, slots: Tensor, present: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
        """Where a view's target and history are in the table, whose own rows begin at `first_slot`."""
        if self.settings.augmentation != "sequence":
            return slots + first_slot, present
        history, present = disturb_histories(slots[:, 1:], present, self.settings.augmented_share)
        return torch.cat([slots[:, :1] + first_slot, history], dim=1), present

    @torch.no_grad()
    def refresh(self) -> None:
        self.structure.copy_(self._structure_rows(self.graph, self.embeddings, None))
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
        (items, present), layout = histories, lay_out(histories.present)
        if self.settings.causal:  # Oldest first.
            ages = present.sum(1, keepdim=True) - 1 - torch.arange(items.shape[1], device=items.device)
            items = items.gather(1, ages.clamp(min=0))
        return self._pooled(self.structure.index_select(0, layout.tokens(items)), layout)

    def _pooled(self, tokens: Tensor, layout: Layout) -> Tensor:
        states = self.encoder(tokens, layout)  # (7)
        present = layout.present.to(self.embeddings.dtype)
        mean_share = 0.5 if self.settings.pooling else 0.0
        lengths, places = present.sum(1, keepdim=True), torch.arange(present.shape[1], device=present.device)
        is_newest = places == (lengths - 1 if self.settings.causal else 0)
        weights = present * (mean_share / lengths) + (1 - mean_share) * is_newest
        return layout.pool(states, weights)  # (8)

    def _for_scoring(self, h: Tensor) -> Tensor:
        return F.normalize(h, dim=-1) if self.settings.cosine else h

    def _fuse(self, intents: bk.IntentFusion, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.fusion == "none":
            return x, torch.zeros_like(x)
        h, z = bk.intent_fusion(x, intents.prototypes.to(x.dtype), intents.gate_weight.to(x.dtype))
        return h if self.settings.fusion == "gate" else x + z, z
