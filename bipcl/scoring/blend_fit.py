"""Fits the blend on validation, and keeps it only if it helps users whom the fit has not seen."""

import dataclasses
import math

import torch
from torch import Tensor

from .. import distributed
from ..data.holdout import Holdout
from .blend import Best, Blend, Layers, blend_features
from .candidates import find_candidates
from .features import in_chunks
from .regression import softmax_regression
from .scorer import Scorer

USERS, EVENTS, SCORES = 24_000, 300_000, 500_000_000
"""The most users, recent events and scores that the fit looks at."""
LEAST_USERS = 200
"""With a target among their best items."""
UNITS = 16
STEPS, BATCH, LEARNING_RATE = 300, 128, 0.01
DECAY_USERS = 3000
"""The weight decay is this over the number of users, as a prior counts less against more evidence."""
FIRST_LIFT = 3.0
"""In logits. An item cannot lose more against the others than this."""
JUDGED_SHARE, LEAST_GAIN = 0.2, 0.02
"""The share of the users that is kept out of the fit, and how much their mean log-likelihood must gain."""


def with_blend(scorer: Scorer, valid: Holdout, skips_seen: bool) -> Scorer:
    bonus, valid = scorer.bonus, valid.with_histories()
    if bonus is None or not scorer.model.settings.blend or len(valid) < LEAST_USERS:
        return scorer
    mean_events = valid.histories.lengths.clip(max=bonus.settings.lags).mean()
    users = valid.sample(int(min(USERS, EVENTS / mean_events, SCORES / scorer.n_items)))
    found = find_candidates(scorer, users, skips_seen)
    if len(found.histories) < LEAST_USERS:
        return scorer
    features = torch.cat(
        [
            blend_features(bonus, recent, record, Best(found.items[rows], found.scores[rows], found.dots[rows]))
            for rows, recent, record in in_chunks(bonus, found.histories)
        ]
    )
    scores = found.scores.where(found.items >= 0, 0)
    layers = distributed.from_rank_0(lambda: _fit(features, scores, found.items >= 0, found.credit))
    if layers is None:
        return scorer
    return dataclasses.replace(scorer, blend=Blend(Layers(*(x.to(scores.device) for x in layers)), skips_seen))


def _fit(features: Tensor, scores: Tensor, is_item: Tensor, credit: Tensor) -> Layers | None:
    """The layers are on the CPU. `features` is overwritten."""
    generator, credit = torch.Generator().manual_seed(0), credit / credit.sum(1).mean()
    spread = scores.std(1, correction=0).mean().clamp(min=1e-12)
    one = scores.new_ones(1)
    scale = spread / softmax_regression(scores[:, :, None] / spread, is_item, credit, one, one / 100)[0]
    logits = (scores / scale).where(is_item, -1e4)
    centres, factors = _standardization(features[is_item][:: max(1, len(features) // 500)])
    features.sub_(centres).mul_(factors)

    def loss_of(layers: Layers, users: Tensor) -> Tensor:
        log_chances = (logits[users] + layers.lifts(features.index_select(0, users))).log_softmax(1)
        return -(log_chances * credit[users]).sum(1).mean()

    order = torch.randperm(len(features), generator=generator).to(features.device)
    judged, taught = order.tensor_split([int(JUDGED_SHARE * len(order))])
    layers = Layers(*(x.to(features.device) for x in _first_layers(features.shape[2], generator)))
    before = loss_of(layers, judged)
    weights = [x.requires_grad_() for x in (layers.hidden, layers.hidden_bias, layers.output)]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=DECAY_USERS / len(taught))
    with torch.enable_grad():
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
            optimizer.zero_grad()
            loss_of(layers, taught[torch.randint(len(taught), (BATCH,), generator=generator)]).backward()
            optimizer.step()
    layers = Layers(*(x.detach() for x in layers))
    if not before - loss_of(layers, judged) > LEAST_GAIN:
        return None
    hidden = layers.hidden * factors
    unscaled = layers._replace(hidden=hidden, hidden_bias=layers.hidden_bias - hidden @ centres, scale=scale)
    return Layers(*(x.cpu() for x in unscaled))


def _standardization(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's mean, and the factor that gives it a spread near 1. One that never varies is ignored."""
    spreads = sample.std(0)
    # A rare feature has a small spread, and its few large values would then swamp all others.
    ranges = torch.maximum(spreads, (sample - sample.mean(0)).abs().amax(0) / 10)
    return sample.mean(0), torch.where(spreads > 1e-6, 1 / ranges, 0)


def _first_layers(n_features: int, generator: torch.Generator) -> Layers:
    """They lift all items alike."""
    hidden = torch.randn(UNITS, n_features, generator=generator) / math.sqrt(n_features)
    return Layers(hidden, torch.zeros(UNITS), torch.zeros(UNITS), torch.tensor(FIRST_LIFT), torch.tensor(1.0))
