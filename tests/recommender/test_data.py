import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bipcl import InputError, Interactions
from bipcl.data.graph import cooccurrence_graph
from bipcl.data.sequences import stable_order
from bipcl.data.sources import load_split
from bipcl.models import layout
from bipcl.settings import Settings
from bipcl.training.batches import BatchSampler
from bipcl.training.windows import WindowSampler
from tests.support.logs import as_events, ring_walks, sequences, shop, write_split_folder


def names(split, ragged):
    return [split.events.item_ids[ragged[index]].tolist() for index in range(len(ragged))]


@given(st.lists(st.lists(st.integers(0, 6), max_size=9), max_size=6), st.integers(1, 6))
def test_graph_follows_the_definition(lists, window):
    expected = np.zeros((7, 7))
    for items in lists:
        for i, a in enumerate(items):
            for j, b in enumerate(items):
                expected[a, b] += max(0, window - abs(i - j))
    np.fill_diagonal(expected, 1)
    expected /= expected.sum(1, keepdims=True)
    graph = cooccurrence_graph(sequences(*lists), 7, window)
    np.testing.assert_allclose(graph.to_torch().to_dense(), expected, rtol=1e-6)
    np.testing.assert_allclose(graph.transposed.to_torch().to_dense(), expected.T, rtol=1e-6)


def test_events_are_ordered_by_time_and_ties_keep_their_order():
    events = Interactions.from_columns(list("vuuuu"), list("qzamb"), [9, 978300761, 978300761, 978300761, 978300760])
    assert events.to_frame(times=False).to_numpy().tolist() == [
        ["v", "q"],
        ["u", "b"],
        ["u", "z"],
        ["u", "a"],
        ["u", "m"],
    ]


def test_batches_hold_a_history_and_what_followed_it():
    settings = Settings(max_history=3, horizon=2, batch_size=2000, negatives=1)
    train = sequences([9], [0, 1, 2, 3, 4], [], [7, 8])
    (items, present), targets, negatives = BatchSampler(train, 10, settings, torch.device("cpu"))()
    drawn = {
        (tuple(row[mask].tolist()), target.item()) for row, mask, target in zip(items, present, targets, strict=True)
    }
    after = {(0,): [1, 2], (1, 0): [2, 3], (2, 1, 0): [3, 4], (3, 2, 1): [4], (7,): [8]}
    assert drawn == {(history, target) for history, following in after.items() for target in following}
    assert (targets == 8).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert negatives.unique().tolist() == list(range(10))


@pytest.mark.parametrize("static", [False, True])
def test_windows_stay_within_a_user_and_every_event_has_a_later_target(monkeypatch, static):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: static)
    settings = Settings(max_history=3, horizon=2, batch_size=2000, negatives=0.25)
    batch = WindowSampler(sequences([9], [0, 1, 2, 3, 4], [], [7, 8]), 10, settings, torch.device("cpu"))()
    windows = {tuple(window.tolist()) for window in batch.items.split(batch.offsets.diff().tolist())} - {()}
    assert windows == {(0,), (0, 1), (0, 1, 2), (1, 2, 3), (2, 3), (3,), (7,)} | windows & {(1, 2)}
    pairs = set(zip(batch.items.tolist(), batch.targets.tolist(), strict=True))
    assert pairs == {(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (2, 4), (3, 4), (7, 8)} and len(batch.negatives) == 500


def test_a_pruned_graph_keeps_each_items_strongest_edges():
    train = sequences(*np.random.default_rng(0).integers(7, size=(30, 5)).tolist())
    whole, pruned = (cooccurrence_graph(train, 7, 4, edges) for edges in (0, 3))
    dense, strongest = pruned.to_torch().to_dense(), whole.to_torch().to_dense().topk(3).values
    torch.testing.assert_close(dense.topk(3).values, strongest / strongest.sum(1, keepdim=True))
    assert torch.equal(pruned.transposed.to_torch().to_dense(), dense.T)


def test_folder_follows_the_papers_protocol(tmp_path):
    (tmp_path / "train.txt").write_text("\ufeff1 007 7 0\r\n\r\n2\t7 0\r\n")
    (tmp_path / "valid.txt").write_text("3 0 7 007 0 7 new 7\n4 0\n")
    (tmp_path / "test.txt").write_text("5 new 7 0")
    split = load_split(tmp_path)
    split = split.in_catalogue(split.trained_items())
    assert names(split, split.train) == [["007", "7", "0"], ["7", "0"], [], [], []]
    assert names(split, split.valid.histories) == [["0", "7", "007", "0", "7"]]
    assert names(split, split.valid.targets) == [["7"]] and split.valid.target_counts.tolist() == [2]
    assert names(split, split.test.histories) == [["7"]]


@pytest.mark.parametrize("valid", [None, "1 x\n"])
def test_files_of_the_same_users_are_a_split_by_events(tmp_path, valid):
    (tmp_path / "train.txt").write_text("1 a b c\n2 b a\n")
    (tmp_path / "test.txt").write_text("2 c d\n1 d\n3\n")
    if valid:
        (tmp_path / "valid.txt").write_text(valid)
    split = load_split(tmp_path)
    assert names(split, split.train) == [list("abc" if valid else "ab"), list("ba")]
    assert names(split, split.valid.targets) == [["x" if valid else "c"]]
    assert names(split, split.test.histories) == [list("abcx" if valid else "abc"), list("ba")]
    assert names(split, split.test.targets) == [["d"], list("cd")] and split.events.reading["left_out"] == {
        "no item": 1
    }


def test_a_log_holds_out_its_last_two_events():
    split = load_split(as_events({"u": "abcde", "v": "abc"}))
    assert names(split, split.train) == [list("abc"), list("abc")]
    assert [names(split, part) for part in (split.valid.histories, split.valid.targets)] == [[list("abc")], [["d"]]]
    assert [names(split, part) for part in (split.test.histories, split.test.targets)] == [[list("abcd")], [["e"]]]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("valid.txt", None, "valid.txt is missing"),
        ("test.txt", b"\n", "no line"),
        ("test.txt", b"u50 a b\nnew a b", "u50 already"),
        ("train.txt", b"\xff\xfe", "UTF-8"),
    ],
)
def test_bad_folder(tmp_path, file, content, message):
    write_split_folder(tmp_path, ring_walks())
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_split(tmp_path)


def test_split_by_time_holds_out_the_future_and_never_cuts_a_tie():
    times = [1, 2, 3, 4, 5, 6, 7, 7, 7, 9]
    split = load_split(Interactions.from_columns(list("uvuvuvuuvu"), list("abcdefghij"), times), "time")
    assert names(split, split.train) == [list("ace"), list("bdf")]
    assert names(split, split.valid.targets) == [list("gh"), ["i"]] and names(split, split.test.targets) == [["j"]]
    with pytest.raises(InputError, match="time column"):
        load_split(as_events(ring_walks()), "time")


@pytest.mark.parametrize("kind", ["auto", "last", "users", "time"])
def test_no_split_cuts_through_a_basket(kind):
    def cuts_baskets(split):
        return any((part.histories.lengths % 3).any() for part in (split.valid, split.test))

    events = Interactions.from_frame(shop())
    assert not cuts_baskets(load_split(events, kind))
    assert cuts_baskets(load_split(events, kind, baskets=False)) == (kind in ("last", "users"))


def test_the_default_split_follows_the_log():
    log = shop()
    visits = log.assign(
        user=log.groupby(["user", "time"]).ngroup(), time=log.time + pd.to_timedelta(log.index % 3, "s")
    )
    logs = [
        ("time", log),
        ("last", log.drop(columns="time")),
        ("last", log.assign(time=log.groupby("user").cumcount())),  # A position is no clock.
        ("last", log.assign(time=log.time + pd.to_timedelta((log.user - 17800) * 100, "D"))),  # Nobody returns.
        ("users", visits),
    ]
    assert [load_split(frame, "auto").kind for _, frame in logs] == [kind for kind, _ in logs]
    with pytest.raises(InputError, match="baskets=false"):
        load_split(log.assign(time=1), "auto")


def test_split_by_user_is_8_1_1_and_disjoint():
    split = load_split(as_events(ring_walks()), "users")
    parts = [set(np.flatnonzero(split.train.lengths)), set(split.valid.users), set(split.test.users)]
    assert list(map(len, parts)) == [160, 20, 20] and len(set.union(*parts)) == 200


@given(st.lists(st.integers(-(2**62), 2**62) | st.integers(0, 3).map(lambda n: n << 60) | st.integers(-2, 2)))
def test_stable_order(keys):
    assert stable_order(np.array(keys, np.int64)).tolist() == sorted(range(len(keys)), key=keys.__getitem__)
