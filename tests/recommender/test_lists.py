"""The lists of a shop: baskets, product pages, visitors and e-mails."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from bipcl import InputError, Interactions, Recommender
from bipcl.cli import main
from bipcl.data.baskets import completion_cases, has_baskets
from bipcl.data.holdout import Holdout
from bipcl.data.sequences import Sequences
from bipcl.evaluation.metrics import evaluate
from bipcl.evaluation.table import format_results
from bipcl.scoring.baselines import CosineRanker, PopularRanker
from bipcl.scoring.catalogue import Catalogue
from tests.support.logs import TINY, histories, sequences, shop, themed_shop


def fit(log, **settings):
    return Recommender(**TINY, max_steps=20, **settings).fit(log, progress=False)


def themes(table):
    return table.item_id.str.partition("-")[0]


@pytest.fixture(scope="module")
def themed():
    return fit(themed_shop())


@pytest.fixture(scope="module")
def loyal():
    return fit(shop())


def test_a_product_page_shows_the_products_own_theme(themed):
    pages = themed.complete({item: [item] for item in themed.fitted.item_ids if item.startswith("t")}, k=5)
    assert list(pages) == ["basket_id", "item_id", "score", "rank", "source"]
    assert (pages.basket_id != pages.item_id).all()
    assert (themes(pages) == pages.basket_id.str.partition("-")[0]).mean() > 0.75


def test_no_bestseller_is_on_most_product_pages():
    log = shop(customers=200, items=300, basket_size=6)
    log.loc[::12, "item"] = 1
    fitted = fit(log).fitted
    completer, pages = fitted.completer, Sequences.of_each(np.arange(len(fitted.item_ids)))

    def top_share(ranker):
        return np.bincount(ranker.rank(pages, 10, filter_seen=True)[1].ravel()).max() / len(pages)

    unlimited = dataclasses.replace(completer, page=dataclasses.replace(completer.page, penalties=None))
    assert top_share(unlimited) > 0.9 and top_share(unlimited.limited_to(0.13)) < 0.15


def test_a_basket_is_a_set(themed):
    lists = themed.complete({"a": ["t1-1", "t1-2", "t4-0"], "b": ["t4-0", "t1-2", "unknown", "t1-1", "t4-0"]})
    first, second = (rows for _, rows in lists.groupby("basket_id"))
    assert np.allclose(first.score, second.score, atol=1e-5) and set(first.item_id) == set(second.item_id)
    assert not {"t1-1", "t1-2", "t4-0"} & set(first.item_id)
    assert set(themed.complete({"empty": [], "strange": ["?"]}).source) == {"popular"}


def test_a_short_history_is_not_ignored():
    """Customers never come back to a theme, so the weights for their next weeks have no use for links."""
    log = themed_shop(customers=150, skew=1.0)
    model = fit(log[log.time == log.groupby(["user", log.item.str.partition("-")[0]]).time.transform("min")])
    visitors = {f"t{theme}": [f"t{theme}-0", f"t{theme}-1"] for theme in range(5, 20)}

    def own_share():
        lists = model.recommend(histories=visitors, k=5, filter_seen=True)
        return (themes(lists) == lists.user_id).mean()

    assert own_share() > 0.6
    model.fitted.scorer.bonus.weights.short_links.zero_()
    assert own_share() < 0.2


def test_every_run_tests_completion_beside_two_baselines(themed, trained):
    assert themed.metrics["completion"]["of"] == "baskets" and trained.metrics["completion"]["of"] == "visits"
    for model in (themed, trained):
        for shown in model.metrics["completion"]["shown"].values():
            assert shown["model"]["precision@10"] > 1.3 * shown["bestsellers"]["precision@10"]
            assert shown["model"]["precision@10"] > 0.95 * shown["cosine"]["precision@10"]
    assert "Completing baskets from 1 and 3 items" in format_results(themed.metrics)


def test_completion_survives_saving_and_updating(tmp_path):
    log = themed_shop()
    model = fit(log[:-300])
    model.save(tmp_path)
    loaded, basket = Recommender.load(tmp_path), {"cart": ["t3-1"]}
    pd.testing.assert_frame_equal(loaded.complete(basket), model.complete(basket))
    loaded.update(log.assign(item=log.item.mask((log.index >= len(log) - 300) & (log.item == "bag"), "new bag")))
    assert "completion" in loaded.metrics and "new bag" in set(
        loaded.complete({"cart": [log.item.iloc[-2]]}, 20).item_id
    )


def test_cases_ask_only_for_held_out_events():
    rows = [("u", item, minute) for item, minute in zip("abcdefg", [0, 1, 2, 3, 100, 101, 102], strict=True)]
    log = Interactions.from_frame(
        pd.DataFrame(rows, columns=["user", "item", "time"]).assign(time=lambda log: pd.to_datetime(log.time, unit="m"))
    )
    assert not has_baskets(log)
    cases = completion_cases(log, np.array([0, 0, 1, 1, 1, 1, 0], bool), by_baskets=False, most=10)

    def spelt(holdout):
        return {
            tuple("".join(log.item_ids[part[at]]) for part in (holdout.histories, holdout.targets))
            for at in range(len(holdout))
        }

    assert spelt(cases[1]) == {("b", "cd"), ("c", "d"), ("e", "f")} and spelt(cases[3]) == {("abc", "d")}


def test_the_cosine_baseline_is_the_cosine():
    together = np.random.default_rng(0).random((40, 12)) < 0.3
    ranker = CosineRanker(sequences(*map(np.flatnonzero, together)), 12)
    unit = together / np.linalg.norm(together, axis=0)
    scores, items = ranker.rank(sequences([3, 5]), 4, filter_seen=True)
    expected = (unit.T @ unit)[[3, 5]].sum(0)
    expected[[3, 5]] = 0
    assert np.allclose(scores[0], np.sort(expected)[::-1][:4]) and np.allclose(expected[items[0]], scores[0])


def test_only_what_is_in_stock(themed):
    stock = ["t1-1", "t1-2", "t2-0", "bag"]
    assert set(themed.complete({"page": ["t1-1"]}, allow=stock, block=["bag"]).item_id) == {"t1-2", "t2-0"}
    everything = themed.similar_items(["t1-1", "t7-7"], k=1000)
    expected = everything[everything.similar_id.isin(stock[:3])]
    similar = themed.similar_items(["t1-1", "t7-7"], allow=stock, block=["bag"])
    assert similar.similar_id.tolist() == expected.similar_id.tolist() and np.allclose(similar.score, expected.score)
    assert themed.similar_items(["t1-1"], allow=[]).empty


def test_a_visitor_without_history_gets_what_sells_now():
    log = shop(customers=300)
    is_late, is_third = log.time > log.time.quantile(0.9), np.arange(len(log)) % 3 == 0
    log.loc[is_third, "item"] = np.where(is_late[is_third], 1, 2)  # Item 2 has nine times the sales of item 1.
    assert fit(log).recommend(histories={"guest": []}, k=1).item_id.tolist() == [1]


def test_an_unknown_user_can_get_popular_items(loyal):
    lists = loyal.recommend([17_800, "stranger", 17_801], k=3, unknown_users="popular")
    assert lists.groupby("user_id", sort=False).source.first().tolist() == ["model", "popular", "model"]
    with pytest.raises(InputError, match="unknown_users"):
        loyal.recommend([17_800, "stranger"])


@pytest.mark.parametrize("most", [0, 2, 50])
def test_repeats_can_be_limited(loyal, most):
    users, had = list(range(17_800, 17_810)), histories(loyal.events)
    everything = loyal.recommend(users, k=1000, filter_seen=False)
    is_repeat = pd.Series([row.item_id in had[row.user_id] for row in everything.itertuples()])
    expected = (
        everything[~is_repeat | (is_repeat.groupby(everything.user_id).cumsum() <= most)].groupby("user_id").head(8)
    )
    lists = loyal.recommend(users, k=8, filter_seen=False, max_repeats=most)
    assert lists.item_id.tolist() == expected.item_id.tolist() and lists["rank"].tolist() == [*range(1, 9)] * 10


def test_recall_of_repeats_and_of_discoveries():
    targets = sequences([0, 1, 5], [4])
    holdout = Holdout(np.arange(2), sequences([0, 1, 2], [3]), targets, np.array([4, 1]))  # One target is unknown.
    metrics, _ = evaluate(PopularRanker(np.array([9, 0, 8, 0, 7, 6])), holdout, 6, False, (4,))
    assert metrics["repeat_recall@4"] == 1 / 2 and metrics["discovery_recall@4"] == (1 / 2 + 1) / 2
    assert metrics["repeat_share@4"] == 2 / 8


def test_limiting_repeats_trades_them_for_discoveries():
    log = shop()
    model, later = fit(log[:-400], cutoffs=[10]), log[-400:]
    free, limited = model.evaluate(later)["test"], model.evaluate(later, max_repeats=2)["test"]
    assert limited["repeat_share@10"] <= 0.2 < free["repeat_share@10"]
    assert limited["repeat_recall@10"] < free["repeat_recall@10"]
    assert limited["discovery_recall@10"] > free["discovery_recall@10"]


def test_the_tested_model_knows_the_validation_period():
    """An item that appears in the validation period, and that everyone then buys."""
    log = shop(customers=200)
    log.loc[(log.time > log.time.quantile(0.82)) & (np.arange(len(log)) % 3 == 0), "item"] = 999
    fresh, stale = fit(log, cutoffs=[20, 1]).metrics, fit(log, cutoffs=[20, 1], refit=False).metrics
    assert fresh["valid"] == stale["valid"] and fresh["test"]["recall@20"] > stale["test"]["recall@20"] + 0.1
    popular = [run["baselines"]["recently popular"]["test"]["hr@1"] for run in (fresh, stale)]
    assert popular[0] > 0.9 > 0.2 > popular[1]


def test_the_command_line(themed, tmp_path, capsys):
    themed.save(tmp_path)
    assert main(["complete", str(tmp_path), "--basket", "t1-1,t1-2", "-k", "3", "--block", "bag"]) == 0
    assert capsys.readouterr().out.count("t1-") == 3
    assert main(["complete", str(tmp_path), "--all-items", "-k", "2", "--out", str(tmp_path / "pages.csv")]) == 0
    pages = pd.read_csv(tmp_path / "pages.csv")
    assert len(pages) == 2 * len(themed.fitted.item_ids)
    assert pages[pages.basket_id == "t1-1"].item_id.tolist() == themed.complete({0: ["t1-1"]}, 2).item_id.tolist()
    assert main(["similar", str(tmp_path), "t1-1", "--allow", "bag"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert (
        main(["recommend", str(tmp_path), "--users", "nobody", "--unknown-users", "popular", "--max-repeats", "1"]) == 0
    )


def test_a_result_is_a_verdict_and_one_short_table(loyal):
    lines = format_results(loyal.metrics).splitlines()
    assert len(lines) <= 18 and sum("±" in line and ":" not in line and "half" not in line for line in lines) == 7
    assert "repeat_recall@20" in "".join(lines) and "discovery_recall@20" in "".join(lines)
    for outcome, is_said in (("unclear", True), ("better", False)):
        run = loyal.metrics | {"against_counts": loyal.metrics["against_counts"] | {"outcome": outcome}}
        assert ("counts alone do as well" in format_results(run)) == is_said


@pytest.mark.parametrize("n_allowed", [0, 3, 30, 90])
def test_an_allow_list_is_prepared_once_and_may_change_in_place(trained, monkeypatch, n_allowed):
    allow, users = [f"i{item}" for item in range(n_allowed)], trained.events.user_ids[:9]
    everything = trained.recommend(users, k=100, filter_seen=False)
    prepared, prepare = [], Catalogue.of
    monkeypatch.setattr(Catalogue, "of", lambda *parts: prepared.append(parts) or prepare(*parts))
    for added in ("i98", "i99"):
        expected = everything[everything.item_id.isin(allow)].groupby("user_id").head(5)
        for _ in range(3):
            listed = trained.recommend(users, k=5, filter_seen=False, allow=allow)
            assert listed.item_id.tolist() == expected.item_id.tolist()
        allow.append(added)
    assert len(prepared) == 2
