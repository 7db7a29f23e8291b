"""The route for narrow rows, whose logits live only in registers.

Forward is attention with the keys as values: beside the log-sum-exp it sums Σ_j p_ij key_j, which is the queries'
gradient up to a weight. Backward walks the logits once more, for the keys: four products in all. A two-way softmax gets
every row's gradient from that second walk.
"""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor

from ... import tilings
from ...launch import Launch, Launcher, kernel
from ...tiles import (
    LOG2_E,
    ROW_UNIT,
    ceil_div,
    known_multiple,
    load_tile,
    matmul_options,
    padded_size,
    split_loop,
    store_tile,
)
from .logits import FLOAT16_LIFT, logit_gradients, may_match, own_block, softmax_step
from .route import Route, Run, forward_names
from .statistics import NO_LOGIT, finish_part


@kernel
def softmax_forward(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    n_slots: tl.int64,
    n_queries: tl.int32,
    n_keys: tl.int32,
    first_key: tl.int32,
    steps: tl.int32,
    has_ids: tl.int32,
    swaps_sides: tl.int32,
    sums_positive: tl.int32,
    groups_per_loss: tl.int32,
    divisor: tl.float32,
    empty_mean: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries, and runs an online softmax over one part of their keys, `steps` tiles long."""
    group, first_row = own_block(n_queries, BLOCK_M)
    part = tl.program_id(1).to(tl.int64)
    rows, features = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    slots, is_query = group * n_queries + rows, rows < n_queries
    queries = load_tile(queries_ptr, slots, is_query, features, DIM)  # [BLOCK_M, BLOCK_D]
    query_ids = tl.load(query_ids_ptr + slots, is_query, other=-1)
    scale = tl.load(scale_ptr) * LOG2_E

    padded_keys = padded_size(n_keys)
    first_slot = (group ^ swaps_sides) * padded_keys
    keys_ptr += first_slot * DIM
    key_ids_ptr += first_slot
    key_bias_ptr += first_slot

    shift = tl.full([BLOCK_M], NO_LOGIT, tl.float32)
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    key_mix = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    first = known_multiple(first_key, ROW_UNIT) + tl.program_id(1) * steps * BLOCK_N
    for start in tl.range(first, tl.minimum(first + steps * BLOCK_N, n_keys), BLOCK_N, num_stages=STAGES):
        columns = tl.multiple_of(start, ROW_UNIT) + tl.arange(0, BLOCK_N)
        keys = load_tile(keys_ptr, columns, columns < n_keys, features, DIM)  # [BLOCK_N, BLOCK_D]
        bias = tl.load(key_bias_ptr + columns, columns < padded_keys, other=-float("inf"))
        key_ids = tl.load(key_ids_ptr + columns, columns < padded_keys, other=-1)
        logits = (
            tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * scale + bias[None, :]
        )  # [BLOCK_M, BLOCK_N]
        if may_match(has_ids, first_row, start, logits):
            logits = tl.where(query_ids[:, None] == key_ids[None, :], -float("inf"), logits)
        exponentials, decay, shift, sum_exp = softmax_step(logits, shift, sum_exp)
        if sums_ptr is not None:
            key_mix = tl.dot(exponentials.to(keys.dtype), keys, key_mix * decay[:, None], input_precision=PRECISION)

    if sums_ptr is not None:
        store_tile(sums_ptr, part * n_slots + slots, is_query, features, DIM, key_mix)
    finish_part(
        statistics_ptr,
        parts_ptr,
        counters_ptr,
        loss_ptr,
        shift,
        sum_exp,
        scale,
        group,
        first_row,
        part,
        n_parts=tl.num_programs(1),
        n_slots=n_slots,
        n_queries=n_queries,
        sums_positive=sums_positive,
        groups_per_loss=groups_per_loss,
        divisor=divisor,
        empty_mean=empty_mean,
        PRODUCT_DTYPE=tl.float32,
    )


@kernel
def softmax_backward(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    n_slots: tl.int64,
    n_key_slots: tl.int64,
    n_queries: tl.int32,
    n_keys: tl.int32,
    first_key: tl.int32,
    steps: tl.int32,
    has_ids: tl.int32,
    swaps_sides: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    TWO_WAY: tl.constexpr,
    MATCH_IS_POSITIVE: tl.constexpr,
) -> None:
    """A program owns BLOCK_M keys, and sums Σ_i gradient_ij · query_i over one part of the queries."""
    LIFT: tl.constexpr = FLOAT16_LIFT if queries_ptr.dtype.element_ty == tl.float16 else 1.0
    n_slots, n_queries = known_multiple(n_slots, ROW_UNIT), known_multiple(n_queries, ROW_UNIT)
    group, first_row = own_block(n_keys - first_key, BLOCK_M)
    first_row += first_key
    rows, features = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    key_slots, is_key = group * padded_size(n_keys) + rows, rows < n_keys
    keys = load_tile(keys_ptr, key_slots, is_key, features, DIM)  # [BLOCK_M, BLOCK_D]
    bias = tl.load(key_bias_ptr + key_slots, is_key, other=-float("inf"))
    key_ids = tl.load(key_ids_ptr + key_slots, is_key, other=-1)
    scale = tl.load(scale_ptr) * LOG2_E

    first_slot = (group ^ swaps_sides) * n_queries
    query_mix = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    grad_bias = tl.zeros([BLOCK_M], tl.float32)
    first = tl.program_id(1) * steps * BLOCK_N
    for start in tl.range(first, tl.minimum(first + steps * BLOCK_N, n_queries), BLOCK_N, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_N)
        is_query = columns < n_queries
        queries = load_tile(queries_ptr + first_slot * DIM, columns, is_query, features, DIM)  # [BLOCK_N, BLOCK_D]
        logits = (
            tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * scale + bias[:, None]
        )  # [BLOCK_M, BLOCK_N]
        gradients = logit_gradients(
            logits,
            statistics_ptr,
            query_ids_ptr,
            n_slots,
            key_slots,
            is_key,
            key_ids,
            query_slots=first_slot + columns,
            is_query=is_query,
            compares_ids=may_match(has_ids, first_row, start, logits),
            TWO_WAY=TWO_WAY,
            MATCH_IS_POSITIVE=MATCH_IS_POSITIVE,
        )
        query_mix = tl.dot((gradients * LIFT).to(keys.dtype), queries, query_mix, input_precision=PRECISION)
        if bias_sums_ptr is not None:
            grad_bias += tl.sum(gradients, 1)

    part_slots = tl.program_id(1) * n_key_slots + key_slots
    store_tile(sums_ptr, part_slots, is_key, features, DIM, query_mix / LIFT)
    if bias_sums_ptr is not None:
        tl.store(bias_sums_ptr + part_slots, grad_bias, is_key)


class FusedRoute(Route):
    def arrange(self, like: Tensor) -> None:
        softmax, arguments = self.softmax, self.arguments
        key_count = softmax.n_keys - softmax.first_key
        forward_grid, forward = self._walk(like, owned=softmax.n_queries, streamed=key_count)
        backward_grid, backward = self._walk(like, owned=key_count, streamed=softmax.n_queries)
        self.reserve_parts(n_parts=forward_grid[1], n_bias_sums=backward_grid[1])

        forward["sums_ptr"] = None
        if self.is_training and not softmax.is_two_way:
            forward["sums_ptr"] = self.workspace.reserve(forward_grid[1] * self.n_slots * self.dim)
            arguments |= {"forward_sums_ptr": forward["sums_ptr"], "n_forward_sums": forward_grid[1]}
        self.forward = Launch(softmax_forward, forward_grid, arguments | forward)

        self.scratch, self.backward = self.workspace, []
        if self.is_training and (softmax.keys_need_gradient or softmax.bias_needs_gradient):
            size, side = backward_grid[1] * self.n_key_slots * self.dim, "query" if softmax.is_two_way else "key"
            self.scratch = self.workspace.or_own(4 * size)
            backward["sums_ptr"] = self.scratch.reserve(size)
            arguments |= {f"{side}_sums_ptr": backward["sums_ptr"], f"n_{side}_sums": backward_grid[1]}
            self.backward = [Launch(softmax_backward, backward_grid, arguments | backward)]

    def _walk(self, like: Tensor, owned: int, streamed: int) -> tuple[tuple[int, int], dict[str, Any]]:
        """A kernel's grid of programs and parts, and its own arguments."""
        tiling = tilings.choose("softmax", like)
        programs = self.softmax.n_groups * ceil_div(owned, tiling.block_m)
        split = split_loop(streamed, tiling.block_n, programs, self.device)
        return (programs, split.parts), matmul_options(like, tiling) | {"steps": split.steps}

    def bind(self, inputs: Sequence[str], gradients: Sequence[str], first: Launch, last: Launch) -> tuple[Run, Run]:
        names, launches = forward_names(inputs), [*self.backward, last] if self.is_training else []
        forward = Launcher(self.device, names, [first, self.forward], upcoming=launches)
        backward = Launcher(self.device, (*names, *gradients, "scratch"), launches)
        if self.scratch is self.workspace:
            return forward, backward
        return forward, lambda *tensors: backward(*tensors, self.scratch.allocate())
