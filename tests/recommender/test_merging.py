"""However a log arrives, each event ends up in the model once and in order."""

import functools
import itertools

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bipcl import InputError, Interactions
from bipcl.data.merging import merge
from tests.support.logs import as_events, histories

ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 7)), min_size=1, max_size=30)


def log(rows):
    return Interactions.from_columns(*zip(*rows, strict=True))


def merged(files):
    return functools.reduce(lambda events, rows: merge(events, log(rows)).events, files[1:], log(files[0]))


@settings(max_examples=100)
@given(ROWS, st.data())
def test_overlapping_repeated_and_late_periods_end_in_the_whole_log(rows, data):
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 7)))), 8]
    extra = data.draw(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=4))
    periods = data.draw(st.permutations([*itertools.pairwise(cuts), *extra]))
    files = [[row for row in rows if first <= row[2] < last] for first, last in periods]
    events = merged([file for file in files if file])
    assert histories(events) == histories(log(rows))
    assert sorted(events.times.values()) == sorted(row[2] for row in rows)


@settings(max_examples=100)
@given(ROWS, st.data())
def test_files_that_cut_through_baskets_end_in_the_whole_log(rows, data):
    """They grow from any row, both ways. Only the overlap shows where a late file's part of a basket goes."""
    rows = sorted(dict.fromkeys(rows), key=lambda row: row[2])
    first = data.draw(st.integers(0, len(rows) - 1))
    last, files = first + 1, [rows[first : first + 1]]
    while last - first < len(rows):
        size, overlap = data.draw(st.integers(1, 5)), data.draw(st.integers(0, 5))
        if last < len(rows) and (first == 0 or data.draw(st.booleans())):
            files.append(rows[max(first, last - overlap) : (last := min(last + size, len(rows)))])
        else:
            end = sum(row[2] <= rows[first][2] for row in rows[:last])
            files.append(rows[(first := max(first - size, 0)) : end])
    assert histories(merged(files)) == histories(log(rows))


def test_a_late_part_of_a_basket_goes_before_the_event_that_it_shares():
    assert histories(merged([[("u", "b", 1), ("u", "c", 1)], [("u", "a", 1), ("u", "b", 1)]])) == {"u": list("abc")}


def test_true_repeats_stay_and_are_counted_once():
    old, new = log([("u", "a", 1), ("u", "a", 1), ("v", "a", 1)]), log([("u", "a", 1)] * 3 + [("w", "b", 2)])
    result = merge(old, new)
    assert histories(result.events) == {"u": ["a"] * 3, "v": ["a"], "w": ["b"]}
    assert result.changes == {"new": 2, "known": 2, "dropped": {}, "removed": 0, "new_users": 1, "new_items": 1}


def test_the_same_basket_again_is_appended():
    monday = [(user, item, 1) for user in range(10) for item in "ab"]
    events = merged([monday, [(user, item, 2) for user, item, _ in monday[:18]]])
    assert histories(events) == {user: list("abab") for user in range(9)} | {9: list("ab")}


@pytest.mark.parametrize(
    ("new", "append", "expected"),
    [
        ({"u": "xa", "w": "a"}, None, {"u": "abcxa", "v": "de", "w": "a"}),
        ({"u": "abcd", "v": "de"}, None, {"u": "abcd", "v": "de"}),
        ({"u": "bcx", "w": "pqrs"}, None, None),
        ({"u": "abc"}, None, None),
        ({"u": "ab"}, None, None),
        ({"u": "abc"}, True, {"u": "abcabc", "v": "de"}),
        ({"u": "bc"}, False, {"u": "bc"}),
    ],
)
def test_without_times_only_plain_cases_pass_unasked(new, append, expected):
    old = as_events({"u": "abc", "v": "de"})
    if expected is None:
        with pytest.raises(InputError, match="--append"):
            merge(old, as_events(new), append)
    else:
        assert histories(merge(old, as_events(new), append).events) == {u: list(i) for u, i in expected.items()}


def test_a_model_gains_times_from_the_whole_log_and_never_loses_them_unasked():
    timed = merge(as_events({"u": "ab"}), log([("u", "a", 1), ("u", "b", 2), ("u", "c", 3)])).events
    assert timed.to_frame(times=True).time.tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="would lose its own"):
        merge(timed, as_events({"u": "z"}))


def test_one_time_in_several_forms_is_one_time(tmp_path):
    def frame(time):
        return Interactions.from_frame(pd.DataFrame({"user": ["u"], "item": ["a"], "time": time}))

    text = "2024-03-01 10:00:00.25"
    dates = [[text], ["2024-03-01T11:00:00.250+01:00"], *(pd.to_datetime([text]).as_unit(u) for u in ("ms", "ns"))]
    for forms in (dates, [[1700000000.123], ["1700000000.1230"]], [[17], [17.0], ["17"]]):
        assert all(merge(frame(forms[0]), frame(form)).changes["new"] == 0 for form in forms)
    for other, message in (([text], "dates"), ([1700000000000], "another unit")):
        with pytest.raises(InputError, match=message):
            merge(frame([1700000000]), frame(other))
