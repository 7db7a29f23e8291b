"""RecTools' Lightning module, with steps that encode and score only the positions that count."""

from typing import Any

import torch
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.similarity import DistanceSimilarityModule
from rectools.models.nn.transformers.torch_backbone import TransformerTorchBackbone
from rectools.models.rank import Distance
from torch import Tensor

from ...indexed_scores import indexed_scores
from ...linear_cross_entropy import linear_cross_entropy
from .encoder import PADDING, encode

Batch = dict[str, Tensor]

LEAST_LOSS = 2.0**-24
"""torch's fp32 cross-entropy rounds a smaller loss to 0, and RecTools leaves such a position out of its mean."""


class FusedLightningModule(TransformerLightningModule):
    """Where the backbone, the similarity or the loss is a user's own, each method runs the stock code."""

    optimizer: torch.optim.Adam | None

    def configure_optimizers(self) -> torch.optim.Adam:
        """The same Adam in one kernel. Under mixed precision, Lightning cannot clip that one's gradients."""
        if self.optimizer is None and self._is_stock() and not self.trainer.gradient_clip_val:
            self.optimizer = torch.optim.Adam(self.torch_model.parameters(), self.lr, self.adam_betas, fused=True)
        return super().configure_optimizers()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not self._is_stock():
            return super().training_step(batch, batch_idx)
        is_target = batch["y"] != PADDING
        items = self.torch_model.item_model.get_all_embeddings()
        states, items = self._for_scoring(encode(self.torch_model, batch, items, is_target), items)
        targets, weights = batch["y"][is_target], batch["yw"][is_target]
        if self.loss == "softmax":
            losses = linear_cross_entropy(states, items, targets, reduction="none")
            loss = (losses * weights).sum() / ((losses > LEAST_LOSS) & (weights > 0)).sum()
        else:
            logits = indexed_scores(states, items, torch.cat([targets[:, None], batch["negatives"][is_target]], 1))
            loss = self.loss_calculator(logits[:, None], targets[:, None], weights[:, None])
        self.log(self.train_loss_name, loss, on_step=False, on_epoch=True, prog_bar=self.verbose > 0)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> Batch:
        if not self._is_stock():
            return super().validation_step(batch, batch_idx)
        states, items = self._for_scoring(self._last_states(batch, self.item_embs), self.item_embs)
        targets = batch["y"]  # [B, 1]
        if self.loss == "softmax":
            name, logits = "logits", states[:, None] @ items.T
        else:
            candidates = torch.cat([targets[..., None], batch["negatives"]], 2)
            name, logits = "pos_neg_logits", indexed_scores(states[:, None], items, candidates)
        loss = self.loss_calculator(logits, targets, batch["yw"])
        self.log(self.val_loss_name, loss, on_step=False, on_epoch=True, prog_bar=self.verbose > 0)
        return {"loss": loss, name: logits.squeeze()}

    @torch.no_grad()
    def _get_user_item_embeddings(self, recommend_dataloader: Any, torch_device: str | None) -> tuple[Tensor, Tensor]:
        self._prepare_for_inference(torch_device)
        if not self._is_stock():
            return super()._get_user_item_embeddings(recommend_dataloader, torch_device)
        items = self.torch_model.item_model.get_all_embeddings()
        batches = ({name: x.to(items.device) for name, x in batch.items()} for batch in recommend_dataloader)
        return torch.cat([self._last_states(batch, items).cpu() for batch in batches]), items

    def _is_stock(self) -> bool:
        return (
            type(self.torch_model) is TransformerTorchBackbone
            and type(self.torch_model.similarity_module) is DistanceSimilarityModule
            and self.loss_calculator is not None
            and self.torch_model.item_model.device.type in ("cpu", "cuda")
        )

    def _last_states(self, batch: Batch, items: Tensor) -> Tensor:
        is_last = torch.zeros_like(batch["x"], dtype=torch.bool)
        is_last[:, -1] = True
        return encode(self.torch_model, batch, items, is_last)

    def _for_scoring(self, states: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """The rows whose dot products are the logits."""
        similarity = self.torch_model.similarity_module
        if similarity.distance == Distance.COSINE:
            states, items = similarity._get_embeddings_norm(states), similarity._get_embeddings_norm(items)
        return states / self.logits_t, items
