"""The kernels that take one row at a time: before the softmax, after it, and after its backward pass.

Rows are numbered through all groups. For cosines, the queries and the keys are each *joined* from two inputs: in every
group come `n_first` rows of the one, then `n_second` rows of the other. The keys are the positives and the negatives.
The queries of a two-way loss are both sides, and are their own keys.
"""

import triton
import triton.language as tl

from ...launch import kernel
from ...tiles import LOG2_E, block_of, load_tile, store_tile
from ..problem import SMALLEST_NORM
from .common import is_last_to_finish, logit_scale, loss_weight, sum_of

_SMALLEST_NORM = tl.constexpr(SMALLEST_NORM)


@triton.jit
def _load_floats(
    base: tl.tensor, rows: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    return load_tile(base, rows, mask, tl.arange(0, BLOCK_D), DIM).to(tl.float32)


@triton.jit
def _origin(rows: tl.tensor, n_first: tl.tensor, n_second: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For joined rows: their group, whether they are from the second input, and their position there."""
    position = rows % (n_first + n_second)
    is_second = position >= n_first
    return rows // (n_first + n_second), is_second, tl.where(is_second, position - n_first, position)


@triton.jit
def _join_units(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    first_ids_ptr: tl.tensor,
    second_ids_ptr: tl.tensor,
    first_valid_ptr: tl.tensor,
    second_valid_ptr: tl.tensor,
    units_ptr: tl.tensor,
    inverse_norms_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    rows: tl.tensor,
    n_groups: tl.tensor,
    n_first: tl.tensor,
    n_second: tl.tensor,
    first_ids_stride: tl.tensor,
    second_ids_stride: tl.tensor,
    valid_stride: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    group, is_second, position = _origin(rows, n_first, n_second)
    is_row = group < n_groups
    from_first, from_second = is_row & ~is_second, is_row & is_second

    if ids_ptr is not None:
        ids = position
        if first_ids_ptr is not None:
            ids = tl.load(first_ids_ptr + group * first_ids_stride + position, from_first, other=0).to(tl.int64)
        if second_ids_ptr is not None:
            ids += tl.load(second_ids_ptr + group * second_ids_stride + position, from_second, other=0)
        tl.store(ids_ptr + rows, ids.to(ids_ptr.dtype.element_ty), is_row)
    if first_valid_ptr is not None:
        from_first &= tl.load(first_valid_ptr + group * valid_stride + position, from_first, other=0) != 0
        if second_valid_ptr is not None:
            from_second &= tl.load(second_valid_ptr + group * valid_stride + position, from_second, other=0) != 0
        tl.store(valid_ptr + rows, (from_first | from_second).to(tl.int8), is_row)

    x = _load_floats(first_ptr, group * n_first + position, from_first, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    if second_ptr is not None:
        x += _load_floats(second_ptr, group * n_second + position, from_second, DIM, BLOCK_D)
    norms = tl.sqrt(tl.sum(x * x, 1))
    inverse_norms = 1 / tl.where(norms <= _SMALLEST_NORM, float("inf"), norms)
    store_tile(units_ptr, rows, is_row, tl.arange(0, BLOCK_D), DIM, x * inverse_norms[:, None])
    tl.store(inverse_norms_ptr + rows, inverse_norms, is_row)


@kernel
def normalize_rows(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    negatives_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    negative_ids_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_inverse_norms_ptr: tl.tensor,
    key_inverse_norms_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    query_valid_ptr: tl.tensor,
    key_valid_ptr: tl.tensor,
    n_input_groups: tl.int32,
    n_rows: tl.int32,
    n_positives: tl.int32,
    n_negatives: tl.int32,
    ids_stride: tl.int32,
    negative_ids_stride: tl.int32,
    valid_stride: tl.int32,
    query_programs: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TWO_WAY: tl.constexpr,
) -> None:
    """A program joins BLOCK_M queries or keys at unit length, with their ids and validity. Invalid rows become 0."""
    if tl.program_id(0) < query_programs:
        _join_units(
            first_ptr=a_ptr,
            second_ptr=b_ptr if TWO_WAY else None,
            first_ids_ptr=ids_ptr,
            second_ids_ptr=ids_ptr if TWO_WAY else None,
            first_valid_ptr=valid_ptr,
            second_valid_ptr=valid_ptr if TWO_WAY else None,
            units_ptr=queries_ptr,
            inverse_norms_ptr=query_inverse_norms_ptr,
            ids_ptr=query_ids_ptr,
            valid_ptr=query_valid_ptr,
            rows=block_of(tl.program_id(0), BLOCK_M),
            n_groups=n_input_groups,
            n_first=n_rows,
            n_second=n_rows if TWO_WAY else 0,
            first_ids_stride=ids_stride,
            second_ids_stride=ids_stride,
            valid_stride=valid_stride,
            DIM=DIM,
            BLOCK_D=BLOCK_D,
        )
    elif not TWO_WAY:
        _join_units(
            first_ptr=b_ptr,
            second_ptr=negatives_ptr,
            first_ids_ptr=ids_ptr,
            second_ids_ptr=negative_ids_ptr,
            first_valid_ptr=valid_ptr,
            second_valid_ptr=None,
            units_ptr=keys_ptr,
            inverse_norms_ptr=key_inverse_norms_ptr,
            ids_ptr=key_ids_ptr,
            valid_ptr=key_valid_ptr,
            rows=block_of(tl.program_id(0) - query_programs, BLOCK_M),
            n_groups=n_input_groups,
            n_first=n_positives,
            n_second=n_negatives,
            first_ids_stride=ids_stride,
            second_ids_stride=negative_ids_stride,
            valid_stride=valid_stride,
            DIM=DIM,
            BLOCK_D=BLOCK_D,
        )


@triton.jit
def _positive_rows(
    rows: tl.tensor,
    is_valid: tl.tensor,
    query_ids_ptr: tl.tensor,
    n_rows: tl.tensor,
    positive_stride: tl.tensor,
    TARGETS: tl.constexpr,
    TWO_WAY: tl.constexpr,
) -> tl.tensor:
    """Where the positives of the queries `rows` are."""
    if TARGETS:
        positive_rows = tl.load(query_ids_ptr + rows, is_valid, other=0).to(tl.int64)
    elif TWO_WAY:
        positive_rows = ((rows // n_rows) ^ 1) * n_rows + rows % n_rows
    else:
        positive_rows = rows // n_rows * positive_stride + rows % n_rows
    return positive_rows


@kernel
def finish_losses(
    queries_ptr: tl.tensor,
    positives_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    query_valid_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    positive_log_q_ptr: tl.tensor,
    mean_key_ptr: tl.tensor,
    mean_bias_ptr: tl.tensor,
    row_max_ptr: tl.tensor,
    sum_exp_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    miss_ptr: tl.tensor,
    loss_sums_ptr: tl.tensor,
    row_counts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    normalizer_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    n_groups: tl.int32,
    groups_per_loss: tl.int32,
    n_queries: tl.int32,
    n_keys: tl.int32,
    n_rows: tl.int32,
    positive_stride: tl.int32,
    n_softmax_parts: tl.int32,
    ignore_index: tl.int64,
    scale: tl.float32,
    smoothing: tl.float32,
    sum_factor: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IDS_ARE_TARGETS: tl.constexpr,
    TARGETS: tl.constexpr,
    TWO_WAY: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries of one loss. It merges their parts with their positive, and reduces the losses.

    For backward it writes `lse`, which is inf for a query that is not valid, and `miss`, the probability of all
    negatives together. `normalizer` is each row's weight in its reduced loss.
    """
    rows_per_loss = groups_per_loss.to(tl.int64) * n_queries
    programs_per_loss = tl.cdiv(rows_per_loss, BLOCK_M).to(tl.int32)
    loss_index = tl.program_id(0) // programs_per_loss
    places = block_of(tl.program_id(0) % programs_per_loss, BLOCK_M)
    rows, is_row = loss_index * rows_per_loss + places, places < rows_per_loss

    is_valid = is_row
    if query_valid_ptr is not None:
        is_valid &= tl.load(query_valid_ptr + rows, is_row, other=0) != 0
    if IDS_ARE_TARGETS:
        ids = tl.load(query_ids_ptr + rows, is_valid, other=0)
        is_valid &= ids != ignore_index
        is_wrong = is_valid & ((ids < 0) | ((ids >= n_keys) & TARGETS))
        tl.device_assert(~is_wrong, "a target or positive id is out of range, and is not ignore_index")
        is_valid &= ~is_wrong

    scale = logit_scale(temperature_ptr, scale)
    positive_rows = _positive_rows(rows, is_valid, query_ids_ptr, n_rows, positive_stride, TARGETS, TWO_WAY)
    queries = _load_floats(queries_ptr, rows, is_valid, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    own = tl.sum(queries * _load_floats(positives_ptr, positive_rows, is_valid, DIM, BLOCK_D), 1) * scale
    if key_bias_ptr is not None:
        own += tl.load(key_bias_ptr + positive_rows, is_valid, other=0.0).to(tl.float32)
    if positive_log_q_ptr is not None:
        own -= tl.load(positive_log_q_ptr + rows, is_valid, other=0.0).to(tl.float32)
    own *= LOG2_E

    # The parts are merged from the positive's logit on, so `lead` is how far the largest logit lies above it.
    lead = tl.zeros([BLOCK_M], tl.float32)
    rest = tl.zeros([BLOCK_M], tl.float32)
    slots = rows
    for _ in range(n_softmax_parts):
        part_sum = tl.load(sum_exp_ptr + slots, is_valid, other=0.0)
        part_lead = tl.where(part_sum == 0, -float("inf"), tl.load(row_max_ptr + slots, is_valid, other=0.0) - own)
        new_lead = tl.maximum(lead, part_lead)
        rest = rest * tl.exp2(lead - new_lead) + part_sum * tl.exp2(part_lead - new_lead)
        lead = new_lead
        slots += n_groups.to(tl.int64) * n_queries
    total = rest + tl.exp2(-lead)
    losses = lead + tl.log2(total)
    # As in the formula, a positive's logit of -inf gives inf, and one of inf or NaN gives NaN.
    losses = tl.where(own < float("inf"), losses, float("nan"))
    losses = tl.where(own == -float("inf"), float("inf"), losses)
    if lse_ptr is not None:
        tl.store(lse_ptr + rows, tl.where(is_valid, own + losses, float("inf")), is_row)
        tl.store(miss_ptr + rows, rest / total, is_row)

    losses /= LOG2_E
    if mean_key_ptr is not None:
        mean_key = tl.load(mean_key_ptr + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_D) < DIM, other=0.0)
        mean_logit = tl.sum(queries * mean_key[None, :], 1)
        if mean_bias_ptr is not None:
            mean_logit += tl.load(mean_bias_ptr)
        losses += smoothing * (own / LOG2_E - mean_logit)
    losses = tl.where(is_valid, losses, 0.0)

    if REDUCTION == "none":
        tl.store(loss_ptr + rows, losses, is_row)
    else:
        tl.store(loss_sums_ptr + tl.program_id(0), tl.sum(losses))
        tl.store(row_counts_ptr + tl.program_id(0), tl.sum(is_valid.to(tl.float32)))
        if is_last_to_finish(counters_ptr + loss_index * groups_per_loss, programs_per_loss):
            first_program = loss_index * programs_per_loss
            loss = sum_of(loss_sums_ptr + first_program, programs_per_loss)
            if REDUCTION == "mean":
                count = sum_of(row_counts_ptr + first_program, programs_per_loss)
                tl.store(normalizer_ptr + loss_index, 1 / tl.maximum(count, 1.0))
                loss /= count if TARGETS else tl.maximum(count, 1.0)  # torch's mean of no targets is NaN.
            else:
                tl.store(normalizer_ptr + loss_index, sum_factor)
                loss *= sum_factor
            tl.store(loss_ptr + loss_index, loss)


@triton.jit
def _row_weights(
    rows: tl.tensor, is_row: tl.tensor, lse_ptr: tl.tensor, row_weights_ptr: tl.tensor, shared_weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The weight of each query's loss, and whether the query is valid."""
    is_valid = tl.load(lse_ptr + rows, is_row, other=float("inf")) != float("inf")
    weights = shared_weight
    if row_weights_ptr is not None:
        weights *= tl.load(row_weights_ptr + rows, is_valid, other=0.0)
    return tl.where(is_valid, weights, 0.0), is_valid


@triton.jit
def _store_gradient(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    units_ptr: tl.tensor,
    inverse_norms_ptr: tl.tensor,
    gradient: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    n_first: tl.tensor,
    n_second: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Takes the gradient of joined rows back through their normalisation, and stores it with their inputs'."""
    if inverse_norms_ptr is not None:
        units = _load_floats(units_ptr, rows, is_row, DIM, BLOCK_D)
        gradient -= units * tl.sum(gradient * units, 1)[:, None]
        gradient *= tl.load(inverse_norms_ptr + rows, is_row, other=0.0)[:, None]
    group, is_second, position = _origin(rows, n_first, n_second)
    if first_ptr is not None:
        store_tile(first_ptr, group * n_first + position, is_row & ~is_second, tl.arange(0, BLOCK_D), DIM, gradient)
    if second_ptr is not None:
        store_tile(second_ptr, group * n_second + position, is_row & is_second, tl.arange(0, BLOCK_D), DIM, gradient)


@kernel
def finish_gradients(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    positives_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    query_inverse_norms_ptr: tl.tensor,
    key_inverse_norms_ptr: tl.tensor,
    mean_key_ptr: tl.tensor,
    row_max_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    miss_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    normalizer_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    query_parts_ptr: tl.tensor,
    key_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    temperature_sums_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    grad_queries_ptr: tl.tensor,
    grad_positives_ptr: tl.tensor,
    grad_negatives_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    grad_temperature_ptr: tl.tensor,
    n_groups: tl.int32,
    groups_per_loss: tl.int32,
    n_queries: tl.int32,
    n_keys: tl.int32,
    n_rows: tl.int32,
    n_negatives: tl.int32,
    positive_stride: tl.int32,
    first_key: tl.int32,
    n_query_parts: tl.int32,
    n_key_parts: tl.int32,
    n_bias_parts: tl.int32,
    query_programs: tl.int32,
    scale: tl.float32,
    smoothing: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    COSINE: tl.constexpr,
    TARGETS: tl.constexpr,
    TWO_WAY: tl.constexpr,
    LIFT: tl.constexpr,
    PARTS_FROM_FORWARD: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries or keys. It adds up their parts and their positives' term, and stores the result.

    The queries' parts come from `softmax_backward` like the keys', or are the sums that `softmax_forward` left. The
    temperature's gradient is a by-product: −Σ query · its gradient / temperature.
    """
    scale = logit_scale(temperature_ptr, scale)
    gradient = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    if tl.program_id(0) < query_programs:
        rows = block_of(tl.program_id(0), BLOCK_M)
        is_row = rows // n_queries < n_groups
        group = tl.where(is_row, rows // n_queries, 0)
        shared_weight = loss_weight(grad_loss_ptr, normalizer_ptr, group, groups_per_loss) * scale
        weights, is_valid = _row_weights(rows, is_row, lse_ptr, row_weights_ptr, shared_weight)
        slots = rows
        for _ in range(n_query_parts):
            part = _load_floats(query_parts_ptr, slots, is_valid, DIM, BLOCK_D)
            if PARTS_FROM_FORWARD:
                row_max = tl.load(row_max_ptr + slots, is_valid, other=0.0)
                part *= (weights * tl.exp2(row_max - tl.load(lse_ptr + rows, is_valid, other=0.0)))[:, None]
            else:
                part *= (shared_weight / LIFT)[:, None]
            gradient += part
            slots += n_groups.to(tl.int64) * n_queries

        queries = _load_floats(queries_ptr, rows, is_valid, DIM, BLOCK_D)
        if PARTS_FROM_FORWARD or not TARGETS:
            positive_rows = _positive_rows(rows, is_valid, query_ids_ptr, n_rows, positive_stride, TARGETS, TWO_WAY)
            grad_own = weights * (smoothing - tl.load(miss_ptr + rows, is_valid, other=0.0))
            if TWO_WAY:
                reverse_weights, _is_valid = _row_weights(
                    positive_rows, is_valid, lse_ptr, row_weights_ptr, shared_weight
                )
                grad_own -= reverse_weights * tl.load(miss_ptr + positive_rows, is_valid, other=0.0)
            gradient += grad_own[:, None] * _load_floats(positives_ptr, positive_rows, is_valid, DIM, BLOCK_D)
            if mean_key_ptr is not None:
                mean_key = tl.load(mean_key_ptr + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_D) < DIM, other=0.0)
                gradient -= (weights * smoothing)[:, None] * mean_key[None, :]
            if grad_positives_ptr is not None and not COSINE:
                store_tile(grad_positives_ptr, rows, is_row, tl.arange(0, BLOCK_D), DIM, grad_own[:, None] * queries)
        _store_gradient(
            first_ptr=grad_queries_ptr,
            second_ptr=grad_positives_ptr if TWO_WAY else None,
            units_ptr=queries_ptr,
            inverse_norms_ptr=query_inverse_norms_ptr,
            gradient=gradient,
            rows=rows,
            is_row=is_row,
            n_first=n_rows,
            n_second=n_rows if TWO_WAY else 0,
            DIM=DIM,
            BLOCK_D=BLOCK_D,
        )

        if grad_temperature_ptr is not None:
            tl.store(temperature_sums_ptr + tl.program_id(0), tl.sum(tl.sum(gradient * queries, 1)))
            if is_last_to_finish(counters_ptr, query_programs):
                # In a two-way loss, each logit has reached the gradients of two queries.
                grad_temperature = sum_of(temperature_sums_ptr, query_programs) * scale * (-0.5 if TWO_WAY else -1.0)
                tl.store(grad_temperature_ptr, grad_temperature.to(grad_temperature_ptr.dtype.element_ty))

    elif not TWO_WAY:
        key_rows = block_of(tl.program_id(0) - query_programs, BLOCK_M)
        key_group, position = key_rows // n_keys, key_rows % n_keys
        is_key = key_group < n_groups
        key_weight = loss_weight(grad_loss_ptr, normalizer_ptr, tl.where(is_key, key_group, 0), groups_per_loss)
        if key_parts_ptr is not None:
            key_slots = key_rows
            for _ in range(n_key_parts):
                gradient += _load_floats(key_parts_ptr, key_slots, is_key & (position >= first_key), DIM, BLOCK_D)
                key_slots += n_groups.to(tl.int64) * n_keys
            gradient *= (key_weight * scale / LIFT)[:, None]
        if COSINE:  # The first keys are the queries' positives.
            query_rows = key_group * n_queries + position
            has_query = is_key & (position < n_queries)
            query_weights, has_query = _row_weights(query_rows, has_query, lse_ptr, row_weights_ptr, key_weight * scale)
            pull = query_weights * tl.load(miss_ptr + query_rows, has_query, other=0.0)
            gradient -= pull[:, None] * _load_floats(queries_ptr, query_rows, has_query, DIM, BLOCK_D)
        _store_gradient(
            first_ptr=grad_positives_ptr if COSINE else None,
            second_ptr=grad_negatives_ptr,
            units_ptr=keys_ptr,
            inverse_norms_ptr=key_inverse_norms_ptr,
            gradient=gradient,
            rows=key_rows,
            is_row=is_key,
            n_first=n_keys - n_negatives,
            n_second=n_negatives,
            DIM=DIM,
            BLOCK_D=BLOCK_D,
        )
        if grad_bias_ptr is not None:
            grad_bias = tl.zeros([BLOCK_M], tl.float32)
            bias_slots = key_rows
            for _ in range(n_bias_parts):
                grad_bias += tl.load(bias_parts_ptr + bias_slots, is_key, other=0.0)
                bias_slots += n_keys
            tl.store(grad_bias_ptr + key_rows, (grad_bias * key_weight).to(grad_bias_ptr.dtype.element_ty), is_key)
