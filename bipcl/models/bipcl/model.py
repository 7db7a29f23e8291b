"""BIPCL: bilateral intent-enhanced sequential recommendation with perturbation-based contrastive learning.

Numbers in brackets are the paper's equations. A step computes only the rows that its batch touches; the loss and
its gradients are those of the paper's form, which is in reference.py. The users' encoder is the paper's own, in
paper.py, or the default preset's, in causal.py.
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
from ..layout import first_places
from .augmentations import GraphViews, SequenceViews, mirror_entries
from .causal import CausalEncoder
from .encoder import Encoder
from .paper import PaperEncoder
from .settings import BipclSettings, default_settings, paper_settings
from .structure import Structure
from .views import Views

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
    own_shares: Tensor | None = None

    def __init__(self, n_items: int, settings: BipclSettings) -> None:
        super().__init__(n_items, settings)
        s = settings
        self.embeddings = nn.Parameter(torch.empty(n_items, s.dim).normal_(std=0.1))
        self.item_intents, self.user_intents = (bk.IntentFusion(s.dim, s.intents), bk.IntentFusion(s.dim, s.intents))
        for intents in (self.item_intents, self.user_intents):
            intents.prototypes.data.mul_(s.prototype_scale / 0.1)
        self.encoder: Encoder = CausalEncoder(s) if s.causal else PaperEncoder(s)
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

    def hidden_matrices(self) -> list[Tensor]:
        return [*super().hidden_matrices(), self.item_intents.gate_weight, self.user_intents.gate_weight]

    def prepare(self, train: Sequences) -> None:
        graph = cooccurrence_graph(train, self.n_items, self.settings.window, self.settings.edges, self.alike)  # (2)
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
        views = self._views(self._structure(self.embeddings.to(dtype)), noise)
        encoded = self.encoder.encode_batch(batch, views, viewed, self.history_lengths)  # (3, 7, 8, 14)
        user_h, user_z = self._fuse(self.user_intents, encoded.users)  # (9–11)
        item_h, item_z = self._fuse(self.item_intents, encoded.items)  # (4–6)
        user_h, item_h = self._for_scoring(user_h), self._for_scoring(item_h)  # The contrast takes cosines anyway.
        if encoded.item_slots is not None:
            item_h = item_h.index_select(0, encoded.item_slots)
        users, *user_views = user_h.split([size, viewed, viewed])
        targets, *target_views, negatives = item_h.split([size, viewed, viewed, len(batch.negatives)])

        loss = self._recommendation_loss(batch, users, targets, negatives)
        if not viewed:
            return loss
        in_views = slice(size, size + 2 * viewed)
        target_z = (
            item_z[in_views] if encoded.item_slots is None else item_z.index_select(0, encoded.item_slots[in_views])
        )
        user_intents, target_intents = user_z[in_views].chunk(2), target_z.chunk(2)
        first, second = map(torch.stack, zip(user_views, user_intents, target_views, target_intents, strict=True))
        return loss + s.contrast_weight * self._contrastive_loss(first, second, batch.targets[:viewed])  # (17)

    def _recommendation_loss(self, batch: Batch | Windows, users: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        """Equations 12 and 13, summed over the batch of all processes."""
        ids: dict[str, Any] = {"positive_ids": batch.targets, "negative_ids": batch.negatives}
        loss = bk.sampled_softmax(users, targets, negatives, self.settings.temperature, **ids, reduction="sum")
        return loss * distributed.world_size

    def _contrastive_loss(self, first: Tensor, second: Tensor, targets: Tensor) -> Tensor:
        """Equations 15 and 16. Each view is [4, targets, d], in the order of LEVELS."""
        s = self.settings
        # On the item side, a target that occurs twice counts once.
        firsts = first_places(distributed.all_rows(targets), self.n_items)
        is_first = distributed.own_rows(firsts == torch.arange(len(firsts), device=targets.device))
        every_user = torch.ones_like(is_first)
        valid = torch.stack([every_user, every_user, is_first, is_first])
        levels = LEVELS["final" if s.fusion == "none" else s.contrast_levels]
        options: dict[str, Any] = {"valid": valid[levels], "gather": distributed.world_size > 1}
        return bk.info_nce(first[levels], second[levels], s.contrast_temperature, **options).sum()

    def _structure(self, embeddings: Tensor) -> Structure:
        return Structure(self.graph, embeddings, self.settings.hops, self.own_shares)

    def _views(self, structure: Structure, noise: Tensor | None) -> Views:
        s = self.settings
        if s.augmentation == "graph":
            return GraphViews(structure, s.epsilon, noise, s.augmented_share, self.mirrors)
        if s.augmentation == "sequence":
            return SequenceViews(structure, s.epsilon, noise, s.augmented_share)
        return Views(structure, s.epsilon, noise)

    @torch.no_grad()
    def refresh(self) -> None:
        self.structure.copy_(self._structure(self.embeddings).rows())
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
        return self.encoder.encode_histories(histories, self.structure)

    def _for_scoring(self, h: Tensor) -> Tensor:
        return F.normalize(h, dim=-1) if self.settings.cosine else h

    def _fuse(self, intents: bk.IntentFusion, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.fusion == "none":
            return x, torch.zeros_like(x)
        h, z = bk.intent_fusion(x, intents.prototypes.to(x.dtype), intents.gate_weight.to(x.dtype))
        return h if self.settings.fusion == "gate" else x + z, z
