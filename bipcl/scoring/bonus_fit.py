"""Fits the bonus's weights: a softmax regression over each validation user's likeliest items.

Training events cannot teach them, since there every target is among its own history's links.
"""

import numpy as np
import torch
import torch.nn.functional as F

from .. import distributed
from ..data.holdout import Holdout
from ..data.interactions import Interactions
from ..models.base import Model
from ..settings import Settings
from .baselines import PopularRanker
from .bonus import REPEATS, SHORT, Bonus, Weights, with_text_guess
from .candidates import Candidates, candidate_features, find_candidates
from .counts import LINKS, POPULARITIES, Counts, count_events
from .regression import softmax_regression
from .scorer import Scorer

USERS = 12_000
EVENTS = 150_000
"""The most users, and the most of their recent events, that a fit looks at."""
FEW_USERS = 600
"""Enough for a rough fit, whose purpose is to bring the right items among the candidates."""
RANDOM_CANDIDATES = 20
"""Beside the likeliest. Without them, weights may order those well and yet lift unlikely items above all."""
AGE_GROUPS = (0, 1, 2, 3, 5, 8, 16, 32, 64)
"""Where each group of ages begins. The events of one group share their links' weights."""
LEAST_NETWORK = 0.02
"""The dot product keeps at least this weight, per standard deviation, since the others are given relative to it."""
RARE_REPEATS, NEVER_AGAIN = 0.005, -30.0
"""If a smaller share of the targets are seen items, their weight is set and not fitted."""
RARE_SHORT, LEAST_REST = 0.1, 0.1
"""Below this share of short histories, validation has not taught their weights. Their other terms keep this weight."""


def counted_scorer(model: Model, train: Interactions, text: Counts | None = None) -> Scorer:
    """Counts all that the score takes from events directly. The bonus's weights are a first guess."""
    settings, device = model.settings, model.item_vectors.device
    popular = PopularRanker.now(train)
    if not settings.links:
        return Scorer(model, popular)
    counts, guess = count_events(train, settings.links), _first_guess(settings.lags)
    if text is not None:
        guess = with_text_guess(guess, guess.links[:, LINKS.index("walk")])
    bonus = Bonus(counts, Weights(*(weight.to(device) for weight in guess)), settings, text)
    return Scorer(model, popular, bonus.mapped(lambda x: x.to(device)))


def _first_guess(lags: int) -> Weights:
    """It needs only to bring likely items among the candidates. The scales stay: a long history's links count less."""
    shares, links, repeats = 0.85 ** torch.arange(lags), torch.zeros(lags, len(LINKS)), torch.zeros(len(REPEATS))
    links[:, LINKS.index("walk")] = shares
    repeats[[REPEATS.index("seen"), REPEATS.index("count")]] = 2.0
    return Weights(links, shares.cumsum(0).rsqrt(), repeats, torch.zeros(len(POPULARITIES)), torch.zeros(len(LINKS)))


def skips_seen(settings: Settings, valid: Holdout) -> bool:
    """Seen items that are no targets would only crowd out the candidates that teach something."""
    return bool(settings.seen == "remove" or valid.repeat_share() < RARE_REPEATS)


class BonusFit:
    """Fits the counts alone at once, and later with the network. Each fit's ranking gives the candidates of the next.

    Without `by_age`, all events of a history share their links' weights.
    """

    def __init__(self, scorer: Scorer, valid: Holdout, by_age: bool = True) -> None:
        assert scorer.bonus is not None
        settings, self.guess = scorer.bonus.settings, scorer.bonus.weights
        firsts = torch.tensor(AGE_GROUPS if by_age else [0])
        self.groups = (torch.bucketize(torch.arange(settings.lags), firsts, right=True) - 1).to(self.guess.links.device)
        """Each age's group."""
        valid = valid.with_histories()
        mean_events = valid.histories.lengths.clip(max=settings.lags).mean() if len(valid) else 1
        self.valid = valid.sample(min(USERS, int(EVENTS / mean_events)))
        nobody_returns = self.valid.repeat_share() < RARE_REPEATS
        self.filter_seen = skips_seen(settings, self.valid)
        if self.filter_seen:
            repeats = torch.zeros_like(self.guess.repeats)
            repeats[REPEATS.index("seen")] = NEVER_AGAIN * nobody_returns
            self.guess = self.guess._replace(repeats=repeats)

        alone = self.guess
        for users in (*[self.valid.sample(len(self.valid) // 8 + FEW_USERS)] * 2, self.valid):
            alone = self._fit(scorer.with_weights(alone, alone).counts_alone(), users)
            # Seen items that have sunk are no longer there to teach their weights.
            self.guess = self.guess._replace(repeats=alone.repeats)
        self.scorer, self.alone = scorer.with_weights(alone, alone), alone

    def finished(self) -> Scorer:
        """With the weights for the network as it is now, if there is one."""
        if not self.scorer.has_network:
            return self.scorer
        spread = _spread(self.scorer, self.valid)
        return self.scorer.with_weights(self._fit(self._rough_mix(spread), self.valid, spread), self.alone)

    def faintest(self) -> Scorer:
        """The counts' own weights, with as little of the network as a scorer can have."""
        return self._mix(_spread(self.scorer, self.valid) / LEAST_NETWORK)

    def likeliest(self, valid: Holdout, has_network: bool) -> Candidates:
        """Nearly the lists of `finished`, for about the cost of one ranking: only the network's weight is fitted."""
        if not has_network:
            return find_candidates(self.scorer.counts_alone(), valid, self.filter_seen)
        spread = _spread(self.scorer, self.valid)
        found = find_candidates(self._rough_mix(spread), valid, self.filter_seen)
        counts = (found.scores - found.dots) * _count_factor(found, spread)
        return found._replace(scores=(counts + found.dots).where(found.items >= 0, -torch.inf))

    def _mix(self, factor: float) -> Scorer:
        """The dot product, plus `factor` times the score of the counts alone."""
        return self.scorer.with_weights(self.alone.scaled(factor), self.alone)

    def _rough_mix(self, spread: float) -> Scorer:
        """`spread` is the dot product's standard deviation. At first, that is worth one logit of the counts."""
        if not len(self.valid):
            return self._mix(spread)
        found = find_candidates(self._mix(spread), self.valid.sample(FEW_USERS), self.filter_seen)
        return self._mix(spread * _count_factor(found, spread))

    def _fit(self, scorer: Scorer, valid: Holdout, spread: float | None = None) -> Weights:
        """`spread` is the dot product's standard deviation, if there is a network."""
        bonus, guess, groups = scorer.bonus, self.guess, self.groups
        assert bonus is not None
        found = find_candidates(scorer, valid, self.filter_seen, RANDOM_CANDIDATES) if len(valid) else None
        if found is None or not len(found.histories):
            return bonus.weights
        features = candidate_features(bonus, found, groups)
        group_means = torch.stack([guess.links[groups == group].mean(0) for group in groups.unique()])
        prior = torch.cat([group_means.flatten(), guess.repeats, guess.popularities])
        # Links between items never count against one, so that an index's nearest items and the bonus's hold the best.
        least = torch.full_like(prior, -torch.inf)
        least_links = least[: group_means.numel()].view_as(group_means).zero_()
        least_links[:, LINKS.index("same")] = -torch.inf
        if spread:
            features = torch.cat([features, found.dots[:, :, None] / spread], dim=2)
            prior, least = F.pad(prior, (0, 1), value=1), F.pad(least, (0, 1), value=LEAST_NETWORK)

        fitted = softmax_regression(features, found.items >= 0, found.credit, prior, least)
        fitted = distributed.broadcast(fitted[:-1] * spread / fitted[-1] if spread else fitted)
        links, repeats, popularities = fitted.split([group_means.numel(), len(REPEATS), len(guess.popularities)])
        return guess._replace(
            links=links.view_as(group_means)[groups], repeats=repeats.clone(), popularities=popularities.clone()
        )


@torch.no_grad()
def fit_short_links(scorer: Scorer, valid: Holdout, cases: Holdout, by_baskets: bool) -> Scorer:
    """Adds weights for the links of short histories, fitted on `cases`, where validation has not taught those.

    It has not if few of its histories are short, nor on a log of baskets, where it asks for a customer's next weeks.
    """
    bonus, cases = scorer.bonus, cases.with_histories()
    if bonus is None or not len(cases) or (not by_baskets and np.mean(valid.histories.lengths < SHORT) > RARE_SHORT):
        return scorer
    guess = torch.zeros_like(bonus.weights.short_links)
    guess[LINKS.index("walk")] = _spread(scorer, cases) + bonus.item_gains().std()  # Enough to list linked items.
    found = find_candidates(scorer.with_weights(bonus.weights._replace(short_links=guess)), cases, filter_seen=True)
    if not len(found.histories):
        return scorer

    only_short = bonus.weighted(bonus.weights._replace(scales=bonus.short_scales))
    one_group = found.items.new_zeros(bonus.settings.lags)
    links = candidate_features(only_short, found, one_group)[:, :, : len(guess)]
    rest = (found.scores - links @ guess).masked_fill(found.items < 0, 0)
    spread = rest.std(1, correction=0).mean().clamp(min=1e-12)
    features = torch.cat([links, rest[:, :, None] / spread], dim=2)
    prior, least = (links.new_tensor([0.0] * len(guess) + [of_rest]) for of_rest in (1.0, LEAST_REST))
    fitted = softmax_regression(features, found.items >= 0, found.credit, prior, least)
    short_links = fitted[:-1] * spread / fitted[-1]

    if valid.repeat_share() >= RARE_REPEATS:  # A history's own items gain as much as its best linked one, on average.
        own_scales = bonus.short_scales[(found.histories.lengths - 1).clip(max=bonus.settings.lags - 1)]
        short_links[LINKS.index("same")] = (links @ short_links).amax(1).sum() / own_scales.sum().clamp(min=1e-12)
    weights = bonus.weights._replace(short_links=distributed.broadcast(short_links))
    return scorer.with_weights(weights, scorer.weights_alone)


def _count_factor(found: Candidates, spread: float) -> float:
    """By how much to multiply the counts' part of the candidates' scores."""
    if not len(found.histories):
        return 1.0
    is_item = found.items >= 0
    counts = (found.scores - found.dots).where(is_item, 0)
    scale = counts.std(1, correction=0).mean().clamp(min=1e-12)
    features = torch.stack([counts / scale, found.dots / spread], dim=2)
    prior, least = features.new_ones(2), features.new_full((2,), LEAST_NETWORK)
    of_counts, of_network = distributed.broadcast(softmax_regression(features, is_item, found.credit, prior, least))
    return float(of_counts / scale / (of_network / spread))


def _spread(scorer: Scorer, valid: Holdout) -> float:
    if not len(valid):
        return 1.0
    users = scorer.user_vectors(valid.sample(256).histories)
    return (users[:, 0] @ scorer.model.item_vectors[:4096].T).std(-1).mean().clamp(min=1e-12).item()
