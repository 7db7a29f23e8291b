"""Two sides whose rows are all queries. Each tile of logits serves its rows and its columns.

A first pass finds every row's softmax. A second turns each tile into its gradient for both directions, and multiplies
that by the rows and by the columns. Tiles are kept in between if they are small beside the inputs, and are otherwise
computed again.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ...precision import LOG2_E, cast, is_bounded
from ...products import add_product, cut, product, uses_onednn
from .softmax import IdMask, OnlineSoftmax, longest, positive_logits

TILE_SIDE = 1024
GPU_TILE_SIDE = 8192
KEPT_ELEMENTS = 1 << 22
KEPT_PER_INPUT_ELEMENT = 16
"""Tiles are kept if all of them have at most KEPT_ELEMENTS, or this many times the inputs' elements."""


class _Block:
    """Some rows of one side."""

    def __init__(self, rows: Tensor, scaled: Tensor, place: int, count: int, softmax: OnlineSoftmax) -> None:
        self.rows, self.scaled = rows, scaled
        self.place, self.count = place, count
        """Its index within its side, and how many of its rows are no padding."""
        self.softmax = softmax
        self.bias: Tensor | None = None
        self.id_mask: IdMask | None = None
        self.shares: Any = None
        self.gradient: Any = None

    def exponentials(self, logits: Tensor) -> Tensor:
        """For logits that have this block's queries as their rows."""
        assert self.softmax.shift is not None
        return (logits - cast(self.softmax.shift, logits.dtype)).exp2_()


def two_way(
    sides: Tensor,
    scale: Any,
    weights: Any,
    *,
    ids: Tensor | None,
    valid: Tensor | None,
    meets_own_side: bool,
    are_units: bool,
    work: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """The losses [2, N] of `sides` [2, N, d] and, given weights, the gradient of their weighted sum.

    A row's positive is the same row of the other side. Its keys are that side, and if `meets_own_side` its own too.
    `ids` and `valid` are [N], and rows that are not valid must be zero. `weights` is a number, a tensor that broadcasts
    to [2, N], or None. `are_units` tells that no row is longer than 1. Products are taken in `work`.
    """
    _, n_rows, dim = sides.shape
    pieces = cut(n_rows, TILE_SIDE if sides.is_cpu else GPU_TILE_SIDE, uses_onednn(sides, n_rows * n_rows * dim))
    bounded = sides.is_cpu and is_bounded((1.0 if are_units else longest(sides) ** 2) * scale * LOG2_E)
    rows, scaled = cast(sides, work).unbind(), (sides[: 1 + meets_own_side] * (scale * LOG2_E)).to(work).unbind()
    own = pieces.split(positive_logits(scaled[0], sides[1], None, sides.dtype))

    def blocks_of(side: int) -> list[_Block]:
        parts = zip(pieces.split(rows[side]), pieces.split(scaled[side * meets_own_side]), strict=True)
        blocks = [
            _Block(
                *part, place, min(pieces.size, n_rows - place * pieces.size), OnlineSoftmax(own[place], bounded, work)
            )
            for place, part in enumerate(parts)
        ]
        for block, block_ids in zip(blocks, pieces.split(ids) if ids is not None else (), strict=False):
            block.id_mask = IdMask(block_ids)
        for block, block_valid in zip(blocks, pieces.split(valid) if valid is not None else (), strict=False):
            block.bias = torch.where(block_valid, 0.0, -math.inf).to(work)
        return blocks

    first, second = blocks_of(0), blocks_of(1)
    blocks = first + second
    tiles = list(
        itertools.combinations_with_replacement(blocks, 2) if meets_own_side else itertools.product(first, second)
    )
    most_kept = max(KEPT_ELEMENTS, KEPT_PER_INPUT_ELEMENT * sides.numel())
    keeps_tiles = weights is not None and len(tiles) * pieces.size**2 <= most_kept
    kept = []
    for tile in tiles:
        values = _values(*tile, bounded)
        _add_to_softmaxes(*tile, values, bounded)
        kept += [values] * keeps_tiles
        del values

    if weights is not None:
        weights = torch.as_tensor(weights * scale, dtype=sides.dtype, device=sides.device).expand(2, n_rows)
        weights = weights if valid is None else weights.where(valid, 0)
    block_weights = [None] * len(blocks) if weights is None else [w for x in weights for w in pieces.split(x[:, None])]
    finished = [block.softmax.finish(weight) for block, weight in zip(blocks, block_weights, strict=True)]
    losses = torch.cat([losses for losses, _ in finished]).view(2, -1)[:, :n_rows]
    losses = losses if valid is None else losses.where(valid, 0)
    if weights is None:
        return losses, None

    for block, (_, shares) in zip(blocks, finished, strict=True):
        block.shares = shares
    for index, tile in enumerate(tiles):
        _add_to_gradients(*tile, kept[index] if kept else _values(*tile, bounded), bounded, sides.dtype)
    gradient = torch.cat([block.gradient for block in blocks]).view(2, -1, dim)[:, :n_rows]
    grad_own = torch.cat([block.shares.positive for block in blocks]).view(2, -1, 1).sum(0)[:n_rows]
    for side in range(2):
        gradient[side].addcmul_(grad_own, sides[1 - side])
    return losses, gradient


def _values(rows: _Block, columns: _Block, bounded: bool) -> Tensor:
    """A tile's logits, or if they are bounded their exponentials, without the pairs that are no negatives."""
    logits = product(rows.scaled, columns.rows.T, columns.bias)
    if rows.bias is not None:
        logits += rows.bias.unsqueeze(1)
    if rows.count < logits.shape[0]:
        logits[rows.count :] = -math.inf
    if columns.count < logits.shape[1]:
        logits[:, columns.count :] = -math.inf
    if rows.id_mask is not None and columns.id_mask is not None:
        columns.id_mask.apply(logits, rows.id_mask.key_ids)
    elif rows.place == columns.place:  # Each row meets itself or its positive.
        logits.fill_diagonal_(-math.inf)
    return logits.exp2_() if bounded else logits


def _add_to_softmaxes(rows: _Block, columns: _Block, values: Tensor, bounded: bool) -> None:
    for block, own_values in {columns: values.T, rows: values}.items():  # A block against itself counts once.
        if not bounded:
            block.softmax.raise_shift(own_values)
        block.softmax.add(own_values if bounded else block.exponentials(own_values))


def _add_to_gradients(rows: _Block, columns: _Block, values: Tensor, bounded: bool, wide: torch.dtype) -> None:
    row_share, column_share = (cast(block.shares.negatives, values.dtype) for block in (rows, columns))
    if bounded:
        grad_logits = values.mul_(row_share + column_share.T)
    else:
        grad_logits = rows.exponentials(values).mul_(row_share)
        if rows is columns:  # Its logits are symmetric only up to rounding, which a low temperature would blow up.
            grad_logits = grad_logits + grad_logits.T
        else:
            grad_logits.addcmul_(columns.exponentials(values.T).T, column_share.T)
    rows.gradient = add_product(rows.gradient, grad_logits, columns.rows, wide)
    if rows is not columns:
        columns.gradient = add_product(columns.gradient, grad_logits.T, rows.rows, wide)
