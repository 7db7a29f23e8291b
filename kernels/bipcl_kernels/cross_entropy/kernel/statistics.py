"""What the kernels know of each query, and the device functions that write and read it.

Queries are numbered through all groups by their *slot*. `statistics` is [N_FIELDS, slots] in fp32. A long walk over the
keys is cut into *parts*, each with a softmax of its own; `parts` is [parts, 2, slots]: the shifts, then the sums.
"""

import triton
import triton.language as tl

from ...tiles import LOG2_E, load_tile

# The loss's first kernel writes these.
POSITIVE_PRODUCT = tl.constexpr(0)
POSITIVE_BIAS = tl.constexpr(1)
IS_VALID = tl.constexpr(2)
# The forward pass writes these.
LOSS = tl.constexpr(3)
SHIFT = tl.constexpr(4)
SHARE = tl.constexpr(5)
"""A negative's probability is exp2(logit − SHIFT) · SHARE. Their logarithms' sum would round away a small SHARE."""
MISS = tl.constexpr(6)
"""The probability of all negatives together, which is minus the gradient of the positive's logit."""
# These have a value for each program or each loss, of which there are fewer than slots.
BLOCK_SUM = tl.constexpr(7)
BLOCK_COUNT = tl.constexpr(8)
DIVISOR = tl.constexpr(9)
N_FIELDS = 10

NO_LOGIT = tl.constexpr(-3e38)
"""The first shift. It is finite, or a tile of -inf would give NaN."""


@triton.jit
def describe_queries(
    statistics_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    n_slots: tl.tensor,
    slots: tl.tensor,
    positive_products: tl.tensor,
    positive_bias: tl.tensor,
    is_valid: tl.tensor,
) -> None:
    """For a loss's first kernel, which must call it for every slot. The bias is in base e."""
    tl.store(statistics_ptr + POSITIVE_PRODUCT * n_slots + slots, positive_products)
    tl.store(statistics_ptr + POSITIVE_BIAS * n_slots + slots, positive_bias * LOG2_E)
    tl.store(statistics_ptr + IS_VALID * n_slots + slots, is_valid.to(tl.float32))
    tl.store(counters_ptr + slots, 0)
    tl.store(counters_ptr + n_slots + slots, 0)


@triton.jit
def is_last_to_finish(counter_ptr: tl.tensor, n_programs: tl.tensor) -> tl.tensor:
    """True in one of the `n_programs` that share a counter, which then sees what they have all stored.

    Nobody waits, and the counter is left at 0. The last program adds the others' sums in a fixed order, so a reduction
    takes no launch of its own and still repeats bit for bit.
    """
    tl.debug_barrier()  # All of this program's stores come before its arrival.
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel") == n_programs - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, is_last)
    return is_last


@triton.jit
def sum_of(values_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The sum of values that other programs of this launch have stored."""
    total = tl.zeros([512], tl.float32)
    for start in range(0, count, 512):
        index = start + tl.arange(0, 512)
        total += tl.load(values_ptr + index, index < count, other=0.0, volatile=True)
    return tl.sum(total)


@triton.jit
def finish_part(
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    shift: tl.tensor,
    sum_exp: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    first_row: tl.tensor,
    part: tl.tensor,
    n_parts: tl.tensor,
    n_slots: tl.tensor,
    n_queries: tl.tensor,
    sums_positive: tl.tensor,
    groups_per_loss: tl.tensor,
    divisor: tl.tensor,
    empty_mean: tl.tensor,
    PRODUCT_DTYPE: tl.constexpr,
) -> None:
    """Stores one part of a block of queries. The block's last part merges them all, and a loss's last block reduces."""
    BLOCK_M: tl.constexpr = shift.shape[0]
    rows = first_row + tl.arange(0, BLOCK_M)
    slots, is_slot = group * n_queries + rows, rows < n_queries
    tl.store(parts_ptr + 2 * part * n_slots + slots, shift, is_slot)
    tl.store(parts_ptr + (2 * part + 1) * n_slots + slots, sum_exp, is_slot)

    blocks_per_group = tl.cdiv(n_queries, BLOCK_M)
    block = group * blocks_per_group + first_row // BLOCK_M
    if is_last_to_finish(counters_ptr + block, n_parts):
        losses, is_valid = _merge_parts(
            statistics_ptr, parts_ptr, slots, is_slot, n_slots, n_parts, scale, sums_positive, PRODUCT_DTYPE
        )
        tl.store(statistics_ptr + BLOCK_SUM * n_slots + block, tl.sum(losses))
        tl.store(statistics_ptr + BLOCK_COUNT * n_slots + block, tl.sum(is_valid.to(tl.float32)))

        loss_index, blocks_per_loss = group // groups_per_loss, groups_per_loss * blocks_per_group
        if is_last_to_finish(counters_ptr + n_slots + loss_index, blocks_per_loss):
            first_block_ptr = statistics_ptr + loss_index * blocks_per_loss
            total = sum_of(first_block_ptr + BLOCK_SUM * n_slots, blocks_per_loss)
            count = tl.where(divisor == 0, sum_of(first_block_ptr + BLOCK_COUNT * n_slots, blocks_per_loss), divisor)
            tl.store(statistics_ptr + DIVISOR * n_slots + loss_index, tl.maximum(count, 1.0))
            tl.store(loss_ptr + loss_index, tl.where(count == 0, empty_mean, total / count))


@triton.jit
def _merge_parts(
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    slots: tl.tensor,
    is_slot: tl.tensor,
    n_slots: tl.tensor,
    n_parts: tl.tensor,
    scale: tl.tensor,
    sums_positive: tl.tensor,
    PRODUCT_DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores and returns the queries' losses. The positive's product is rounded as the negatives' have been."""
    fields_ptr = statistics_ptr + slots
    is_valid = tl.load(fields_ptr + IS_VALID * n_slots, is_slot, other=0.0) != 0
    product = tl.load(fields_ptr + POSITIVE_PRODUCT * n_slots, is_valid, other=0.0).to(PRODUCT_DTYPE).to(tl.float32)
    own = product * scale + tl.load(fields_ptr + POSITIVE_BIAS * n_slots, is_valid, other=0.0)

    shift = tl.maximum(own, NO_LOGIT)
    negatives = tl.zeros(slots.shape, tl.float32)
    for part in range(n_parts):
        part_shift = tl.load(parts_ptr + 2 * part * n_slots + slots, is_valid, other=0.0, volatile=True)
        part_sum = tl.load(parts_ptr + (2 * part + 1) * n_slots + slots, is_valid, other=0.0, volatile=True)
        new_shift = tl.maximum(shift, part_shift)
        negatives = negatives * tl.exp2(shift - new_shift) + part_sum * tl.exp2(part_shift - new_shift)
        shift = new_shift

    total = tl.exp2(own - shift) * sums_positive + negatives
    losses = tl.where(is_valid, (tl.log2(total) + (shift - own)) / LOG2_E, 0.0)
    share = tl.where(is_valid, 1 / total, 0.0)
    tl.store(fields_ptr + LOSS * n_slots, losses, is_slot)
    tl.store(fields_ptr + SHIFT * n_slots, shift, is_slot)
    tl.store(fields_ptr + SHARE * n_slots, share, is_slot)
    tl.store(fields_ptr + MISS * n_slots, negatives * share, is_slot)
    return losses, is_valid


@triton.jit
def loss_weight(
    grad_loss_ptr: tl.tensor, statistics_ptr: tl.tensor, n_slots: tl.tensor, loss_index: tl.tensor
) -> tl.tensor:
    """The weight that all queries of a loss share in the backward pass."""
    return tl.load(grad_loss_ptr + loss_index) / tl.load(statistics_ptr + DIVISOR * n_slots + loss_index)


@triton.jit
def add_up(
    sums_ptr: tl.tensor,
    slots: tl.tensor,
    n_slots: tl.tensor,
    n_parts: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Rows of [parts, n_slots, d], summed over the parts."""
    total = tl.zeros([slots.shape[0], BLOCK_D], tl.float32)
    for part in range(n_parts):
        total += load_tile(sums_ptr, part * n_slots + slots, slots < n_slots, tl.arange(0, BLOCK_D), DIM)
    return total


@triton.jit
def add_up_forward(
    sums_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    slots: tl.tensor,
    n_slots: tl.tensor,
    n_parts: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """The same for the forward pass's Σ exponential · key. It gives Σ probability · key."""
    shift = tl.load(statistics_ptr + SHIFT * n_slots + slots)
    share = tl.load(statistics_ptr + SHARE * n_slots + slots)
    total = tl.zeros([slots.shape[0], BLOCK_D], tl.float32)
    for part in range(n_parts):
        factor = tl.exp2(tl.load(parts_ptr + 2 * part * n_slots + slots) - shift) * share
        total += factor[:, None] * load_tile(sums_ptr, part * n_slots + slots, share != 0, tl.arange(0, BLOCK_D), DIM)
    return total
