"""A contrastive loss on the core's kernels: what comes before the softmax, and what comes after it.

The first kernel copies the inputs into one table, at unit length if cosines are wanted, and with each input padded to
ROW_UNIT in each group. One way, the table has all groups' queries, and then each group's positives and negatives, which
are the keys. Both ways, it has each group's queries and positives, which are all queries and all keys.

A program owns BLOCK_M pairs of a query and its positive, or BLOCK_M negatives. The options are tested as the kernels
run, so all contrastive losses of one dtype and width share their binaries.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import backends
from ..cross_entropy.checks import valid_targets
from ..cross_entropy.kernel import KernelLoss, Reduction, Softmax
from ..cross_entropy.kernel.logits import own_block
from ..cross_entropy.kernel.statistics import (
    MISS,
    add_up,
    add_up_forward,
    describe_queries,
    is_last_to_finish,
    loss_weight,
    sum_of,
)
from ..launch import Launch, Pointer, kernel, null
from ..tiles import LOG2_E, if_given, is_given, load_optional, load_tile, padded_size, row_options, store_tile
from ..tilings import padded_count
from .inputs import SMALLEST_NORM, Contrast, Inputs

_SMALLEST_NORM = tl.constexpr(SMALLEST_NORM)


@triton.jit
def _own_rows(
    n_rows: tl.tensor, n_positives: tl.tensor, n_negatives: tl.tensor, both_ways: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's group, whether it has pairs, its rows of its inputs, and their slots as queries and as keys."""
    n_keys = padded_size(n_positives) + padded_size(n_negatives)
    group, first = own_block(n_keys, BLOCK_M)
    places = first + tl.arange(0, BLOCK_M)
    has_pairs = first < padded_size(n_positives)
    query_slots = group * (1 + both_ways) * padded_size(n_rows) + places
    key_slots = tl.where(both_ways != 0, query_slots + padded_size(n_rows), group * n_keys + places)
    return group, has_pairs, tl.where(has_pairs, places, places - padded_size(n_positives)), query_slots, key_slots


@triton.jit
def _enter(
    table: tl.tuple,
    slots: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    is_valid: tl.tensor,
    normalize: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Writes rows into the table, and returns them as it has them. A row's factor is 0 if it gets no gradient."""
    table_ptr, factors_ptr, table_ids_ptr, table_bias_ptr = table
    rows = rows.to(tl.float32)
    lengths = tl.sqrt(tl.sum(rows * rows, 1))
    factors = tl.where(normalize != 0, 1 / tl.where(lengths <= _SMALLEST_NORM, float("inf"), lengths), 1.0)
    rows = (rows * factors[:, None]).to(table_ptr.dtype.element_ty)
    store_tile(table_ptr, slots, slots >= 0, tl.arange(0, rows.shape[1]), DIM, rows)
    tl.store(factors_ptr + slots, tl.where(is_valid, factors, 0.0))
    tl.store(table_ids_ptr + slots, ids)
    tl.store(table_bias_ptr + slots, tl.where(is_valid, bias * LOG2_E, -float("inf")))
    return rows.to(tl.float32)


@kernel
def contrast_prepare(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    negatives_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    negative_ids_ptr: tl.tensor,
    positive_log_q_ptr: tl.tensor,
    negative_log_q_ptr: tl.tensor,
    table_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    table_ids_ptr: tl.tensor,
    table_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    n_slots: tl.int64,
    first_key_slot: tl.int64,
    n_rows: tl.int32,
    n_positives: tl.int32,
    n_negatives: tl.int32,
    ids_stride: tl.int32,
    valid_stride: tl.int32,
    negative_ids_stride: tl.int32,
    normalize: tl.int32,
    both_ways: tl.int32,
    ids_name_items: tl.int32,
    ignore_index: tl.int64,
    fixed_scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    group, has_pairs, rows, query_slots, key_slots = _own_rows(n_rows, n_positives, n_negatives, both_ways, BLOCK_M)
    key_slots += first_key_slot
    table = (table_ptr, factors_ptr, table_ids_ptr, table_bias_ptr)
    features, no_bias = tl.arange(0, BLOCK_D), tl.zeros([BLOCK_M], tl.float32)
    if tl.program_id(0) == 0:
        tl.store(scale_ptr, fixed_scale / tl.load(temperature_ptr, is_given(temperature_ptr), other=1.0).to(tl.float32))

    if has_pairs:
        is_valid = rows < n_positives
        is_valid &= load_optional(valid_ptr, group * valid_stride + rows, is_valid, 1) != 0
        ids = tl.where(is_given(ids_ptr), load_optional(ids_ptr, group * ids_stride + rows, is_valid, 0), rows).to(
            tl.int64
        )
        if ids_name_items:
            is_valid &= ids != ignore_index
            tl.device_assert(~is_valid | (ids >= 0), "a positive id is below 0, and is not ignore_index")
        b = load_tile(b_ptr, group * n_positives + rows, is_valid, features, DIM)  # [BLOCK_M, BLOCK_D]
        b = _enter(table, key_slots, b, ids, no_bias, is_valid, normalize, DIM)

        if tl.min(rows) < padded_size(n_rows):  # Other ranks' positives have no query here.
            is_query = is_valid & (rows < n_rows)
            a = load_tile(a_ptr, group * n_rows + rows, is_query, features, DIM)
            a = _enter(table, query_slots, a, ids, no_bias, is_query, normalize, DIM)
            products = tl.sum(a * b, 1)
            positive_bias = -load_optional(positive_log_q_ptr, group * n_rows + rows, is_query, 0.0).to(tl.float32)
            describe_queries(statistics_ptr, counters_ptr, n_slots, query_slots, products, positive_bias, is_query)
            if both_ways:
                describe_queries(statistics_ptr, counters_ptr, n_slots, key_slots, products, positive_bias, is_query)
    else:
        is_key = rows < n_negatives
        key_ids = load_optional(negative_ids_ptr, group * negative_ids_stride + rows, is_key, -1).to(tl.int64)
        if ids_name_items:
            is_key &= key_ids >= 0
        bias = -load_optional(negative_log_q_ptr, group * n_negatives + rows, is_key, 0.0).to(tl.float32)
        keys = load_tile(negatives_ptr, group * n_negatives + rows, is_key, features, DIM)
        _enter(table, key_slots, keys, key_ids, bias, is_key, normalize, DIM)


@triton.jit
def _table_rows(
    table_ptr: tl.tensor, slots: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    return load_tile(table_ptr, slots, mask, tl.arange(0, BLOCK_D), DIM).to(tl.float32)


@triton.jit
def _store_gradient(
    grad_ptr: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    gradient: tl.tensor,
    table_rows: tl.tensor,
    factors: tl.tensor,
    normalize: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Takes the gradient of the table's rows back to their input. Returns Σ row · its gradient."""
    gradient = tl.where(factors[:, None] != 0, gradient, 0.0)
    along = tl.sum(gradient * table_rows, 1)
    if normalize:
        gradient = (gradient - along[:, None] * table_rows) * factors[:, None]
    store_tile(grad_ptr, rows, if_given(grad_ptr, is_row), tl.arange(0, gradient.shape[1]), DIM, gradient)
    return tl.sum(along)


@kernel
def contrast_gradients(
    table_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    forward_sums_ptr: tl.tensor,
    query_sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    grad_a_ptr: tl.tensor,
    grad_b_ptr: tl.tensor,
    grad_negatives_ptr: tl.tensor,
    grad_temperature_ptr: tl.tensor,
    temperature_sums_ptr: tl.tensor,
    n_slots: tl.int64,
    n_key_slots: tl.int64,
    first_key_slot: tl.int64,
    n_forward_sums: tl.int32,
    n_query_sums: tl.int32,
    n_key_sums: tl.int32,
    n_rows: tl.int32,
    n_positives: tl.int32,
    n_negatives: tl.int32,
    input_groups_per_loss: tl.int32,
    normalize: tl.int32,
    in_batch: tl.int32,
    both_ways: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The temperature's gradient is a by-product: −Σ query · its gradient / temperature."""
    group, has_pairs, rows, query_slots, key_slots = _own_rows(n_rows, n_positives, n_negatives, both_ways, BLOCK_M)
    scale = tl.load(scale_ptr)
    weight = loss_weight(grad_loss_ptr, statistics_ptr, n_slots, group // input_groups_per_loss) * scale
    keys = _table_rows(table_ptr, first_key_slot + key_slots, rows >= 0, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    grad_keys = add_up(
        key_sums_ptr, key_slots, n_key_slots, tl.where(has_pairs, in_batch, 1) * n_key_sums, DIM, BLOCK_D
    )

    along_queries = 0.0
    if has_pairs & (tl.min(rows) < padded_size(n_rows)):
        queries = _table_rows(table_ptr, query_slots, rows >= 0, DIM, BLOCK_D)
        miss = tl.load(statistics_ptr + MISS * n_slots + query_slots)
        if both_ways:
            miss += tl.load(statistics_ptr + MISS * n_slots + key_slots)
            grad_keys += add_up(query_sums_ptr, key_slots, n_slots, n_query_sums, DIM, BLOCK_D)
        grad_keys -= miss[:, None] * queries

        gradient = add_up(query_sums_ptr, query_slots, n_slots, n_query_sums, DIM, BLOCK_D) - miss[:, None] * keys
        gradient += add_up_forward(
            forward_sums_ptr, statistics_ptr, parts_ptr, query_slots, n_slots, n_forward_sums, DIM, BLOCK_D
        )
        factors = tl.load(factors_ptr + query_slots)
        along_queries = _store_gradient(
            grad_a_ptr, group * n_rows + rows, rows < n_rows, gradient * weight, queries, factors, normalize, DIM
        )

    grad_ptr = tl.where(has_pairs, grad_b_ptr, grad_negatives_ptr)
    count = tl.where(has_pairs, n_positives, n_negatives)
    key_factors = tl.load(factors_ptr + first_key_slot + key_slots)
    along_keys = _store_gradient(
        grad_ptr, group * count + rows, rows < count, grad_keys * weight, keys, key_factors, normalize, DIM
    )

    if is_given(grad_temperature_ptr):
        # Both ways, each logit has reached the gradients of two rows.
        along = tl.where(both_ways != 0, (along_queries + along_keys) / 2, along_queries)
        tl.store(temperature_sums_ptr + tl.program_id(0), along)
        if is_last_to_finish(counters_ptr, tl.num_programs(0)):
            total = -scale * sum_of(temperature_sums_ptr, tl.num_programs(0))
            tl.store(grad_temperature_ptr, total.to(grad_temperature_ptr.dtype.element_ty))


class KernelPlan(KernelLoss):
    def __init__(self, contrast: Contrast, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        super().__init__(inputs, needs_gradient)
        self.ids_name_items = contrast.ignore_index is not None and inputs.ids is not None
        self.ignore_index = contrast.ignore_index or 0
        self.host_checks_ids = self.ids_name_items and not backends.on_gpu(inputs.queries)
        dim, dtype = inputs.queries.shape[-1], inputs.queries.dtype
        n_queries, n_positives = padded_count(contrast.n_rows), padded_count(contrast.n_positives)
        n_keys = n_positives + padded_count(contrast.n_negatives)

        n_table_rows = contrast.n_groups * (n_queries + n_keys)
        first_key_slot = 0 if contrast.both_ways else contrast.n_groups * n_queries
        table, factors = self.workspace.reserve(n_table_rows * dim, dtype), self.workspace.reserve(n_table_rows)
        ids, bias = self.workspace.reserve(n_table_rows, torch.int64), self.workspace.reserve(n_table_rows)
        swaps_sides, sides = contrast.both_ways and not contrast.own_side, 1 + contrast.own_side
        key_inputs = {"negatives", "positives"} if contrast.in_batch else {"negatives"}
        softmax = Softmax(
            queries=table,
            keys=table.skip(first_key_slot * dim),
            query_ids=ids,
            key_ids=ids.skip(first_key_slot),
            key_bias=bias.skip(first_key_slot),
            n_groups=contrast.n_groups * (1 + swaps_sides),
            n_queries=sides * n_queries,
            n_keys=sides * n_keys,
            first_key=0 if contrast.in_batch else n_positives,
            has_ids=inputs.ids is not None or contrast.own_side,
            is_two_way=contrast.both_ways,
            swaps_sides=swaps_sides,
            sums_positive=contrast.sums_positive,
            keys_need_gradient=contrast.both_ways or not key_inputs.isdisjoint(needs_gradient),
        )
        reduction = Reduction(
            loss_shape=contrast.loss_shape,
            divisor=contrast.sum_divisor if contrast.reduction == "sum" else 0.0,
            unreduced_rows=contrast.n_rows if contrast.reduction == "none" else 0,
        )
        route = self.route(inputs, softmax, reduction)

        def given(name: str, dtype: torch.dtype) -> Pointer:
            x = getattr(inputs, name)
            return null(dtype) if x is None else Pointer(name, x.dtype)

        def group_stride(x: torch.Tensor | None, count: int) -> int:
            """0 if all groups share one row of values."""
            return count if x is not None and x.numel() > count else 0

        options = row_options(dim)
        grid = (contrast.n_groups * n_keys // options["BLOCK_M"],)
        arguments: dict[str, Any] = route.arguments | options
        arguments |= {
            "a_ptr": given("queries", dtype),
            "b_ptr": given("positives", dtype),
            "negatives_ptr": given("negatives", dtype),
            "temperature_ptr": given("temperature", torch.float32),
            "ids_ptr": given("ids", torch.int64),
            "valid_ptr": given("valid", torch.bool),
            "negative_ids_ptr": given("negative_ids", torch.int64),
            "positive_log_q_ptr": given("positive_log_q", torch.float32),
            "negative_log_q_ptr": given("negative_log_q", torch.float32),
            "grad_a_ptr": self.gradient_pointer(inputs, "queries", dtype),
            "grad_b_ptr": self.gradient_pointer(inputs, "positives", dtype),
            "grad_negatives_ptr": self.gradient_pointer(inputs, "negatives", dtype),
            "grad_temperature_ptr": self.gradient_pointer(inputs, "temperature", torch.float32),
            "table_ptr": table,
            "factors_ptr": factors,
            "table_ids_ptr": ids,
            "table_bias_ptr": bias,
            "temperature_sums_ptr": self.workspace.reserve(grid[0]),
            "first_key_slot": first_key_slot,
            "n_rows": contrast.n_rows,
            "n_positives": contrast.n_positives,
            "n_negatives": contrast.n_negatives,
            "ids_stride": group_stride(inputs.ids, contrast.n_positives),
            "valid_stride": group_stride(inputs.valid, contrast.n_positives),
            "negative_ids_stride": group_stride(inputs.negative_ids, contrast.n_negatives),
            "input_groups_per_loss": route.arguments["groups_per_loss"] // (1 + swaps_sides),
            "normalize": int(contrast.normalize),
            "in_batch": int(contrast.in_batch),
            "both_ways": int(contrast.both_ways),
            "ids_name_items": int(self.ids_name_items),
            "ignore_index": self.ignore_index,
            "fixed_scale": 1 / contrast.temperature,
        }
        first = Launch(contrast_prepare, grid, arguments | {"debug": True})  # Without `debug`, nothing is asserted.
        self.bind(inputs, route, first, Launch(contrast_gradients, grid, arguments))

    def check_on_host(self, inputs: Inputs) -> None:
        if self.host_checks_ids and inputs.ids is not None:
            valid_targets(inputs.ids, inputs.valid, self.ignore_index)
