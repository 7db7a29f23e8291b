"""What only a whole log shows: late fields, lists, other columns' orders, outliers, and what a read leaves behind."""

import datetime
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from bipcl import InputError, Interactions
from bipcl.cli import main
from bipcl.cli.inspection import describe
from bipcl.data.interactions import read_interactions
from bipcl.data.reading.events import Reading
from tests.support.logs import histories


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def with_items(cells):
    return pd.DataFrame({"user": "u", "item": cells})


@pytest.mark.parametrize("earlier", [100, 110_000])
def test_a_json_field_may_first_appear_late(read, earlier):
    views = json_lines({"user": "u", "page": {"url": "/"}}) * earlier
    sales = [{"user": "u", "page": {"sku": sku}, "timestamp": time} for sku, time in [("b", 2), ("a", 1)]]
    log = read(views + json_lines(*sales), "log.jsonl", item="page.sku")
    assert histories(log) == {"u": ["a", "b"]}
    assert log.reading["left_out"] == {"no item": earlier}


def test_a_json_field_may_be_absent_from_a_part(tmp_path):
    (tmp_path / "1.jsonl").write_text(json_lines({"user": "u", "item": "old"}))
    (tmp_path / "2.jsonl").write_text(json_lines(*({"ts": -at, "item": at, "user": "u"} for at in (1, 2))))
    log = Interactions.read(tmp_path)
    assert histories(log) == {"u": ["2", "1"]}
    assert log.reading["left_out"] == {"no time": 1}


def test_dates_that_begin_late_are_noticed(read):
    with pytest.raises(InputError, match="'bought' may hold times"):
        read("user,item,bought\n" + "u,a,\n" * 200 + "u,b,2024-03-01\n")


@pytest.mark.parametrize(
    "cells",
    [
        ["N5 N7 N2", "N7 N9", "N2"],
        ["1 2 3", "2 3 4"],
        ["4|5|6|", "5|"],
        ["whole milk,bread", "bread", "whole milk", "eggs,bread,whole milk", "eggs"],
        ["[40, 17, 23]", "[8]"],
        ["['tea', 'mug']", *"abcdefgh"],
        ["[40 17]"],
    ],
)
def test_lists_in_text_are_refused(read, cells):
    content = with_items(cells).to_csv(index=False)
    with pytest.raises(InputError, match=r"holds lists.*--whole-ids"):
        read(content)
    assert histories(read(content, whole_ids=True)) == {"u": cells}


def test_typed_lists_are_refused(read):
    frame = with_items([[4, 5], [6]])
    with pytest.raises(InputError, match="lists"):
        Interactions.from_frame(frame)
    with pytest.raises(InputError, match="lists"):
        Interactions.from_frame(with_items([[4, 5], "a"]))
    with pytest.raises(InputError, match="lists"):
        read(frame.to_parquet(), "log.parquet")
    with pytest.raises(InputError, match="a list"):
        read(frame.to_json(orient="records"), "log.json")


def test_recboles_history_column_is_refused_and_its_tags_are_not(read):
    content = "session_id:token\t{}:token_seq\titem_id:token\n1\t4 5\t6\n"
    with pytest.raises(InputError, match="'item_id_list:token_seq' holds a list"):
        read(content.format("item_id_list"), "log.inter")
    assert histories(read(content.format("tags"), "log.inter")) == {"1": ["6"]}


@pytest.mark.parametrize(
    "ids",
    [
        ["Red Mug 12 oz", "Mug, blue", "Mug", "iPhone 12", "12", "[Sale] Tea, green [new]"],
        ["Tea", "Pot", "Tea Pot"],
        ["SKU 100 200", "SKU 200 100"],
        ["1|2", "2|1", "2|3"],
        ["12 345 678", "12 345 679"],
        ["0 907 0", *map(str, range(9))],
    ],
)
def test_ids_with_separators_are_no_lists(read, ids):
    assert histories(read(with_items(ids).to_csv(index=False))) == {"u": ids}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-05-14 13:02:00 +0000 UTC", "13:02"),
        ("2024-05-14 15:02:00.25 +0200 CEST", "13:02:00.25"),
        ("May 14, 2024, 1:02:00 PM", "13:02"),
        ("May 14, 2024, 1:02:00\u202fPM", "13:02"),
        ("May 14th, 2024 at 12:15 am", "00:15"),
        ("5/14/24 12:15 PM", "12:15"),
        ("14-May-24", "00:00"),
        ("14.05.2024 9:02:00.5", "09:02:00.5"),
        ("Tue, 14 May 2024 13:02:00 GMT", "13:02"),
        ("Tue May 14 13:02:00 +0000 2024", "13:02"),
        ("14/May/2024:06:02:00 -0700", "13:02"),
    ],
)
def test_spellings_of_one_day(read, text, expected):
    assert read(f"user;item;time\nu;a;{text}\n").times.values() == [np.datetime64(f"2024-05-14T{expected}")]


def test_go_times_may_mix_fractions_and_zones(read):
    times = ["03:00:00 +0200 CEST", "00:59:59.000000002 +0000 UTC", "01:59:59.000000001 +0100 CET"]
    rows = "".join(f"u,{item},2024-03-31 {time}\n" for item, time in zip("cba", times, strict=True))
    assert histories(read("user,item,time\n" + rows)) == {"u": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["May 14 10:00"], "'May 14 10:00' near line 2"),
        (["May 14, 2024 13:00 PM"], "no format"),
        (["May 14, 2024 10:61"], "no format"),
        (["May 14, 2024", "03/02/2024"], "'03/02/2024' near line 3"),
        (["13/02/2024", "02/13/2024"], "'02/13/2024' near line 3"),
        (["3/2/2024 1:00\u202fPM", "2/3/2024 1:00\u202fPM"], "can be read as"),
        (["May 14, 2024 1:00 PM +0200", "May 14, 2024 1:00 PM"], "no time zone"),
    ],
)
def test_no_part_of_a_time_is_made_up(read, times, message):
    with pytest.raises(InputError, match=message):
        read("user;item;time\n" + "".join(f"u;a;{time}\n" for time in times))


@pytest.mark.parametrize(("pattern", "date"), [("%d/%m/%Y", "2024-02-03"), ("%m/%d/%Y", "2024-03-02")])
def test_a_saved_order_of_day_and_month_holds(pattern, date):
    log = read_interactions(with_items(["a"]).assign(time="03/02/2024 0:00"), {}, Reading(day_and_month=pattern))
    assert log.times.values() == [np.datetime64(date)]
    assert log.reading["day_and_month"] == pattern


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [
        ("sentiment", "0.9", "0.2"),
        ("watch_time,candidate,phone", "9,x,555-123-4567", "2,y,555-123-4566"),
        ("timestamp,is_return,position", "1700000000,1,2", "1700000000,0,1"),
        ("timestamp,updated_at", "1700000000,1700000009", "1700000000,1700000005"),
        ("date,is_return,release_date,watch_time", "2024-03-01,1,2005-01-01,9", "2024-03-01,0,1999-01-01,2"),
    ],
)
def test_other_columns_do_not_refuse_a_clean_file(read, columns, first, second):
    assert histories(read(f"user,item,{columns}\nu,a,{first}\nu,b,{second}\n")) == {"u": ["a", "b"]}


def test_typed_columns_that_give_another_order_are_noticed():
    frame = with_items(["b", "a"])
    with pytest.raises(InputError, match="'bought' may hold times"):
        Interactions.from_frame(frame.assign(bought=pd.to_datetime(["2024-03-02", "2024-03-01"])))
    with pytest.raises(InputError, match="'clock' orders"):
        Interactions.from_frame(frame.assign(date="2024-03-01", clock=[datetime.time(10), datetime.time(9)]))


@pytest.mark.parametrize("per_second", [1, 1000])
def test_epoch_times_are_shown_as_dates_and_outliers_are_reported(read, tmp_path, capsys, per_second):
    seconds = [0, *range(1_713_933_907, 1_714_933_907, 100_000), 4_102_444_800]
    log = read("user,item,timestamp,shippedAt,sentiment\n" + "".join(f"u,a,{x * per_second},,1\n" for x in seconds))
    assert (len(log), log.reading["time_outliers"]) == (12, 2)
    assert "The events run from 2024-04-24 to 2024-05-04." in describe(log)
    assert "other events: 2, from 1970-01-01 to 2100-01-01." in describe(log)

    assert main(["inspect", str(tmp_path / "log.csv"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["time_span"], summary["time_outliers"]) == ("from 2024-04-24 to 2024-05-04", 2)
    assert [remark.split()[1] for remark in summary["remarks"]] == ["'shippedAt'"]


def test_a_long_log_has_no_outliers(read):
    log = read("user,item,date\n" + "".join(f"u,a,{year}-06-01\n" for year in [1996, 2000, 2004, *[2008] * 50]))
    assert log.reading["time_outliers"] == 0
    assert "outliers" not in describe(log)


def test_the_reading_holds_no_id(read):
    record = {"user": "alice", "item": "teapot", "time": 1, "friends": {"alice": 1}, "scores": {"teapot": 2}}
    reading = read(json_lines(record, record | {"time": None}), "log.jsonl").reading
    assert reading["header"] == list(record)
    assert "alice" not in json.dumps(reading) and "teapot" not in json.dumps(reading)


KILLED_READ = """
import os, signal, sys
import duckdb
from bipcl import Interactions
duckdb.connect = lambda **_: os.kill(os.getpid(), signal.SIGKILL)
Interactions.read(sys.argv[1])
"""


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "user,item\nu,a\n"), ("a.json", '{"user": 1, "item": 2}'), ("a.txt", "1 2\n")]
)
def test_a_killed_read_leaves_no_copy(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", KILLED_READ, tmp_path / name]
    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)}).returncode == -signal.SIGKILL
    assert list(scratch.iterdir()) == []
