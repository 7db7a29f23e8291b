"""The Trainer example against the stock Trainer. torchrun also runs this file, on two ranks."""

import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import bipcl_kernels as bk
from examples.hf_trainer import IGNORED, FusedLossTrainer
from tests.support.ops import relative_error
from tests.test_two_ranks import pytestmark as needs_loopback
from tests.test_two_ranks import torchrun

VOCABULARY, LENGTH = 100, 12


class KeepGradients(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients += [weight.grad.clone() for weight in model.parameters()]


def make_text():
    """Lengths differ, so that a mean of the batches' means is not the mean over the tokens."""
    tokens = torch.randint(VOCABULARY, (LENGTH,))
    is_real = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, ())
    return {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.where(is_real, IGNORED)}


def make_trainer(kind, folder, counts_tokens=True, **settings):
    torch.manual_seed(0)
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, **special_tokens))
    model.accepts_loss_kwargs = counts_tokens
    arguments = TrainingArguments(
        str(folder),
        max_steps=2,
        per_device_train_batch_size=4,
        optim="sgd",
        max_grad_norm=0,  # Clipping would hide a gradient of the wrong scale.
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    return kind(model, arguments, train_dataset=[make_text() for _ in range(48)])


def loss_and_gradients(kind, folder, **settings):
    trainer, kept = make_trainer(kind, folder, **settings), KeepGradients()
    trainer.add_callback(kept)
    return [torch.tensor(trainer.train().training_loss), *kept.gradients]


def assert_matches_stock(folder, **settings):
    ours, stock = (loss_and_gradients(kind, folder, **settings) for kind in (FusedLossTrainer, Trainer))
    assert len(ours) == len(stock) > 1
    assert max(map(relative_error, ours, stock)) < 1e-5


@pytest.fixture
def op():
    with mock.patch.object(bk, "linear_cross_entropy", wraps=bk.linear_cross_entropy) as spy:
        yield spy


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.1}, {"counts_tokens": False}], ids=str)
def test_training_takes_the_op_and_matches_stock(settings, accumulation, tmp_path, op):
    assert_matches_stock(tmp_path, gradient_accumulation_steps=accumulation, **settings)
    assert op.call_count == 2 * accumulation


def test_bf16_errs_at_most_twice_as_much_as_stock(tmp_path, op):
    exact = loss_and_gradients(Trainer, tmp_path)
    ours, stock = (loss_and_gradients(kind, tmp_path, bf16=True) for kind in (FusedLossTrainer, Trainer))
    assert op.called
    assert max(map(relative_error, ours, exact)) <= 2 * max(map(relative_error, stock, exact))


def test_prediction_gives_the_stock_logits(tmp_path):
    trainers = [make_trainer(kind, tmp_path) for kind in (FusedLossTrainer, Trainer)]
    ours, stock = (trainer.predict(trainer.train_dataset) for trainer in trainers)
    assert ours.predictions.shape == (48, LENGTH, VOCABULARY)
    torch.testing.assert_close(ours.predictions, stock.predictions, rtol=0, atol=0)


@needs_loopback
def test_two_ranks_match_stock(tmp_path):
    assert torchrun("-m", "tests.integrations.test_hf_trainer", tmp_path).count("checked") == 2


if __name__ == "__main__":
    for averages in (True, False):
        assert_matches_stock(sys.argv[1], gradient_accumulation_steps=3, average_tokens_across_devices=averages)
    assert torch.distributed.get_world_size() == 2
    torch.distributed.destroy_process_group()
    print("checked")
