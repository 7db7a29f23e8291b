"""DSIE: dual-scale interest extraction with self-supervision.

Numbers in brackets are the steps in docs/dsie.md. Every product with a weight matrix runs once, on the real tokens
alone; the loss and its gradients are those of the padded form, which is in reference.py.
"""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk

from ... import distributed
from ..base import Batch, Histories, Model
from ..layers import Dropout, LayerNorm, Linear
from ..layout import Layout, lay_out, token_capacity
from .settings import PRESETS, DsieSettings


class Reading(NamedTuple):
    """What DSIE makes of a batch of histories."""

    interests: Tensor
    """φ, [B, K, d]."""
    preferences: Tensor | None
    """[B, orders, d]: g for each order of the history. None without the global scale."""


class Dsie(Model):
    settings_type = DsieSettings
    item_weights = ("embeddings",)
    ablations: ClassVar = {"no contrast": {"contrast_weight": 0}, "no global scale": {"global_scale": False}}
    settings: DsieSettings

    def __init__(self, n_items: int, settings: DsieSettings) -> None:
        super().__init__(n_items, settings)
        s, d = settings, settings.dim
        self.embeddings = nn.Parameter(torch.empty(n_items, d).normal_(std=0.02))
        self.dropout = Dropout(s.dropout)
        self.residuals = nn.ModuleList(Linear(d, d) for _ in range(s.layers))
        self.merge, self.order_logits = Linear(s.layers * d, d, bias=False), Linear(d, s.max_history, bias=False)
        self.prototypes = nn.Parameter(torch.randn(s.interests, d))
        self.to_prototypes, self.item_norm = Linear(d, d, bias=False), LayerNorm(d)
        self.prototype_norm = nn.LayerNorm(d, bias=False)  # The softmax over prototypes would cancel a bias.
        self.positions = nn.Parameter(0.02 * torch.randn(s.max_history, d))
        self.position_hidden, self.position_logits = Linear(d, 4 * d), Linear(4 * d, s.interests, bias=False)
        self.guide_item, self.guide_preference = Linear(d, d, bias=False), Linear(d, d, bias=False)
        self.guide_logit = Linear(d, 1, bias=False)
        self.interest_bias, self.interest_norm = nn.Parameter(torch.zeros(s.interests, d)), LayerNorm(d, eps=1e-12)
        self.register_buffer("item_vectors", torch.zeros(n_items, d))

    @classmethod
    def preset(cls, name: str, n_items: int) -> dict[str, Any]:
        return super().preset(name, n_items) | PRESETS[name]

    def batch_bytes(self, length: int) -> int:
        s = self.settings
        a_token = 4 * (24 + 4 * s.layers) * s.dim
        order_logits = 16 * s.max_history**2  # Each event has a logit for every place, on the padded grid.
        return super().batch_bytes(0) + s.batch_size * (length * a_token + order_logits)

    def loss(self, batch: Batch, dtype: torch.dtype, shuffled: Tensor | None = None) -> Tensor:
        """`shuffled`, [B, T], gives each event's place in the shuffled history, and stands in for the random draw."""
        s, (histories, targets, negatives) = self.settings, batch
        capacity = token_capacity(histories.present, self.history_lengths, copies={1: len(targets)})
        layout = lay_out(histories.present, capacity)
        items = [layout.tokens(histories.items), targets, negatives]
        rows = self.embeddings.index_select(0, torch.cat(items)).to(dtype)
        tokens, positives, others = rows.split([len(part) for part in items])
        contrasts = s.global_scale and s.contrast_weight
        if contrasts and shuffled is None:
            shuffled = torch.rand_like(layout.present, dtype=torch.float32).where(layout.present, 2).argsort(1)
        reading = self._read(self.dropout(tokens), layout, shuffled if contrasts else None)

        users, positives, others = map(self._for_scoring, (self._combined(reading), positives, others))
        if not s.global_scale:
            nearest = (users * positives[:, None]).sum(2).argmax(1)
            users = users.take_along_dim(nearest[:, None, None], dim=1)[:, 0]
        ids: dict[str, Any] = {"positive_ids": targets, "negative_ids": negatives}
        loss = bk.sampled_softmax(users.to(dtype), positives, others, s.temperature, **ids)
        if contrasts and reading.preferences is not None:
            g, g_shuffled = reading.preferences.unbind(1)
            g_other = distributed.own_rows(distributed.all_rows(g).roll(1, 0))
            loss = loss + s.contrast_weight * F.softplus((g * (g_other - g_shuffled)).sum(1)).mean()  # (3)
        return loss + s.covariance_weight * self._covariance()  # (9)

    @torch.no_grad()
    def refresh(self) -> None:
        self.item_vectors.copy_(self._for_scoring(self.embeddings))

    def user_vectors(self, histories: Histories) -> Tensor:
        return self._for_scoring(self._combined(self._read_served(histories)))

    def intent_parts(self, histories: Histories) -> Tensor:
        reading = self._read_served(histories)
        if reading.preferences is None:
            return self._for_scoring(reading.interests)
        parts = self._weighted(reading.interests, reading.preferences[:, 0])
        return parts / parts.sum(1, keepdim=True).norm(dim=2, keepdim=True) if self.settings.cosine else parts

    def item_intent_vectors(self) -> Tensor:
        return self._prototype_logits(self.embeddings).softmax(1) @ self.prototypes

    def _read_served(self, histories: Histories) -> Reading:
        layout = lay_out(histories.present)
        return self._read(self.embeddings.index_select(0, layout.tokens(histories.items)), layout, None)

    def _read(self, tokens: Tensor, layout: Layout, shuffled: Tensor | None) -> Reading:
        """Softmaxes and sums over a history are cheap. They run on the padded grid, in the weights' dtype."""
        wide, absent = self.embeddings.dtype, ~layout.present[:, :, None]
        placed = tokens + self.positions.index_select(0, layout.places).to(tokens.dtype)
        logits = torch.cat(
            [self._prototype_logits(tokens), self.position_logits(self.position_hidden(placed).tanh())], 1
        )
        by_prototype, by_position = layout.grid(logits.to(wide)).chunk(2, dim=2)
        weights = by_prototype.softmax(2) * by_position.masked_fill(absent, -math.inf).softmax(1)  # (4, 5)
        preferences = None
        if self.settings.global_scale:
            preferences = self._preferences(tokens, layout, shuffled)
            guides = self.guide_preference(preferences[:, 0].to(tokens.dtype)).index_select(0, layout.owners)
            relevance = self.guide_logit((self.guide_item(tokens) + guides).tanh())
            weights = weights * layout.grid(relevance.to(wide)).sigmoid()  # (6)
        return Reading(
            self.interest_norm(weights.mT @ layout.grid(tokens.to(wide)) + self.interest_bias), preferences
        )  # (7)

    def _preferences(self, tokens: Tensor, layout: Layout, shuffled: Tensor | None) -> Tensor:
        """Z does not depend on an event's place, so the shuffled history only picks other columns of the logits."""
        states, wide, absent = [tokens], self.embeddings.dtype, ~layout.present[:, :, None]
        for residual in self.residuals:
            states.append(states[-1] + residual(states[-1]).relu())  # (1)
        z = self.merge(torch.cat(states[1:], dim=1))
        logits = layout.grid(self.order_logits(z.tanh()).to(wide))
        places = torch.arange(logits.shape[1], device=z.device).expand_as(layout.present)
        orders = torch.stack([places] if shuffled is None else [places, shuffled], dim=2)
        if self.settings.preference == "positions":
            weights = logits.gather(2, orders).masked_fill(absent, -math.inf).softmax(1)
        else:
            weights = logits.masked_fill(absent, -math.inf).softmax(1).mean(2, keepdim=True).expand_as(orders)
        return weights.mT @ layout.grid(z.to(wide))  # (2)

    def _prototype_logits(self, tokens: Tensor) -> Tensor:
        prototypes = self.prototype_norm(self.prototypes) / math.sqrt(self.settings.dim)
        return self.item_norm(self.to_prototypes(tokens)) @ prototypes.T.to(tokens.dtype)

    def _combined(self, reading: Reading) -> Tensor:
        interests, preferences = reading
        return interests if preferences is None else self._weighted(interests, preferences[:, 0]).sum(1)

    def _weighted(self, interests: Tensor, g: Tensor) -> Tensor:
        s = self.settings
        agreement = torch.linalg.vecdot if s.agreement == "dot" else F.cosine_similarity
        shares = (agreement(interests, g[:, None], dim=2) / s.agreement_temperature).softmax(1)
        return shares[:, :, None] * interests  # (8)

    def _covariance(self) -> Tensor:
        centred = self.prototypes - self.prototypes.mean(1, keepdim=True)
        return (centred @ centred.T / self.settings.dim).triu(1).square().sum()

    def _for_scoring(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1) if self.settings.cosine else x
