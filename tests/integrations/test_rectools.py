"""Against the real RecTools. It needs numpy 1, so `.ci/run` gives these tests an environment of their own."""

import copy
import inspect
import io
import math
import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("rectools", reason="needs rectools[torch]")

import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools import models as stock
from rectools.dataset import Dataset
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.ligr import LiGRLayers
from rectools.models.nn.transformers.net_blocks import LearnableInversePositionalEncoding
from rectools.models.nn.transformers.similarity import DistanceSimilarityModule
from rectools.models.nn.transformers.torch_backbone import TransformerTorchBackbone
from rectools.models.nn.transformers.utils import leave_one_out_mask

from bench.rectools_swap.plain import PlainModule
from bipcl_kernels.integrations import rectools as ours
from bipcl_kernels.integrations.rectools import encoder, lightning
from tests.support.ops import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["SASRecModel", "BERT4RecModel"]
LOSSES = ["softmax", "BCE", "gBCE", "sampled_softmax"]


def make_dataset(longest=60, with_features=False):
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(40), random.integers(3, longest, 40))
    events = pd.DataFrame({"user_id": users, "item_id": random.integers(200, size=len(users))})
    events["weight"] = random.choice([0.5, 1.0, 3.0], len(users))
    events["datetime"] = pd.to_datetime(np.arange(len(users)), unit="s")
    if not with_features:
        return Dataset.construct(events)
    features = pd.DataFrame({"id": events.item_id.unique(), "feature": "kind"}).assign(value=lambda x: x.id % 7)
    return Dataset.construct(events, item_features_df=features, cat_item_features=["kind"])


DATASET = make_dataset()


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet, **options)


def fitted(library, name, dataset=DATASET, **settings):
    seed_everything(0, verbose=False)
    small = {"n_factors": 32, "session_max_len": 45, "batch_size": 20, "n_negatives": 5, "dropout_rate": 0.0}
    return getattr(library, name)(**small | {"get_trainer_func": quiet_trainer} | settings).fit(dataset)


def first_batch(model):
    return next(iter(model.data_preparator.get_dataloader_train()))


def shaken(model):
    """Biases start at 0, which would hide what the padding adds.

    The noise shrinks with the width. Otherwise a wide model's softmaxes saturate, and fp32 itself errs by 1e-4.
    """
    module = model.lightning_model.train()
    module.log = lambda *args, **kwargs: None
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * (32 / model.n_factors) ** 0.5 * torch.randn_like(weight)
    return module


def assert_same_step(module, batch):
    weights, results = list(module.parameters()), []
    for kind in (type(module), TransformerLightningModule):
        loss = kind.training_step(module, batch, 0)
        results.append([loss, *torch.autograd.grad(loss, weights)])
    assert max(map(relative_error, *results)) < 1e-4


@pytest.fixture
def used(monkeypatch):
    """The names of our ops that have run."""
    names = set()

    def watch(module, name):
        op = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: names.add(name) or op(*args, **kwargs))

    watch(encoder, "ragged_attention")
    watch(lightning, "linear_cross_entropy")
    watch(lightning, "indexed_scores")
    return names


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("longest", [9, 60])
def test_the_stock_loss_and_gradients(used, name, loss, longest):
    model = fitted(ours, name, make_dataset(longest), loss=loss)
    assert_same_step(shaken(model), first_batch(model))
    assert used == {"ragged_attention", "linear_cross_entropy" if loss == "softmax" else "indexed_scores"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "settings",
    [
        {"use_causal_attn": True, "use_key_padding_mask": True},
        {"use_causal_attn": False, "use_key_padding_mask": True},
        {"use_causal_attn": True, "use_key_padding_mask": False},
        {"use_causal_attn": False, "use_key_padding_mask": False},
        {"use_pos_emb": False, "n_blocks": 1, "n_heads": 1},
        {"pos_encoding_kwargs": {"use_scale_factor": True}, "n_blocks": 3},
        {"similarity_module_kwargs": {"distance": "cosine"}, "lightning_module_kwargs": {"logits_t": 0.1}},
        {"n_factors": 256, "batch_size": 40},
    ],
    ids=str,
)
def test_other_settings_and_item_features(used, name, settings):
    model = fitted(ours, name, make_dataset(with_features=True), **settings)
    assert_same_step(shaken(model), first_batch(model))
    sees_its_padding = name == "BERT4RecModel" and not model.use_key_padding_mask
    assert ("ragged_attention" in used) != sees_its_padding


def test_weights_of_zero_gaps_and_targets_on_padding(used):
    model = fitted(ours, "SASRecModel")
    module, batch = shaken(model), first_batch(model)
    batch["yw"][:, -2] = 0
    batch["x"][:, -3] = batch["y"][:, -3] = 0
    assert_same_step(module, batch)
    used.clear()
    batch["y"][:, -3] = 5
    assert_same_step(module, batch)
    assert used == {"linear_cross_entropy"}


def test_solved_positions_leave_the_mean_as_in_stock():
    model = fitted(ours, "SASRecModel", lightning_module_kwargs={"logits_t": 0.01})
    module, batch = shaken(model), first_batch(model)
    scores, best = module.get_batch_logits(batch).topk(2)
    is_solved = (scores[..., 0] - scores[..., 1] > 25) & (batch["y"] != 0) & (best[..., 0] != 0)
    assert is_solved.sum() > 50
    batch["y"] = best[..., 0].where(is_solved, batch["y"].where(batch["y"] != best[..., 0], 0))
    assert_same_step(module, batch)


class OwnEncoding(LearnableInversePositionalEncoding):
    def forward(self, sessions):
        return super().forward(sessions).tanh().clone()


class OwnSimilarity(DistanceSimilarityModule):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


class OwnBackbone(TransformerTorchBackbone):
    def forward(self, **inputs):
        return 2 * super().forward(**inputs)


class OwnModule(TransformerLightningModule):
    pass


@pytest.mark.parametrize(
    ("settings", "ops"),
    [
        ({"transformer_layers_type": LiGRLayers}, {"linear_cross_entropy"}),
        ({"pos_encoding_type": OwnEncoding}, {"linear_cross_entropy"}),
        ({"similarity_module_type": OwnSimilarity}, set()),
        ({"backbone_type": OwnBackbone}, set()),
        ({"lightning_module_type": OwnModule}, set()),
    ],
)
def test_a_users_own_part_runs_as_it_is(used, settings, ops):
    model = fitted(ours, "SASRecModel", **settings)
    assert_same_step(shaken(model), first_batch(model))
    assert_same_lists(stock.SASRecModel.loads(model.dumps()), model)
    assert used == ops


@pytest.mark.parametrize("loss", ["softmax", "gBCE"])
def test_the_benchmarks_plain_rival_is_the_same_model(loss):
    model = fitted(stock, "SASRecModel", loss=loss, lightning_module_type=PlainModule)
    assert_same_step(shaken(model), first_batch(model))


def test_an_unknown_loss_has_the_stock_error():
    with pytest.raises(ValueError, match="loss hinge is not supported"):
        fitted(ours, "SASRecModel", loss="hinge")


@pytest.mark.parametrize("name", NAMES)
def test_dropout_has_the_stock_mean_and_spread(name):
    """On many copies of a session that is mostly padding."""
    model = fitted(ours, name, dropout_rate=0.25, session_max_len=12)
    backbone = shaken(model).torch_model
    batch = {"x": torch.tensor([0] * 9 + [4, 5, 6]).expand(6000, -1)}
    with torch.no_grad():
        for block in backbone.transformer_layers.transformer_blocks:
            block.multi_head_attn.in_proj_bias *= 10
        items, is_real = backbone.item_model.get_all_embeddings(), batch["x"] != 0
        actual = encoder.encode(backbone, batch, items, is_real).view(6000, -1)
        expected = backbone.encode_sessions(batch, items)[is_real].view(6000, -1)
    spread = expected.std(0)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * math.sqrt(2 / 6000) * spread).all()
    assert (actual.std(0) / spread).mean().item() == pytest.approx(1, abs=0.01)


def assert_same_lists(actual, expected):
    lists = [model.recommend(np.arange(40), DATASET, k=3, filter_viewed=True) for model in (actual, expected)]
    pd.testing.assert_frame_equal(*lists, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("loss", ["softmax", "sampled_softmax"])
def test_one_seed_gives_the_stock_model(name, loss):
    models = [fitted(library, name, loss=loss, get_val_mask_func=leave_one_out_mask) for library in (ours, stock)]
    assert_same_lists(*models)
    torch.testing.assert_close(*(model.fit_trainer.callback_metrics for model in models), atol=1e-4, rtol=1e-4)

    module, batch = shaken(models[0]), next(iter(models[0].data_preparator.get_dataloader_val()))
    module.on_validation_start()
    expected = TransformerLightningModule.validation_step(module, batch, 0)
    torch.testing.assert_close(module.validation_step(batch, 0), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("saver", "loader"), [(ours, stock), (stock, ours), (ours, ours)])
def test_models_load_either_way_and_train_on(tmp_path, used, name, saver, loader):
    model, kind = fitted(saver, name), getattr(loader, name)
    model.save(tmp_path / "model")
    model.fit_trainer.save_checkpoint(tmp_path / "checkpoint")
    assert b"bipcl" not in (tmp_path / "model").read_bytes() + (tmp_path / "checkpoint").read_bytes()
    for loaded in (kind.load(tmp_path / "model"), kind.load_from_checkpoint(tmp_path / "checkpoint")):
        assert type(loaded) is kind
        assert_same_lists(loaded, model)
        used.clear()
        loaded.fit_partial(DATASET, min_epochs=1, max_epochs=1)
        assert bool(used) == (loader is ours)


@pytest.mark.parametrize("name", NAMES)
def test_constructors_configs_and_copies(name):
    kind, stock_kind = getattr(ours, name), getattr(stock, name)
    assert list(inspect.signature(kind).parameters) == list(inspect.signature(stock_kind).parameters)
    model = kind(1, n_factors=8)
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        kind.load(io.BytesIO(model.dumps())),
        stock.model_from_config(model.get_config(simple_types=True)),
        kind.from_config(stock_kind(1, n_factors=8).get_config()),
        kind.from_params({"n_blocks": 1, "n_factors": 8}),
    ]
    assert all(other.get_config() == model.get_config() for other in copies)
    with pytest.raises(TypeError, match="PopularModel"):
        kind.loads(stock.PopularModel().dumps())


class OwnModel(ours.SASRecModel):
    pass


def test_a_users_subclass_saves_as_itself():
    model = OwnModel(n_factors=8, session_max_len=5, get_trainer_func=quiet_trainer).fit(DATASET)
    assert type(stock.load_model(io.BytesIO(model.dumps()))) is OwnModel


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_lightnings_other_precisions_with_clipping(name, precision):
    options = {"get_trainer_func_kwargs": {"precision": precision, "gradient_clip_val": 1.0}}
    models = [fitted(library, name, **options) for library in (ours, stock)]
    losses = [model.fit_trainer.callback_metrics["train_loss"].item() for model in models]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert math.isfinite(fitted(ours, name, dropout_rate=0.2, **options).fit_trainer.callback_metrics["train_loss"])
