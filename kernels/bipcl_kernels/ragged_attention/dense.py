"""Two ways to attend within a dense batch [sequences, heads, length, e] on the CPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..dropout import ByteDropout
from ..precision import LOG2_E

CHUNK_SCORES = 1 << 19
"""So many scores stay in the cache between the passes over them."""


class Batch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    draws: Tensor | None
    """Dropout's bytes, [sequences, heads, length, length or more]."""
    mask: Tensor | None
    """[sequences, 1, 1, length]: -inf for a key that is padding, and otherwise 0."""


class Attended(NamedTuple):
    """The results, or their gradients."""

    out: Tensor
    lse: Any
    """[sequences, heads, length], or None where nothing needs it."""


class TorchKernel(NamedTuple):
    """torch's own tiled kernel. It has no dropout, and its log-sum-exps serve only its own backward pass."""

    causal: bool

    def forward(self, batch: Batch) -> Attended:
        q, k, v, _, mask = batch
        return Attended(*compat.attention_forward(q, k, v, is_causal=self.causal, attn_mask=mask))

    def backward(self, batch: Batch, attended: Attended, incoming: Attended) -> Sequence[Tensor]:
        q, k, v, _, mask = batch
        options: dict[str, Any] = {"dropout_p": 0.0, "is_causal": self.causal, "attn_mask": mask}
        return compat.attention_backward(incoming.out, q, k, v, *attended, **options)


class Chunks(NamedTuple):
    """Batched products on a few sequences at a time. Scores are in base 2, and backward takes them again."""

    causal: bool
    dropout: ByteDropout

    def forward(self, batch: Batch) -> Attended:
        out, lse = torch.empty_like(batch.q), batch.q.new_empty(batch.q.shape[:-1])
        for rows, chunk, scores in self._scored_chunks(batch):
            row_max = scores.amax(-1, keepdim=True)
            weights = scores.sub_(row_max).exp2_()
            sum_exp = weights.sum(-1, keepdim=True)
            if chunk.draws is not None:
                weights *= self.dropout.kept(chunk.draws, weights.dtype)
            torch.mul(weights @ chunk.v, self.dropout.scale / sum_exp, out=out[rows])
            lse[rows] = (row_max + sum_exp.log2())[..., 0]
        return Attended(out, lse)

    def backward(self, batch: Batch, attended: Attended, incoming: Attended) -> Sequence[Tensor]:
        grad_q, grad_k, grad_v = (torch.empty_like(batch.q) for _ in range(3))
        scale = batch.q.shape[-1] ** -0.5
        for rows, chunk, scores in self._scored_chunks(batch):
            delta = torch.linalg.vecdot(attended.out[rows], incoming.out[rows])
            if incoming.lse is not None:
                delta -= LOG2_E * incoming.lse[rows]
            grad_out = torch.mul(incoming.out[rows], self.dropout.scale, out=chunk.q.new_empty(chunk.q.shape))
            weights = scores.sub_(attended.lse[rows, ..., None]).exp2_()
            kept = weights if chunk.draws is None else self.dropout.kept(chunk.draws, weights.dtype).mul_(weights)
            grad_scores = (grad_out @ chunk.v.mT).mul_(kept).addcmul_(weights, delta[..., None], value=-1)
            torch.mul(grad_scores @ chunk.k, scale, out=grad_q[rows])
            torch.mul(grad_scores.mT @ chunk.q, scale, out=grad_k[rows])
            grad_v[rows] = kept.mT @ grad_out
        return grad_q, grad_k, grad_v

    def _scored_chunks(self, batch: Batch) -> Iterator[tuple[slice, Batch, Tensor]]:
        n_sequences, heads, length, dim = batch.q.shape
        height = max(1, CHUNK_SCORES // (heads * length**2))
        future = batch.q.new_full((length, length), -math.inf).triu(1) if self.causal else None
        for first in range(0, n_sequences, height):
            rows = slice(first, first + height)
            q, k, v = (x[rows].contiguous() for x in (batch.q, batch.k, batch.v))
            draws = None if batch.draws is None else batch.draws[rows, ..., :length].contiguous()
            mask = future if batch.mask is None else batch.mask[rows]  # A causal batch has no mask of its own.
            scores, scale = q @ k.mT, dim**-0.5 * LOG2_E
            scores = scores.mul_(scale) if mask is None else torch.add(mask, scores, alpha=scale, out=scores)
            yield rows, Batch(q, k, v, draws, mask), scores
