"""The contrast in Triton. The [N, M] logits live only in registers.

Forward is attention with keys as values: beside the log-sum-exp it accumulates Σ_j p_ij key_j, which is the
queries' gradient up to a row weight. Backward therefore walks the logits once, for the keys: four products
and two rounds of exponentials in all, not five and three. Nothing uses atomics, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import LOG2_E, block_of, ceil_div, launch, load_tile, matmul_options, split_loop, store_tile
from .problem import SMALLEST_NORM, Problem

_SMALLEST_NORM = tl.constexpr(SMALLEST_NORM)


@triton.jit
def _own_block(n_rows: tl.tensor, OWNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's group and rows. Both come from the first grid axis, the only one that may be long."""
    blocks = tl.cdiv(n_rows, OWNED)
    return (tl.program_id(0) // blocks).to(tl.int64), block_of(tl.program_id(0) % blocks, OWNED)


@triton.jit
def _identify(
    ids_ptr: tl.tensor, valid_ptr: tl.tensor, group_start: tl.tensor, positions: tl.tensor, in_range: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ids of the keys at `positions`, and whether they are valid."""
    ids = positions.to(tl.int32) if ids_ptr is None else tl.load(ids_ptr + group_start + positions, in_range, other=0)
    valid = in_range if valid_ptr is None else tl.load(valid_ptr + group_start + positions, in_range, other=0) != 0
    return ids, valid


@triton.jit
def _without_positives(
    logits: tl.tensor, row_ids: tl.tensor, column_ids: tl.tensor, ids_ptr: tl.tensor, on_diagonal: tl.tensor
) -> tl.tensor:
    """-inf where a key has its query's id. If ids are positions, only tiles on the diagonal have such a place."""
    if ids_ptr is not None or on_diagonal:
        logits = tl.where(row_ids[:, None] != column_ids[None, :], logits, -float("inf"))
    return logits


@triton.jit
def _store_units(
    x_ptr: tl.tensor,
    units_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    x = load_tile(x_ptr, rows, is_row & valid, tl.arange(0, WIDTH), DIM).to(tl.float32)
    norm = tl.sqrt(tl.sum(x * x, 1))
    factor = 1 / tl.where(norm <= _SMALLEST_NORM, float("inf"), norm)
    store_tile(units_ptr, rows, is_row, tl.arange(0, WIDTH), DIM, x * factor[:, None])
    tl.store(factor_ptr + rows, factor, is_row)


@triton.jit
def _through_units(
    gradient: tl.tensor, units: tl.tensor, factor_ptr: tl.tensor, rows: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """The gradient of the rows, from that of their unit vectors."""
    if factor_ptr is not None:
        gradient -= units * tl.sum(gradient * units, 1)[:, None]
        gradient *= tl.load(factor_ptr + rows, is_row, other=0.0)[:, None]
    return gradient


@triton.jit
def contrast_normalize(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    unit_queries_ptr: tl.tensor,
    unit_keys_ptr: tl.tensor,
    query_factor_ptr: tl.tensor,
    key_factor_ptr: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
) -> None:
    """A program scales OWNED keys, and the queries beside them, to unit length. Invalid rows become zero."""
    group, rows = _own_block(n_keys, OWNED)
    _, valid = _identify(None, valid_ptr, group * n_keys, rows, rows < n_keys)
    query_rows, key_rows = group * n_queries + rows, group * n_keys + rows
    _store_units(queries_ptr, unit_queries_ptr, query_factor_ptr, query_rows, rows < n_queries, valid, DIM, WIDTH)
    _store_units(keys_ptr, unit_keys_ptr, key_factor_ptr, key_rows, rows < n_keys, valid, DIM, WIDTH)


@triton.jit
def contrast_scan(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    pull_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    first_negative: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    """A program owns OWNED queries, and runs an online softmax over one span of their negatives.

    It writes the span's largest logit, its mass Σ exp(s − peak), and its pull Σ exp(s − peak) key. BOUNDED logits
    cannot overflow, so their peak stays 0.
    """
    group, rows = _own_block(n_queries, OWNED)
    part, features, is_row = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH), rows < n_queries
    queries = load_tile(queries_ptr, group * n_queries + rows, is_row, features, DIM)
    own_ids, _ = _identify(ids_ptr, None, group * n_keys, rows, is_row)
    first_row = tl.min(rows)

    peak = tl.full([OWNED], 0 if BOUNDED else -3e38, tl.float32)  # Finite, or a tile without negatives gives NaN.
    mass = tl.zeros([OWNED], tl.float32)
    pull = tl.zeros([OWNED, WIDTH], tl.float32)
    first = first_negative + part * span
    last = tl.minimum(first + span, n_keys)
    for start in tl.range(first, last, STREAMED, num_stages=STAGES):
        columns = start + tl.arange(0, STREAMED)
        keys = load_tile(keys_ptr, group * n_keys + columns, columns < last, features, DIM)
        ids, valid = _identify(ids_ptr, valid_ptr, group * n_keys, columns, columns < last)
        logits = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * (scale * LOG2_E)
        logits += tl.where(valid, 0.0, -float("inf"))[None, :]
        on_diagonal = (first_row < start + STREAMED) & (start < first_row + OWNED)
        logits = _without_positives(logits, own_ids, ids, ids_ptr, on_diagonal)
        if not BOUNDED:
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            decay, peak = tl.exp2(peak - new_peak), new_peak
            logits, mass, pull = logits - peak[:, None], mass * decay, pull * decay[:, None]
        weights = tl.exp2(logits)
        mass += tl.sum(weights, 1)
        if pull_ptr is not None:
            pull = tl.dot(weights.to(keys.dtype), keys, pull, input_precision=PRECISION)

    slots = (part * n_groups + group) * n_queries + rows
    tl.store(peak_ptr + slots, peak, is_row)
    tl.store(mass_ptr + slots, mass, is_row)
    if pull_ptr is not None:
        store_tile(pull_ptr, slots, is_row, features, DIM, pull)


@triton.jit
def contrast_finish(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    pull_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    miss_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    n_parts: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
) -> None:
    """A program owns OWNED queries, and merges their spans with their positive.

    Beside the loss it writes `miss`, the probability of all negatives together, and `direction`, the loss's
    gradient in the query times the temperature.
    """
    group, rows = _own_block(n_queries, OWNED)
    features, is_row, query_rows = tl.arange(0, WIDTH), rows < n_queries, group * n_queries + rows
    queries = load_tile(queries_ptr, query_rows, is_row, features, DIM).to(tl.float32)
    positives = load_tile(keys_ptr, group * n_keys + rows, is_row, features, DIM).to(tl.float32)
    own = tl.sum(queries * positives, 1) * (scale * LOG2_E)

    # From here on, logits count from the positive's.
    peak = tl.zeros([OWNED], tl.float32)
    rest = tl.zeros([OWNED], tl.float32)
    pull = tl.zeros([OWNED, WIDTH], tl.float32)
    for part in range(n_parts):
        slots = (part * n_groups + group) * n_queries + rows
        part_mass = tl.load(mass_ptr + slots, is_row, other=0.0)
        part_peak = tl.where(part_mass == 0, -float("inf"), tl.load(peak_ptr + slots, is_row, other=0.0) - own)
        new_peak = tl.maximum(peak, part_peak)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(part_peak - new_peak)
        rest = rest * decay + weight * part_mass
        if pull_ptr is not None:
            pull = pull * decay[:, None] + weight[:, None] * load_tile(pull_ptr, slots, is_row, features, DIM)
        peak = new_peak

    mass = rest + tl.exp2(-peak)
    _, valid = _identify(None, valid_ptr, group * n_keys, rows, is_row)
    tl.store(loss_ptr + query_rows, tl.where(valid, (peak + tl.log2(mass)) / LOG2_E, 0.0), is_row)
    if pull_ptr is not None:
        tl.store(lse_ptr + query_rows, own + peak + tl.log2(mass), is_row)
        tl.store(miss_ptr + query_rows, rest / mass, is_row)
        direction = (pull - rest[:, None] * positives) / mass[:, None]
        store_tile(direction_ptr, query_rows, is_row, features, DIM, direction)


@triton.jit
def contrast_backward(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_factor_ptr: tl.tensor,
    key_factor_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    miss_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    grad_queries_ptr: tl.tensor,
    grad_keys_ptr: tl.tensor,
    weight_group_stride: tl.tensor,
    weight_row_stride: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    first_negative: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    EQUAL_WEIGHTS: tl.constexpr,
) -> None:
    """A program owns OWNED keys and streams all queries past them. It also finishes the queries beside its keys."""
    group, rows = _own_block(n_keys, OWNED)
    features, is_key, key_rows = tl.arange(0, WIDTH), rows < n_keys, group * n_keys + rows
    keys = load_tile(keys_ptr, key_rows, is_key, features, DIM)
    own_ids, own_valid = _identify(ids_ptr, valid_ptr, group * n_keys, rows, is_key)
    first_row = tl.min(rows)
    weights_ptr += group * weight_group_stride

    # The product takes weights as multiples of `unit`. Probabilities would underflow float16, so it lifts them.
    unit = tl.load(weights_ptr, n_queries > 0, other=0.0) if EQUAL_WEIGHTS else 1.0
    lift: tl.constexpr = 16384.0 if keys.dtype == tl.float16 else 1.0
    if keys.dtype == tl.float16 and not EQUAL_WEIGHTS:
        largest = tl.full([1024], 1e-30, tl.float32)
        for start in range(0, n_queries, 1024):
            at = start + tl.arange(0, 1024).to(tl.int64)
            largest = tl.maximum(largest, tl.abs(tl.load(weights_ptr + at * weight_row_stride, at < n_queries, 0.0)))
        unit = tl.max(largest)

    push = tl.zeros([OWNED, WIDTH], tl.float32)
    for start in tl.range(0, n_queries, STREAMED, num_stages=STAGES):
        columns = start + tl.arange(0, STREAMED).to(tl.int64)
        ids, valid = _identify(ids_ptr, valid_ptr, group * n_keys, columns, columns < n_queries)
        queries = load_tile(queries_ptr, group * n_queries + columns, columns < n_queries, features, DIM)
        lse = tl.load(lse_ptr + group * n_queries + columns, columns < n_queries, other=0.0)
        lse = tl.where(valid, lse, float("inf"))
        logits = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * (scale * LOG2_E)
        on_diagonal = (first_row < start + STREAMED) & (start < first_row + OWNED)
        weighted = tl.exp2(_without_positives(logits - lse[None, :], own_ids, ids, ids_ptr, on_diagonal))
        if not EQUAL_WEIGHTS:
            weighted *= tl.load(weights_ptr + columns * weight_row_stride, valid, other=0.0)[None, :] / unit
        push = tl.dot((weighted * lift).to(keys.dtype), queries, push, input_precision=PRECISION)
    push = tl.where((own_valid & (rows >= first_negative))[:, None], push, 0.0)

    is_query, query_rows = rows < n_queries, group * n_queries + rows
    own_weights = tl.load(weights_ptr + rows * weight_row_stride, is_query & own_valid, other=0.0)
    own_queries = load_tile(queries_ptr, query_rows, is_query, features, DIM).to(tl.float32)
    miss = tl.load(miss_ptr + query_rows, is_query, other=0.0)
    grad_keys = (push * (unit / lift) - (own_weights * miss)[:, None] * own_queries) * scale
    grad_keys = _through_units(grad_keys, keys.to(tl.float32), key_factor_ptr, key_rows, is_key)
    store_tile(grad_keys_ptr, key_rows, is_key, features, DIM, grad_keys)
    grad_queries = load_tile(direction_ptr, query_rows, is_query, features, DIM) * (own_weights * scale)[:, None]
    grad_queries = _through_units(grad_queries, own_queries, query_factor_ptr, query_rows, is_query)
    store_tile(grad_queries_ptr, query_rows, is_query, features, DIM, grad_queries)


def allocate(queries: Tensor, keys: Tensor, problem: Problem) -> list[Tensor]:
    """What `backward` takes: lse, miss and direction; then the unit rows and their factors, if any."""
    kept = [_floats(queries, *shape) for shape in (queries.shape[:2], queries.shape[:2], queries.shape)]
    return kept + _allocate_units(queries, keys) if problem.normalize else kept


def _allocate_units(queries: Tensor, keys: Tensor) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in (queries, keys)), *(_floats(x, *x.shape[:2]) for x in (queries, keys))]


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def forward(queries: Tensor, keys: Tensor, problem: Problem, training: bool) -> tuple[Tensor, ...]:
    """Returns the losses and, if `training`, what `backward` takes."""
    (n_groups, n_queries, dim), n_keys = queries.shape, keys.shape[1]
    options = matmul_options(queries, long_stream=True)
    rowwise = {"DIM": dim, "WIDTH": options["WIDTH"], "OWNED": 16}
    scale = 1 / problem.temperature

    kept = allocate(queries, keys, problem) if training else []
    if problem.normalize:
        units, grid = kept[3:] or _allocate_units(queries, keys), (n_groups * ceil_div(n_keys, rowwise["OWNED"]),)
        launch(contrast_normalize, grid, queries, keys, problem.valid, *units, n_queries, n_keys, **rowwise)
        queries, keys = units[:2]

    blocks = n_groups * ceil_div(n_queries, options["OWNED"])
    parts, span = split_loop(n_keys - problem.first_negative, options["STREAMED"], blocks, queries.device)
    sizes = (n_groups, n_queries, n_keys)
    pull = _floats(queries, parts, *queries.shape) if training else None
    spans = (_floats(queries, parts, n_groups, n_queries), _floats(queries, parts, n_groups, n_queries), pull)
    arguments = (problem.ids, problem.valid, *spans, *sizes, problem.first_negative, span, scale)
    bounded = problem.is_bounded and queries.dtype != torch.float16
    launch(contrast_scan, (blocks, parts), queries, keys, *arguments, **options, BOUNDED=bounded)

    losses, grid = _floats(queries, n_groups, n_queries), (n_groups * ceil_div(n_queries, rowwise["OWNED"]),)
    written = (losses, *(kept[:3] or (None, None, None)))
    launch(contrast_finish, grid, queries, keys, problem.valid, *spans, *written, *sizes, parts, scale, **rowwise)
    return losses, *kept


def backward(
    grad_losses: Tensor, problem: Problem, queries: Tensor, keys: Tensor, *kept: Tensor
) -> tuple[Tensor, Tensor]:
    (n_groups, n_queries, _), n_keys = queries.shape, keys.shape[1]
    options = matmul_options(queries, long_stream=True) | {"EQUAL_WEIGHTS": grad_losses.stride(1) == 0}
    gradients = (torch.empty_like(queries), torch.empty_like(keys))
    rows = kept[3:] or (queries, keys, None, None)
    tensors = (*rows, *kept[:3], problem.ids, problem.valid, grad_losses, *gradients)
    numbers = (*grad_losses.stride(), n_queries, n_keys, problem.first_negative, 1 / problem.temperature)
    launch(contrast_backward, (n_groups * ceil_div(n_keys, options["OWNED"]),), *tensors, *numbers, **options)
    return gradients
