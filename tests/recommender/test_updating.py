"""Updates and later evaluations, as a daily job makes them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from bipcl import InputError, Interactions, Recommender
from bipcl.cli import main
from tests.support.logs import TINY, as_events, histories, ring_walks, shop

SHORT = TINY | {"max_steps": 10, "validate_every": 10, "device": "cpu"}
SHOP = shop()
EARLY, LATE = SHOP[SHOP.time < "2024-02-20"], SHOP[SHOP.time >= "2024-02-20"]


def fit(data, settings=(), **options):
    return Recommender(**SHORT | dict(settings)).fit(data, progress=False, **options)


@pytest.fixture(scope="module")
def early_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    fit(EARLY.astype({"user": "int32", "item": "int32"}), out=folder)
    return folder


@pytest.fixture
def model(early_model):
    return Recommender.load(early_model)


def test_overlapping_retried_and_late_exports(model, tmp_path):
    for first, last in [("02-26", "03-05"), ("02-15", "02-22"), ("02-15", "02-22"), ("02-21", "02-27")]:
        SHOP[SHOP.time.between(f"2024-{first}", f"2024-{last}")].to_csv(tmp_path / "export.csv", index=False)
        model.update(tmp_path / "export.csv", steps=1, progress=False).save(tmp_path / "run")
        model = Recommender.load(tmp_path / "run")
    expected = SHOP.sort_values("user", kind="stable").to_numpy().tolist()
    assert model.events.to_frame(times=True).sort_values("user_id", kind="stable").to_numpy().tolist() == expected
    assert model.events.user_ids.dtype == model.recommend([17800]).item_id.dtype == "int32"


def test_a_retry_changes_nothing(model):
    before = model.update(LATE, progress=False).recommend([17800])
    assert model.metrics["update"]["new"] == len(LATE)
    pd.testing.assert_frame_equal(model.update(LATE, progress=False).recommend([17800]), before)
    assert (model.metrics["update"]["new"], model.metrics["update"]["known"]) == (0, len(LATE))


def test_a_retry_without_times_is_not_appended_twice(saved):
    model, more = Recommender.load(saved), as_events({"u50": ring_walks()["u50"]})
    for _ in range(2):
        model.update(more, append=True, steps=1, progress=False)
    assert histories(model.events)["u50"] == 2 * ring_walks()["u50"]


def test_held_out_events_stay_in_a_model_that_has_not_learnt_them():
    log = pd.concat([EARLY, EARLY.tail(1).assign(item=999)])
    model = fit(log, {"refit": False})
    assert 999 not in model.recommend([17800], k=1000).item_id.tolist()
    assert histories(model.update(LATE, progress=False).events) == histories(
        Interactions.from_frame(pd.concat([log, LATE]))
    )


@pytest.mark.parametrize("as_text", [False, True])
def test_whole_number_floats_are_the_same_ids(tmp_path, as_text):
    LATE.astype({"user": float, "item": float}).to_csv(tmp_path / "late.csv", index=False)
    model = fit(EARLY.astype({"user": str, "item": str}) if as_text else EARLY).update(
        tmp_path / "late.csv", progress=False
    )
    assert len(model.events.user_ids) == SHOP.user.nunique() and len(model.events) == len(SHOP)
    best = [int(item) for item in model.recommend([17800], k=5).item_id]
    for block in (
        np.array(best[:2], float),
        torch.tensor(best[:2]),
        list(torch.tensor(best[:2]).float()),
        [f"{i}.0" for i in best[:2]],
    ):
        listed = model.recommend(torch.tensor([17800.0]), k=3, block=block)
        assert [int(item) for item in listed.item_id] == best[2:] and int(listed.user_id[0]) == 17800


def test_ids_that_match_nothing_or_are_inexact_are_reported(model):
    with pytest.warns(UserWarning, match="No id in block"):
        model.recommend([17800], block=["0100", "x"])
    with pytest.raises(InputError, match="too large to be exact"):
        model.recommend([17800], block=torch.tensor([16_777_217.0]))


def test_the_options_of_training_hold(tmp_path):
    def with_views(frame):
        both = pd.concat([frame.assign(event="buy"), frame.assign(event="view", item=1)])
        return both.rename(columns={"user": "Kunde"})

    model = fit(with_views(EARLY), keep_events=["buy"], user="Kunde", core=2, out=tmp_path)
    with pytest.raises(InputError, match="keep_events"):
        model.update(Interactions.from_frame(with_views(LATE), user="Kunde"))
    one_event, stranger = LATE.head(1), LATE.head(1).assign(user=1)
    model = Recommender.load(tmp_path).update(with_views(pd.concat([one_event, stranger])), progress=False)
    assert model.metrics["update"]["new"] == 1 and 1 not in model.events.item_ids
    assert model.metrics["update"]["dropped"] == {"another event type": 2, "outside the 2-core": 1}
    assert 1 in model.update(with_views(LATE), keep_events=None, progress=False).events.item_ids


def test_one_days_file_is_read_with_the_day_and_month_of_training():
    def spelt(frame):
        return frame.assign(time=frame.time.dt.strftime("%m/%d/%Y %H:%M"))

    model, known_day = fit(spelt(EARLY)), spelt(EARLY[EARLY.time.dt.date.astype(str) == "2024-01-03"])
    assert model.update(known_day, progress=False).metrics["update"]["new"] == 0
    with pytest.raises(InputError, match="--time-format"):
        model.update(Interactions.from_frame(known_day))


@pytest.mark.parametrize("data", [LATE, SHOP], ids=["later events", "whole log"])
def test_evaluate_on_later_events_is_what_recommend_gets(model, data):
    results = model.evaluate(data, cutoffs=[5, 10])
    targets = LATE[LATE.user.isin(EARLY.user)].groupby("user").item.agg(set)
    lists = model.recommend(targets.index, k=5).groupby("user_id").item_id.agg(set)
    recall = np.mean([len(lists[user] & items) / len(items) for user, items in targets.items()])
    assert results["test"]["recall@5"] == results["verdict"]["model_value"] == pytest.approx(recall)
    assert results["test"]["users"] == len(targets) and "2024-02-20" in results["held_out"]


@pytest.mark.parametrize("append", [None, False])
def test_users_that_an_update_lacks_are_not_tested_on_what_was_learnt(model, append):
    model.update(SHOP[SHOP.user < 17860], append=append, steps=1, progress=False)
    assert (17900 in model.events.user_ids) == (append is None)
    with pytest.raises(InputError, match="has learnt every event"):
        model.evaluate(EARLY)


def test_an_update_is_not_undone_by_resuming(tmp_path):
    fit(EARLY, out=tmp_path)
    (tmp_path / "checkpoint/notes.txt").write_text("mine")
    Recommender.load(tmp_path).update(LATE, progress=False).save(tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        fit(EARLY, out=tmp_path, resume=True)
    model = Recommender.load(tmp_path)
    assert len(model.events) == len(SHOP) and model.metrics == json.loads((tmp_path / "metrics.json").read_text())
    fit(EARLY, out=tmp_path, overwrite=True)
    assert (tmp_path / "checkpoint/notes.txt").read_text() == "mine"


def test_names_filters_verdict_and_quiet_on_the_command_line(tmp_path, capsys, monkeypatch):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    for name, frame in (("early", EARLY), ("late", LATE)):
        frame = frame.assign(qty=1, label="<Mug> " + frame.item.astype(str))
        pd.concat([frame, frame.head(3).assign(qty=-1, label="damaged")]).to_csv(f"{name}.csv", index=False)
    settings = " ".join(f"{name}={value}" for name, value in (TINY | {"max_steps": 64, "validate_every": 2}).items())
    printed = run(f"train early.csv --out run --where qty>0 --item-name label -k 5,10 --set patience=99 {settings}")
    assert "not qty>0: 3" in printed.out and "best baseline, " in printed.out.split("\n\n")[1].splitlines()[0]
    assert "ndcg@10" in printed.out and "@20" not in printed.out
    assert len(printed.err.splitlines()) <= 9 and "\r" not in printed.err
    report = (tmp_path / "run/report.html").read_text()
    assert report.index("best baseline") < report.index("<table") and "&lt;Mug&gt; 1" in report
    assert "<Mug> 1" in run("recommend run --users 17800 -k 1").out
    assert "(<Mug> 101)" in run("explain run --user 17800 --item 101").out
    assert run("evaluate run late.csv").out.startswith("The model is ")
    assert run("update run late.csv --out run --overwrite --quiet") == ("", "")
    assert f"0 new, {len(LATE)} already known, 3 dropped" in run("update run late.csv --out run --overwrite").out
    assert "3 new" in run("update run late.csv --out run --overwrite --no-saved-options").out
