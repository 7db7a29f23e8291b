"""DSIE against its padded form, and through everything that a model can do."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from bipcl import Recommender
from bipcl.models import layout
from bipcl.models.base import Histories
from bipcl.models.dsie.model import Dsie
from bipcl.models.dsie.reference import PlainDsie
from bipcl.models.dsie.settings import DsieSettings
from bipcl.training.step import GraphedStep, Step
from tests.recommender.test_bipcl_model import N_ITEMS, SPLIT, fake_gpu_step, take_gpu_route
from tests.support.logs import as_events, ring_walks
from tests.support.ops import relative_error

TINY = {"dim": 16, "batch_size": 32, "negatives": 2, "max_history": 6}
VARIANTS = {"paper": {}, "cosine": {"cosine": True, "temperature": 0.1, "interests": 1, "layers": 1}, **Dsie.ablations}
VARIANTS["other readings"] = {"preference": "heads", "agreement": "cosine"}


def make_model(model_type=Dsie, dtype=torch.float64, **settings):
    torch.manual_seed(0)
    model = model_type(N_ITEMS, DsieSettings(**TINY | settings)).to(dtype)
    torch.nn.init.normal_(model.embeddings, std=0.5)
    return model


def assert_equals_the_padded_form(settings, dtype, limit):
    fast, plain = make_model(dtype=dtype, **settings), make_model(PlainDsie, **settings)
    plain.load_state_dict(fast.state_dict())
    batch = Step(fast, SPLIT.train).sampler()
    shuffled = (torch.rand(batch.histories.present.shape) + ~batch.histories.present).argsort(1)
    losses = fast.loss(batch, dtype, shuffled), plain.loss(batch, torch.float64, shuffled)
    assert relative_error(*losses) < limit
    sum(losses).backward()
    for (name, actual), expected in zip(fast.named_parameters(), plain.parameters(), strict=True):
        assert actual.grad is expected.grad is None or relative_error(actual.grad, expected.grad) < limit, name
    assert relative_error(fast.user_vectors(batch.histories), plain.user_vectors(batch.histories)) < limit


@pytest.mark.parametrize("static", [False, True], ids=["packed", "padded"])
@pytest.mark.parametrize("name", VARIANTS)
def test_loss_gradients_and_vectors_equal_the_padded_form(monkeypatch, static, name):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: static)
    assert_equals_the_padded_form(VARIANTS[name], torch.float64, 1e-8)


@pytest.mark.interpreter
def test_gpu_route_in_the_interpreter(monkeypatch):
    take_gpu_route(monkeypatch)
    assert_equals_the_padded_form({}, torch.float32, 1e-4)


@pytest.mark.interpreter
@pytest.mark.parametrize("global_scale", [True, False])
def test_gpu_route_never_reads_the_device(monkeypatch, global_scale):
    fake_gpu_step(
        monkeypatch, Step(make_model(dtype=torch.float32, dropout=0.2, global_scale=global_scale), SPLIT.train)
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("name", VARIANTS)
def test_cuda_graph_learns(name):
    step = GraphedStep(make_model(dtype=torch.float32, **VARIANTS[name]).cuda(), SPLIT.train)
    losses = torch.stack([step() for _ in range(200)])
    assert step.graph is not None and losses[-20:].mean() < 0.7 * losses[:5].mean()


@pytest.fixture(scope="module", params=[True, False], ids=["whole", "no global scale"])
def dsie(request, folder):
    return Recommender("dsie", **TINY, max_steps=150, links=0, global_scale=request.param).fit(folder, progress=False)


def test_learns_and_survives_saving_and_an_update(dsie, folder, tmp_path):
    assert dsie.metrics["test"]["recall@20"] > 0.9
    dsie.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.recommend(["u3", "u70"]), dsie.recommend(["u3", "u70"]))
    assert loaded.evaluate(folder)["test"] == dsie.metrics["test"]
    loaded.update(as_events({f"new{user}": ["i20", "i21", "Z"] for user in range(40)}), steps=100, progress=False)
    assert "Z" in loaded.recommend(histories={"": ["i20", "i21"]}, k=5).item_id.tolist()


def test_interests_make_up_the_score(dsie):
    explanation = dsie.explain(user="u3")
    parts = explanation.intents.contribution
    whole = parts.sum() if dsie.fitted.scorer.model.settings.global_scale else parts.max()
    assert len(parts) == 3 and whole == pytest.approx(explanation.score, abs=1e-5)


@pytest.mark.parametrize("k", [7, 500])
def test_lists_hold_each_items_best_score(dsie, k):
    model, history = dsie.fitted.scorer.model, ["i4", "i50"]
    codes = torch.tensor([dsie.fitted.known_items(history[::-1]).tolist()], device=model.item_vectors.device)
    scores = (model.user_vectors(Histories(codes, codes >= 0)).view(-1, 16) @ model.item_vectors.T).amax(0)
    expected = pd.Series(scores.cpu(), dsie.fitted.events.item_ids).drop(history).nlargest(k)
    table = dsie.recommend(histories={"": history}, k=k, filter_seen=True)
    assert table.item_id.tolist() == expected.index.tolist()


def test_export(dsie, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    dsie.export(tmp_path)
    ids, vectors = json.loads((tmp_path / "item_ids.json").read_text()), np.load(tmp_path / "item_vectors.npy")
    histories = {0: ["i5"], 1: ["i1", "i2", "i4"], 2: ["i9", "i7"]}
    rows = [[-1] * (6 - len(history)) + list(map(ids.index, history)) for history in histories.values()]
    (users,) = onnxruntime.InferenceSession(tmp_path / "user_encoder.onnx").run(None, {"history": rows})
    best = np.sort((users.reshape(3, -1, 16) @ vectors.T).max(1))[:, :-6:-1]
    np.testing.assert_allclose(
        best.ravel(), dsie.recommend(histories=histories, k=5, filter_seen=False).score, atol=1e-4
    )


@pytest.mark.parametrize("global_scale", [True, False])
def test_resumes_to_the_same_model(tmp_path, global_scale):
    def fit(steps, **options):
        recommender = Recommender(
            "dsie", **TINY, device="cpu", max_steps=steps, validate_every=10, global_scale=global_scale
        )
        return recommender.fit(as_events(ring_walks()), progress=False, **options).recommend(["u1"])

    fit(10, out=tmp_path)
    pd.testing.assert_frame_equal(fit(20, out=tmp_path, resume=True), fit(20), check_exact=True)
