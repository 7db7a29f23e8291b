"""Softmax regression with bounds on its weights."""

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

DOUBT = 10
"""How strongly a weight is held to its prior, in users, for a feature with a spread of 1."""
NEWTON_STEPS = 12
CACHED_FEATURES = 1 << 20
"""A CPU takes so many at a time."""


def softmax_regression(features: Tensor, is_candidate: Tensor, credit: Tensor, prior: Tensor, least: Tensor) -> Tensor:
    """Newton's method for the weights, none below `least`, under which softmax over candidates predicts `credit`.

    `features` is [users, candidates, weights]. `is_candidate` and `credit` are [users, candidates].
    """
    credit = credit / credit.sum(1).mean()  # So that a user counts about once, however many targets each has.
    totals, flat = credit.sum(1, keepdim=True), features.flatten(0, 1)
    doubt = DOUBT * flat[:: max(1, len(flat) // 20_000)].var(0).nan_to_num().double() + 1e-3
    masks = torch.zeros_like(credit).masked_fill_(~is_candidate, -1e4)

    def loss_at(weights: Tensor) -> tuple[float, Tensor]:
        log_chances = (features @ weights + masks).log_softmax(1)
        loss = (doubt * (weights - prior).square()).sum() / 2 - (log_chances * credit).sum(dtype=torch.float64)
        return loss.item(), log_chances.exp()

    def curvature_at(chances: Tensor) -> Tensor:
        """The features' covariance under each user's chances, summed over the users."""
        users = max(1, CACHED_FEATURES // features[0].numel()) if features.is_cpu else len(features)
        total = doubt.diag()
        for own, own_chances, own_totals in zip(*(x.split(users) for x in (features, chances, totals)), strict=True):
            centred = (own - own_chances[:, None] @ own).mul_((own_chances * own_totals).sqrt()[:, :, None])
            total += centred.flatten(0, 1).T @ centred.flatten(0, 1)
        return total

    weights = (0 * prior).clamp(min=least)
    loss, chances = loss_at(weights)
    for _ in range(NEWTON_STEPS):
        gradient = ((chances * totals - credit).flatten() @ flat).double() + doubt * (weights - prior)
        step = _bounded_step(curvature_at(chances), gradient, least - weights)
        for _ in range(10):
            new_loss, new_chances = loss_at(weights + step)
            if new_loss <= loss:
                break
            step /= 2
        else:
            break
        has_settled = loss - new_loss < 1e-4 * len(credit)
        weights, loss, chances = (weights + step).clamp(min=least), new_loss, new_chances
        if has_settled:
            break
    return weights


def _bounded_step(curvature: Tensor, gradient: Tensor, least: Tensor) -> Tensor:
    """To the quadratic model's minimum within the bounds, which is a small least-squares problem for the host."""
    root = scipy.linalg.cholesky(curvature.cpu().numpy())
    wanted = -scipy.linalg.solve_triangular(root, gradient.cpu().numpy(), trans="T")
    return least.new_tensor(scipy.optimize.lsq_linear(root, wanted, (least.cpu().numpy(), np.inf), "bvls").x)
