"""The blend gives an item one score, whatever is asked for."""

import dataclasses

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from bipcl import Recommender
from bipcl.data.sequences import Sequences
from bipcl.scoring import blend_fit
from bipcl.scoring.blend import LIFTED, Blend, Layers
from tests.support.items import products, purchases
from tests.support.logs import TINY

HISTORY = ["pchess3", "pyoga9", "pchess29", "pchess3", "pchess12"]


@pytest.fixture(scope="module")
def fitted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blend_fit, "LEAST_GAIN", -np.inf)
        patch.setattr(blend_fit, "STEPS", 30)
        model = Recommender(**TINY, max_steps=20, split="last", device="cpu")
        return model.fit(purchases(), items=products(), progress=False).fitted


@pytest.fixture(scope="module", params=[True, False])
def model(fitted, request):
    """Its blend is random, so that it matters."""
    generator = torch.Generator().manual_seed(0)
    layers = Layers(*(torch.randn(x.shape, generator=generator) / 3 for x in fitted.scorer.blend.layers))
    scorer = dataclasses.replace(fitted.scorer, blend=Blend(layers._replace(scale=torch.tensor(1.0)), request.param))
    model = Recommender(device="cpu")
    model._serve(dataclasses.replace(fitted, scorer=scorer))
    return model


def scores_of(model, **options):
    return model.recommend(histories={"": HISTORY}, **{"k": 999} | options).set_index("item_id").score


def test_it_lifts_the_best_items_and_no_others(model):
    history, scorer = Sequences.from_lengths(model.fitted.item_codes(HISTORY), [5]), model.fitted.scorer
    sums, items = dataclasses.replace(scorer, blend=None).rank(history, 999, scorer.blend.skips_seen)
    lifts = scores_of(model, filter_seen=False)[model.fitted.item_ids[items[items >= 0]]] - sums[items >= 0]
    assert lifts[:LIFTED].min() > -1e-5 and lifts[:LIFTED].std() > 0.01 and lifts[LIFTED:].abs().max() < 1e-5


@pytest.mark.parametrize("filter_seen", [True, False])
@pytest.mark.parametrize("every", [1, 2, 7])
def test_filters_and_k_only_select(model, filter_seen, every):
    whole = scores_of(model, filter_seen=False)
    allowed = [*whole.index[::every][1:], HISTORY[0]]
    expected = whole[whole.index.isin(allowed) & ~(filter_seen & whole.index.isin(HISTORY))]
    for k in (3, 120):
        found = scores_of(model, k=k, allow=allowed, filter_seen=filter_seen)
        np.testing.assert_allclose(found, expected[:k], atol=1e-4)
        np.testing.assert_allclose(found, whole[found.index], atol=1e-4)


def test_a_list_does_not_depend_on_its_batch_or_on_saving(model, tmp_path):
    model.save(tmp_path)
    users = [f"u{user}" for user in range(50)]
    together = Recommender.load(tmp_path, device="cpu").recommend(users, k=5)
    np.testing.assert_allclose(together.score, pd.concat([model.recommend([u], k=5) for u in users]).score, atol=1e-4)


def test_explain_stays_true(model):
    whole = scores_of(model, filter_seen=False).drop(HISTORY)
    item = whole.index[0]
    explanation = model.explain(item, history=HISTORY)
    assert explanation.score == pytest.approx(whole[item], abs=1e-4) and explanation.blend > 0
    scorer, history = model.fitted.scorer, model.fitted.encode({"": HISTORY})[1]
    dot = scorer.user_vectors(history)[0, 0] @ scorer.item_vectors[model.fitted.item_codes([item])[0]]
    parts = dot.item() + explanation.history.bonus.sum() + explanation.popularity + explanation.blend
    assert parts == pytest.approx(explanation.score, abs=1e-4)
    for row in explanation.history.itertuples():
        without = model.recommend(histories={"": np.delete(HISTORY, -1 - row.age)}, allow=[item]).score[0]
        assert row.effect == pytest.approx(explanation.score - without, abs=1e-4)


def test_the_export_gives_the_same_scores(model, tmp_path):
    model.export(tmp_path)
    rows = [[-1, -1, *model.fitted.item_codes(HISTORY)], [-1] * 6 + [0]]
    session = onnxruntime.InferenceSession(tmp_path / "user_encoder.onnx")
    user, items, gains = session.run(None, {"history": rows})
    scores = np.load(tmp_path / "item_vectors.npy") @ user[0]
    np.add.at(scores, items[0], gains[0])
    np.testing.assert_allclose(scores, scores_of(model, filter_seen=False)[model.fitted.item_ids], atol=1e-3)


@pytest.mark.parametrize("has_pattern", [True, False])
def test_it_is_kept_only_where_it_helps_other_users(has_pattern):
    generator = torch.Generator().manual_seed(0)
    features, scores = torch.randn(2000, 20, 4, generator=generator), torch.randn(2000, 20, generator=generator)
    logits = scores + has_pattern * features[:, :, 0] * features[:, :, 1]
    credit = torch.zeros_like(scores).scatter_(1, torch.multinomial(logits.softmax(1), 1, generator=generator), 1)
    layers = blend_fit._fit(features.clone(), scores, torch.ones_like(scores, dtype=torch.bool), credit)
    assert (layers is not None) == has_pattern
    if has_pattern:
        assert torch.corrcoef(torch.stack([layers.lifts(features).flatten(), (logits - scores).flatten()]))[0, 1] > 0.6
