"""DSIE step by step on padded histories, in eager PyTorch: the tests' oracle and the benchmarks' baseline."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bipcl_kernels.sampled_softmax.reference import sampled_softmax

from ..base import Batch, Histories
from .model import Dsie


class PlainDsie(Dsie):
    def loss(self, batch: Batch, dtype: torch.dtype, shuffled: Tensor | None = None) -> Tensor:
        """Computes in the dtype of the weights."""
        s, ((items, present), targets, negatives) = self.settings, batch
        rows = F.embedding(torch.cat([items.flatten(), targets, negatives]), self.embeddings)
        e, positives, others = rows.split([items.numel(), len(targets), len(negatives)])
        e = F.dropout(e.unflatten(0, items.shape), s.dropout, self.training)
        g = self._preference(e, present) if s.global_scale else None
        users, positives, others = map(self._for_scoring, (self._users(e, present, g), positives, others))
        if g is None:
            users = users[torch.arange(len(users)), torch.einsum("bkd,bd->bk", users, positives).argmax(1)]
        loss = sampled_softmax(users, positives, others, s.temperature, targets, negatives)
        if g is not None and s.contrast_weight:
            order = (torch.rand(present.shape, device=e.device) + ~present if shuffled is None else shuffled).argsort(1)
            g_shuffled, g_other = self._preference(e.take_along_dim(order[:, :, None], dim=1), present), g.roll(1, 0)
            loss = loss + s.contrast_weight * F.softplus((g * g_other).sum(1) - (g * g_shuffled).sum(1)).mean()  # (3)
        covariance = torch.atleast_2d(self.prototypes.cov(correction=0))
        return loss + s.covariance_weight * (covariance.square().sum() - covariance.diag().square().sum()) / 2  # (9)

    def user_vectors(self, histories: Histories) -> Tensor:
        e, present = self.embeddings[histories.items], histories.present
        g = self._preference(e, present) if self.settings.global_scale else None
        return self._for_scoring(self._users(e, present, g))

    def _preference(self, e: Tensor, present: Tensor) -> Tensor:
        h, states = e, []
        for residual in self.residuals:
            states.append(h := h + F.relu(residual(h)))  # (1)
        z = self.merge(torch.cat(states, dim=2))
        weights = self.order_logits(z.tanh()).masked_fill(~present[:, :, None], -math.inf)
        w = (
            weights.diagonal(0, 1, 2).softmax(1)
            if self.settings.preference == "positions"
            else weights.softmax(1).mean(2)
        )
        return (w[:, :, None] * z).sum(1)  # (2)

    def _users(self, e: Tensor, present: Tensor, g: Tensor | None) -> Tensor:
        similarity = self.item_norm(self.to_prototypes(e)) @ self.prototype_norm(self.prototypes).T
        p = torch.softmax(similarity / math.sqrt(self.settings.dim), dim=2)  # (4)
        q = self.position_logits(self.position_hidden(e + self.positions[: e.shape[1]]).tanh())
        q = q.masked_fill(~present[:, :, None], -math.inf).softmax(1)  # (5)
        a = (
            1
            if g is None
            else self.guide_logit((self.guide_item(e) + self.guide_preference(g)[:, None]).tanh()).sigmoid()
        )  # (6)
        interests = self.interest_norm((p * q * a).mT @ e + self.interest_bias)  # (7)
        if g is None:
            return interests
        agreements = torch.einsum("bkd,bd->bk", interests, g)
        if self.settings.agreement == "cosine":
            agreements = agreements / (interests.norm(dim=2) * g.norm(dim=1, keepdim=True))
        shares = torch.softmax(agreements / self.settings.agreement_temperature, dim=1)
        return torch.einsum("bk,bkd->bd", shares, interests)  # (8)

    def _for_scoring(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True) if self.settings.cosine else x
