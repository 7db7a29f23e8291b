"""Gives text to a model that was trained without any."""

import dataclasses

import torch

from ..data.split import split_log
from ..errors import InputError
from ..scoring.bonus import Weights
from ..scoring.bonus_fit import BonusFit, counted_scorer
from ..scoring.counts import LINKS, POPULARITIES
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from .late_completer import with_completer
from .listing import text_of, with_new_items


def with_text(old: Fitted) -> Fitted:
    """The text's weights are fitted on a split of the model's own events, and the other weights stay.

    The network has learnt those events, so it is left out of that fit. The blend knows no text, and is dropped.
    """
    model, bonus, alone = old.scorer.model, old.scorer.bonus, old.scorer.weights_alone
    assert bonus is not None and alone is not None
    catalogue = with_new_items(old.trained_ids, old.items, None)
    learnt = old.events.first(old.learnt_counts).in_catalogue(catalogue)
    scorer = counted_scorer(model, learnt, text_of(old.items, learnt))
    try:
        split = split_log(learnt, "auto", model.settings.baskets)
    except InputError:  # The log is too small to hold anything out.
        fitted = _weights_of(scorer)
    else:
        fitted = BonusFit(
            counted_scorer(model, split.train_events, text_of(old.items, split.train_events)), split.valid
        ).alone
    links, terms = fitted.links[:, len(LINKS) :], fitted.popularities[len(POPULARITIES) :]
    factor = _size(bonus.weights) / _size(alone)
    scorer = scorer.with_weights(bonus.weights.with_text(factor * links, factor * terms), alone.with_text(links, terms))
    return with_completer(dataclasses.replace(old, scorer=scorer, completer=None, new_ids=catalogue[model.n_items :]))


def _weights_of(scorer: Scorer) -> Weights:
    assert scorer.bonus is not None
    return scorer.bonus.weights


def _size(weights: Weights) -> float:
    return torch.cat([weights.links[0], weights.popularities]).norm().clamp(min=1e-12).item()
