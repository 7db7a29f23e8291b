import pandas as pd
import pytest
import torch

from bipcl import InputError, Recommender
from bipcl.models import MODELS
from bipcl.models.bipcl.reference import PlainBipcl
from tests.support.logs import TINY, as_events, ring_walks, shop, write_split_folder


def fit(data, **options):
    return Recommender(**TINY | {"max_steps": 10, "device": "cpu"} | options).fit(data, progress=False)


def weights(recommender):
    return torch.cat([weight.flatten() for weight in recommender.fitted.scorer.model.parameters()])


def test_learns_the_ring(trained, folder):
    """The links alone would find the ring, and so would untrained embeddings after two hops on the graph."""
    network = fit(folder, links=0, hops=0, max_steps=300).metrics
    assert network["test"]["recall@20"] > 0.8 > 0.5 > network["baselines"]["most popular"]["test"]["recall@20"]
    assert trained.metrics["test"]["recall@20"] > 0.9
    table = trained.recommend(histories={"guest": ["i10", "i11", "i13"]}, k=3, filter_seen=True)
    assert list(table) == ["user_id", "item_id", "score", "rank", "source"]
    assert table["rank"].tolist() == [1, 2, 3] and table.score.is_monotonic_decreasing
    assert {"i14", "i15"} & set(table.item_id)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_default_precision_learns_as_well_as_the_plain_model(monkeypatch, device):
    events = as_events(ring_walks(users=1000, items=300))
    monkeypatch.setitem(MODELS, "plain", PlainBipcl)
    options = {"preset": "paper", "max_steps": 300, "validate_every": 300}
    fast = fit(events, precision="bfloat16", device=device, **options).metrics
    plain = fit(events, model="plain", **options).metrics
    assert plain["valid"]["recall@20"] > 0.8
    assert fast["valid"]["recall@20"] > plain["valid"]["recall@20"] - 0.02


def test_a_seed_repeats_a_run_and_leaves_the_callers_generator_alone(folder):
    before = torch.get_rng_state()
    first, again, other = (weights(fit(folder, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def learnt(recommender):
    """All that a scorer has from events, but for the bonus's weights, which validation fits."""
    scorer = recommender.fitted.scorer
    counted = [*scorer.bonus.counts, torch.as_tensor(scorer.popular.counts)]
    return [*scorer.model.state_dict().values(), scorer.model.graph.to_torch().to_dense(), *counted]


@pytest.mark.parametrize("split", ["given", "last", "users", "time"])
def test_held_out_events_reach_nothing_that_is_learnt_or_counted(tmp_path, split):
    if split == "given":
        walks = ring_walks()
        changed = walks | {user: ["new", *walks[user][::-1]] for user in list(walks)[:40]}
        first, second = (fit(write_split_folder(tmp_path, log)) for log in (walks, changed))
    else:
        first = fit(shop(), split=split, refit=False)
        log = first.events.to_frame(times=True)
        is_held_out = log.groupby("user_id").cumcount() >= first.fitted.learnt_counts[first.events.sequences.owners()]
        second = fit(log.assign(item_id=log.item_id.mask(is_held_out, log.item_id + 7)), split=split, refit=False)
    assert first.metrics["test"] != second.metrics["test"]
    torch.testing.assert_close(learnt(first), learnt(second), rtol=0, atol=0)


def test_stops_when_validation_stalls_and_keeps_the_best(folder):
    metrics = fit(folder, links=0, max_steps=5000, validate_every=10, patience=2, least_gain=0).metrics
    assert metrics["steps"] == metrics["best_step"] + 20
    assert metrics["valid"]["recall@20"] == max(point["recall"] for point in metrics["curve"])


def test_a_network_that_adds_nothing_to_the_counts_is_trained_no_further():
    def run(**settings):
        return fit(as_events(ring_walks()), max_steps=200, validate_every=10, patience=3, **settings)

    beside_counts, alone = run(), run(links=0)
    assert (beside_counts.metrics["steps"], beside_counts.metrics["refit_steps"]) == (30, 0)
    assert alone.metrics["steps"] > 30 and alone.metrics["refit_steps"] > 0
    assert beside_counts.fitted.learnt_counts.sum() == len(beside_counts.events)


def test_an_item_that_no_step_has_trained_lies_among_its_neighbours():
    walks = ring_walks() | {f"late{user}": ["i3", "i4", "i5", "i6", "new"] for user in range(5)}
    model = fit(as_events(walks), max_steps=100, split="last", own_row=1)
    assert model.metrics["refit_steps"] == 0
    assert set(model.similar_items(["new"], k=2).similar_id) <= {f"i{item}" for item in range(10)}


def test_validation_watches_the_lists_that_users_get():
    metrics = fit(shop(), max_steps=10, validate_every=10).metrics
    assert metrics["curve"][-1]["recall"] == pytest.approx(metrics["valid"]["recall@20"], abs=0.02)
    assert metrics["valid"]["recall@20"] > metrics["alone"]["network"]["test"]["recall@20"] + 0.1


def test_known_user_equals_their_history(trained):
    by_history = trained.recommend(histories={"u50": ring_walks()["u50"]})
    pd.testing.assert_frame_equal(trained.recommend(["u50"]), by_history)


def test_unknown_items_cold_histories_and_a_bot(trained):
    everything = [f"i{item}" for item in range(100)]
    histories = {"partly": ["?", "i5"], "known": ["i5"], "cold": ["?"], "bot": everything}
    lists = dict(list(trained.recommend(histories=histories, k=500, filter_seen=True).groupby("user_id")))
    assert lists.keys() == {"partly", "known", "cold"}
    assert lists["partly"].item_id.tolist() == lists["known"].item_id.tolist()
    assert set(lists["known"].item_id) == set(everything) - {"i5"}
    assert set(lists["cold"].source) == {"popular"} and set(lists["known"].source) == {"model"}
    assert trained.recommend([]).empty


def test_seen_items_stay_where_people_come_back_to_them():
    loyal = {f"u{user}": [f"i{user % 60}", f"i{(user * 7 + 1) % 60}"] * 4 for user in range(120)}
    assert not fit(as_events(loyal), max_steps=50).fitted.filter_seen
    assert fit(as_events(ring_walks())).fitted.filter_seen


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Recommender(droput=0.1), "Did you mean 'dropout'"),
        (lambda _: Recommender(dropout=1), "dropout must be a number of at least 0 and below 1"),
        (lambda _: Recommender(dim=30), "multiple of heads"),
        (lambda _: Recommender(precision="half"), "one of auto"),
        (lambda _: Recommender(model="sasrec"), "Unknown model"),
        (lambda _: Recommender(device="cuda:99"), "not available"),
        (lambda _: Recommender().recommend(["u"]), "call fit"),
        (lambda _: fit(as_events({"u": "ab"})), "four events"),
        (lambda _: fit(as_events(ring_walks()), preset="paper", learning_rate=1e30), "lower learning_rate"),
        (lambda trained: trained.recommend(["nobody"]), "Unknown users: 'nobody'"),
        (lambda trained: trained.recommend("u50"), "must be a list"),
        (lambda trained: trained.recommend(["u50"], k=0), "k must be"),
        (lambda trained: trained.recommend(), "either users or histories"),
        (lambda trained: trained.evaluate(as_events({"u": "abcd"})), "none of the items"),
    ],
)
def test_refusal_names_the_cause(trained, call, message):
    with pytest.raises(InputError, match=message):
        call(trained)
