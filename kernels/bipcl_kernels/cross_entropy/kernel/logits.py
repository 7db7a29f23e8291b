"""What both routes do with a tile of products, wherever it came from. Logits are in base 2."""

import triton
import triton.language as tl

from .statistics import MISS, SHARE, SHIFT

LAST_BITS = tl.constexpr(2.0**-21)
FLOAT16_LIFT = tl.constexpr(8192.0)
"""Probabilities would underflow float16, so they enter backward's products multiplied by this."""


@triton.jit
def own_block(count: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's group and first row. Both come from the first grid axis, the only one that may be long."""
    n_blocks = tl.cdiv(count, BLOCK_M)
    return (tl.program_id(0) // n_blocks).to(tl.int64), tl.program_id(0) % n_blocks * BLOCK_M


@triton.jit
def may_match(has_ids: tl.tensor, first_row: tl.tensor, first_column: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Whether a tile may hold equal ids. If ids are only positions, it must cross the diagonal for that."""
    return (has_ids != 0) | ((first_row < first_column + tile.shape[1]) & (first_column < first_row + tile.shape[0]))


@triton.jit
def softmax_step(logits: tl.tensor, shift: tl.tensor, sum_exp: tl.tensor) -> tuple[tl.tensor, ...]:
    """Takes a tile [queries, keys] into an online softmax.

    Returns the tile's exponentials, the factor by which all earlier ones shrink, and the new shift and sum.
    """
    new_shift = tl.maximum(shift, tl.max(logits, 1))
    decay = tl.exp2(shift - new_shift)
    exponentials = tl.exp2(logits - new_shift[:, None])
    return exponentials, decay, new_shift, sum_exp * decay + tl.sum(exponentials, 1)


@triton.jit
def _probabilities(logits: tl.tensor, shift: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The largest logit must give exactly `share`, even if its product's last bits differ from forward's.

    At a vanishing temperature those bits are worth whole powers of 2. A logit far above its shift was left out.
    """
    return tl.where(logits >= shift - tl.abs(shift) * LAST_BITS, 1.0, tl.exp2(logits - shift)) * share


@triton.jit
def logit_gradients(
    logits: tl.tensor,
    statistics_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    n_slots: tl.tensor,
    key_slots: tl.tensor,
    is_key: tl.tensor,
    key_ids: tl.tensor,
    query_slots: tl.tensor,
    is_query: tl.tensor,
    compares_ids: tl.tensor,
    TWO_WAY: tl.constexpr,
    MATCH_IS_POSITIVE: tl.constexpr,
) -> tl.tensor:
    """The gradient of a tile [keys, queries] of logits.

    Under TWO_WAY the keys are queries too, and the tile gives both directions' gradients at once. Under
    MATCH_IS_POSITIVE a query's id names the one key that is its positive, which gets that gradient here.
    """
    shift = tl.load(statistics_ptr + SHIFT * n_slots + query_slots, is_query, other=0.0)
    share = tl.load(statistics_ptr + SHARE * n_slots + query_slots, is_query, other=0.0)
    gradients = _probabilities(logits, shift[None, :], share[None, :])
    if TWO_WAY:
        key_shift = tl.load(statistics_ptr + SHIFT * n_slots + key_slots, is_key, other=0.0)
        key_share = tl.load(statistics_ptr + SHARE * n_slots + key_slots, is_key, other=0.0)
        gradients += _probabilities(logits, key_shift[:, None], key_share[:, None])

    query_ids = tl.load(query_ids_ptr + query_slots, is_query, other=-1)
    if MATCH_IS_POSITIVE:
        miss = tl.load(statistics_ptr + MISS * n_slots + query_slots, is_query, other=0.0)
        gradients = tl.where(key_ids[:, None] == query_ids[None, :], -miss[None, :], gradients)
    elif compares_ids:
        gradients = tl.where(key_ids[:, None] == query_ids[None, :], 0.0, gradients)
    return gradients
