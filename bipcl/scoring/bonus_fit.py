"""Fits the bonus's weights: a softmax regression over each validation user's likeliest items.

Training events cannot teach them, since there every target is among its own history's links.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..data.holdout import Holdout
from ..data.interactions import Interactions
from ..data.sequences import Sequences
from ..models.base import Model
from .baselines import PopularRanker
from .bonus import REPEATS, SHORT, Bonus, Events, Weights
from .counts import LINKS, POPULARITIES, Counts, count_events
from .regression import softmax_regression
from .scorer import Scorer

USERS = 12_000
EVENTS = 150_000
"""The most users, and the most of their recent events, that a fit looks at."""
CANDIDATES = 100
AGE_GROUPS = (0, 1, 2, 3, 5, 8, 16, 32, 64)
"""Where each group of ages begins. The events of one group share their links' weights."""
LEAST_NETWORK = 0.02
"""The dot product keeps at least this weight, per standard deviation, since the others are given relative to it."""
RARE_REPEATS, NEVER_AGAIN = 0.005, -30.0
"""If a smaller share of the targets are seen items, their weight is set and not fitted."""
RARE_SHORT, LEAST_REST = 0.1, 0.1
"""Below this share of short histories, validation has not taught their weights. Their other terms keep this weight."""
SLOTS = 1 << 23
"""The size of the table that finds an item among a user's candidates."""


class Candidates(NamedTuple):
    """The likeliest items of those users who have a target among them. The tensors are [users, CANDIDATES]."""

    histories: Sequences
    items: Tensor
    scores: Tensor
    credit: Tensor
    """Each item's share of its user's targets, on the CPU."""


def counted_scorer(model: Model, train: Interactions) -> Scorer:
    """Counts all that the score takes from events directly. The bonus's weights are a first guess."""
    settings, device = model.settings, model.item_vectors.device
    popular = PopularRanker.now(train)
    if not settings.links:
        return Scorer(model, popular)
    counts = Counts(*(table.to(device) for table in count_events(train, settings.links)))
    weights = Weights(*(weight.to(device) for weight in _first_guess(settings.lags)))
    return Scorer(model, popular, Bonus(counts, weights, settings))


def _first_guess(lags: int) -> Weights:
    """It needs only to bring likely items among the candidates. The scales stay: a long history's links count less."""
    shares, links, repeats = 0.85 ** torch.arange(lags), torch.zeros(lags, len(LINKS)), torch.zeros(len(REPEATS))
    links[:, LINKS.index("walk")] = shares
    repeats[[REPEATS.index("seen"), REPEATS.index("count")]] = 2.0
    return Weights(links, shares.cumsum(0).rsqrt(), repeats, torch.zeros(len(POPULARITIES)), torch.zeros(len(LINKS)))


@torch.no_grad()
def fit_bonus(scorer: Scorer, valid: Holdout, by_age: bool = True) -> Scorer:
    """Fits the counts alone, and then with the network. Each fit's ranking gives the candidates of the next.

    Without `by_age`, all events of a history share their links' weights.
    """
    if scorer.bonus is None:
        return scorer
    settings, guess = scorer.bonus.settings, scorer.bonus.weights
    groups = torch.bucketize(torch.arange(settings.lags), torch.tensor(AGE_GROUPS if by_age else [0]), right=True) - 1
    valid = valid.take(np.flatnonzero(valid.histories.lengths))
    mean_events = valid.histories.lengths.clip(max=settings.lags).mean() if len(valid) else 1
    valid = valid.sample(min(USERS, int(EVENTS / mean_events)))
    # Seen items that are no targets would only crowd out the candidates that teach something.
    nobody_returns = valid.repeat_share() < RARE_REPEATS
    filter_seen = nobody_returns or settings.seen == "remove"
    if filter_seen:
        repeats = torch.zeros_like(guess.repeats)
        repeats[REPEATS.index("seen")] = NEVER_AGAIN * nobody_returns
        guess = guess._replace(repeats=repeats)

    alone = guess
    for users in (valid.sample(len(valid) // 4 + 500), valid):
        alone = _fit(scorer.with_weights(alone, alone).counts_alone(), users, filter_seen, guess, groups)
        guess = guess._replace(repeats=alone.repeats)  # Seen items that have sunk are no longer there to teach this.
    if not scorer.has_network:
        return scorer.with_weights(alone)
    spread = _spread(scorer, valid)
    both = _fit(scorer.with_weights(_scaled(alone, spread), alone), valid, filter_seen, guess, groups, spread)
    return scorer.with_weights(both, alone)


@torch.no_grad()
def fit_short_links(scorer: Scorer, valid: Holdout, cases: Holdout, by_baskets: bool) -> Scorer:
    """Adds weights for the links of short histories, fitted on `cases`, where validation has not taught those.

    It has not if few of its histories are short, nor on a log of baskets, where it asks for a customer's next weeks.
    """
    bonus = scorer.bonus
    if bonus is None or not len(cases) or (not by_baskets and np.mean(valid.histories.lengths < SHORT) > RARE_SHORT):
        return scorer
    guess = torch.zeros_like(bonus.weights.short_links)
    guess[LINKS.index("walk")] = _spread(scorer, cases) + bonus.item_gains().std()  # Enough to list linked items.
    cases = cases.take(np.flatnonzero(cases.histories.lengths))
    found = _candidates(scorer.with_weights(bonus.weights._replace(short_links=guess)), cases, filter_seen=True)
    if not len(found.histories):
        return scorer

    only_short = bonus.weighted(bonus.weights._replace(scales=bonus.short_scales))
    one_group = found.items.new_zeros(bonus.settings.lags)
    links = _count_features(only_short, found.histories, found.items.clamp(min=0), one_group)[:, :, : len(LINKS)]
    rest = (found.scores - links @ guess).masked_fill(found.items < 0, 0)
    spread = rest.std(1, correction=0).mean().clamp(min=1e-12)
    features = torch.cat([links, rest[:, :, None] / spread], dim=2).cpu()
    prior, least = (torch.tensor([0.0] * len(LINKS) + [of_rest]) for of_rest in (1.0, LEAST_REST))
    fitted = softmax_regression(features, found.items.cpu() >= 0, found.credit, prior, least).to(links.device)
    short_links = fitted[:-1] * spread / fitted[-1]

    if valid.repeat_share() >= RARE_REPEATS:  # A history's own items gain as much as its best linked one, on average.
        own_scales = bonus.short_scales[(found.histories.lengths - 1).clip(max=bonus.settings.lags - 1)]
        short_links[LINKS.index("same")] = (links @ short_links).amax(1).sum() / own_scales.sum().clamp(min=1e-12)
    weights = bonus.weights._replace(short_links=distributed.broadcast(short_links))
    return scorer.with_weights(weights, scorer.weights_alone)


def _candidates(scorer: Scorer, valid: Holdout, filter_seen: bool) -> Candidates:
    scores, items = scorer.rank_distributed(valid.histories, CANDIDATES, filter_seen)
    credit = valid.hits(items) / valid.target_counts[:, None]
    rows, device = np.flatnonzero(credit.any(1)), scorer.model.item_vectors.device
    return Candidates(
        histories=valid.histories.take(rows),
        items=torch.as_tensor(items[rows], device=device),
        scores=torch.as_tensor(scores[rows], device=device),
        credit=torch.from_numpy(credit[rows]).float(),
    )


def _fit(
    scorer: Scorer, valid: Holdout, filter_seen: bool, guess: Weights, groups: Tensor, spread: float | None = None
) -> Weights:
    """`groups` has each age's group. `spread` is the dot product's standard deviation, if there is a network."""
    bonus = scorer.bonus
    assert bonus is not None
    histories, items, _, credit = _candidates(scorer, valid, filter_seen)
    if not len(histories):
        return bonus.weights
    device = items.device
    groups = groups.to(device)
    features = _count_features(bonus, histories, items.clamp(min=0), groups)
    group_means = torch.stack([guess.links[groups == group].mean(0) for group in groups.unique()])
    prior = torch.cat([group_means.flatten(), guess.repeats, guess.popularities]).cpu()
    # Links between items never count against one, so that an index's nearest items and the bonus's hold the best.
    least = torch.full_like(prior, -torch.inf)
    least[: group_means.numel()].view_as(group_means)[:, :-1] = 0
    if spread:
        users = scorer.user_vectors(histories)
        dots = (scorer.model.item_vectors[items] @ users.mT).amax(2, keepdim=True) / spread
        features = torch.cat([features, dots], dim=2)
        prior, least = torch.cat([prior, torch.ones(1)]), torch.cat([least, torch.full((1,), LEAST_NETWORK)])

    fitted = softmax_regression(features.cpu(), items.cpu() >= 0, credit, prior, least)
    fitted = distributed.broadcast((fitted[:-1] * spread / fitted[-1] if spread else fitted).to(device))
    links, repeats, popularities = fitted.split([group_means.numel(), len(REPEATS), len(POPULARITIES)])
    return guess._replace(
        links=links.view_as(group_means)[groups], repeats=repeats.clone(), popularities=popularities.clone()
    )


def _count_features(bonus: Bonus, histories: Sequences, items: Tensor, groups: Tensor) -> Tensor:
    """[users, candidates, features]: the links by group of ages, the repeats and the popularities."""
    n_items, n_groups, device = len(bonus.counts.targets), int(groups.max()) + 1, items.device
    size = max(1, min(SLOTS // n_items, 1024))
    slots = torch.full((size * n_items,), -1, dtype=torch.int32, device=device)
    chunks = []
    for rows in histories.chunks(size):
        chunk, own = histories.take(rows), items[rows[0] : rows[-1] + 1]
        keys = (own + n_items * torch.arange(len(own), device=device)[:, None]).flatten()
        slots[keys] = torch.arange(len(keys), dtype=torch.int32, device=device)

        recent = Events.of(chunk, bonus.settings.lags, device)
        found = slots[recent.owners[:, None] * n_items + bonus.counts.targets.index_select(0, recent.items)]
        events, places = (found >= 0).nonzero(as_tuple=True)
        scales = recent.by_length(bonus.weights.scales)
        strengths = bonus.counts.strengths[recent.items[events], :, places] * scales[events, None]
        links = strengths.new_zeros(len(keys) * n_groups, strengths.shape[1])
        links.index_add_(0, found[events, places] * n_groups + groups[recent.ages[events]], strengths)

        record = Events.of(chunk, bonus.settings.repeats, device)
        found = slots[record.owners * n_items + record.items]
        repeats = links.new_zeros(len(keys), len(REPEATS))
        repeats.index_add_(0, found[found >= 0], bonus.repeat_features(record)[found >= 0])
        slots[keys] = -1
        parts = [links.view(*own.shape, -1), repeats.view(*own.shape, -1), bonus.counts.popularities[own]]
        chunks.append(torch.cat(parts, dim=2))
    return torch.cat(chunks)


def _spread(scorer: Scorer, valid: Holdout) -> float:
    if not len(valid):
        return 1.0
    users = scorer.user_vectors(valid.sample(256).histories)
    return (users[:, 0] @ scorer.model.item_vectors[:4096].T).std(-1).mean().clamp(min=1e-12).item()


def _scaled(weights: Weights, factor: float) -> Weights:
    scaled = {name: getattr(weights, name) * factor for name in ("links", "repeats", "popularities")}
    return weights._replace(**scaled)
