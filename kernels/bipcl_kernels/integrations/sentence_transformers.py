"""sentence-transformers' multiple negatives ranking loss, on `info_nce`."""

from numbers import Real

import torch
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import cos_sim, dot_score, get_rank
from torch import Tensor

from ..info_nce import info_nce
from ..info_nce.gather import check_equal_rows, gather_rows, has_peers
from ..precision import sum_dtype

__all__ = ["MultipleNegativesRankingLoss"]


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):
    """The stock class, with its constructor, its loss and its gradients, in memory linear in the batch.

    The settings that `info_nce` cannot reproduce run the stock code.
    """

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        if not (self._has_supported_settings() and _are_aligned_columns(embeddings)):
            return super().compute_loss_from_embeddings(embeddings, labels)

        # The stock similarities widen half precision too.
        queries, positives, *hard_negatives = (column.to(sum_dtype(column)) for column in embeddings)
        if self._gathers():  # The negatives are gathered before `info_nce` makes this check.
            check_equal_rows(queries)
        if self.partition_mode == "joint" and set(self.directions) != {"query_to_doc"}:
            return self._joint_loss(queries, positives, hard_negatives)
        return info_nce(
            queries,
            positives,
            self.temperature,
            normalize=self.similarity_fct is cos_sim,
            symmetric="doc_to_query" in self.directions,
            negatives=self._join(hard_negatives),
            gather=self.gather_across_devices,
        )

    def _has_supported_settings(self) -> bool:
        weighs_hardness = self.hardness_mode is not None and self.hardness_strength > 0
        # Each softmax of `info_nce` holds the positive pair, and "doc_to_doc" alone does not.
        lacks_positive = "doc_to_doc" in self.directions and "doc_to_query" not in self.directions
        return (
            self.similarity_fct in (cos_sim, dot_score)
            and isinstance(self.scale, Real)
            and not weighs_hardness
            and not lacks_positive
        )

    def _joint_loss(self, queries: Tensor, positives: Tensor, hard_negatives: list[Tensor]) -> Tensor:
        """One softmax over the logits of several directions."""
        # A row with the id of a pair is no negative for that pair.
        pair_ids = torch.arange(len(queries), device=queries.device) + get_rank() * len(queries)
        no_ids = torch.full_like(pair_ids, -1)

        def pair_losses(anchors: Tensor, targets: Tensor, negatives: list[Tensor], ids: list[Tensor]) -> Tensor:
            return info_nce(
                anchors,
                targets,
                self.temperature,
                normalize=self.similarity_fct is cos_sim,
                negatives=self._join(negatives),
                ids=pair_ids if negatives else None,
                negative_ids=self._join(ids),
                gather=self.gather_across_devices,
                reduction="none",
            )

        other_queries = [queries] if "query_to_query" in self.directions else []
        ids = [no_ids] * len(hard_negatives) + [pair_ids] * len(other_queries)
        query_losses = pair_losses(queries, positives, hard_negatives + other_queries, ids)
        if "doc_to_query" not in self.directions:
            return query_losses.mean()

        other_docs = [positives, *hard_negatives] if "doc_to_doc" in self.directions else []
        doc_losses = pair_losses(positives, queries, other_docs, [pair_ids] * len(other_docs))
        # Each is the log of its softmax's denominator less the same positive logit, so this adds the denominators.
        return torch.logaddexp(query_losses, doc_losses).mean()

    def _join(self, columns: list[Tensor]) -> Tensor | None:
        """The rows of all the columns, from every rank if the loss gathers."""
        if not columns:
            return None
        rows = torch.cat(columns)
        return gather_rows(rows) if self._gathers() else rows

    def _gathers(self) -> bool:
        return self.gather_across_devices and has_peers()


def _are_aligned_columns(embeddings: list[Tensor]) -> bool:
    """Whether there are two or more dense columns, with one row for each pair."""
    return len(embeddings) >= 2 and all(
        column.layout == torch.strided and column.ndim == 2 and column.shape == embeddings[0].shape
        for column in embeddings
    )
