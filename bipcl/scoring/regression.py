"""Softmax regression with bounds on its weights."""

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

DOUBT = 10
"""How strongly a weight is held to its prior, in users, for a feature with a spread of 1."""
NEWTON_STEPS = 12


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

    weights = (0 * prior).clamp(min=least)
    loss, chances = loss_at(weights)
    for _ in range(NEWTON_STEPS):
        gradient = ((chances * totals - credit).flatten() @ flat).double() + doubt * (weights - prior)
        centred = (features - chances[:, None] @ features).mul_((chances * totals).sqrt()[:, :, None]).flatten(0, 1)
        # The quadratic model's minimum within the bounds, as a least-squares problem.
        root = scipy.linalg.cholesky(((centred.T @ centred).double() + doubt.diag()).numpy())
        wanted = -scipy.linalg.solve_triangular(root, gradient.numpy(), trans="T")
        step = torch.from_numpy(
            scipy.optimize.lsq_linear(root, wanted, ((least - weights).numpy(), np.inf), "bvls").x
        ).float()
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
