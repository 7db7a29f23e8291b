"""Large one-way losses: a strip of queries at a time, against a cache-sized tile of keys at a time.

A strip's tiles are kept until its softmax is final, so the gradients need no recomputed logits. A reduced loss gives
all rows one weight, so forward takes its gradients and backward only scales them: three products in all. An unreduced
one walks the logits again once its weights are known. Logits are in base 2.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision import LOG2_E, SAFE_EXPONENT
from ...products import add_product, product
from ..problem import Pairing
from .method import Method, Scale, Setting, exclude_equal_ids
from .operands import OperandGradients, Operands

TILE_ELEMENTS = 1 << 20
STRIP_QUERIES = 512
MAX_STRIP_ELEMENTS = 1 << 25
GPU_ELEMENTS = 1 << 26
"""A GPU pays for launches, so there a strip is one large tile."""


class Strips(Method):
    def forward(self, operands: Operands, scale: Scale) -> Sequence[Any]:
        takes_gradients = self.setting.is_training and self.setting.problem.reduction != "none"
        weights = operands.queries.new_ones((), dtype=self.setting.sum_dtype) if takes_gradients else None
        losses, gradients = self._walk(operands, scale, weights)
        return losses, *(gradients or ())

    def backward(self, operands: Operands, scale: Scale, saved: Sequence[Any], weights: Tensor) -> OperandGradients:
        if not saved:
            _, gradients = self._walk(operands, scale, weights.squeeze(-1))
            assert gradients is not None
            return gradients
        queries, keys, positives, key_bias = saved
        return OperandGradients(
            queries=queries * weights,
            keys=None if keys is None else keys * weights,
            positives=None if positives is None else positives * weights,
            key_bias=None if key_bias is None else key_bias * weights,
        )

    def _walk(self, operands: Operands, scale: Scale, weights: Tensor | None) -> tuple[Tensor, OperandGradients | None]:
        """The losses and, given weights, the gradients of their weighted sum."""
        if weights is not None:
            weights = weights.expand(operands.queries.shape[:-1])
        if operands.queries.ndim == 2:
            return _Walk(self.setting, operands, scale, weights).run()
        walks = [
            self._walk(Operands._make(_group_of(x, group) for x in operands), scale, _group_of(weights, group))
            for group in range(len(operands.queries))
        ]
        losses, gradients = zip(*walks, strict=True)
        if weights is None:
            return torch.stack(losses), None
        stacked = (None if parts[0] is None else torch.stack(parts) for parts in zip(*gradients, strict=True))
        return torch.stack(losses), OperandGradients._make(stacked)


def _group_of(x: Tensor | None, group: int) -> Any:
    return None if x is None else x[group]


class _Tile(NamedTuple):
    exponentials: Tensor
    """[strip's queries, tile's keys]: exp2(logit − shift), and 0 where the key is no negative."""
    shift: Tensor | None


class _Walk:
    """One pass over the logits of one group."""

    def __init__(self, setting: Setting, operands: Operands, scale: Scale, weights: Tensor | None) -> None:
        self.setting, self.operands, self.scale, self.weights = setting, operands, scale, weights
        self.work, self.wide = setting.product_dtype, setting.sum_dtype
        queries, n_keys = operands.queries, len(operands.keys)

        tile, strip = (TILE_ELEMENTS, MAX_STRIP_ELEMENTS) if queries.is_cpu else (GPU_ELEMENTS, GPU_ELEMENTS)
        self.height = max(1, min(len(queries), max(STRIP_QUERIES, tile // n_keys), strip // n_keys))
        self.width = max(1, tile // self.height)
        self.key_tiles = operands.keys.to(self.work).split(self.width)
        bias = operands.key_bias
        self.bias_tiles = None if bias is None else (bias.to(self.wide) * LOG2_E).to(self.work).split(self.width)
        self.positions = torch.arange(len(queries), device=queries.device)
        self.tiles: dict[int, _Tile] = {}
        """The current strip's. A tile is replaced by the next strip's, so that its memory is reused at once."""

        # The keys' gradient is summed transposed, [d, keys], which is the form that multiplies fastest.
        self.key_sums: list[Any] = [None] * len(self.key_tiles)
        self.bias_sums: list[Any] = [None] * len(self.key_tiles)

    def run(self) -> tuple[Tensor, OperandGradients | None]:
        operands, problem = self.operands, self.setting.problem
        queries = operands.queries.to(self.wide)
        positive_rows, positives, own = self._positives(queries)
        self.is_bounded = self._is_bounded(queries, own)

        weights = self.weights
        if weights is not None and operands.valid is not None:
            weights = weights.where(operands.valid, 0)
        losses, grad_own = torch.zeros_like(own), torch.zeros_like(own)
        grad_queries = None if weights is None else torch.zeros_like(queries)

        for strip in self._strips():
            scaled, strip_own = queries[strip] * self.scale, own[strip]
            shift, rest, key_mix = self._softmax(scaled, strip)
            top = strip_own if shift is None else torch.maximum(strip_own, shift)
            to_top = top.neg().exp2_() if shift is None else (shift - top).exp2_()
            total = (strip_own - top).exp2_().addcmul_(rest, to_top)
            losses[strip] = (total.log2() + (top - strip_own)) / LOG2_E
            if weights is not None and grad_queries is not None:
                share = weights[strip] * to_top / total  # From an exponential to its logit's gradient.
                grad_own[strip] = -rest * share
                grad_queries[strip] = key_mix.mul_((share * self.scale)[:, None])
                if self.setting.keys_need_gradient:
                    self._add_to_keys(scaled, share, shift)
        self.tiles.clear()

        if problem.smoothing:
            mean_key = operands.keys.mean(0, dtype=self.wide)
            mean_bias = 0 if operands.key_bias is None else operands.key_bias.mean(dtype=self.wide)
            losses += problem.smoothing * (own / LOG2_E - queries @ mean_key - mean_bias)
        if weights is None or grad_queries is None:
            return losses, None

        grad_keys, grad_bias = self._key_gradients()
        if problem.smoothing:
            grad_own.add_(weights, alpha=problem.smoothing)
            grad_queries.addr_(weights, mean_key, alpha=-problem.smoothing)
            for gradient, spread in ((grad_keys, weights @ queries), (grad_bias, weights.sum())):
                if gradient is not None:
                    gradient.sub_(spread, alpha=problem.smoothing / len(operands.keys))
        grad_own_product = (grad_own * self.scale)[:, None]
        grad_queries.addcmul_(grad_own_product, positives)
        grad_positives = queries * grad_own_product
        if positive_rows is None:
            return losses, OperandGradients(grad_queries, grad_keys, grad_positives)
        for gradient, terms in ((grad_keys, grad_positives), (grad_bias, grad_own)):
            if gradient is not None:
                gradient.index_add_(0, positive_rows, terms)
        return losses, OperandGradients(grad_queries, grad_keys, None, grad_bias)

    def _strips(self) -> Sequence[Any]:
        """Each strip's queries, as a slice or as indices. On the CPU, padding is not worth multiplying."""
        queries, valid = self.operands.queries, self.operands.valid
        if valid is None or not queries.is_cpu:
            return [slice(start, start + self.height) for start in range(0, len(queries), self.height)]
        return [rows for rows in valid.nonzero()[:, 0].split(self.height) if len(rows)]

    def _positives(self, queries: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """Which keys the positives are, if they are keys; the positives; and their logits."""
        operands, rows, bias = self.operands, None, self.operands.positive_bias
        if operands.positives is not None:
            positives = operands.positives.to(self.wide)
        elif self.setting.problem.pairing is Pairing.TARGETS:
            rows = operands.query_ids.long()  # type: ignore[union-attr]
            positives = operands.keys.index_select(0, rows).to(self.wide)
            bias = None if operands.key_bias is None else operands.key_bias[rows]
        else:
            rows = self.positions
            positives = operands.keys[: len(queries)]
        own = torch.linalg.vecdot(queries, positives).mul_(self.scale)
        return rows, positives, (own if bias is None else own.add_(bias)).mul_(LOG2_E)

    def _is_bounded(self, queries: Tensor, own: Tensor) -> bool:
        """Whether no exponential can overflow, and no positive's underflows. Only the CPU can afford to ask."""
        if not queries.is_cpu:
            return False
        bias = self.operands.key_bias
        longest_query, longest_key = (x.norm(dim=1).max().item() for x in (queries, self.operands.keys))
        largest = longest_query * longest_key * abs(self.scale) + (0 if bias is None else bias.max().item())
        return largest * LOG2_E <= SAFE_EXPONENT and own.abs().max().item() <= SAFE_EXPONENT

    def _softmax(self, queries: Tensor, rows: Any) -> tuple[Tensor | None, Tensor, Any]:
        """The largest negative logit, unless all are bounded; and relative to it, Σ e and Σ e · key."""
        scaled = (queries * LOG2_E).to(self.work)
        rest, key_mix, shift = queries.new_zeros(len(queries)), None, None
        if not self.is_bounded:
            shift = torch.full_like(rest, torch.finfo(self.work).min)  # Finite, or a tile of -inf would give NaN.
        for index, keys in enumerate(self.key_tiles):
            self.tiles.pop(index, None)
            logits = product(scaled, keys.T, None if self.bias_tiles is None else self.bias_tiles[index])
            self._exclude(logits, rows, first_key=index * self.width)
            if shift is not None:
                previous, shift = shift, torch.maximum(shift, logits.amax(1))
                logits -= shift.to(self.work)[:, None]
                decay = (previous - shift).exp2_()
                rest *= decay
                key_mix = None if key_mix is None else key_mix.mul_(decay[:, None])
            rest += logits.exp2_().sum(1)
            if self.weights is not None:
                key_mix = add_product(key_mix, logits, keys, self.wide)
                self.tiles[index] = _Tile(logits, shift)
        return shift, rest, key_mix

    def _exclude(self, logits: Tensor, rows: Any, first_key: int) -> None:
        """Sets the logits of keys that are no negatives to -inf."""
        ids, key_ids, width = self.operands.query_ids, self.operands.key_ids, logits.shape[1]
        if ids is not None and key_ids is not None:
            exclude_equal_ids(logits, ids[rows], key_ids[first_key : first_key + width])
        elif ids is not None or self.setting.problem.pairing is Pairing.IN_BATCH:
            # A query has one such key, which is in this tile or not.
            columns = (self.positions if ids is None else ids)[rows].long() - first_key
            inside = columns.clamp(0, width - 1)
            logits[self.positions[: len(logits)], inside] += torch.where(columns == inside, -math.inf, 0.0)

    def _add_to_keys(self, queries: Tensor, share: Tensor, final_shift: Any) -> None:
        """Adds Σ_i gradient_ij · query_i to each key's sum, and Σ_i gradient_ij to its bias's."""
        transposed = queries.T.contiguous()
        for index, (exponentials, shift) in sorted(self.tiles.items()):
            factors = share if shift is None or shift is final_shift else share * (shift - final_shift).exp2_()
            weighted = (transposed * factors).to(self.work)
            self.key_sums[index] = add_product(self.key_sums[index], weighted, exponentials, self.wide)
            if self.setting.bias_needs_gradient:
                self.bias_sums[index] = add_product(
                    self.bias_sums[index], factors.to(self.work)[None], exponentials, self.wide
                )

    def _key_gradients(self) -> tuple[Tensor | None, Tensor | None]:
        keys, setting = self.operands.keys, self.setting
        grad_keys = keys.new_zeros(keys.shape, dtype=self.wide) if setting.keys_need_gradient else None
        grad_bias = keys.new_zeros(len(keys), dtype=self.wide) if setting.bias_needs_gradient else None
        for gradient, sums in ((grad_keys, self.key_sums), (grad_bias, self.bias_sums)):
            if gradient is not None and sums[0] is not None:  # Without a valid query there are no sums.
                for part in gradient.split(self.width):
                    part.copy_(sums.pop(0).T.view_as(part))
        return grad_keys, grad_bias
