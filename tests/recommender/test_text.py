"""A model with an item table."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from bipcl import InputError, Interactions, Recommender
from bipcl.cli import main
from bipcl.data.holdout import Holdout
from bipcl.evaluation.item_kinds import ItemKinds
from tests.support.items import products, purchases, themes_of
from tests.support.logs import TINY, sequences

USERS = [f"u{user}" for user in range(100)]


def fit(log=None, items=None, **settings):
    log = purchases() if log is None else log
    return Recommender(**TINY | {"max_steps": 20} | settings).fit(log, items=items, progress=False)


def copy_of(model, folder):
    model.save(folder)
    return Recommender.load(folder)


def share_in_theme(lists):
    return np.mean(np.array(themes_of(lists.item_id)) == themes_of(lists.iloc[:, 0]))


@pytest.fixture(scope="module")
def model():
    return fit(items=products())


@pytest.fixture(scope="module")
def plain():
    return fit()


def test_text_finds_new_items_and_raises_recall(model, plain):
    with_text, without = model.metrics["test"], plain.metrics["test"]
    assert without["new_item_recall@20"] == 0 and with_text["new_item_recall@20"] > 0.5
    assert with_text["recall@20"] > without["recall@20"] + 0.05
    assert "most alike" in model.metrics["baselines"] and "most alike" not in plain.metrics["baselines"]
    assert plain.fitted.scorer.text is None and "item_name" not in plain.recommend(["u0"])


def test_a_new_item_is_ranked_completed_found_and_explained(model):
    new = ["pchess29", "pyoga29"]
    assert set(new) <= set(model.fitted.new_ids) and not set(new) & set(model.events.item_ids)
    baskets = {item: [item] for item in new}
    assert share_in_theme(model.recommend(histories=baskets, k=5)) == 1
    assert share_in_theme(model.complete(baskets, k=5)) == 1
    assert set(themes_of(model.similar_items(new[:1], k=3).similar_id)) == {"chess"}
    listed = model.recommend(["u2"], allow=new)
    assert listed.item_id.tolist() == new and "chess kit" in listed.item_name[0]
    assert model.explain("pchess29", user="u2").score == pytest.approx(listed.score[0], abs=1e-5)


def test_it_is_saved_whole(model, tmp_path):
    loaded = copy_of(model, tmp_path)
    for call in (
        lambda m: m.recommend(USERS, where="price<50"),
        lambda m: m.complete({"a": ["pchess29"], "b": ["pchess3", "pyoga4"]}),
        lambda m: m.similar_items(["pchess29"]),
    ):
        pd.testing.assert_frame_equal(call(loaded), call(model))


def test_where_filters_every_list(model):
    frame = products().set_index("item_id")
    wanted = frame.index[frame.category.str.startswith("Outdoor") & (frame.price < 50)]
    for call in (
        lambda **how: model.recommend(USERS[:5], **how),
        lambda **how: model.recommend(histories={"nobody": []}, **how),
        lambda **how: model.complete({"a": ["pchess3"]}, **how),
        lambda **how: model.similar_items(["pchess3"], **how),
    ):
        filtered = call(where=["category=outdoor", "price<50"])
        assert len(filtered) >= 10
        pd.testing.assert_frame_equal(filtered, call(allow=wanted))


def test_where_needs_a_table(plain):
    with pytest.raises(InputError, match="needs an item table"):
        plain.recommend(["u0"], where="price<5")


def test_neither_ids_nor_row_order_are_features(model):
    frame = products().sample(frac=1, random_state=0)
    renamed = {item: f"x{at}" for at, item in enumerate(frame.item_id)}
    other = fit(purchases().replace({"item": renamed}), frame.replace({"item_id": renamed}))
    ours, theirs = model.recommend(USERS), other.recommend(USERS)
    np.testing.assert_allclose(ours.score, theirs.score, atol=1e-3)
    assert np.mean(ours.item_name == theirs.item_name) > 0.98


@pytest.mark.parametrize("has_table", [True, False])
def test_the_test_period_reaches_nothing_that_is_learnt(has_table):
    log, changed = purchases(), purchases()
    is_late = log.time >= log.time.quantile(0.92)
    changed.loc[is_late, "item"] = np.resize(["pchess29", "pyoga28", "pchess1"], is_late.sum())
    names = products().set_index("item_id").title.to_dict()
    first, second = (
        fit(Interactions.from_frame(events, names=names), products() if has_table else None, refit=False).fitted
        for events in (log, changed)
    )
    assert first.item_ids.equals(second.item_ids) and bool(len(first.new_ids)) == has_table
    for ours, theirs in zip(*([*f.scorer.bonus.weights, *f.scorer.text] for f in (first, second)), strict=True):
        assert torch.equal(ours, theirs)
    assert torch.equal(first.scorer.item_vectors, second.scorer.item_vectors)


def test_dead_stock_does_not_flood_the_lists():
    dead = products(per_theme=100, seed=1, prefix="dead")
    lists = fit(purchases(launches=False), pd.concat([products(), dead])).recommend(USERS, k=10)
    assert lists.item_id.str.startswith("dead").mean() < 0.01


def test_the_day_on_sale_tells_new_items_from_dead_and_future_ones():
    log, dead = purchases(), products(seed=1, prefix="dead").assign(launched=pd.Timestamp("2020-01-01"))
    live = products().assign(launched=lambda frame: frame.item_id.map(log.groupby("item").time.min()))
    live["launched"] = live.launched.fillna(log.time.max()).mask(live.item_id == "pchess29", pd.Timestamp("2200-01-01"))
    dated, undated = (fit(log, pd.concat([live, dead])[columns]) for columns in (live.columns, live.columns[:-1]))
    assert dated.metrics["test"]["new_item_recall@20"] > undated.metrics["test"]["new_item_recall@20"] + 0.1
    assert dated.recommend(USERS, k=10).item_id.str.startswith("dead").mean() < 0.01
    assert "pchess29" not in dated.fitted.item_ids and dated.metrics["items"]["not_listed"] == 1
    dated.update(items=pd.DataFrame({"item_id": ["pchess29"], "launched": [log.time.max()]}))
    assert "pchess29" in set(dated.recommend(["u2"]).item_id)


def test_an_item_that_stays_unsold_sinks(model, tmp_path):
    model, log = copy_of(model, tmp_path), purchases()

    def popularity():
        return model.explain("pchess29", user="u2").popularity

    before = popularity()
    model.update(log.assign(time=log.time + pd.Timedelta(days=100)), steps=1, force=True, progress=False)
    assert popularity() < before - 2 * abs(model.metrics["bonus_weights"]["popularity"]["unsold"]) < before


def test_update_adds_and_changes_items_without_training(model, tmp_path):
    updated = copy_of(model, tmp_path)
    rows = {"item_id": ["fresh", "pyoga29"], "title": ["red chess kit 3", "blue chess kit 4"], "category": "Chess"}
    updated.update(items=pd.DataFrame(rows))
    assert updated.metrics["update"]["item_rows"] == {"added": 1, "replaced": 1}
    assert torch.equal(updated.fitted.scorer.model.item_vectors, model.fitted.scorer.model.item_vectors)
    assert {"fresh", "pyoga29"} <= set(updated.recommend(["u2"], k=30).item_id)
    assert len(updated.recommend(["u2"], allow=["pyoga29", "fresh"], where="price>0")) == 1

    sale = pd.DataFrame({"user": "u2", "item": ["fresh"], "time": pd.Timestamp("2024-06-01")})
    updated.update(sale, items=pd.DataFrame({"item_id": ["newer"], "title": "chess kit"}), steps=1, progress=False)
    assert "fresh" in updated.fitted.trained_ids and "newer" in updated.fitted.new_ids


def test_a_model_without_text_can_be_given_some(plain, tmp_path):
    updated = copy_of(copy_of(plain, tmp_path).update(items=products()), tmp_path)
    assert share_in_theme(updated.recommend(histories={"chess": ["pchess29"]}, k=5)) == 1
    assert share_in_theme(updated.complete({"chess": ["pchess29"]}, k=5)) == 1
    assert updated.recommend(USERS).item_id.isin(updated.fitted.new_ids).any()


def test_a_refused_table_changes_nothing(plain, tmp_path):
    strangers, model = products(prefix="other"), copy_of(plain, tmp_path)
    for call in (lambda: fit(items=strangers), lambda: model.update(items=strangers)):
        with pytest.raises(InputError, match="No id of the item table is in the log"):
            call()
    with pytest.raises(InputError, match="Pass a newer log"):
        model.update()
    assert model.items is None


def test_forget_erases_rows(model, tmp_path):
    model = copy_of(copy_of(model, tmp_path).forget(items=["pchess29", "pchess10"]), tmp_path)
    assert model.metrics["forgotten"]["items"] == 2
    assert not {"pchess29", "pchess10"} & {*model.items.ids, *model.fitted.item_ids}
    assert len(model.recommend(["u2"])) == 20


def test_ids_match_by_the_usual_rule_and_items_may_lack_rows():
    log, frame = purchases(), products()
    numbers = {item: at for at, item in enumerate(frame.item_id)}
    frame = frame.assign(item_id=[f"{at}.0" for at in range(len(frame))], title=frame.title.where(frame.price > 20))
    model = fit(log.assign(item=log.item.map(numbers)), frame[20:])
    assert model.recommend(["u0"]).item_id.dtype.kind == "i" and numbers["pchess29"] in model.fitted.item_ids
    assert model.metrics["items"]["without_row"] == np.isin(np.arange(20), model.events.item_ids).sum() > 0


def test_vectors_serve_in_place_of_words():
    frame = products()
    vectors = np.eye(10)[np.arange(300) // 30] + np.random.default_rng(0).normal(0, 0.1, (300, 10)) + 5
    model = fit(items=pd.DataFrame({"id": frame.item_id, "embedding": list(vectors)}))
    assert model.metrics["test"]["new_item_recall@20"] > 0.5


def test_dsie_gains_too_and_the_paper_preset_only_filters():
    options = {"items": products(), "progress": False}
    dsie = Recommender("dsie", dim=16, batch_size=32, max_steps=5).fit(purchases(), **options)
    assert dsie.metrics["test"]["new_item_recall@20"] > 0.5
    paper = Recommender(preset="paper", **TINY, max_steps=5).fit(purchases(), **options)
    assert not len(paper.fitted.new_ids) and set(themes_of(paper.recommend(["u0"], where="category=Yoga").item_id)) == {
        "yoga"
    }


def test_novelty_and_recall_on_new_items():
    kinds = ItemKinds(np.array([False, False, True, True, False]), sequences([0], [0, 1], [1], [2], []))
    holdout = Holdout(np.arange(2), sequences([0], [4]), sequences([1, 2], [3]), np.array([3, 1]))
    assert kinds.measure(np.array([[1, 2, 4], [0, 1, -1]]), holdout, (3,)) == {
        "new_item_recall@3": 1 / 3,
        "known_item_recall@3": 1,
        "new_item_share@3": 1 / 5,
        "novelty@3": 3 / 4,
    }


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def run(command):
        assert not main(command.split())
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    purchases().rename(columns={"item": "Code"}).assign(paid=1).to_csv("log.csv", index=False)
    products().rename(columns={"item_id": "Code"}).to_csv("items.csv", index=False)
    (tmp_path / "more.csv").write_text("Code,title,category\nfresh,=red chess kit,Chess\n")
    given = "log.csv --item Code --items items.csv"
    assert "The category, and text: 'category'" in run(f"inspect {given}")
    assert json.loads(run(f"inspect {given} --items-category= --json"))["item_table"]["roles"]["category"] == "text"
    output = run(f"train {given} --out run --max-steps 5 --set dim=16")
    assert "New items, which had no event" in output and "Novelty, as we define it" in output
    assert "1 added, 0 replaced" in run("update run --items more.csv --out run --overwrite")
    for command in ("recommend run --users u2", "complete run --basket pyoga3", "similar run pyoga3"):
        assert len(lines := run(f"{command} --where category=Chess --where price=").splitlines()) == 2
        assert "fresh" in lines[1]
    run("recommend run --histories log.csv --item Code --where paid>0 --where price= --out lists.csv")
    assert set(pd.read_csv("lists.csv").item_name) == {"'=red chess kit"}
