import csv
import html.parser
import json

import numpy as np
import pandas as pd
import pytest
import torch

from bipcl import InputError, Interactions, Recommender
from bipcl.models.base import Histories
from bipcl.scoring.scorer import Scorer
from bipcl.serving import tables
from tests.support.logs import TINY, as_events, repeating_walks, ring_walks


def items_for(recommender, history, **options):
    return recommender.recommend(histories={"guest": history}, **options).item_id.tolist()


def test_allow_and_block(trained):
    assert items_for(trained, ["i1"], k=10, allow=["i1", "i50", "unknown"], filter_seen=True) == ["i50"]
    everything = items_for(trained, ["i1"], k=100)
    assert items_for(trained, ["i1"], k=5, block=everything[:2]) == everything[2:7]
    assert items_for(trained, ["unknown"], allow=["i3", "i4"], block=["i4"]) == ["i3"]
    assert items_for(trained, ["i1"], allow=[]) == items_for(trained, [], allow=[]) == []


def test_similar_items_are_neighbours_on_the_ring(trained):
    table = trained.similar_items(["i50", "i20"], k=2)
    assert list(table) == ["item_id", "similar_id", "score", "rank"]
    assert all(1 <= abs(int(row.item_id[1:]) - int(row.similar_id[1:])) <= 3 for row in table.itertuples())
    with pytest.raises(InputError, match="Unknown items: 'x'"):
        trained.similar_items(["x"])


@pytest.mark.parametrize("length", [1, 3, 9])
def test_explanation_is_true_to_the_scores(trained, length):
    def score(history, item):
        return trained.recommend(histories={"": history}, allow=[item], filter_seen=False).score[0] if history else 0

    history = [f"i{item}" for item in range(length)]
    explanation = trained.explain(history=history)
    assert explanation.item_id == items_for(trained, history)[0]
    assert explanation.score == pytest.approx(score(history, explanation.item_id), abs=1e-5)
    for row in explanation.history.itertuples():
        assert history[-1 - row.age] == row.item_id
        without = score([item for item in history if item != row.item_id], explanation.item_id)
        assert row.effect == pytest.approx(explanation.score - without, abs=1e-5)
    scorer, (_, coded) = trained.fitted.scorer, trained.fitted.encode({"": history})
    dot = (
        scorer.user_vectors(coded)[0, 0]
        @ scorer.model.item_vectors[trained.fitted.known_items([explanation.item_id])[0]]
    )
    assert explanation.history.bonus.sum() + explanation.popularity == pytest.approx(
        explanation.score - dot.item(), abs=1e-4
    )
    assert len(explanation.intents) == 5 and explanation.intents.contribution.is_monotonic_decreasing


def test_a_bot_is_explained_from_its_recent_events_and_its_repeats(monkeypatch):
    model = Recommender(**TINY, max_steps=5).fit(as_events(repeating_walks()), progress=False)
    items = model.fitted.item_ids[:30].tolist()
    history = [items[at] for at in np.random.default_rng(0).integers(30, size=3000)]

    def score(history):
        return model.recommend(histories={"": history}, allow=items[:1], filter_seen=False).score[0]

    ranked, rank = [], Scorer.rank
    with monkeypatch.context() as patch:
        patch.setattr("bipcl.serving.explain.RANKED_EVENTS", 50_000)
        patch.setattr(Scorer, "rank", lambda self, some, *a, **k: ranked.append(some) or rank(self, some, *a, **k))
        explanation = model.explain(items[0], history=history)
    assert len(ranked) > 1 and max(len(some.items) for some in ranked) <= 50_000
    assert explanation.score == pytest.approx(score(history), rel=1e-4)
    for row in explanation.history.iloc[[0, 1, 40, -1]].itertuples():
        without = score(history[: -1 - row.age] + history[len(history) - row.age :])
        assert row.effect == pytest.approx(explanation.score - without, abs=1e-3)


def test_intent_parts_sum_to_what_the_fusion_adds(trained):
    model = trained.fitted.scorer.model
    items = torch.tensor([[3, 4]], device=model.item_vectors.device)
    histories = Histories(items, items >= 0)
    x = model._encode(histories)
    expected = model.user_vectors(histories) - x / model.user_intents(x)[0].norm()
    torch.testing.assert_close(model.intent_parts(histories).sum(1), expected)


@pytest.mark.parametrize(("name", "read"), [("all.parquet", pd.read_parquet), ("all.csv", pd.read_csv)])
def test_all_users_to_a_file_in_chunks(trained, tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(tables, "WRITTEN_ROWS", 21)
    trained.write_recommendations(tmp_path / name, k=3)
    expected = trained.recommend(trained.fitted.events.user_ids, k=3)
    pd.testing.assert_frame_equal(read(tmp_path / name), expected, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("links", [0, 8])
def test_export_agrees_with_onnxruntime_and_faiss(folder, tmp_path, links):
    faiss, onnxruntime = pytest.importorskip("faiss"), pytest.importorskip("onnxruntime")
    trained = Recommender(**TINY, max_steps=20, links=links).fit(folder, progress=False)
    trained.export(tmp_path)
    ids, vectors = json.loads((tmp_path / "item_ids.json").read_text()), np.load(tmp_path / "item_vectors.npy")
    index, session = faiss.IndexFlatIP(vectors.shape[1]), onnxruntime.InferenceSession(tmp_path / "user_encoder.onnx")
    index.add(vectors)
    histories = [["i5"], ["i1", "i2", "i1"], [f"i{item}" for item in range(40, 80)] * 2]
    for batch, width in ((histories, 90), (histories[:1], 1), (histories[:2], 20)):
        rows = np.array([([-1] * width + [ids.index(item) for item in history])[-width:] for history in batch])
        users, *bonus = session.run(None, {"history": rows})
        assert len(bonus) == (2 if links else 0)
        for at, (history, nearest) in enumerate(zip(batch, index.search(users, min(10 + width, 100))[1], strict=True)):
            items, gains = (x[at] for x in bonus) if bonus else ([], [])
            candidates, places = np.unique(np.append(items, nearest).astype(int), return_inverse=True)
            scores = vectors[candidates] @ users[at]
            np.add.at(scores, places[: len(items)], gains)
            best, ours = np.argsort(-scores)[:10], trained.recommend(histories={"": history}, k=10, filter_seen=False)
            assert [ids[row] for row in candidates[best]] == ours.item_id.tolist()
            np.testing.assert_allclose(scores[best], ours.score, atol=1e-4)


def test_ids_stay_text_in_the_report_and_in_a_spreadsheet(tmp_path, monkeypatch):
    monkeypatch.setattr("bipcl.evaluation.report.SHOWN_ITEMS", 7)
    ids = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "<script>alert(1)</script>", "{{ 7 * 7 }}", "-5", "007"]
    events = as_events({"<b>u</b>": ids, "=v": ids[::-1]})
    recommender = Recommender(**TINY, max_steps=2).fit(events, out=tmp_path, progress=False)

    tags, texts, parser = set(), set(), html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda tag, _: tags.add(tag)), texts.add
    parser.feed((tmp_path / "report.html").read_text())
    assert set(ids) <= texts and "<b>u</b>" not in texts and "svg" in tags and not tags & {"script", "b", "link", "img"}

    recommender.write_recommendations(tmp_path / "out.csv", filter_seen=False)
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert {row["item_id"] for row in written} == {f"'{item}" for item in ids[:4]} | set(ids[4:])
    assert {row["user_id"] for row in written} == {"<b>u</b>", "'=v"}


def test_integer_ids_come_back_as_integers_and_zero_is_an_item(tmp_path):
    pairs = [(int(user[1:]), int(item[1:])) for user, walk in ring_walks().items() for item in walk]
    events = Interactions.from_frame(pd.DataFrame(pairs, columns=["user", "item"]))
    Recommender(**TINY, max_steps=2).fit(events, out=tmp_path, progress=False)
    table = Recommender.load(tmp_path).recommend([0], k=1000, filter_seen=False)
    assert sorted(table.item_id) == list(range(100)) and set(table.user_id) == {0}
