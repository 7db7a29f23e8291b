"""Two sides whose rows are all queries. Each tile of logits serves its rows and its columns.

A first pass finds every row's softmax. A second turns each tile into its gradient for both directions, and multiplies
that by the rows and by the columns. Tiles are kept in between if they are small beside the inputs, and are otherwise
computed again.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from itertools import product as all_pairs
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision import LOG2_E, cast, is_bounded
from ...products import Pieces, add_product, cut, product, uses_onednn
from ..reference import without_padding
from .softmax import IdMask, OnlineSoftmax, longest, positive_logits

TILE_SIDE = 1024
GPU_TILE_SIDE = 8192
KEPT_ELEMENTS = 1 << 22
KEPT_PER_INPUT_ELEMENT = 16
"""Tiles are kept if all of them have at most KEPT_ELEMENTS, or this many times the inputs' elements."""


class Sides(NamedTuple):
    """A row's positive is the same row of the other side. Its keys are that side, and perhaps its own."""

    rows: Tensor
    """[2, N, d], in fp32 or wider. Rows that are not valid are zero."""
    ids: Tensor | None
    valid: Tensor | None
    """Both [N]."""
    meet_themselves: bool


@dataclass(eq=False)
class _Block:
    """Some rows of one side."""

    rows: Tensor
    scaled: Tensor
    """The rows times the scale, for the left of a product."""
    place: int
    """Its index within its side."""
    count: int
    """How many of its rows are no padding."""
    bias: Tensor | None
    id_mask: IdMask | None
    softmax: OnlineSoftmax
    shares: Any = None
    gradient: Any = None

    def exponentials(self, logits: Tensor) -> Tensor:
        """For logits that have this block's queries as their rows."""
        assert self.softmax.shift is not None
        return (logits - cast(self.softmax.shift, logits.dtype)).exp2_()


def two_way(sides: Sides, scale: Any, weights: Any, *, are_units: bool, work: torch.dtype) -> tuple[Tensor, Any]:
    """The losses [2, N] and, given weights, the gradient of their weighted sum. The rest is as in `one_way`."""
    rows, n_rows = sides.rows, sides.rows.shape[1]
    pieces = cut(n_rows, TILE_SIDE if rows.is_cpu else GPU_TILE_SIDE, uses_onednn(rows))
    bounded = rows.is_cpu and is_bounded((1.0 if are_units else longest(rows) ** 2) * scale * LOG2_E)
    first, second = _blocks(sides, pieces, scale, bounded, work)
    blocks = first + second
    tiles = list(combinations_with_replacement(blocks, 2) if sides.meet_themselves else all_pairs(first, second))

    most_kept = max(KEPT_ELEMENTS, KEPT_PER_INPUT_ELEMENT * rows.numel())
    keeps_tiles = weights is not None and len(tiles) * pieces.size**2 <= most_kept
    kept = {}
    for tile in tiles:
        kept[tile] = _values(*tile, bounded)
        _add_to_softmaxes(*tile, kept[tile] if keeps_tiles else kept.pop(tile), bounded)

    def joined(parts: Iterable[Tensor]) -> Tensor:
        """From a matrix for each block to [2, N, columns]."""
        return torch.cat(list(parts)).unflatten(0, (2, -1))[:, :n_rows]

    losses = joined(block.softmax.losses() for block in blocks).squeeze(2)
    losses = losses if sides.valid is None else losses.where(sides.valid, 0)
    if weights is None:
        return losses, None

    weights = without_padding((rows.new_ones(2, n_rows) * weights * scale).unsqueeze(2), sides.valid)
    for block, own_weights in zip(blocks, [*pieces.split(weights[0]), *pieces.split(weights[1])], strict=True):
        block.shares = block.softmax.shares(own_weights)
    for tile in tiles:
        _add_to_gradients(*tile, kept.pop(tile) if keeps_tiles else _values(*tile, bounded), bounded, rows.dtype)

    gradient = joined(block.gradient for block in blocks)
    grad_own = joined(block.shares.positive for block in blocks).sum(0)  # Both directions have the same positives.
    gradient[0].addcmul_(grad_own, rows[1])
    gradient[1].addcmul_(grad_own, rows[0])
    return losses, gradient


def _blocks(sides: Sides, pieces: Pieces, scale: Any, bounded: bool, work: torch.dtype) -> list[list[_Block]]:
    (a, b), n_rows = sides.rows, sides.rows.shape[1]
    scaled_a = cast(a * (scale * LOG2_E), work)
    scaled_b = cast(b * (scale * LOG2_E), work) if sides.meet_themselves else scaled_a  # Otherwise b is never left.
    own = pieces.split(positive_logits(scaled_a, b, None, a.dtype))
    biases = pieces.split(None if sides.valid is None else torch.where(sides.valid, 0.0, -math.inf).to(work))
    id_masks = [None if ids is None else IdMask(ids) for ids in pieces.split(sides.ids)]

    def side(rows: Tensor, scaled: Tensor) -> list[_Block]:
        row_pieces, scaled_pieces = pieces.split(cast(rows, work)), pieces.split(scaled)
        return [
            _Block(
                rows=row_pieces[place],
                scaled=scaled_pieces[place],
                place=place,
                count=min(pieces.size, n_rows - place * pieces.size),
                bias=biases[place],
                id_mask=id_masks[place],
                softmax=OnlineSoftmax(own[place], bounded, work),
            )
            for place in range(pieces.number)
        ]

    return [side(a, scaled_a), side(b, scaled_b)]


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
