"""A Hugging Face Trainer for causal language models, with the last layer and the loss fused into one op."""

import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import bipcl_kernels as bk

IGNORED = -100


class FusedLossTrainer(Trainer):
    """For models whose logits are a plain linear layer on the last hidden states, as GPT-2's are."""

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        if return_outputs:  # Evaluation passes the logits on to the metrics.
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        # Call the whole model, since DDP and mixed precision wrap its forward. It scores only the last position.
        features = {name: value for name, value in inputs.items() if name != "labels"}
        states = model(**features, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
        next_tokens = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
        head = self.model.get_output_embeddings()
        with self.accelerator.autocast():
            loss = bk.linear_cross_entropy(
                states,
                head.weight,
                next_tokens,
                linear_bias=head.bias,
                label_smoothing=self.args.label_smoothing_factor,
                reduction="mean" if num_items_in_batch is None else "sum",
            )
        if num_items_in_batch is None:
            return loss

        # The count covers all the accumulated batches. If it covers all ranks too, undo DDP's mean over them.
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return loss * ranks / num_items_in_batch


if __name__ == "__main__":
    gpt2 = GPT2LMHeadModel(GPT2Config(n_positions=64, n_embd=64, n_layer=2, n_head=2))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(gpt2.config.vocab_size, (32, 64))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_train_epochs=1, gradient_accumulation_steps=2, report_to="none")
        FusedLossTrainer(gpt2, arguments, train_dataset=texts).train()
