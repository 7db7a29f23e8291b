"""Our loss against the real library's. torchrun also runs this file, on two ranks."""

import functools
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("sentence_transformers")

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerModelCardData,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer, models, pre_tokenizers

from bipcl import distributed
from bipcl_kernels.integrations import sentence_transformers as integration
from tests.support.ops import relative_error
from tests.test_two_ranks import pytestmark as needs_loopback
from tests.test_two_ranks import torchrun

Ours, Stock = integration.MultipleNegativesRankingLoss, losses.MultipleNegativesRankingLoss

BOTH_WAYS = ("query_to_doc", "doc_to_query")
SUPPORTED = {
    "default": {},
    "scale": {"scale": 7},
    "dot_score": {"similarity_fct": util.dot_score, "scale": 1.0},
    "gather": {"gather_across_devices": True},
    "no hardness strength": {"hardness_mode": "all_negatives"},
    "no hardness mode": {"hardness_strength": 5.0},
    "one direction": {"partition_mode": "per_direction"},
    "symmetric": {"directions": BOTH_WAYS, "partition_mode": "per_direction"},
    "joint both ways": {"directions": BOTH_WAYS},
    "joint dot_score": {"directions": BOTH_WAYS, "similarity_fct": util.dot_score, "scale": 1.0},
    "joint with queries": {"directions": ("query_to_doc", "query_to_query")},
    "joint both ways with queries": {"directions": (*BOTH_WAYS, "query_to_query")},
    "joint both ways with docs": {"directions": (*BOTH_WAYS, "doc_to_doc")},
    "joint all": {"directions": (*BOTH_WAYS, "query_to_query", "doc_to_doc")},
}
UNSUPPORTED = {
    "euclidean": {"similarity_fct": util.euclidean_sim},
    "tensor scale": {"scale": torch.tensor(7.0)},
    "docs one way": {"directions": ("query_to_doc", "doc_to_doc")},
    "docs and queries one way": {"directions": ("query_to_doc", "query_to_query", "doc_to_doc")},
    "hardness in batch": {"hardness_mode": "in_batch_negatives", "hardness_strength": 5.0},
    "hardness of hard negatives": {"hardness_mode": "hard_negatives", "hardness_strength": 5.0},
    "hardness of all": {"hardness_mode": "all_negatives", "hardness_strength": 5.0},
}


@pytest.fixture
def info_nce():
    with mock.patch.object(integration, "info_nce", wraps=integration.info_nce) as spy:
        yield spy


def make_columns(count, dtype=torch.float64):
    return list(torch.randn(count, 13, 16).to(dtype))


def loss_and_gradients(kind, settings, columns):
    leaves = [column.detach().requires_grad_() for column in columns]
    loss = kind(None, **settings).compute_loss_from_embeddings(leaves, None)
    return [loss, *torch.autograd.grad(loss, leaves)]


def assert_matches_stock(settings, columns):
    torch.testing.assert_close(*(loss_and_gradients(kind, settings, columns) for kind in (Ours, Stock)))


@pytest.mark.parametrize("hard_columns", [0, 1, 3])
@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_settings_take_the_op_and_match_stock(name, hard_columns, info_nce):
    assert_matches_stock(SUPPORTED[name], make_columns(2 + hard_columns))
    assert info_nce.called


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_other_settings_take_the_stock_code(name, info_nce):
    assert_matches_stock(UNSUPPORTED[name], make_columns(3))
    assert not info_nce.called


@pytest.mark.parametrize(
    "columns",
    [
        lambda: [torch.randn(5, 8), torch.randn(9, 8)],
        lambda: [torch.randn(5, 8).relu().to_sparse(), torch.randn(5, 8)],
    ],
    ids=["more documents than queries", "sparse"],
)
def test_other_embeddings_take_the_stock_code(columns, info_nce):
    with mock.patch.object(Stock, "compute_loss_from_embeddings") as stock:
        assert Ours(None).compute_loss_from_embeddings(columns(), None) is stock.return_value
    assert not info_nce.called


def test_one_column_raises_the_stock_error():
    with pytest.raises(ValueError, match="at least 2 embeddings"):
        Ours(None).compute_loss_from_embeddings(make_columns(1), None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_scored_in_fp32_as_stock_does(dtype, info_nce):
    assert_matches_stock({}, make_columns(3, dtype))
    queries, *_ = info_nce.call_args.args
    assert queries.dtype == torch.float32


@pytest.mark.parametrize("name", ["default", "symmetric", "joint all"])
def test_autocast_errs_at_most_twice_as_much_as_stock(name):
    columns = list(torch.randn(3, 256, 64))
    _, *exact = loss_and_gradients(Stock, SUPPORTED[name], columns)
    errors = {}
    for kind in (Ours, Stock):
        with torch.autocast("cpu", torch.bfloat16):
            _, *gradients = loss_and_gradients(kind, SUPPORTED[name], columns)
        errors[kind] = max(map(relative_error, gradients, exact))
    assert errors[Ours] <= 2 * errors[Stock]


def test_the_config_is_the_stock_one():
    arguments = (None, 5.0, util.dot_score, True, BOTH_WAYS, "per_direction", "hard_negatives", 2.0)
    assert Ours(*arguments).get_config_dict() == Stock(*arguments).get_config_dict()


def train(make_loss, folder):
    """A tiny model after four real steps."""
    torch.manual_seed(0)
    words = [f"word{index}" for index in range(50)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    model = SentenceTransformer(
        modules=[StaticEmbedding(tokenizer, embedding_dim=16)],
        device="cpu",
        model_card_data=SentenceTransformerModelCardData(local_files_only=True),
    )
    texts = {
        column: [" ".join(words[index] for index in text) for text in torch.randint(50, (32, 4))]
        for column in ("anchor", "positive", "negative")
    }
    arguments = SentenceTransformerTrainingArguments(
        str(folder), max_steps=4, optim="sgd", learning_rate=1.0, use_cpu=True, save_strategy="no", report_to="none"
    )
    SentenceTransformerTrainer(model, arguments, Dataset.from_dict(texts), loss=make_loss(model)).train()
    return model


def matryoshka(kind, model):
    return losses.MatryoshkaLoss(model, kind(model), [16, 8])


@pytest.mark.parametrize(
    ("wrap", "calls"), [(lambda kind, model: kind(model), 4), (matryoshka, 8)], ids=["alone", "matryoshka"]
)
def test_the_trainer_reaches_the_stock_weights_and_writes_a_model_card(wrap, calls, tmp_path, info_nce):
    ours, stock = (train(functools.partial(wrap, kind), tmp_path) for kind in (Ours, Stock))
    assert info_nce.call_count == calls
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    ours.save_pretrained(str(tmp_path / "model"))
    card = (tmp_path / "model/README.md").read_text("utf-8")
    assert "loss:MultipleNegativesRankingLoss" in card
    assert "oord2019representation" in card


def test_the_package_imports_no_outside_library():
    code = "import sys, bipcl_kernels.integrations; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "bipcl_kernels" in modules
    assert not {"sentence_transformers", "transformers", "torch_geometric", "rectools"} & set(modules)


@needs_loopback
def test_two_ranks_match_stock():
    assert torchrun("-m", "tests.integrations.test_sentence_transformers").count("checked") == 2


def check_two_ranks():
    torch.manual_seed(distributed.rank)
    for settings in SUPPORTED.values():
        for gather in (False, True):
            for count in (2, 4):
                assert_matches_stock(settings | {"gather_across_devices": gather}, make_columns(count))
    uneven = [column[distributed.rank :] for column in make_columns(3)]
    with pytest.raises(ValueError, match=r"same number of rows, got \[13, 12\]"):
        loss_and_gradients(Ours, {"gather_across_devices": True}, uneven)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed.nn.functional.all_gather")  # The stock loss calls it.
    with distributed.process_group("cpu"):
        check_two_ranks()
    print("checked")
