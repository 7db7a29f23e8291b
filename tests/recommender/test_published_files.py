"""Logs as they are really published. Each is read rightly, with every line accounted for, or refused with its cause."""

import bz2
import csv
import datetime
import io
import lzma
import tempfile
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bipcl import InputError, Interactions
from bipcl.data.reading import table
from tests.support.logs import histories

STYLES = {
    "minimal": {},
    "all": {"quoting": csv.QUOTE_ALL},
    "backslash": {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"},
    "single": {"quoting": csv.QUOTE_ALL, "quotechar": "'"},
    "none": None,
}
TITLES = st.lists(st.sampled_from(['"', '"', "'", "x", "12", " ", ",", ";", "\t", "\n"]), max_size=4).map("".join)


def write_table(rows, separator, style):
    if style == "none":
        return "".join(separator.join(cell.replace(separator, "").replace("\n", "") for cell in r) + "\n" for r in rows)
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **STYLES[style]).writerows(rows)
    return text.getvalue()


@settings(max_examples=100, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    st.lists(st.tuples(st.booleans(), TITLES), min_size=2, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(list(STYLES)),
    st.permutations(range(4)),
)
def test_every_line_is_read_counted_or_refused(tmp_path_factory, events, separator, style, order):
    rows = [["user", "item", "time", "title"], ["u", "first", "0", "x"]]
    rows += [["u" if has_user else "", f"i{at}", str(at + 1), title] for at, (has_user, title) in enumerate(events)]
    path = tmp_path_factory.mktemp("quotes") / "log.csv"
    path.write_text(write_table([[row[at] for at in order] for row in rows], separator, style))
    try:
        log = Interactions.read(path)
    except InputError as error:
        # Only a stray quote that another one seems to close leaves two readings.
        assert style == "none" and separator != "\t" and "--quote" in str(error)
        log = Interactions.read(path, quote="none")
    assert histories(log) == {"u": [row[1] for row in rows[1:] if row[0]]}
    assert len(log) + sum(log.reading["left_out"].values()) == len(rows) - 1


def test_lines_that_the_parser_drops_are_noticed(read, monkeypatch):
    query = table.query
    monkeypatch.setattr(table, "query", lambda *arguments: query(*arguments)[1:])
    with pytest.raises(InputError, match="1 lines cannot be accounted for"):
        read("user,item\nu,a\nu,b\n")


def test_titles_and_rows_without_ids_are_counted(read):
    log = read("Orders,,\n\nuser,item,time\nu,a,1\n,,2\n,,\nu,b,NA\n")
    assert log.reading["left_out"] == {"above the table": 1, "no user": 1, "no time": 1}


@pytest.mark.parametrize(
    ("users", "items", "options", "kept"),
    [
        ("7 NA NA", "1 2 3", {}, 1),
        ("7 guest 8", "1 2 NULL", {}, 1),
        (r"a@x.org null \N", "1 2 3", {}, 1),
        ("u u u", "EU NA NA", {}, 3),
        ("u u u", "B01 NA B02", {}, 3),
        ("u u u", "B01 nan nan", {}, 1),
        ("7 NA NA", "1 2 3", {"missing": []}, 3),
        ("7 0 0", "1 2 3", {"missing": ["0"]}, 1),
    ],
)
def test_null_markers(read, users, items, options, kept):
    log = read("user,item\n" + "".join(map("{},{}\n".format, users.split(), items.split())), **options)
    assert len(log) == kept == 3 - sum(log.reading["left_out"].values())


@pytest.mark.parametrize(
    ("columns", "later", "earlier", "options"),
    [
        ("time", "2025-10-27 09:50:26 +0100", "2025-10-27 10:20:26 +0200", {}),
        ("time", "2024-03-01 01:00:00 PM", "2024-03-01 11:00:00 AM", {}),
        ("time", "2024-06-01 10:00:00 BST", "2024-06-01 09:00:00 BST", {}),
        ("time", "1.3.2024 10:00:00.000000002", "1.3.2024 10:00:00.000000001", {"time_format": "%d.%m.%Y %H:%M:%S.%n"}),
        ("basket,place", "10,1", "9,2", {"time": ["basket", "place"]}),
        ("basket,place", "9,10", "9,2", {"time": ["basket", "place"]}),
        ("y,m,d", "2024,10,1", "2024,9,30", {"time": ["y", "m", "d"]}),
        ("day,clock", "13.03.2024,10:00", "13.03.2024,9:30", {"time": ["day", "clock"]}),
        ("timestamp,release_date,watch_time", "1700000002,1999-01-01,5", "1700000001,2005-01-01,9", {}),
        ("timestamp,time", "1700000002,5", "1700000001,9", {}),
        ("date,release_date,watch_time", "2024-03-02,1999-01-01,5", "2024-03-01,2005-01-01,9", {}),
        ("date,shipped_at", "2024-03-02,2024-03-04 10:00", "2024-03-01,2024-03-05 10:00", {}),
        ("date,time_ms", "20220412,1649692812388", "20220411,1649639512388", {}),
    ],
)
def test_order(read, columns, later, earlier, options):
    assert histories(read(f"user,item,{columns}\nu,b,{later}\nu,a,{earlier}\n", **options)) == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    ("columns", "later", "earlier", "message"),
    [
        ("date,time_ms", "20220411,1649675512388", "20220411,1649639512388", "'time_ms'.*--time"),
        ("eventdate,timeframe", "2016-05-09,520000", "2016-05-09,90000", "'timeframe'"),
        ("timestamp,clock", "2024-03-01,10:00", "2024-03-01,09:00", "'clock'"),
        ("date,seen", "2024-03-01,2024-03-01 10:00", "2024-03-01,2024-03-01 09:00", "'seen'"),
        ("date,hora", "2024-03-01,10:00", "2024-03-01,09:00", "'hora'"),
        ("date,createdAt", "2024-03-01,2024-02-09", "2024-03-02,2024-02-08", "'createdAt'"),
        ("seq", "2", "1", "'seq'.*--no-time"),
        ("x", "Wed Apr 04 09:00:09 +0000 2012", "Tue Apr 03 18:00:09 +0000 2012", "may hold times"),
        ("x", "20240302", "20240301", "may hold times"),
        ("x", "2024年3月2日", "2024年3月1日", "may hold times"),
        ("time", "2024-03-31 02:30:00 BST", "2024-03-31 00:30:00 GMT", "'BST'"),
    ],
)
def test_order_is_never_guessed(read, columns, later, earlier, message):
    with pytest.raises(InputError, match=message):
        read(f"user,item,{columns}\nu,b,{later}\nu,a,{earlier}\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.txt", "7\tv2\tBar\n8\tv1\tArts & Crafts\n", "--user"),
        ("log.txt", "7 v2 Bar 40.7\n8 v1 Art Gallery 40.8\n", "--user"),
        ("log.txt", "7 1 2\n8 1\n" + "".join(f"{n} 1\n" for n in range(9, 200)) + "7 3\n", "more than one"),
        ("log.csv", "user,item\nbob,a\nNan,b\nNan,c\n", "--missing"),
        ("log.csv", "user,item\nu,4.7102E+12\n", "rounded by a spreadsheet"),
        ("log.csv", "u,a,1\nuser,item,time\nu,b,2\n", "header is on line 2"),
        ("log.csv", 'user,item,note\nu,a,"x\nu,b,y"\n', "--quote"),
        ("log.json", "{'user': 'u', 'item': 'a'}\n", "Python literals"),
        ("log.log", '{"user": "u", "item": "a"}\n', "--format json"),
        ("log.jsonl", '{"user": "u", "item": "a"}\n' * 200 + '{"user": "u", "item": ["a"]}\n', "nested"),
        ("log.csv.zip", b"PK\x03\x04", "Unpack"),
        ("log.csv.bz2", bz2.compress(b"user,item\nu,a\n")[:-9], "damaged or cut short"),
        ("log.xlsx", b"user,item\n", "spreadsheet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_names_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(("suffix", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress)])
def test_compressed(read, suffix, compress):
    assert histories(read(compress(b"user,item\r\nu,a\r\n"), f"log.csv.{suffix}")) == {"u": ["a"]}


def test_json_numbers_and_paths(read, tmp_path, monkeypatch):
    (scratch := tmp_path / "user=[1]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    items = ["1.10", "1.1", "4.710199010372e+12", "7.0", "123456789012345678901234567890", '"[x]"']
    lines = "".join(f'{{"user": {{"id": 5}}, "a/b": {{"sku": {item}}}}}\n' for item in items)
    expected = ["1.10", "1.1", "4710199010372", "7", items[4], "[x]"]
    assert histories(read(lines, "log.jsonl", item="a/b.sku")) == {"5": expected}


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([4710199010372.0, None]), "4710199010372"),
        (pa.array([Decimal("12.00"), None]), "12"),
        (pa.array([Decimal("1.10"), None]), "1.10"),
        (pa.array([b"abc", None]), "abc"),
        (pa.array([uuid.UUID(int=5).bytes, None], pa.uuid()), str(uuid.UUID(int=5))),
        (pa.array([2**64 - 1, None], pa.uint64()), str(2**64 - 1)),
        (pa.array([datetime.date(2024, 3, 1), None]), "2024-03-01"),
        (pa.array([{"id": 3}, None]), "3"),
    ],
)
def test_parquet_and_frames_form_ids_by_one_rule(tmp_path, column, expected):
    log = pa.table({"user": [1, 1], "item": column})
    pq.write_table(log, tmp_path / "log.parquet")
    assert histories(Interactions.read(tmp_path / "log.parquet")) == {"1": [expected]}
    assert [str(item) for item in Interactions.from_frame(log).item_ids] == [expected]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_folder_of_parts(tmp_path, suffix):
    def write(name, **columns):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        getattr(pd.DataFrame(columns), f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)

    write("event=buy/part-10", item=[3.0, None], user=[1, 1])
    write("event=buy/part-2", user=[1, 1], item=[1, 2])
    write("event=view/part-1", user=[1], item=[9])
    (tmp_path / "_SUCCESS").write_text("done")
    log = Interactions.read(tmp_path, keep_events=["buy"])
    assert [float(item) for item in histories(log)["1"]] == [1, 2, 3]
    assert log.reading["left_out"] == {"no item": 1, "another event type": 1}
    write("event=view/part-3", user=[1], item=[9], more=[0])
    with pytest.raises(InputError, match=r"part-3.* has the columns"):
        Interactions.read(tmp_path)


def test_a_spreadsheet(tmp_path):
    days = pd.to_datetime(["2024-03-01 10:00", "2024-03-01 00:00"])
    log = pd.DataFrame({"Customer ID": [17850.0, 17850.0], "sku": ["007", 4710199010372], "date": days})
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        log.to_excel(book, sheet_name="March", index=False, startrow=2)
        log.to_excel(book, sheet_name="April", index=False)
    with pytest.raises(InputError, match=r"'March', 'April'.*--sheet"):
        Interactions.read(tmp_path / "log.xlsx")
    assert histories(Interactions.read(tmp_path / "log.xlsx", sheet="March")) == {"17850": ["4710199010372", "007"]}
