"""The links, the bonus that they give, and its fitted weights."""

import numpy as np
import pytest
import torch

from bipcl import Recommender
from bipcl.models.base import Histories
from bipcl.scoring import links
from bipcl.scoring.bonus import DECAY, Bonus
from bipcl_kernels.topk_scores import fallback
from tests.support.logs import TINY, as_events, repeating_walks, ring_walks, sequences
from tests.support.ops import forget_plans


def as_dense(targets, strengths):
    dense = np.zeros((len(targets),) * 2)
    np.add.at(dense, (np.arange(len(targets))[:, None], targets), strengths)
    return dense


@pytest.mark.parametrize("count", [3, 20])
def test_links_are_the_likeliest_ends_of_the_walk(monkeypatch, count):
    monkeypatch.setattr(links, "ROWS", 7)
    walks = np.random.default_rng(0).integers(19, size=(8, 14)).tolist()  # Item 19 has no edge.
    counts = np.zeros((20, 20))
    for walk in walks:
        for earlier, later in zip(*np.triu_indices(len(walk), 1), strict=True):
            counts[walk[earlier], walk[later]] += max(0, links.WINDOW - (later - earlier))
    counts = (counts + links.BACKWARD * counts.T) * (1 - np.eye(20))
    step = counts / counts.sum(1, keepdims=True).clip(1e-9)
    chances = ((1 - links.SECOND_STEP) * step + links.SECOND_STEP * step @ step) * (1 - np.eye(20))
    chances *= chances >= np.sort(chances)[:, -count, None]
    actual = as_dense(*links.strongest_links(sequences(*walks), 20, count))
    np.testing.assert_allclose(actual, np.log1p(chances / links.FAINT), rtol=1e-3)


def test_bonus_of_a_history_with_a_repeat():
    bonus = Bonus(
        torch.tensor([[1], [2], [0]]).int(), torch.tensor([[4.0], [5], [6]]).half(), torch.tensor([2.0, -3, 7])
    )
    scores, history = torch.zeros(3, 1), Histories(torch.tensor([[0, 1, 0, 2]]), torch.tensor([[1, 1, 1, 0]]).bool())
    _, items, gains = bonus.terms(history, None)
    scores[:, 0].index_add_(0, items.flatten(), gains.flatten())
    zero, one = np.array([1 + DECAY**2, DECAY]) / (1 + DECAY + DECAY**2)
    assert scores[:, 0].tolist() == pytest.approx([7 * zero - 3, 7 * one - 3 + 2 * 4 * zero, 2 * 5 * one], abs=1e-5)


def test_strips_and_allowed_items_leave_the_scores_alone(trained, monkeypatch):
    users, allowed = trained.fitted.events.user_ids, [f"i{item}" for item in range(0, 100, 3)]
    everything = trained.recommend(users, k=100).set_index(["user_id", "item_id"]).score
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 7)
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 0)
    forget_plans()
    for options in ({}, {"allow": allowed}):
        some = trained.recommend(users, k=5, **options).set_index(["user_id", "item_id"]).score
        np.testing.assert_allclose(some, everything[some.index], atol=1e-4)


def test_weights_follow_whether_people_come_back():
    def fit(walks, **settings):
        return Recommender(**TINY, max_steps=40, seen="keep", **settings).fit(as_events(walks), progress=False).metrics

    onward, loyal = fit(ring_walks()), fit(repeating_walks())
    assert onward["bonus_weights"]["repeat"] < 0 < onward["bonus_weights"]["link"]
    assert loyal["bonus_weights"]["repeat"] > 0
    assert loyal["test"]["mrr@20"] > fit(repeating_walks(), links=0)["test"]["mrr@20"] + 0.05
