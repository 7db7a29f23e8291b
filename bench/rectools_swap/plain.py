"""RecTools' default SASRec in the fastest plain torch that we could write. It has the stock loss and gradients.

Linear layers and the loss see only real tokens. Attention takes sessions of like lengths together, and has queries only
for their real places. Sampled logits come from one dense product, which at these sizes is faster than gathering rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from torch import Tensor

LENGTH_GROUPS = 4


class PlainModule(TransformerLightningModule):
    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        order = (batch["x"] != 0).sum(1).argsort()
        sessions = batch["x"][order]
        rows, places = sessions.nonzero(as_tuple=True)
        real = order[rows], places
        items = self.torch_model.item_model.get_all_embeddings()
        logits = self._encode(sessions, items) @ items.T
        targets, weights = batch["y"][real], batch["yw"][real]
        if self.loss == "softmax":
            losses = F.cross_entropy(logits, targets, reduction="none") * weights
            return losses.sum() / (losses > 0).sum()
        logits = logits.gather(1, torch.cat([targets[:, None], batch["negatives"][real]], 1))
        return self.loss_calculator(logits[:, None], targets[:, None], weights[:, None])

    def _encode(self, sessions: Tensor, items: Tensor) -> Tensor:
        model, is_real = self.torch_model, sessions != 0
        places_from_end = sessions.shape[1] - 1 - is_real.nonzero()[:, 1]
        x = F.embedding(sessions[is_real], items) + model.pos_encoding_layer.pos_emb(places_from_end)
        x = model.emb_dropout(x)
        for block in model.transformer_layers.transformer_blocks:
            normed = block.q_layer_norm(x)
            normed = block.ff_layer_norm(normed + _attend(block.multi_head_attn, normed, x, is_real))
            x = normed + block.dropout(block.feed_forward(normed))
        return model.transformer_layers.last_layernorm(x)

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.torch_model.parameters(), lr=self.lr, betas=self.adam_betas, fused=True)


def _attend(attention: Any, for_queries: Tensor, for_keys: Tensor, is_real: Tensor) -> Tensor:
    weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
    groups = is_real.chunk(LENGTH_GROUPS)
    sizes = [int(group.sum()) for group in groups]
    q, k, v = (
        F.linear(*call).split(sizes) for call in zip((for_queries, for_keys, for_keys), weights, biases, strict=True)
    )

    def padded(rows: Tensor, bias: Tensor, is_real: Tensor) -> Tensor:
        dense = bias.expand(*is_real.shape, -1).index_put((is_real,), rows)
        return dense.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    mixed = []
    for group, own_q, own_k, own_v in zip(groups, q, k, v, strict=True):
        length, longest = group.shape[1], int(group.sum(1).max())
        is_query, may_attend = group[:, -longest:], torch.ones(length, length, dtype=torch.bool).tril()[-longest:]
        dense = padded(own_q, biases[0], is_query), padded(own_k, biases[1], group), padded(own_v, biases[2], group)
        attended = F.scaled_dot_product_attention(*dense, may_attend, attention.dropout * attention.training)
        mixed.append(attended.transpose(1, 2)[is_query].flatten(1))
    return attention.out_proj(torch.cat(mixed))
