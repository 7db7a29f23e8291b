"""Fits `complete` for a model that was saved without it."""

import dataclasses

from ..data.split import split_log
from ..errors import InputError
from ..scoring.bonus_fit import counted_scorer
from ..scoring.completer import Completer
from ..scoring.completer_fit import fit_completer
from ..scoring.fitted import Fitted
from .listing import text_of


def with_completer(fitted: Fitted) -> Fitted:
    """The weights are fitted on a split of the model's own events. What `recommend` gives does not change."""
    if fitted.completer:
        return fitted
    scorer, learnt = fitted.scorer, fitted.learnt_events()
    try:
        split = split_log(learnt, "auto", fitted.settings.baskets)
    except InputError:  # The log is too small to hold anything out.
        return dataclasses.replace(fitted, completer=Completer(scorer, scorer))
    text = None if scorer.text is None else text_of(fitted.items, split.train_events)
    _, completer = fit_completer(counted_scorer(scorer.model, split.train_events, text), split)
    return dataclasses.replace(fitted, completer=completer.recounted(scorer, learnt))
