import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bipcl.data.split import Holdout
from bipcl.evaluation.metrics import per_user
from bipcl.serving.rankers import PopularRanker
from tests.support.logs import sequences


def test_five_targets_and_one_hit_at_the_top():
    holdout = Holdout(sequences([0], [0]), sequences([1, 50, 51, 52, 53], [2, 4]), np.array([5, 3]))
    metrics = per_user(np.array([[1, 2, 3, 4], [1, 2, -1, -1]]), holdout, (1, 20))
    assert metrics["ndcg@20"][0] == pytest.approx(0.339, abs=1e-3)
    assert metrics["ndcg_paper@20"] == pytest.approx([1, 1 / np.log2(3)])
    assert metrics["recall@20"] == pytest.approx([1 / 5, 1 / 3])
    assert metrics["hr@1"].tolist() == [1, 0]


@given(st.lists(st.lists(st.integers(0, 7), max_size=20), max_size=5), st.integers(1, 10), st.booleans())
def test_most_popular(histories, k, filter_seen):
    counts = np.array([3, 9, 1, 4, 4, 7, 0, 2])
    _, lists = PopularRanker(counts).rank(sequences(*histories), k, filter_seen)
    for history, items in zip(histories, lists, strict=True):
        expected = [item for item in [1, 5, 3, 4, 0, 7, 2, 6] if not (filter_seen and item in history)]
        assert items[items >= 0].tolist() == expected[:k]
