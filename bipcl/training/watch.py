"""What early stopping looks at: the recall of the lists that users would get from the network as it is now."""

from functools import cached_property

from ..data.holdout import Holdout
from ..evaluation.metrics import WATCHED_CUTOFF, watched_recall
from ..scoring.bonus_fit import BonusFit
from ..scoring.scorer import Scorer
from ..settings import Settings
from .plan import Plan

USERS, EVENTS = 5000, 400_000
"""It looks at no more users, and encodes no more events, than this."""


class Watch:
    def __init__(self, plan: Plan, scorer: Scorer) -> None:
        """It fits the counts alone. The network of `scorer` is the one that training changes."""
        self.scorer, self.valid = scorer, watched_users(plan)
        self.bonus_fit = BonusFit(scorer, plan.split.valid) if scorer.bonus else None
        keeps_seen = plan.split.keeps_seen(plan.settings.seen)
        self.filter_choices = [False] if keeps_seen else _filter_choices(plan.settings, self.valid)

    def recall(self) -> float:
        if self.bonus_fit:
            return self._mixed_recall(self.bonus_fit, has_network=True)
        return max(watched_recall(self.scorer, self.valid, choice) for choice in self.filter_choices)

    @cached_property
    def recall_without_network(self) -> float:
        """What the network must add to. It is -1 if the network is all there is."""
        return self._mixed_recall(self.bonus_fit, has_network=False) if self.bonus_fit else -1.0

    def final_scorer(self, has_gained: bool) -> Scorer:
        """With the bonus fitted to the trained network. One that never gained may have to stay in the background."""
        if not self.bonus_fit:
            return self.scorer
        finished, filter_seen = self.bonus_fit.finished(), self.bonus_fit.filter_seen
        if has_gained or not len(valid := self.valid.with_histories()):
            return finished
        if watched_recall(finished, valid, filter_seen) >= self.recall_without_network:
            return finished
        return self.bonus_fit.faintest()

    def _mixed_recall(self, bonus_fit: BonusFit, has_network: bool) -> float:
        if not len(valid := self.valid.with_histories()):
            return 0.0
        found = bonus_fit.likeliest(valid, has_network)
        listed = found.scores.argsort(dim=1, descending=True, stable=True)[:, :WATCHED_CUTOFF]
        return found.credit.gather(1, listed).sum().item() / len(valid)


def watched_users(plan: Plan) -> Holdout:
    mean_events = plan.split.valid.histories.lengths.clip(1, plan.settings.max_history).mean()
    return plan.split.valid.sample(min(USERS, int(EVENTS / mean_events)))


def choose_filter(plan: Plan, scorer: Scorer) -> bool:
    """Whether recommendations will leave out seen items by default."""
    valid = watched_users(plan)
    choices = _filter_choices(plan.settings, valid)
    return choices[0] if len(choices) == 1 else max(choices, key=lambda choice: watched_recall(scorer, valid, choice))


def _filter_choices(settings: Settings, valid: Holdout) -> list[bool]:
    """Removing seen items can only hurt where people come back to them."""
    if settings.seen != "auto":
        return [settings.seen == "remove"]
    return [True, False] if valid.repeat_share() else [True]
