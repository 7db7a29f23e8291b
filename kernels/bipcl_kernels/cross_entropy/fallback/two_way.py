"""Losses in which both sides are queries. Each tile of logits is taken once, and serves its rows and its columns.

Forward finds every row's log-sum-exp. Backward turns each tile into its gradient for both directions, and multiplies
that by the rows and by the columns. The tiles are kept in between if they are small beside the inputs, and are
otherwise computed again. Logits are in base 2.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision import LOG2_E, SAFE_EXPONENT
from ...products import add_product, product
from ..problem import Inputs, Pairing
from .method import Method, Scale, Setting, exclude_equal_ids, valid_weights
from .operands import OperandGradients, Operands

TILE_SIDE = 1024
GPU_TILE_SIDE = 8192
ONE_TILE_VIEWS = 512
"""Up to this many views, one tile of them all is faster than three tiles that use the symmetry."""
KEPT_ELEMENTS = 1 << 22
KEPT_PER_INPUT_ELEMENT = 16
"""Tiles are kept if all of them have at most KEPT_ELEMENTS, or this many times the inputs' elements."""


class Tile(NamedTuple):
    """Its rows and its columns, as indices of blocks of views. If they are equal, it is its own transpose."""

    rows: int
    columns: int


class TwoWay(Method):
    def __init__(self, setting: Setting, inputs: Inputs) -> None:
        super().__init__(setting)
        problem, dim = setting.problem, inputs.queries.shape[-1]
        self.n_rows = n_rows = problem.n_rows
        if problem.pairing is Pairing.VIEWS and 2 * n_rows <= ONE_TILE_VIEWS:
            self.block_sizes, self.tiles = [2 * n_rows], [Tile(0, 0)]
        else:
            side = TILE_SIDE if inputs.queries.is_cpu else GPU_TILE_SIDE
            sizes = [min(side, n_rows - start) for start in range(0, n_rows, side)] or [0]
            self.block_sizes = sizes + sizes
            first, second = range(len(sizes)), range(len(sizes), 2 * len(sizes))
            pairs: Any = itertools.product(first, second)
            if problem.pairing is Pairing.VIEWS:
                pairs = itertools.combinations_with_replacement([*first, *second], 2)
            self.tiles = list(itertools.starmap(Tile, pairs))
        elements = sum(self.block_sizes[rows] * self.block_sizes[columns] for rows, columns in self.tiles)
        is_small = problem.n_groups * elements <= KEPT_ELEMENTS or elements <= KEPT_PER_INPUT_ELEMENT * 2 * n_rows * dim
        self.keeps_tiles = setting.is_training and is_small

    def forward(self, operands: Operands, scale: Scale) -> Sequence[Any]:
        views, is_bounded = operands.queries, _is_bounded(scale)
        blocks = self._blocks(views.to(self.setting.product_dtype), -2)

        # Bounded tiles are exponentiated as they are, and give sums. The others stay logits, and give their logarithms.
        sums: list[Any] = [None] * len(blocks)
        kept = []
        for tile in self.tiles:
            values = self._tile(tile, operands, blocks, scale)
            for block, dim in {tile.columns: -2, tile.rows: -1}.items():
                sums[block] = _accumulate(sums[block], values, dim, is_bounded, self.setting.sum_dtype)
            if self.keeps_tiles:
                kept.append(values)
        rest = sums[0] if len(sums) == 1 else torch.cat(sums, -1)
        log_rest = rest.log2() if is_bounded else rest

        partners = views.roll(self.n_rows, -2)
        own = torch.linalg.vecdot(views, partners).mul_(scale * LOG2_E)
        lse = torch.logaddexp2(own, log_rest)
        return (lse - own).div_(LOG2_E), lse, log_rest, *kept

    def backward(self, operands: Operands, scale: Scale, saved: Sequence[Any], weights: Tensor) -> OperandGradients:
        lse, log_rest, *kept = saved
        views, is_bounded, work = operands.queries, _is_bounded(scale), self.setting.product_dtype
        blocks = self._blocks(views.to(work), -2)
        lse, weights = lse.unsqueeze(-1), valid_weights(weights, operands.valid) * scale

        pull = (log_rest.unsqueeze(-1) - lse).exp2_().mul_(weights)  # The weight times the negatives' probability.
        pull = pull + pull.roll(self.n_rows, -2)
        gradient = views.roll(self.n_rows, -2).mul_(pull.neg_())
        sums = self._blocks(gradient, -2)

        if is_bounded:
            shares = self._blocks(lse.neg().exp2_().mul_(weights).to(work), -2)
        else:
            lses, block_weights = self._blocks(lse, -2), self._blocks(weights.expand_as(lse), -2)
        for index, tile in enumerate(self.tiles):
            rows, columns = tile
            values = kept[index] if kept else self._tile(tile, operands, blocks, scale)
            if is_bounded:
                grad_logits = (shares[rows] + shares[columns].mT).mul_(values)
            else:
                grad_logits = (values - lses[rows]).exp2_().mul_(block_weights[rows])
                grad_logits = grad_logits.addcmul_((values - lses[columns].mT).exp2_(), block_weights[columns].mT).to(
                    work
                )
            add_product(sums[rows], grad_logits, blocks[columns], gradient.dtype)
            if rows != columns:
                add_product(sums[columns], grad_logits.mT, blocks[rows], gradient.dtype)
        return OperandGradients(gradient)

    def _blocks(self, x: Tensor, dim: int) -> Sequence[Tensor]:
        return x.split_with_sizes(self.block_sizes, dim) if len(self.block_sizes) > 1 else (x,)

    def _tile(self, tile: Tile, operands: Operands, blocks: Sequence[Tensor], scale: Scale) -> Tensor:
        """The logits, or if they are bounded their exponentials, without the pairs that are no negatives."""
        is_bounded, rows, columns = _is_bounded(scale), blocks[tile.rows], blocks[tile.columns]
        if rows.dtype == self.setting.sum_dtype:
            logits = product(rows * (scale * LOG2_E), columns.mT)
        else:  # Scaled rows would be rounded a second time. Large logits cannot afford even one more rounding.
            logits = product(rows, columns.mT)
            logits = (logits if is_bounded else logits.to(self.setting.sum_dtype)).mul_(scale * LOG2_E)
        if operands.key_bias is not None:
            bias = self._blocks(operands.key_bias.to(logits.dtype), -1)
            logits.add_(bias[tile.rows].unsqueeze(-1)).add_(bias[tile.columns].unsqueeze(-2))
        if operands.query_ids is not None:
            ids = self._blocks(operands.query_ids, -1)
            exclude_equal_ids(logits, ids[tile.rows], ids[tile.columns])
        elif len(blocks) == 1:  # Each view meets itself and its partner, in the diagonals of the four quarters.
            quarters = logits.view(*logits.shape[:-2], 2, self.n_rows, 2, self.n_rows)
            quarters.diagonal(0, -3, -1).fill_(-math.inf)
        elif tile.columns - tile.rows in (0, len(blocks) // 2):
            logits.diagonal(0, -2, -1).fill_(-math.inf)
        return logits.exp2_() if is_bounded else logits


def _is_bounded(scale: Scale) -> bool:
    return not isinstance(scale, Tensor) and abs(scale) * LOG2_E <= SAFE_EXPONENT


def _accumulate(total: Tensor | None, values: Tensor, dim: int, is_bounded: bool, dtype: torch.dtype) -> Tensor:
    """Adds a tile's exponentials along `dim` to a sum, or else its logits to a log-sum-exp."""
    if is_bounded or not values.numel():
        part = values.sum(dim).to(dtype)
        return part if total is None else total.add_(part)
    largest = values.amax(dim, keepdim=True).clamp_(min=torch.finfo(values.dtype).min)  # All may be -inf.
    part = (values - largest).exp2_().sum(dim).to(dtype).log2_().add_(largest.squeeze(dim))
    return part if total is None else torch.logaddexp2(total, part)
