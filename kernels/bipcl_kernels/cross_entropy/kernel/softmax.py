"""The two kernels that walk the [N, M] logits.

For narrow rows they compute each tile of logits in registers. Forward is then attention with the keys as values:
beside the log-sum-exp it accumulates Σ_j p_ij key_j, which is the queries' gradient up to a weight. Backward walks the
logits once, for the keys: four products in all.

For wide rows, cuBLAS has written a block of raw products to `logits_ptr`, with a row for each query. The same kernels
then load their tiles from it, and backward writes the block's gradient for cuBLAS to multiply.

Queries are [groups, n_queries, d] and keys [groups, n_keys, d]. Under TWO_SIDES, groups 2g and 2g + 1 are the two sides
of a symmetric loss, and each is the other's keys. Logits are in base 2.
"""

import triton
import triton.language as tl

from ...launch import kernel
from ...tiles import LOG2_E, known_multiple, load_tile, store_tile
from .common import logit_scale

PITCH_UNIT = tl.constexpr(16)
"""A block's rows are padded to a multiple of this, so that they are loaded in whole vectors."""


@triton.jit
def _own_block(count: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's batch and first row. Both come from the first grid axis, the only one that may be long."""
    n_blocks = tl.cdiv(count, BLOCK_M)
    return (tl.program_id(0) // n_blocks).to(tl.int64), tl.program_id(0) % n_blocks * BLOCK_M


@triton.jit
def _load_ids(ids_ptr: tl.tensor, rows: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Without ids, a row's id is its position."""
    return positions if ids_ptr is None else tl.load(ids_ptr + rows, mask, other=0)


@triton.jit
def _key_bias(
    valid_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    is_key: tl.tensor,
    IDS_ARE_TARGETS: tl.constexpr,
) -> tl.tensor:
    """What is added to each key's logits: -inf if it is no negative for anyone."""
    bias = tl.zeros(rows.shape, tl.float32)
    if bias_ptr is not None:
        bias += tl.load(bias_ptr + rows, is_key, other=0.0).to(tl.float32) * LOG2_E
    if log_q_ptr is not None:
        bias -= tl.load(log_q_ptr + rows, is_key, other=0.0).to(tl.float32) * LOG2_E
    if valid_ptr is not None:
        is_key &= tl.load(valid_ptr + rows, is_key, other=0) != 0
    if IDS_ARE_TARGETS:
        is_key &= ids >= 0
    return tl.where(is_key, bias, -float("inf"))


@triton.jit
def _block_offsets(
    batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, pitch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile lies in the block [batch, height, pitch · PITCH_UNIT], and which of its elements are inside."""
    width = pitch * PITCH_UNIT
    return (batch * height + rows) * width + columns, (rows < height) & (columns < width)


@kernel
def softmax_forward(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_valid_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    key_log_q_ptr: tl.tensor,
    row_max_ptr: tl.tensor,
    sum_exp_ptr: tl.tensor,
    query_parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    n_groups: tl.int32,
    n_queries: tl.int32,
    n_keys: tl.int32,
    first_query: tl.int32,
    query_count: tl.int32,
    first_key: tl.int32,
    key_count: tl.int32,
    first_part: tl.int32,
    steps: tl.int32,
    pitch: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    UNIT: tl.constexpr,
    BOUNDED: tl.constexpr,
    IN_BATCH: tl.constexpr,
    IDS_ARE_TARGETS: tl.constexpr,
    TWO_SIDES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries, and runs an online softmax over one part of their negatives, `steps` tiles long.

    It writes the part's largest logit `row_max`, its Σ exp(s − row_max) and, for training, its Σ exp(s − row_max) key.
    BOUNDED logits cannot overflow, so their `row_max` stays 0. TRANSPOSED reads the block for the second side.
    """
    n_queries, n_keys = known_multiple(n_queries, UNIT), known_multiple(n_keys, UNIT)
    first_query, query_count = known_multiple(first_query, UNIT), known_multiple(query_count, UNIT)
    first_key, key_count = known_multiple(first_key, UNIT), known_multiple(key_count, UNIT)
    batch, first_row = _own_block(query_count, BLOCK_M)
    group = 2 * batch + TRANSPOSED if TWO_SIDES and logits_ptr is not None else batch
    key_group = group ^ 1 if TWO_SIDES else group
    tl.store(counters_ptr + group, 0, (first_row == 0) & (tl.program_id(1) == 0))  # For the next launch.

    features = tl.arange(0, BLOCK_D)
    rows = first_row + tl.arange(0, BLOCK_M)
    is_query = rows < query_count
    query_rows = group * n_queries + first_query + rows
    query_ids = _load_ids(query_ids_ptr, query_rows, first_query + rows, is_query)
    if key_ids_ptr is None:
        query_ids = tl.minimum(query_ids, n_keys).to(tl.int32)  # Narrow ids compare in half the time.
    if logits_ptr is None:
        queries = load_tile(queries_ptr, query_rows, is_query, features, DIM)  # [BLOCK_M, BLOCK_D]
    scale = logit_scale(temperature_ptr, scale) * LOG2_E

    row_max = tl.full([BLOCK_M], 0 if BOUNDED else -3e38, tl.float32)  # Finite, or a tile of -inf would give NaN.
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    first = tl.program_id(1) * steps * BLOCK_N
    for start in tl.range(first, tl.minimum(first + steps * BLOCK_N, key_count), BLOCK_N, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_N)
        is_key = columns < key_count
        key_rows = key_group * n_keys + first_key + columns
        if logits_ptr is None:
            keys = load_tile(keys_ptr, key_rows, is_key, features, DIM)  # [BLOCK_N, BLOCK_D]
            products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)  # [BLOCK_M, BLOCK_N]
        else:
            if TRANSPOSED:
                offsets, is_inside = _block_offsets(batch, columns[None, :], rows[:, None], key_count, pitch)
            else:
                offsets, is_inside = _block_offsets(batch, rows[:, None], columns[None, :], query_count, pitch)
            products = tl.load(logits_ptr + offsets, is_inside, other=0.0).to(tl.float32)
            products = tl.where(is_key[None, :], products, 0.0)  # The padding holds anything.
        key_ids = _load_ids(key_ids_ptr, key_rows, first_key + columns, is_key)
        bias = _key_bias(key_valid_ptr, key_bias_ptr, key_log_q_ptr, key_rows, key_ids, is_key, IDS_ARE_TARGETS)
        logits = products * scale + bias[None, :]

        # If all ids are positions, only tiles on the diagonal hold a positive.
        if query_ids_ptr is not None or IN_BATCH:
            distance = (first_query + first_row) - (first_key + start)
            if query_ids_ptr is not None or ((distance > -BLOCK_M) & (distance < BLOCK_N)):
                logits = tl.where(query_ids[:, None] != key_ids[None, :], logits, -float("inf"))

        if not BOUNDED:
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            decay = tl.exp2(row_max - new_max)
            row_max = new_max
            logits -= new_max[:, None]
            sum_exp *= decay
            acc *= decay[:, None]
        exponentials = tl.exp2(logits)
        sum_exp += tl.sum(exponentials, 1)
        if query_parts_ptr is not None:
            acc = tl.dot(exponentials.to(keys.dtype), keys, acc, input_precision=PRECISION)

    part = (first_part + tl.program_id(1)).to(tl.int64)
    slots = part * n_groups * n_queries + query_rows
    tl.store(row_max_ptr + slots, row_max, is_query)
    tl.store(sum_exp_ptr + slots, sum_exp, is_query)
    if query_parts_ptr is not None:
        store_tile(query_parts_ptr, slots, is_query, features, DIM, acc)


@kernel
def softmax_backward(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    query_valid_ptr: tl.tensor,
    key_valid_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    key_log_q_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    miss_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    key_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    grad_logits_ptr: tl.tensor,
    n_groups: tl.int32,
    n_queries: tl.int32,
    n_keys: tl.int32,
    first_query: tl.int32,
    query_count: tl.int32,
    first_key: tl.int32,
    key_count: tl.int32,
    first_part: tl.int32,
    steps: tl.int32,
    pitch: tl.int32,
    scale: tl.float32,
    smoothing: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    UNIT: tl.constexpr,
    IN_BATCH: tl.constexpr,
    IDS_ARE_TARGETS: tl.constexpr,
    TARGETS: tl.constexpr,
    LIFT: tl.constexpr,
    TWO_WAY: tl.constexpr,
    TWO_SIDES: tl.constexpr,
) -> None:
    """A program owns BLOCK_M keys, and streams one part of the queries past them, `steps` tiles long.

    It writes the part's LIFT · Σ_i row_weight_i p_ij query_i. Under TWO_WAY a key is a query too, and both
    directions' probabilities come from the one tile. The positives' terms are left to `finish_gradients`, except
    under TARGETS, where a key does not know whose positive it is.
    """
    n_queries, n_keys = known_multiple(n_queries, UNIT), known_multiple(n_keys, UNIT)
    first_query, query_count = known_multiple(first_query, UNIT), known_multiple(query_count, UNIT)
    first_key, key_count = known_multiple(first_key, UNIT), known_multiple(key_count, UNIT)
    batch, first_row = _own_block(key_count, BLOCK_M)
    key_group = 2 * batch + 1 if TWO_SIDES and logits_ptr is not None else batch
    group = key_group ^ 1 if TWO_SIDES else key_group

    features = tl.arange(0, BLOCK_D)
    rows = first_row + tl.arange(0, BLOCK_M)
    is_key = rows < key_count
    key_rows = key_group * n_keys + first_key + rows
    key_ids = _load_ids(key_ids_ptr, key_rows, first_key + rows, is_key)
    bias = _key_bias(key_valid_ptr, key_bias_ptr, key_log_q_ptr, key_rows, key_ids, is_key, IDS_ARE_TARGETS)
    if logits_ptr is None:
        keys = load_tile(keys_ptr, key_rows, is_key, features, DIM)  # [BLOCK_M, BLOCK_D]
    if TWO_WAY:
        key_lse = tl.load(lse_ptr + key_rows, is_key, other=float("inf"))
        if row_weights_ptr is not None:
            key_weights = tl.load(row_weights_ptr + key_rows, key_lse != float("inf"), other=0.0)
    scale = logit_scale(temperature_ptr, scale) * LOG2_E

    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    grad_bias = tl.zeros([BLOCK_M], tl.float32)
    first = tl.program_id(1) * steps * BLOCK_N
    for start in tl.range(first, tl.minimum(first + steps * BLOCK_N, query_count), BLOCK_N, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_N)
        is_query = columns < query_count
        query_rows = group * n_queries + first_query + columns
        lse = tl.load(lse_ptr + query_rows, is_query, other=float("inf"))
        is_valid = lse != float("inf")
        if logits_ptr is None:
            if query_valid_ptr is not None:
                is_query &= tl.load(query_valid_ptr + query_rows, is_query, other=0) != 0
            queries = load_tile(queries_ptr, query_rows, is_query, features, DIM)  # [BLOCK_N, BLOCK_D]
            products = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)  # [BLOCK_M, BLOCK_N]
        else:
            offsets, is_inside = _block_offsets(batch, columns[None, :], rows[:, None], query_count, pitch)
            products = tl.load(logits_ptr + offsets, is_inside, other=0.0).to(tl.float32)

        exponents = products * scale - lse[None, :]
        if key_bias_ptr is not None or key_log_q_ptr is not None:
            exponents += bias[:, None]
        grad_logits = tl.exp2(exponents)

        if query_ids_ptr is not None or IN_BATCH:
            query_ids = _load_ids(query_ids_ptr, query_rows, first_query + columns, is_query)
            if key_ids_ptr is None:
                query_ids = tl.minimum(query_ids, n_keys).to(tl.int32)
        if TARGETS:
            at_target = tl.where(is_valid, smoothing - tl.load(miss_ptr + query_rows, is_query, other=0.0), 0.0)
            grad_logits = tl.where(key_ids[:, None] == query_ids[None, :], at_target[None, :], grad_logits)
            grad_logits -= tl.where(is_valid, smoothing / n_keys, 0.0)[None, :]
        if row_weights_ptr is not None:
            grad_logits *= tl.load(row_weights_ptr + query_rows, is_valid, other=0.0)[None, :]
        if TWO_WAY:
            reverse = tl.exp2(products * scale - key_lse[:, None])
            if row_weights_ptr is not None:
                reverse *= key_weights[:, None]
            grad_logits += tl.where(is_valid[None, :], reverse, 0.0)
        if not TARGETS and (query_ids_ptr is not None or IN_BATCH):
            distance = (first_key + first_row) - (first_query + start)
            if query_ids_ptr is not None or ((distance > -BLOCK_M) & (distance < BLOCK_N)):
                grad_logits = tl.where(key_ids[:, None] != query_ids[None, :], grad_logits, 0.0)

        if logits_ptr is not None:
            counts = is_valid[None, :] & ((bias != -float("inf")) | TARGETS)[:, None]
            grad_logits = tl.where(counts, grad_logits, 0.0)
            grad_products = (grad_logits * LIFT).to(grad_logits_ptr.dtype.element_ty)
            tl.store(grad_logits_ptr + offsets, grad_products, is_inside)
        else:
            acc = tl.dot((grad_logits * LIFT).to(keys.dtype), queries, acc, input_precision=PRECISION)
        if bias_parts_ptr is not None:
            grad_bias += tl.sum(grad_logits, 1)

    part = (first_part + tl.program_id(1)).to(tl.int64)
    slots = part * n_groups * n_keys + key_rows
    if logits_ptr is None:
        counts = (bias != -float("inf")) | TARGETS
        acc = tl.where(counts[:, None], acc, 0.0)
        store_tile(key_parts_ptr, slots, is_key, features, DIM, acc)
    if bias_parts_ptr is not None:
        tl.store(bias_parts_ptr + slots, grad_bias, is_key)
