"""BIPCL: bilateral intent-enhanced sequential recommendation with perturbation-based contrastive learning.

Numbers in brackets are the paper's equations. A step computes only the rows that its batch touches; the loss and
its gradients are those of the paper's form, which is in plain_bipcl.py.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk

from ..data.graph import cooccurrence_graph
from ..data.sequences import Sequences
from ..errors import InputError
from ..settings import Settings, bounded
from .base import Batch, Histories, Model
from .encoder import Encoder
from .layout import Layout, distinct_items, first_places, lay_out


@dataclass(frozen=True)
class BipclSettings(Settings):
    dim: int = bounded(64, 1)
    window: int = bounded(5, 1)
    hops: int = bounded(2)
    intents: int = bounded(256, 1)
    blocks: int = bounded(1)
    heads: int = bounded(4, 1)
    feed_forward: int = bounded(256, 1)
    dropout: float = bounded(0.2, 0, 1)
    cosine: bool = False
    temperature: float = bounded(1.0, 1e-3)
    contrast_weight: float = bounded(50.0)
    contrast_temperature: float = bounded(0.2, 1e-3)
    contrast_batch: int = bounded(256, 1)
    epsilon: float = bounded(0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.heads:
            raise InputError(f"The setting dim ({self.dim}) must be a multiple of heads ({self.heads}).")


PAPER_SETTINGS: dict[int, dict[str, Any]] = {
    12_101: {"window": 3},  # Beauty
    14_142: {},  # Yelp
    81_635: {"blocks": 2, "intents": 512},  # RetailRocket
    174_605: {"blocks": 2, "intents": 512},  # Gowalla
    367_982: {"blocks": 2, "intents": 512, "negatives": 50},  # Amazon Books
}
"""What the paper sets for each of its data sets, by number of items."""

DEFAULT_SETTINGS = {
    "cosine": True,
    "temperature": 0.07,
    "horizon": 3,
    "window": 3,
    "negatives": 4,
    "intents": 64,
    "feed_forward": 64,
    "dropout": 0.15,
    "contrast_weight": 10.0,
    "contrast_batch": 32,
    "learning_rate": 0.005,
    "weight_decay": 0.05,
    "patience": 5,
    "least_gain": 0.01,
}


class Bipcl(Model):
    settings_type = BipclSettings
    item_weights = ("embeddings",)
    settings: BipclSettings
    structure: Tensor
    graph: bk.CsrGraph

    def __init__(self, n_items: int, settings: BipclSettings) -> None:
        super().__init__(n_items, settings)
        s = settings
        self.embeddings = nn.Parameter(torch.empty(n_items, s.dim).normal_(std=0.1))
        self.item_intents, self.user_intents = (bk.IntentFusion(s.dim, s.intents), bk.IntentFusion(s.dim, s.intents))
        self.encoder = Encoder(s.dim, s.max_history, s.blocks, s.heads, s.feed_forward, s.dropout)
        self.register_buffer("structure", torch.zeros(n_items, s.dim))
        self.register_buffer("item_vectors", torch.zeros(n_items, s.dim))

    @classmethod
    def preset(cls, name: str, n_items: int) -> dict[str, Any]:
        nearest = min(PAPER_SETTINGS, key=lambda size: abs(math.log(size / n_items)))
        # A larger catalogue learns more slowly and costs more to rank.
        pace = {"validate_every": 100 * min(max(n_items // 10_000, 1), 10)}
        return pace | (PAPER_SETTINGS[nearest] if name == "paper" else DEFAULT_SETTINGS)

    def prepare(self, train: Sequences) -> None:
        self.graph = cooccurrence_graph(train, self.n_items, self.settings.window).to(self.embeddings.device)  # (2)

    def loss(self, batch: Batch, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
        """`noise`, [2, items, d], stands in for the views' random draw."""
        s, size = self.settings, len(batch.targets)
        viewed = min(s.contrast_batch, size) if s.contrast_weight else 0
        histories, targets = batch.histories, batch.targets

        def with_views(x: Tensor, step: int | None = None) -> Tensor:
            """The clean pass and both views go through the modules as one batch."""
            first = x[:viewed]
            return torch.cat([x, first, first] if step is None else [x, first + step, first + 2 * step])

        items = torch.cat([targets[:, None], histories.items * histories.present], dim=1)
        rows, slots = distinct_items(items, self.n_items)
        touched = torch.cat([batch.negatives, rows])
        structure = bk.propagate(self.graph, self.embeddings.to(dtype), s.hops, touched, check_rows=False)  # (3)
        negatives, table = structure.split([len(batch.negatives), len(rows)])
        if viewed:
            views = bk.perturb(table, s.epsilon, noise=None if noise is None else noise[:, rows])  # (14)
            table = torch.cat([table, views.flatten(0, 1)])

        slots, layout = with_views(slots, len(rows)), lay_out(with_views(histories.present))
        picked = table.index_select(0, torch.cat([slots[:, 0], layout.tokens(slots[:, 1:])]))
        target_rows, tokens = picked.split([len(slots), len(picked) - len(slots)])
        user_h, user_z = _fuse(self.user_intents, self._pooled(tokens, layout))  # (9–11)
        item_h, item_z = _fuse(self.item_intents, torch.cat([target_rows, negatives]))  # (4–6)
        clean_users, *user_views = user_h.split([size, viewed, viewed])
        clean_targets, *target_views, negatives = item_h.split([size, viewed, viewed, len(negatives)])

        users, positives, negatives = map(self._for_scoring, (clean_users, clean_targets, negatives))
        ids: dict[str, Any] = {"positive_ids": targets, "negative_ids": batch.negatives}
        loss = bk.sampled_softmax(users, positives, negatives, s.temperature, **ids, reduction="sum")  # (12, 13)
        if not viewed:
            return loss
        user_intents, target_intents = (z[size : size + 2 * viewed].chunk(2) for z in (user_z, item_z))
        first, second = map(torch.stack, zip(user_views, user_intents, target_views, target_intents, strict=True))
        # On the item side, a target that occurs twice counts once.
        is_first = first_places(targets[:viewed], self.n_items) == torch.arange(viewed, device=targets.device)
        valid = F.pad(is_first.expand(2, -1), (0, 0, 2, 0), value=True)
        contrast = bk.info_nce(first, second, s.contrast_temperature, valid=valid).sum()  # (15, 16)
        return loss + s.contrast_weight * contrast  # (17)

    @torch.no_grad()
    def refresh(self) -> None:
        self.structure.copy_(bk.propagate(self.graph, self.embeddings, self.settings.hops))
        self.item_vectors.copy_(self._for_scoring(self.item_intents(self.structure)[0]))

    def user_vectors(self, histories: Histories) -> Tensor:
        return self._for_scoring(self.user_intents(self._encode(histories))[0])

    def intent_parts(self, histories: Histories) -> Tensor:
        x, (prototypes, gate_weight) = self._encode(histories), self.user_intents.parameters()
        h, z = self.user_intents(x)
        gate = torch.sigmoid(torch.cat([x, z], dim=1) @ gate_weight)
        scale = 1 / h.norm(dim=1, keepdim=True) if self.settings.cosine else 1
        return torch.softmax(x @ prototypes, dim=1)[:, :, None] * prototypes.T * (gate * scale)[:, None]

    def _encode(self, histories: Histories) -> Tensor:
        layout = lay_out(histories.present)
        return self._pooled(self.structure.index_select(0, layout.tokens(histories.items)), layout)

    def _pooled(self, tokens: Tensor, layout: Layout) -> Tensor:
        states = self.encoder(tokens, layout)  # (7)
        present = layout.present.to(self.embeddings.dtype)
        weights = present / (2 * present.sum(1, keepdim=True))
        weights[:, 0] += 0.5
        return layout.pool(states, weights)  # (8)

    def _for_scoring(self, h: Tensor) -> Tensor:
        return F.normalize(h, dim=-1) if self.settings.cosine else h


def _fuse(intents: bk.IntentFusion, x: Tensor) -> tuple[Tensor, Tensor]:
    return bk.intent_fusion(x, intents.prototypes.to(x.dtype), intents.gate_weight.to(x.dtype))
