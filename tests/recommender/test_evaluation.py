import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bipcl.data.graph import cooccurrence_graph
from bipcl.data.split import Holdout
from bipcl.evaluation.metrics import evaluate, per_user
from bipcl.scoring import scorer
from bipcl.scoring.baselines import WalkRanker
from bipcl.scoring.scorer import PopularRanker
from bipcl_kernels.topk_scores import fallback
from tests.support.logs import sequences


def test_five_targets_and_one_hit_at_the_top():
    holdout = Holdout(np.arange(2), sequences([0], [0]), sequences([1, 50, 51, 52, 53], [2, 4]), np.array([5, 3]))
    metrics = per_user(np.array([[1, 2, 3, 4], [1, 2, -1, -1]]), holdout, (1, 20))
    assert metrics["ndcg@20"][0] == pytest.approx(0.339, abs=1e-3)
    assert metrics["ndcg_paper@20"] == pytest.approx([1, 1 / np.log2(3)])
    assert metrics["recall@20"] == pytest.approx([1 / 5, 1 / 3])
    assert metrics["mrr@20"].tolist() == [1, 0.5]
    assert metrics["hr@1"].tolist() == [1, 0]


@given(st.lists(st.lists(st.integers(0, 7), max_size=20), max_size=5), st.integers(1, 10), st.booleans())
def test_most_popular(histories, k, filter_seen):
    counts = np.array([3, 9, 1, 4, 4, 7, 0, 2])
    _, lists = PopularRanker(counts).rank(sequences(*histories), k, filter_seen)
    for history, items in zip(histories, lists, strict=True):
        expected = [item for item in [1, 5, 3, 4, 0, 7, 2, 6] if not (filter_seen and item in history)]
        assert items[items >= 0].tolist() == expected[:k]


def test_intervals_coverage_and_a_target_that_was_seen():
    holdout = Holdout(np.arange(400), sequences(*[[0, 1]] * 400), sequences(*[[0], [99]] * 200), np.ones(400, int))
    ranker = PopularRanker(np.arange(100, 0, -1))
    kept, removed = (evaluate(ranker, holdout, 100, filter_seen) for filter_seen in (False, True))
    assert (kept["recall@20"], kept["coverage@20"], removed["recall@20"]) == (0.5, 0.2, 0)
    assert kept["intervals"]["recall@20"] == pytest.approx(1.96 * 0.5 / 20, rel=0.01)
    assert removed["intervals"]["recall@20"] > 0


def test_walk_follows_the_graph():
    train = sequences([0, 1, 2], [2, 3], [3, 4], [5, 6])
    graph = cooccurrence_graph(train, 7, 5).to_torch().to_dense().numpy()
    scores, lists = WalkRanker(train, 7).rank(sequences([0, 1], []), 7, filter_seen=True)
    assert lists.tolist() == [[2, 3, -1, -1, -1, -1, -1], [-1] * 7]
    assert scores[0, :2] == pytest.approx(((0.8 * graph[0] + graph[1]) @ graph)[[2, 3]])


def test_metrics_do_not_depend_on_chunk_sizes(trained, folder, monkeypatch):
    monkeypatch.setattr(scorer, "ENCODED_PLACES", 20)
    monkeypatch.setattr(scorer, "RANKED_PLACES", 50)
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 3)
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 0)
    assert trained.evaluate(folder)["test"] == trained.metrics["test"]
