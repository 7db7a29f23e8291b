import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bipcl import Interactions, Recommender, progress
from bipcl.data.graph import cooccurrence_graph
from bipcl.data.holdout import Holdout
from bipcl.evaluation import results
from bipcl.evaluation.metrics import evaluate, per_user
from bipcl.evaluation.results import Protocol, compare
from bipcl.evaluation.table import format_results, metric_tables
from bipcl.scoring import scorer
from bipcl.scoring.baselines import OwnItemsRanker, PopularRanker, WalkRanker
from bipcl_kernels.topk_scores import fallback
from tests.support.logs import TINY, as_events, ring_walks, sequences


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
    kept, removed = (evaluate(ranker, holdout, 100, filter_seen)[0] for filter_seen in (False, True))
    assert (kept["recall@20"], kept["coverage@20"], removed["recall@20"]) == (0.5, 0.2, 0)
    assert kept["intervals"]["recall@20"] == pytest.approx(1.96 * 0.5 / 20, rel=0.01)
    assert removed["intervals"]["recall@20"] > 0


@given(st.lists(st.lists(st.integers(0, 7), max_size=20), max_size=5), st.integers(1, 10))
def test_own_most_bought(histories, k):
    _, lists = OwnItemsRanker(PopularRanker(np.arange(8))).rank(sequences(*histories), k, filter_seen=False)
    for history, items in zip(histories, lists, strict=True):
        own = sorted(set(history), key=lambda item: (-history.count(item), history[::-1].index(item)))
        assert items.tolist() == [*own, *(item for item in range(7, -1, -1) if item not in own)][:k]


def test_recently_popular():
    events = Interactions.from_columns(
        range(20), ["old"] * 15 + ["older"] * 2 + ["new"] * 3, [*range(2, 17), 0, 1, 20, 21, 22]
    )
    _, lists = PopularRanker.recently(events).rank(sequences([]), 3, filter_seen=False)
    assert events.item_ids[lists[0]].tolist() == ["new", "old", "older"]


@pytest.mark.parametrize(("users", "listed", "outcome"), [(50, 9, "better"), (2, 9, "unclear"), (50, 5, "worse")])
def test_verdict_against_the_best_baseline(users, listed, outcome):
    """Every history is item 3. The targets are item 9, which no baseline lists first, or else item 3 again."""
    train = Interactions.from_columns([0] * 12, [*range(10), 0, 0])
    targets = sequences(*[[9 if listed == 9 else 3]] * users)
    holdout = Holdout(np.arange(users), sequences(*[[3]] * users), targets, targets.lengths)
    model = PopularRanker(np.arange(10) == listed)
    model.counts, model.bonus, model.text = model.counts.astype(int), None, None
    verdict = compare(model, train, None, holdout, Protocol((1,), filter_seen=False, forbids_seen=False))["verdict"]
    assert verdict["outcome"] == outcome and (outcome != "worse" or verdict["baseline"] == "own most bought")


def test_columns_that_repeat_another_are_left_out(trained):
    one_target = Recommender(**TINY, max_steps=1).fit(as_events(ring_walks()), progress=False)
    assert list(metric_tables(one_target.metrics)[0]) == ["recall@20", "ndcg@20", "mrr@20", "coverage@20", "users"]
    assert {"hr@20", "ndcg_paper@20"} < set(metric_tables(trained.metrics)[0])


def test_walk_follows_the_graph():
    train = sequences([0, 1, 2], [2, 3], [3, 4], [5, 6])
    graph = cooccurrence_graph(train, 7, 5).to_torch().to_dense().numpy()
    scores, lists = WalkRanker(train, 7).rank(sequences([0, 1], []), 7, filter_seen=True)
    assert lists.tolist() == [[2, 3, -1, -1, -1, -1, -1], [-1] * 7]
    assert scores[0, :2] == pytest.approx(((0.8 * graph[0] + graph[1]) @ graph)[[2, 3]])


def test_metrics_do_not_depend_on_chunk_sizes(trained, folder, monkeypatch):
    monkeypatch.setattr(scorer, "ENCODED_PLACES", 20)
    monkeypatch.setattr(scorer, "MOST_RANKED_TERMS", 5000)
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 3)
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 0)
    assert trained.evaluate(folder)["test"] == trained.metrics["test"]


def test_a_large_log_is_tested_on_a_stated_sample(trained, folder, monkeypatch):
    monkeypatch.setattr(results, "SCORES", 12 * len(trained.fitted.item_ids))
    monkeypatch.setattr(results, "LEAST_SAMPLE", 5)
    sampled, everyone = trained.evaluate(folder), trained.evaluate(folder, all_users=True)
    rankers = [sampled, *sampled["alone"].values(), *sampled["baselines"].values()]
    assert {ranker["test"]["users"] for ranker in rankers} == {12} and "random 12 of the 20" in format_results(sampled)
    assert everyone["test"] == trained.metrics["test"] and "random" not in format_results(everyone)


def test_a_phase_within_another_counts_once(monkeypatch):
    clock = iter([0, 1, 4, 5, 7, 10])
    monkeypatch.setattr(progress.time, "perf_counter", lambda: next(clock))
    phases = progress.Phases(show_progress=False)
    with phases.timed("steps"):
        for _ in range(2):
            with phases.timed("validation"):
                pass
    monkeypatch.undo()
    assert phases.seconds == {"validation": 5, "steps": 5}
