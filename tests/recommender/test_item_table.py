"""Reading an item table, and what is computed from its text."""

import json

import numpy as np
import pandas as pd
import pytest

from bipcl import InputError, ItemTable
from bipcl.data import likeness
from bipcl.data.item_filters import items_where
from bipcl.data.item_merging import merged_tables
from bipcl.data.item_table import names_of, on_sale_dates, word_vectors_of
from bipcl.data.reading.conditions import Condition
from tests.support.items import products

CLEAN = "sku,title,category,price\n007,Red boot,Shoes > Boots,49.5\n7,Crème pot,Care|Gifts,\n8,,Care,120\n"


@pytest.fixture
def table(tmp_path):
    def table(content, name="items.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ItemTable.read(tmp_path / name, **options)

    return table


def rows_of(items):
    return dict(zip(items.ids, items.cells.to_pylist(), strict=True))


def cosines(*titles):
    items = ItemTable.read(pd.DataFrame({"id": range(len(titles)), "title": titles}))
    vectors = word_vectors_of(items)[0][items.ids.argsort()]
    return (vectors @ vectors.T).toarray()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(), {}),
        ("Products on Monday\n\n" + CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", " , ").replace("8 ,  ,", "8 , NULL ,"), {}),
        (CLEAN + CLEAN + ",orphan,Care,1\nTotal,,,170\n", {}),
        (CLEAN.replace("\n", ",\n"), {}),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(table, content, options):
    clean, saved = table(CLEAN), table(content, "saved.csv", **options)
    assert clean.roles == saved.roles == {"title": "name", "category": "category", "price": "filter"}
    assert rows_of(saved) == rows_of(clean)
    assert names_of(saved) == {"007": "Red boot", "7": "Crème pot"}


def test_json_may_hold_lists_objects_and_vectors(table):
    records = [
        {"id": 1, "name": "A b", "tags": ["x", "y"], "price": 1.10, "maker": {"brand": "Z"}, "embedding": [0.5, 1]},
        {"id": 2, "name": "C d", "tags": [], "embedding": [1.5, 2.5]},
    ]
    items = table("\n".join(map(json.dumps, records)), "items.jsonl")
    first = {"name": "A b", "tags": "x|y", "price": "1.1", "maker.brand": "Z", "embedding": [0.5, 1]}
    assert rows_of(items)["1"] == first
    assert items.roles["embedding"] == "vector" and rows_of(items)["2"]["tags"] is None


def test_a_file_without_a_header_is_read_by_position(table):
    items = table("1::Toy Story (1995)::Animation|Comedy\n2::Heat (1995)::Crime\n3::Se7en::Drama\n", "m.dat", id=0)
    assert names_of(items)["2"] == "Heat (1995)" and items.roles == {"1": "name", "2": "text"}


def test_only_what_describes_an_item_is_text():
    n = range(8)
    frame = {
        "id": n,
        "name": [f"thing {at}" for at in n],
        "brand_id": [at % 3 for at in n],
        "description": [f"a thing of size {at}" for at in n],
        "ean": [f"AB-{at}" for at in n],
        "photo": [f"https://example.com/{at}" for at in n],
        "featured": ["yes", "no"] * 4,
        "status": ["sold out", "live", "draft", "live"] * 2,
        "sales": n,
        "updated_at": ["Jan 5 2024"] * 8,
        "released": range(1990, 1998),
    }
    used = {title: role for title, role in ItemTable.read(pd.DataFrame(frame)).roles.items() if role != "filter"}
    assert used == {"name": "name", "brand_id": "text", "description": "text"}
    chosen = ItemTable.read(pd.DataFrame(frame), text=["status"], name="description", category="brand_id").roles
    assert [chosen[title] for title in ("status", "description", "brand_id", "name")] == [
        *("text", "name", "category", "filter")
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + "7,Other pot,Care|Gifts,\n", {}, "'7' has two rows that differ: 'title'"),
        ("code,title\na,b\n", {}, "--items-id"),
        ("id,title\n", {}, "no row with an id"),
        ("id,title,title\n1,a,b\n", {}, "Two columns have the title 'title'"),
        ("id,title,release_date\n1,a,2024-01-05\n2,b,soon\n", {}, "'soon' of the item '2'.*--items-on-sale"),
        (CLEAN, {"on_sale": "price"}, "holds no dates"),
        (CLEAN, {"category": "label"}, "no column 'label'"),
        (CLEAN, {"txet": ["title"]}, "txet"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(table, content, options, message):
    with pytest.raises(InputError, match=message):
        table(content, **options)


def test_vectors_must_be_whole():
    for vectors, message in (([[1.0, np.inf], [0.0, 1.0]], "not finite"), ([[1.0], [0.0, 1.0]], "different lengths")):
        with pytest.raises(InputError, match=message):
            ItemTable.read(pd.DataFrame({"id": [1, 2], "embedding": vectors}))


@pytest.mark.parametrize(
    "titles",
    [
        ("CRÈME <b>Brûlée</b> pot", "creme brulee dish", "tea pot&amp;lid"),
        ("红色跑步鞋", "男士跑步袜", "步行红茶"),
        ("ワイヤレスマウス黒", "ﾜｲﾔﾚｽキーボード", "スマホケース"),
        ("รองเท้าวิ่งสีแดง", "รองเท้าหนัง", "เสื้อยืด"),
        ("Красные кроссовки", "КРОССОВКИ мужские", "Чайник"),
        ("लाल जूते", "काले जूते", "जल तेल"),
    ],
)
def test_the_second_title_is_more_like_the_first_than_the_third_is(titles):
    found = cosines(*titles, "filler")
    assert found[0, 1] > 0.1 and found[0, 1] > 1.5 * found[0, 2]


@pytest.mark.parametrize("budget", [10**9, 20_000])
def test_links_have_exact_cosines_and_reach_the_most_alike(budget, monkeypatch):
    monkeypatch.setattr(likeness, "PRODUCTS", budget)
    monkeypatch.setattr(likeness, "ITEM_PRODUCTS", 1)
    items = ItemTable.read(products())
    rows = np.append(np.random.default_rng(0).permutation(len(items)), -1)
    is_new = np.arange(len(rows)) % 3 == 0
    alike = likeness.most_alike(items, rows, is_new, 8, 4)
    names, details = ((words @ words.T).toarray()[np.ix_(rows, rows)] for words in word_vectors_of(items))
    sources, targets = alike.names.nonzero()
    np.testing.assert_allclose(alike.names[sources, targets], names[sources, targets], atol=1e-6)
    np.testing.assert_allclose(alike.details[sources, targets], details[sources, targets], atol=1e-6)
    assert (sources != targets).all() and len(items) not in {*sources, *targets}
    for is_of_kind, count in ((is_new, 4), (~is_new, 8)):
        counts = np.bincount(sources[is_of_kind[targets]])
        assert counts.max() <= count + 1 and (counts.min() >= count or budget < 10**9)

    exact = (names + likeness.DETAILS * details - 9 * np.eye(len(rows)))[:-1, :-1]
    best = (alike.names + likeness.DETAILS * alike.details).max(1).toarray()[:-1]
    assert np.mean(best > exact.max(1) - 1e-5) >= (1 if budget == 10**9 else 0.8)


def test_too_many_vectors_are_refused(monkeypatch):
    monkeypatch.setattr(likeness, "MOST_VECTORS", 2)
    items = ItemTable.read(pd.DataFrame({"id": range(3), "embedding": list(np.eye(3))}))
    with pytest.raises(InputError, match="At most 2 items"):
        likeness.most_alike(items, np.arange(3), np.zeros(3, bool), 2, 2)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("category=shoes", {"007"}),
        ("Category=Shoes > Boots", {"007"}),
        ("category=Gifts,Boots", {"007", "7"}),
        ("category!=Care", {"007", "no row"}),
        ("price<50", {"007"}),
        ("price=120.0", {"8"}),
        ("price=", {"7", "no row"}),
        ("sku=7", {"7"}),
        ("launched<=2024-03-01", {"007", "7"}),
        ("launched>2024-02", {"7"}),
        ("checked<2024-01-01", {"8"}),
    ],
)
def test_conditions(table, condition, expected):
    more = ["launched,checked", "2024-02-10 08:00,", "2024-03-01 12:00,2025-01-01", ",2023-05-01"]
    lines = CLEAN.replace("49.5", "€ 49.5").splitlines()
    items = table("".join(f"{line},{cells}\n" for line, cells in zip(lines, more, strict=True)))
    ids = pd.Index(["8", "007", "no row", "7"])
    assert set(ids[items_where(items, Condition.parse(condition), ids)]) == expected


def test_bad_conditions(table):
    items, ids = table(CLEAN), pd.Index(["7", "8"])
    for condition, message in {
        "size=9": "no column 'size'",
        "title>3": "'Crème pot' of",
        "price<low": "number",
    }.items():
        with pytest.raises(InputError, match=message):
            items_where(items, Condition.parse(condition), ids)
    with pytest.warns(UserWarning, match="No item has the category 'Hats'"):
        assert not items_where(items, Condition.parse("category=Hats"), ids).any()


def test_a_newer_table_replaces_only_its_own_cells(table):
    newer = pd.DataFrame({"id": [7.0, 9.0], "Price": [3, 4], "launch_date": ["2024-05-01", None]})
    merged = merged_tables(table(CLEAN), ItemTable.read(newer))
    found = {item: (row["title"], row["price"]) for item, row in rows_of(merged).items()}
    assert found == {"007": ("Red boot", "49.5"), "7": ("Crème pot", "3"), "8": (None, "120"), "9": (None, "4")}
    assert list(merged.ids[~np.isnat(on_sale_dates(merged))]) == ["7"]
    with pytest.raises(InputError, match="vectors of 2 numbers now, but text"):
        merged_tables(merged, ItemTable.read(pd.DataFrame({"id": [1], "price": [[0.5, 1.0]]})))
