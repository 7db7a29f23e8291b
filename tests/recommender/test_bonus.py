"""The counts, the bonus that they give, and its fitted weights."""

import numpy as np
import pytest
import torch

from bipcl import Interactions, Recommender
from bipcl.data import sparse
from bipcl.scoring import counts
from bipcl.scoring.bonus import HALF_LIFE, REPEATS, SHORT, Bonus, Weights
from bipcl.scoring.counts import LINKS, POPULARITIES, count_events
from bipcl.scoring.regression import softmax_regression
from bipcl.settings import Settings
from bipcl_kernels.topk_scores import fallback
from tests.support.logs import TINY, as_events, repeating_walks, ring_walks, sequences
from tests.support.ops import forget_plans

WALKS = np.random.default_rng(0).integers(19, size=(8, 18)).tolist()
TRAIN = Interactions(range(8), range(20), sequences(*WALKS))  # Item 19 has no event.


def as_dense(found):
    dense = np.zeros((20, 20, len(LINKS)))
    np.add.at(dense, (np.arange(20)[:, None], found.targets.numpy()), found.strengths.mT.float().numpy())
    return dense


@pytest.mark.parametrize("count", [3, 20])
def test_links_follow_their_definitions(monkeypatch, count):
    monkeypatch.setattr(sparse, "ROWS", 7)
    monkeypatch.setattr(sparse, "PAIRS", 200)
    direct, after = np.zeros((2, 20, 20))
    for walk in WALKS:
        for earlier, later in zip(*np.triu_indices(len(walk), 1), strict=True):
            if walk[earlier] != walk[later] and later - earlier <= counts.WINDOW:
                direct[walk[earlier], walk[later]] += later - earlier == 1
                after[walk[earlier], walk[later]] += float(later - earlier) ** -counts.FALL
    step = after + counts.BACKWARD * after.T
    step /= step.sum(1, keepdims=True).clip(1e-9)
    chances = ((1 - counts.SECOND_STEP) * step + counts.SECOND_STEP * step @ step) * (1 - np.eye(20))
    roots = np.sqrt((after + after.T).sum(1)).clip(1e-9)
    tables = [direct, after, after.T, chances / counts.FAINT, (after + after.T) / np.outer(roots, roots) / counts.LOOSE]
    is_kept = chances >= np.sort(chances)[:, -count, None]
    expected = np.stack([*(np.log1p(table) * is_kept for table in tables), np.eye(20)], axis=2)
    np.testing.assert_allclose(as_dense(count_events(TRAIN, count)), expected, rtol=1e-3)


def test_popularity_knows_what_is_recent():
    timed = Interactions.from_columns(np.arange(400) // 2, ["old"] * 200 + ["new"] * 200, np.arange(400))
    old, new = count_events(timed, 1).popularities
    assert old[0] == new[0] and (new[2:] > old[2:]).all()
    first, last = count_events(as_events(dict.fromkeys(range(50), "ab")), 1).popularities
    assert last[POPULARITIES.index("lateness")] > 0 > first[POPULARITIES.index("lateness")]


@pytest.mark.parametrize(("lags", "repeats"), [(3, 7), (9, 99)])
def test_bonus_follows_its_formula(lags, repeats):
    found = count_events(TRAIN, 3)
    weights = Weights(
        torch.randn(lags, len(LINKS)),
        torch.rand(lags),
        torch.randn(len(REPEATS)),
        torch.zeros(5),
        torch.randn(len(LINKS)),
    )
    histories = [[4], [4, 2], [7, 1, 4, 1, 1, 2, 4, 3]]
    bonus = Bonus(found, weights, Settings(lags=lags, repeats=repeats))
    owners, items, gains = bonus.terms(*bonus.events_of(sequences(*histories)))
    actual = torch.zeros(3, 20).index_put_((owners[:, None], items), gains, accumulate=True)
    for history, scores in zip(histories, actual, strict=True):
        recent, record = history[::-1][:lags], np.array(history[::-1][:repeats])
        expected = sum(as_dense(found)[item] @ weights.links[age].numpy() for age, item in enumerate(recent))
        expected *= weights.scales[len(recent) - 1].item()
        fade = max(1 - len(recent) / min(SHORT, lags), 0) / len(recent) ** 0.5
        expected += fade * sum(as_dense(found)[item] @ weights.short_links.numpy() for item in recent)
        for item in set(record):
            ages = np.flatnonzero(record == item)
            lately, popular = (0.5 ** (ages / HALF_LIFE)).sum(), found.popularities[item, 0].item()
            features = [1, np.log(len(ages)), np.log1p(lately), popular]
            expected[item] += weights.repeats.numpy() @ features
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_the_regression_finds_planted_weights_within_their_bounds():
    features, planted = torch.randn(5000, 10, 3), torch.tensor([1.5, -1.0, -1.0])
    credit = torch.eye(10)[(features @ planted).softmax(1).multinomial(1)[:, 0]]
    free, bounded = (
        softmax_regression(features, credit > -1, credit, torch.zeros(3), torch.tensor([0, least, -torch.inf]))
        for least in (-torch.inf, 0)
    )
    torch.testing.assert_close(free, planted, atol=0.1, rtol=0)
    assert bounded[1] == 0 and bounded[2] < 0


def test_strips_and_allowed_items_leave_the_scores_alone(trained, monkeypatch):
    users, allowed = trained.events.user_ids, [f"i{item}" for item in range(0, 100, 3)]
    everything = trained.recommend(users, k=100).set_index(["user_id", "item_id"]).score
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 7)
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 0)
    forget_plans()
    for options in ({}, {"allow": allowed}):
        some = trained.recommend(users, k=5, **options).set_index(["user_id", "item_id"]).score
        np.testing.assert_allclose(some, everything[some.index], atol=1e-4)


def test_weights_follow_whether_people_come_back():
    def fit(walks):
        return Recommender(**TINY, max_steps=40, seen="keep").fit(as_events(walks), progress=False).metrics

    onward, loyal = fit(ring_walks()), fit(repeating_walks())
    assert onward["bonus_weights"]["repeats"]["seen"] < 0 < loyal["bonus_weights"]["repeats"]["seen"]
    assert onward["alone"]["counts"]["test"]["recall@20"] > 0.9
    assert loyal["test"]["mrr@20"] > loyal["alone"]["network"]["test"]["mrr@20"] + 0.05
