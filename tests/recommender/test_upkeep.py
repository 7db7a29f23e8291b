"""Erasing users and items, and refusing logs that would corrupt a model."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch

from bipcl import InputError, Interactions, Recommender
from bipcl.cli import main
from tests.support.logs import TINY, as_events, histories, ring_walks, shop

LOG = shop(basket_size=5).assign(user=lambda log: log.user.map("c{}@example.org".format))
LOG["item"] = LOG.item.map("sku-{}".format)
CUT = LOG.time.max().normalize()
EARLY, LAST_DAY = LOG[LOG.time < CUT], LOG[LOG.time >= CUT]
CUSTOMER = "c17803@example.org"


def fit(log, **options):
    return Recommender(**TINY, max_steps=10).fit(log, progress=False, **options)


def bytes_of(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def counted(model):
    fitted = model.fitted
    return [
        *fitted.scorer.bonus.counts,
        *fitted.completer.cart.bonus.counts,
        torch.tensor(fitted.scorer.popular.counts),
    ]


@pytest.fixture(scope="module")
def early():
    return fit(EARLY)


@pytest.fixture
def model(early):
    """Updates and erasures replace a recommender's model, so a shallow copy keeps the original."""
    copy = Recommender(**TINY, max_steps=10)
    copy._serve(early.fitted)
    return copy


def test_a_forgotten_customer_is_in_no_byte_of_the_folder(tmp_path, capsys):
    only_theirs = pd.DataFrame([(CUSTOMER, "sku-engraved", EARLY.time.min())], columns=LOG.columns)
    fit(pd.concat([only_theirs, EARLY]), out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert CUSTOMER.encode() in bytes_of(tmp_path) and (tmp_path / "checkpoint").exists()

    assert main(["forget", str(tmp_path), "--users", CUSTOMER]) == 0
    printed = capsys.readouterr().out
    assert "users: 1; items: 1;" in printed and "weights" in printed and "not changed: notes.txt." in printed
    assert CUSTOMER.encode() not in bytes_of(tmp_path) and b"engraved" not in bytes_of(tmp_path)
    assert not (tmp_path / "checkpoint").exists()

    forgetful, never_saw = Recommender.load(tmp_path), fit(EARLY[EARLY.user != CUSTOMER])
    assert forgetful.fitted.item_ids.equals(never_saw.fitted.item_ids)
    assert all(torch.equal(*pair) for pair in zip(counted(forgetful), counted(never_saw), strict=True))
    pd.testing.assert_frame_equal(forgetful.events.to_frame(), never_saw.events.to_frame())
    later = LAST_DAY[LAST_DAY.user != CUSTOMER]
    assert forgetful.update(later, steps=1, progress=False).metrics["update"]["new"] == len(later)


def test_forgetting_an_item_keeps_the_other_items_weights(model, early, tmp_path):
    model.forget(items=["sku-107"]).save(tmp_path)
    assert b'"sku-107"' not in bytes_of(tmp_path)
    rows = early.fitted.item_codes(model.fitted.item_ids.tolist())
    assert torch.equal(model.fitted.scorer.model.embeddings, early.fitted.scorer.model.embeddings[rows])
    assert model.metrics["forgotten"] == {"users": 0, "items": 1, "events": (EARLY.item == "sku-107").sum()}


def test_an_export_in_the_folder_forgets_too(model, tmp_path):
    pytest.importorskip("onnxscript")
    (tmp_path / "item_ids.json").write_text(json.dumps(model.fitted.item_ids.tolist()))
    model.forget(items=["sku-107"]).save(tmp_path)
    assert json.loads((tmp_path / "item_ids.json").read_text()) == model.fitted.item_ids.tolist()


def test_forgetting_leaves_held_out_events_unlearnt():
    model = Recommender(**TINY, max_steps=2, refit=False).fit(EARLY, progress=False)
    learnt = histories(model.fitted.learnt_events())
    del learnt[CUSTOMER]
    assert histories(model.forget([CUSTOMER]).fitted.learnt_events()) == learnt


def test_forgetting_reaches_waiting_and_replaced_events(tmp_path):
    visitor = pd.DataFrame([("once@example.org", "sku-100", EARLY.time.min())], columns=LOG.columns)
    model = fit(pd.concat([visitor, EARLY]), core=2)
    model.update(pd.concat([visitor, EARLY[EARLY.user != CUSTOMER]]), append=False, steps=1, progress=False)
    assert len(model.fitted.removed_pairs) and "once@example.org" in model.events.whole.user_ids
    with pytest.warns(UserWarning, match=f"no events of these users: '{CUSTOMER}'"):
        model.forget(["once@example.org", CUSTOMER]).save(tmp_path)
    assert b"once@" not in bytes_of(tmp_path) and not len(model.fitted.removed_pairs)


@pytest.mark.parametrize(
    ("ids", "message"),
    [({}, "Pass the users"), ({"users": CUSTOMER}, "list"), ({"items": set(LOG.item)}, "every event")],
)
def test_what_cannot_be_forgotten(model, early, ids, message):
    with pytest.raises(InputError, match=message):
        model.forget(**ids)
    assert model.fitted is early.fitted


def test_the_report_names_no_user(model, tmp_path):
    model.save(tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert "sku-" in report and "@example.org" not in report + (tmp_path / "metrics.json").read_text()


def shifted(log, **shift):
    return log.assign(time=log.time + pd.Timedelta(**shift))


SUMMER = LOG.time >= "2024-02-01"
NOT_NEW = {
    "another zone": (shifted(LOG, hours=1), {}, "1 hour later, as in another time zone"),
    "a half-hour zone": (shifted(LOG.tail(300), hours=-5.5), {}, "5.5 hours earlier"),
    "only in summer": (pd.concat([LOG[~SUMMER], shifted(LOG[SUMMER], hours=1)]), {}, "1 hour later"),
    "days only": (LOG.assign(time=LOG.time.dt.normalize()), {}, "rounded"),
    "other user ids": (EARLY.assign(user=EARLY.user.str.upper()), {}, "under other user ids"),
    "other item ids": (LAST_DAY.assign(item=LAST_DAY.item.str.upper() + "-EU"), {}, "second catalogue|knows none"),
    "one day for all": (LAST_DAY, {"append": False}, f"would lose [\\d,]+ of its {len(EARLY):,}"),
}


@pytest.mark.parametrize("case", NOT_NEW)
def test_a_log_that_would_corrupt_the_model_is_refused_unless_forced(model, early, case):
    log, options, message = NOT_NEW[case]
    with pytest.raises(InputError, match=message):
        model.evaluate(log, **options)
    with pytest.raises(InputError, match=f"({message}).*--force"):
        model.update(log, **options)
    assert model.fitted is early.fitted
    model.update(log, **options, force=True, steps=1, progress=False)
    assert len(model.events) != len(EARLY)


def test_a_shift_of_epoch_times_is_named():
    def as_epoch(log):
        return log.assign(time=log.time.dt.as_unit("ms").astype("int64"))

    with pytest.raises(InputError, match="8 hours earlier"):
        fit(as_epoch(EARLY)).update(as_epoch(shifted(LOG, hours=-8)))


def test_a_late_file_and_a_log_with_corrected_times_are_taken():
    is_late = EARLY.time.dt.day.isin([10, 11])
    model = fit(EARLY[~is_late]).update(EARLY[is_late], steps=1, progress=False)
    assert len(model.events) == len(EARLY)
    model.update(shifted(EARLY, hours=1), append=False, steps=1, progress=False)
    assert model.events.to_frame().time.min() == EARLY.time.min() + pd.Timedelta(hours=1)


def test_newcomers_enter_the_core_once_they_have_enough_events(tmp_path):
    fit(EARLY, core=5, out=tmp_path)
    for day in (1, 2, 3):
        rows = [("newcomer", "sku-100"), ("newcomer", "sku-101"), (CUSTOMER, "sku-new"), (CUSTOMER, "sku-new")]
        log = pd.DataFrame(rows, columns=["user", "item"]).assign(time=CUT + pd.Timedelta(days=day))
        model = Recommender.load(tmp_path).update(log, steps=1, progress=False)
        model.save(tmp_path)
        assert ("newcomer" in model.events.user_ids) == ("sku-new" in model.fitted.item_ids) == (day == 3)
    assert histories(model.events)["newcomer"] == ["sku-100", "sku-101"] * 3
    assert model.metrics["update"]["new"] == 12 and model.update(log).metrics["update"]["new"] == 0


def test_events_outside_the_first_core_count_towards_it_later():
    walks = ring_walks(60, 20) | {"rare": ["i1", "i2"]}
    model = fit(as_events(walks).to_frame(), core=3)
    assert "rare" not in model.events.user_ids
    model.update(as_events({"rare": ["i3"]}), steps=1, progress=False)
    assert histories(model.events)["rare"] == ["i1", "i2", "i3"]


def test_no_changed_character_of_the_description_goes_unnoticed(model, tmp_path):
    model.save(tmp_path)
    content = (tmp_path / "model.json").read_bytes()
    for at in [*range(120), *np.random.default_rng(0).integers(len(content), size=100)]:
        (tmp_path / "model.json").write_bytes(
            content[:at] + (b"3" if content[at] != ord("3") else b"2") + content[at + 1 :]
        )
        with pytest.raises(InputError, match="damaged"):
            Recommender.load(tmp_path)


def test_the_events_can_be_read_again_with_their_times(model):
    again = Interactions.from_frame(model.events.to_frame())
    assert np.array_equal(again.times.keys, model.events.times.keys)
    assert list(dataclasses.replace(again, times=None).to_frame()) == ["user_id", "item_id"]
