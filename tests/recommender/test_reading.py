"""The files that users bring. Each must give exactly these sequences, or a message that names the cause."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bipcl import InputError, Interactions

HEADER = "user_id,item_id,timestamp\n"
EXPECTED = {"7": ["10", "20"], "8": ["10"]}
EARLY, LATE = 978300760, 978300761
EVENTS = [("7", "20", LATE), ("7", "10", EARLY), ("8", "10", EARLY)]


def lists(events):
    return events.to_frame().groupby("user_id", sort=False).item_id.agg(list).to_dict()


def rows(template, header=""):
    return header + "".join(template.format(u=u, i=i, t=t, s=t - EARLY) + "\n" for u, i, t in EVENTS)


KNOWN_FILES = {
    "u.data": (rows("{u}\t{i}\t5\t{t}"), {"user": 0, "item": 1, "time": 3}),
    "ratings.dat": (rows("{u}::{i}::5::{t}"), {"user": 0, "item": 1, "time": 3}),
    "ratings.csv": (rows("{u},{i},4.5,{t}", "userId,movieId,rating,timestamp\n"), {}),
    "amazon2018.csv": (rows("{i},{u},5.0,{t}"), {"user": 1, "item": 0, "time": 3}),
    "amazon2023.csv.gz": (rows("{u},{i},5,{t}000", "user_id,parent_asin,rating,timestamp\n"), {}),
    "amazon2023.jsonl.gz": (rows('{{"asin":"x","parent_asin":"{i}","user_id":"{u}","timestamp":{t}000}}'), {}),
    "amazon2014.json.gz": (rows('{{"reviewerID":"{u}","asin":{i},"reviewTime":"1 1, 2001","unixReviewTime":{t}}}'), {}),
    "yelp.json": (rows('{{"user_id":"{u}","business_id":"{i}","date":"2018-07-07 22:09:1{s}","text":"a\\nb"}}'), {}),
    "comma.jsonl": (rows('{{"user":"{u}","item":"{i}","time":{t},}}'), {}),
    "array.json": (json.dumps([{"user": u, "item": i, "ts": t} for u, i, t in EVENTS], indent=2), {}),
    "gowalla.txt": (rows("{u}\t2010-10-19T23:55:2{s}Z\t30.2\t-97.7\t{i}"), {"user": 0, "item": 4, "time": 1}),
    "retailrocket.csv": (rows("{t}000,{u},view,{i},", "timestamp,visitorid,event,itemid,transactionid\n"), {}),
    "taobao.csv": (rows("{u},{i},99,pv,{t}"), {"user": 0, "item": 1, "time": 4}),
    "shop.inter": (rows('{u}\t{i}\t"odd\t{t}.0', "user_id:token\titem_id:token\tnote:token\ttimestamp:float\n"), {}),
    "sasrec.txt": ("7 10\n7 20\n8 10\n", {}),
    "comirec.txt": (rows("{u},{i},{s}"), {"user": 0, "item": 1, "time": 2}),
    "simrec.txt": ("7 10  20\n\n8 10", {}),
    "shop[1].CSV": (
        rows("{u};{i};1{s}.03.2024", "\ufeffOrders;;\n\nKunde;Artikel;Datum\n;;\n"),
        {"user": "kunde", "item": "Artikel", "time": "Datum"},
    ),
    "line ends.csv": (rows("{u},{i},{t}", HEADER).replace("\n", "\r\n", 2).replace("760\n", "760\r", 1), {}),
    "padded.csv": (rows('{u}, "{i}", {t},', "sep=,\nUser ID, Item ID, Time,\n") + "  \nTotal\n", {}),
    "joined.csv": (rows("{u},{i},{t}", HEADER) + HEADER, {}),
    "named.csv": (rows("{u},{i},{t}", HEADER), {"user": 0, "item": 1}),
    "unusual.csv": (rows("{u},{i},{t}", "a,b,c\n"), {"user": 0, "item": 1, "time": 2, "header": True}),
    "two columns.csv": (rows("{u},{i},2024-03-01,9:0{s}", "user,item,date,time\n"), {"time": ["date", "time"]}),
    "windows.tsv": (rows("{u}\t{i}\t{t}", "user\titem\ttime\n").encode("utf-16"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize("name", KNOWN_FILES)
def test_known_files(read, name):
    content, options = KNOWN_FILES[name]
    assert lists(read(content, name, **options)) == EXPECTED


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("99", "100"),
        ("1700000000000000001", "1700000000000000002"),
        ("1700000000.123456788", "1700000000.123456789"),
        ("9.5", "1e1"),
        ("9,5", "10,25"),
        ("999", "1\u202f000"),
        ("978,300,760", "1,000,000,000"),
        ("2024-03-01T10:00:00+01:00", "2024-03-01 09:30:00Z"),
        ("2024-03-01 10:00:00.000000001", "2024-03-01 10:00:00.000000002"),
        ("2024/3/9", "2024/3/10 08:00"),
        ("13/02/2024", "01/03/2024"),
        ("2/13/2024 11:00 AM", "2/13/2024 1:00 PM"),
        ("03.02.2024", "02.03.2024"),
        ("01/02/2024", "01/03/2024"),
        ("9 Dec 2023", "1 April 2024"),
        ("12/31/23", "1/1/24"),
    ],
)
def test_times_are_exact(read, earlier, later):
    assert lists(read(f"user;item;time\nu;b;{later}\nu;a;{earlier}\n")) == {"u": ["a", "b"]}


def test_ties_keep_file_order_in_a_large_file(read):
    items = [str(item) for item in random.Random(0).sample(range(300_000), 300_000)]
    assert lists(read(HEADER + "".join(f"u,{item},5\n" for item in items))) == {"u": items}


def test_ids_stay_as_written(read):
    ids = ["0108775015", "108775015", "0", "NA", "null", "9007199254740993", "1e3", "Käse"]
    assert lists(read(HEADER + "".join(f"007,{item},1\n" for item in ids))) == {"007": ids}


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]) | st.sampled_from(",\"'; "), min_size=1)
        .map(str.strip)
        .filter(bool),
        min_size=1,
    )
)
def test_any_id_survives_csv(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "log.csv"
    pd.DataFrame({"user": "u", "item": ids}).to_csv(path, index=False)
    assert lists(Interactions.read(path, whole_ids=True)) == {"u": ids}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_paths_and_column_names_are_data(read, tmp_path, suffix):
    name = "x'); DROP TABLE t; --\""
    frame = pd.DataFrame({name: ["u"], "item": ["a"]})
    (tmp_path / f"log1'.{suffix}").write_text("decoy")
    content = frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True)
    assert lists(read(content, f"log[1]'.{suffix}", user=name)) == {"u": ["a"]}


def test_incomplete_rows_are_left_out_and_counted(read):
    events = read(HEADER + "u,a,1\n,b,2\nu,,3\nu,,4\nu,c,\n,,\nu,d,5\n")
    assert lists(events) == {"u": ["a", "d"]}
    assert events.reading["left_out"] == {"no user": 1, "no item": 2, "no time": 1}


def test_filters(read):
    log = "user,item,event,rating\n" + "".join(f"{u},{i},Buy,4.5\n" for u, i in ["ua", "ub", "va", "vb", "wb", "wc"])
    events = read(log + "u,c,view,5\nv,c,buy,1\nv,c,buy,\n", keep_events=["buy"], min_rating=4, core=2)
    assert lists(events) == {"u": ["a", "b"], "v": ["a", "b"]}
    assert events.reading["left_out"] == {"another event type": 1, "not rated 4 or more": 2, "outside the 2-core": 2}
    assert (events.reading["users"], events.reading["items"], events.reading["events"]) == (3, 3, 9)


def test_frames_keep_their_types_and_parquet_gives_text(tmp_path):
    times = pd.to_datetime([2, 1, 1, 3], unit="ns", utc=True)
    frame = pd.DataFrame(
        {"user": pd.Categorical([7, 7, 8, 8]), "item": pd.array([20, 10, 10, None]), "time": times}, index=[5, 5, 1, 0]
    )
    for table in (frame, pa.Table.from_pandas(frame)):
        assert lists(Interactions.from_frame(table)) == {7: [10, 20], 8: [10]}
    pyarrow.parquet.write_table(pa.Table.from_pandas(frame), tmp_path / "log[1].parquet")
    assert lists(Interactions.read(tmp_path / "log[1].parquet")) == EXPECTED
    assert Interactions.from_frame(frame.astype({"item": float})).item_ids.dtype == "int64"
    assert lists(Interactions.from_frame(pd.DataFrame({"user": "u", "item": [1, "b"], "time": [0.5, 0.25]}))) == {
        "u": ["b", "1"]
    }


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        (HEADER, {}, "no events"),
        (HEADER + "u,a,03/02/2024\nu,b,02/03/2024\n", {}, "--time-format"),
        (HEADER + "u,a,1\nu,b,soon\n", {}, "'soon' near line 3"),
        (HEADER + "u,a,1700000000\nu,b,1600000000000\n", {}, "mix seconds"),
        (HEADER + "u,a,2024-03-01 10:00:00+05:00\nu,b,2024-03-01 09:00:00\n", {}, "no time zone"),
        (HEADER + "u,a,1\n" + "u,b,2,web\n" * 9, {}, "line 3 does not have the 3 columns"),
        (HEADER + "u,a,1\nu,b,2,x,y,z\n", {}, "(?i)column"),
        (HEADER + "u,a,1\nu,2\n", {}, "columns"),
        (HEADER + 'u,"a,1\nu,b,2\nu,c,3\n', {}, "quote"),
        ("u,a,1\nu,b,2\n", {}, "positions"),
        ("user,item,Datum\nu,a,13.03.2024\n", {}, "'Datum' may hold times"),
        ("user,item,date,time\nu,a,2024-03-01,10:00\n", {}, "could be 'date'"),
        (HEADER + "u,a,1\n", {"time": "when"}, "no column 'when'"),
        (HEADER + "u,a,1\n", {"usr": "x"}, "Did you mean 'user'"),
        (HEADER + "u,a,1\n", {"core": 2}, "outside the 2-core: 1"),
        ("user,item,event\nu,a,view\n", {"keep_events": ["bye"]}, "The types are: view"),
        ("user,item,rating\nu,a,good\n", {"min_rating": 3}, "'good' near line 2"),
        ("user,item\nMüller,a\n".encode("cp1252"), {}, "--encoding"),
        ('{"user": "u", "item": "a"}\n{"user": ', {"format": "json"}, "JSON"),
        ("user,item\n", {"format": "parquet"}, "Parquet"),
    ],
)
def test_refusal_names_the_cause(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_a_format_or_row_order_settles_it(read):
    log = HEADER + "u,a,03/02/2024\nu,b,02/03/2024\n"
    assert lists(read(log, time_format="%m/%d/%Y")) == {"u": ["b", "a"]}
    assert lists(read(log, time=False)) == lists(read(log, time_format="%d/%m/%Y")) == {"u": ["a", "b"]}


def test_a_column_added_to_pairs_is_not_taken_for_items(read):
    with pytest.raises(InputError, match="line 201 has more columns"):
        read("1 2\n" * 200 + "1 3 978300760\n", "log.txt")


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("qty>0", "ac"),
        ("qty <= 1", "ab"),
        ("Land=de,FR", "ab"),
        ("Land != de", "bcd"),
        ("qty=1.0", "a"),
        ("qty!=", "abc"),
    ],
)
def test_rows_are_filtered_by_value(read, where, items):
    events = read("user;item;qty;Land\nu;a;1;DE\nu;b;-2;FR\nu;c;2,5;UK\nu;d;;UK\n", where=[where])
    assert lists(events) == {"u": list(items)} and sum(events.reading["left_out"].values()) == 4 - len(items)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("qty", "one of ="),
        ("qty>x", "a number"),
        ("qty>5", "decimal comma"),
        ("n>1", "no column 'n'"),
        ("qty=3", "No row has"),
    ],
)
def test_a_bad_condition_is_refused(read, where, message):
    with pytest.raises(InputError, match=message):
        read("user;item;qty\nu;a;1,200\n", where=where)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('movieId,title,genres\n10.0,"Tea, green",x\n99,Other,y\n', {}),
        ("10::Tea, green::x\n", {"names_columns": [0, 1]}),
        ("Artikel;Name\n10;Tea, green\n", {}),
    ],
)
def test_names_from_a_second_file(read, tmp_path, content, options):
    (tmp_path / "names").write_text(content)
    events = read("user,Artikel\nu,10\nu,20\n", item="Artikel", names=tmp_path / "names", **options)
    assert events.item_names == {"10": "Tea, green"}


def test_whole_numbers_with_and_without_a_zero_fraction_are_one_id(read):
    assert lists(read("user,item\n7,1.0\n7.0,1\n7,1.10\n")) == {"7": ["1.0", "1", "1.10"]}
