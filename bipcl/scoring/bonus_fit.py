"""Fits the bonus's weights: a softmax regression over each validation user's likeliest items.

Training events cannot teach them, since there every target is among its own history's links.
"""

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from .. import distributed
from ..data.holdout import Holdout
from .bonus import describe_events
from .scorer import Scorer

USERS, CANDIDATES = 2500, 200
SCOUTING = (1.0, 1.0, 4.0)
"""The weights that pick the candidates, in standard deviations of the dot product. They let in seen items too."""
PRIOR = (1.0, 1.0, 0.0, 0.0)
"""For the dot product and each term. It counts as much as one user."""
BOUNDS = [(0.05, None), (0, None), (None, None), (None, None)]


@torch.no_grad()
def fit_bonus(scorer: Scorer, valid: Holdout) -> None:
    if scorer.bonus is None:
        return
    weights, valid = scorer.bonus.weights, valid.take(np.flatnonzero(valid.histories.lengths)).sample(USERS)
    if not len(valid):
        weights.zero_()
        return
    users, vectors = scorer.user_vectors(scorer.recent(valid.histories)), scorer.model.item_vectors
    spread = (users[:256, 0] @ vectors[:4096].T).std(-1).mean().clamp(min=1e-12).item()
    weights.copy_(spread * torch.tensor(SCOUTING))
    scores, candidates = scorer.rank_distributed(valid.histories, CANDIDATES, filter_seen=False)
    credit = valid.hits(candidates) / valid.target_counts[:, None]

    hit = np.flatnonzero(credit.any(1))
    fitted = np.array(PRIOR)
    if len(hit):
        scores_hit, items = (torch.as_tensor(x[hit], device=vectors.device) for x in (scores, candidates))
        histories = scorer.recent(valid.histories.take(hit))
        dots = (vectors[items] @ users[hit].mT).amax(2) / spread
        is_own = (items[:, :, None] == histories.items[:, None, :]).float()
        repeat, recent = (is_own @ torch.stack(describe_events(histories), dim=2)).unbind(2)
        link = (scores_hit / spread - dots - SCOUTING[1] * repeat - SCOUTING[2] * recent) / SCOUTING[0]
        fitted = _regress(torch.stack([dots, link, repeat, recent]).cpu(), torch.from_numpy(credit[hit]))
    distributed.broadcast(weights.copy_(torch.from_numpy(spread * fitted[1:] / fitted[0])))


def _regress(features: Tensor, credit: Tensor) -> np.ndarray:
    """The weights under which softmax over [terms, users, candidates] best predicts `credit`."""
    features, prior = features.double().flatten(1), torch.tensor(PRIOR).double()

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(point)
        log_chances = (weights @ features).view_as(credit).log_softmax(1)
        surplus = log_chances.exp() * credit.sum(1, keepdim=True) - credit
        loss = (weights - prior).square().sum() / 2 - (log_chances * credit).sum()
        return loss.item(), (features @ surplus.flatten() + weights - prior).numpy()

    return scipy.optimize.minimize(loss_and_gradient, PRIOR, jac=True, bounds=BOUNDS, tol=1e-6).x
