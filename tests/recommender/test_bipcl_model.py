"""The fast model against the paper's form, on every route that a step can take."""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import bipcl_kernels.backends
from bipcl.data.sources import load_split
from bipcl.models import layout
from bipcl.models.base import Histories, LogShape
from bipcl.models.bipcl.model import Bipcl
from bipcl.models.bipcl.reference import PlainBipcl
from bipcl.models.bipcl.settings import BipclSettings
from bipcl.models.layers import Dropout
from bipcl.training.batches import BatchSampler
from bipcl.training.step import WARM_UP_STEPS, GraphedStep, Step
from bipcl.training.windows import WindowSampler
from bipcl_kernels import trial
from tests.support.logs import TINY, as_events, ring_walks
from tests.support.ops import forget_plans, relative_error

SPLIT = load_split(as_events(ring_walks(60, 30)))
N_ITEMS = len(SPLIT.events.item_ids)
CAUSAL = {"causal": True, "blocks": 2, "edges": 4, "own_row": 10, "contrast_batch": 11, "horizon": 3}


def make_model(model_type=Bipcl, device="cpu", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = model_type(N_ITEMS, BipclSettings(**TINY | {"dropout": 0.0} | settings)).to(device, dtype)
    model.prepare(SPLIT.train)
    return model


def take_gpu_route(monkeypatch):
    """Makes CPU tensors go the GPU's way: a fixed capacity, torch's CSR product and the Triton kernels."""
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: True)
    monkeypatch.setattr(bipcl_kernels.backends, "on_gpu", lambda x: True)
    forget_plans()


def assert_trains_like_the_paper(fast, plain, limit, steps=1):
    device, dtype = fast.embeddings.device, fast.embeddings.dtype
    sampler = (WindowSampler if fast.settings.causal else BatchSampler)(
        SPLIT.train, N_ITEMS, fast.settings, torch.device("cpu")
    )
    for _ in range(steps):
        batch, noise = sampler(), torch.randn(2, N_ITEMS, TINY["dim"], dtype=dtype)
        assert len(batch.targets.unique()) < len(batch.targets)
        moved = tree_map(lambda x: x.to(device), batch)
        losses = fast.loss(moved, dtype, noise.to(device)), plain.loss(batch, torch.float64, noise.double())
        assert relative_error(*losses) < limit
        for model, loss in zip((fast, plain), losses, strict=True):
            model.zero_grad()
            loss.backward()
        for (name, actual), expected in zip(fast.named_parameters(), plain.parameters(), strict=True):
            assert relative_error(actual.grad, expected.grad) < limit, name
        for model in (fast, plain):
            torch.optim.SGD(model.parameters(), lr=1e-5).step()


@pytest.mark.parametrize("static", [False, True], ids=["exact", "static"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"blocks": 2, "cosine": True, "temperature": 0.1, "contrast_batch": 20},
        {"contrast_weight": 0, "hops": 1},
        {"norm": "post"},
        CAUSAL,
        CAUSAL | {"pooling": False, "norm": "post", "contrast_batch": 32, "max_history": 40, "edges": 0},
        CAUSAL | {"contrast_batch": 16, "max_history": 8},
    ],
    ids=["paper", "cosine", "no contrast", "post-norm", "causal", "causal and long", "causal in whole rows"],
)
def test_loss_and_gradients_equal_the_papers(monkeypatch, static, settings):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: static)
    fast, plain = (make_model(kind, dtype=torch.float64, **settings) for kind in (Bipcl, PlainBipcl))
    assert_trains_like_the_paper(fast, plain, 1e-8)


@pytest.mark.interpreter
def test_gpu_route_in_the_interpreter(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    launched, run = set(), GridExecutor.__call__
    monkeypatch.setattr(GridExecutor, "__call__", lambda self, *a, **k: launched.add(self.fn) or run(self, *a, **k))
    take_gpu_route(monkeypatch)
    assert_trains_like_the_paper(make_model(), make_model(PlainBipcl, dtype=torch.float64), 1e-4, steps=3)
    assert len(launched) == 13


@pytest.mark.interpreter
def test_causal_gpu_route_in_the_interpreter(monkeypatch):
    take_gpu_route(monkeypatch)
    assert_trains_like_the_paper(make_model(**CAUSAL), make_model(PlainBipcl, dtype=torch.float64, **CAUSAL), 1e-4)


@pytest.mark.interpreter
def test_gpu_route_in_bfloat16_agrees_with_float32(monkeypatch):
    model = make_model(precision="bfloat16", batch_size=16)
    batch, noise = Step(model, SPLIT.train).sampler(), torch.randn(2, N_ITEMS, TINY["dim"])

    def loss_and_gradient(dtype):
        loss = model.loss(batch, dtype, noise)
        return loss, torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, model.parameters())])

    exact_loss, exact_gradient = loss_and_gradient(torch.float32)
    take_gpu_route(monkeypatch)
    loss, gradient = loss_and_gradient(torch.bfloat16)
    assert relative_error(loss, exact_loss) < 0.01
    assert torch.cosine_similarity(gradient, exact_gradient, dim=0) > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, CAUSAL])
def test_gpu_route_on_a_gpu(settings):
    fast, plain = make_model(device="cuda", **settings), make_model(PlainBipcl, dtype=torch.float64, **settings)
    assert_trains_like_the_paper(fast, plain, 1e-4, steps=3)


def test_bfloat16_follows_the_plain_loss_curve_on_the_same_draws():
    def curve(model, dtype):
        step, losses = Step(model, SPLIT.train), []
        torch.manual_seed(1)
        for batch, noise in [(step.sampler(), torch.randn(2, N_ITEMS, TINY["dim"])) for _ in range(200)]:
            step.optimizer.zero_grad()
            losses.append(model.loss(batch, dtype, noise))
            losses[-1].backward()
            step.optimizer.step()
        return torch.stack(losses).detach().view(4, -1).mean(1)

    plain = curve(make_model(PlainBipcl), torch.float32)
    assert plain[-1] < 0.8 * plain[0]
    torch.testing.assert_close(curve(make_model(), torch.bfloat16), plain, rtol=0.02, atol=0)


class RefuseHostData(TorchDispatchMode):
    """Fails on a tensor made from Python data, which on a GPU is a copy from the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten.lift_fresh.default or args[0].ndim == 0
        return func(*args, **(kwargs or {}))


def fake_gpu_step(monkeypatch, step):
    """Raises if the batch, the loss or its backward pass would read the device."""
    from triton.runtime.interpreter import GridExecutor

    from bipcl_kernels.propagate import cusparse

    monkeypatch.setattr("bipcl_kernels.op.has_wrapper", lambda inputs: False)  # The check must see inside the ops.

    def fake_step():
        with FakeTensorMode(allow_non_fake_inputs=True), RefuseHostData():
            loss = step.model.loss(step.sampler(), step.dtype)
            return torch.autograd.grad(loss, step.model.parameters(), allow_unused=True)

    with pytest.raises((DataDependentOutputException, DynamicOutputShapeException)):
        fake_step()  # The packed route does read, so the check can fail.
    take_gpu_route(monkeypatch)
    monkeypatch.setattr(GridExecutor, "__call__", lambda *args, **options: None)
    monkeypatch.setattr(trial, "failures", {})
    monkeypatch.setattr(trial, "_cause_of_failure", lambda *_: None)  # Kernels that do nothing would fail it.
    monkeypatch.setattr(cusparse, "hop", lambda graph, x: x.new_empty(graph.shape[0], x.shape[1]))
    assert fake_step()[0].shape == step.model.embeddings.shape


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "settings",
    [{"precision": "float32"}, {"precision": "bfloat16"}, {"augmentation": "graph"}, {"augmentation": "sequence"}],
)
@pytest.mark.parametrize("form", [{}, CAUSAL], ids=["paper", "causal"])
def test_gpu_route_never_reads_the_device(monkeypatch, settings, form):
    step = Step(make_model(dropout=0.2, **settings, **form), SPLIT.train)
    step.model.graph.degrees, step.model.graph.transposed  # noqa: B018  (the warm-up steps fill these caches)
    fake_gpu_step(monkeypatch, step)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("form", [{}, CAUSAL], ids=["paper", "causal"])
def test_cuda_graph_replays_fresh_batches_and_learns(form):
    step = GraphedStep(make_model(device="cuda", dropout=0.1, **form), SPLIT.train)
    losses = [step() for _ in range(WARM_UP_STEPS + 1)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [step() for _ in range(200)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses = torch.stack(losses).cpu()
    assert step.graph is not None and len(losses.unique()) > 150
    assert losses[-20:].mean() < 0.8 * losses[:5].mean()


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_goes_on_eagerly(monkeypatch):
    step = GraphedStep(make_model(device="cuda"), SPLIT.train)
    loss = step.model.loss
    monkeypatch.setattr(step.model, "loss", lambda batch, dtype: loss(batch, dtype) + 0 * batch.targets[0].item())
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert all(step().isfinite() for _ in range(WARM_UP_STEPS + 3))


@pytest.mark.parametrize("static", [False, True], ids=["exact", "static"])
@pytest.mark.parametrize("form", [{}, CAUSAL], ids=["paper", "causal"])
def test_served_vectors_equal_the_papers_whatever_the_batch(monkeypatch, static, form):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: static)
    fast, plain = (make_model(kind, dropout=0.5, **form).eval() for kind in (Bipcl, PlainBipcl))
    fast.refresh(), plain.refresh()
    histories = Histories(torch.randint(N_ITEMS, (6, 6)), torch.ones(6, 6).tril().bool())
    torch.testing.assert_close(fast.item_vectors, plain.item_vectors)
    torch.testing.assert_close(fast.user_vectors(histories), plain.user_vectors(histories))
    alone = Histories(histories.items[:1], histories.present[:1])
    torch.testing.assert_close(fast.user_vectors(alone), plain.user_vectors(histories)[:1])


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = Dropout(0.3)(torch.ones(1001, 201))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


def test_paper_preset_follows_the_nearest_of_its_data_sets():
    assert Bipcl.preset_for("paper", LogShape(12_100, 10**5, 9, 1))["window"] == 3
    assert Bipcl.preset_for("paper", LogShape(2_000_000, 10**7, 9, 1))["negatives"] == 50


def test_the_capacity_follows_the_histories_that_are_drawn(monkeypatch):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: True)
    walks = {user: walk[: 2 + number % 9] for number, (user, walk) in enumerate(ring_walks(200, 30).items())}
    train = load_split(as_events(walks)).train
    sampler = BatchSampler(train, N_ITEMS, BipclSettings(batch_size=512, max_history=7), torch.device("cpu"))
    lengths = torch.stack([sampler().histories.present.sum(1) for _ in range(200)]).double()
    assert sampler.history_lengths == pytest.approx((lengths.mean().item(), lengths.var().item()), rel=0.02)
    capacity = layout.token_capacity(sampler().histories.present, sampler.history_lengths, {1: 512})
    assert lengths.sum(1).max() < capacity < 1.4 * lengths.sum(1).mean()


def test_histories_that_overflow_the_capacity_keep_their_newest_events():
    packed = layout.Packed(torch.ones(4, 5).bool(), capacity=9)
    assert packed.present.sum(1).tolist() == [5, 2, 1, 1]
    assert packed.tokens(torch.arange(20).view(4, 5)).tolist() == [0, 1, 2, 3, 4, 5, 6, 10, 15]


@pytest.mark.parametrize("count", [7, 30, 64])
def test_the_windows_negatives_are_uniform_and_seldom_repeat(count):
    settings = BipclSettings(batch_size=count, negatives=1)
    sampler = WindowSampler(SPLIT.train, N_ITEMS, settings, torch.device("cpu"))
    counts = torch.stack([sampler().negatives.bincount(minlength=N_ITEMS) for _ in range(1500)])
    torch.testing.assert_close(counts.float().mean(0), torch.full((N_ITEMS,), count / N_ITEMS), rtol=0.2, atol=0)
    assert counts.max() <= count // N_ITEMS + 2


@pytest.mark.parametrize(
    ("events", "processes", "batch_size"),
    [(10**8, 1, 2048), (10**8, 8, 16_384), (2 * 10**6, 8, 4096), (200_000, 8, 2048), (200_000, 3, 1920), (50, 8, 1024)],
)
def test_the_default_batch_grows_with_the_processes_while_an_epoch_stays_long(events, processes, batch_size):
    shape = LogShape(items=10_000, events=events, history=10, targets=1, processes=processes)
    assert Bipcl.preset_for("default", shape)["batch_size"] == batch_size
