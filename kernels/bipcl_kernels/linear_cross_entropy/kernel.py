"""The loss on the core's kernels. The classes are the keys, read where they lie, and a class's id is its position.

In both kernels a program owns BLOCK_M rows of the input or, after those, BLOCK_M classes.
"""

import math
from typing import Any

import torch
import triton.language as tl

from .. import backends
from ..cross_entropy.checks import valid_targets
from ..cross_entropy.kernel import KernelLoss, Reduction, Softmax
from ..cross_entropy.kernel.statistics import MISS, add_up, add_up_forward, describe_queries, loss_weight
from ..launch import Launch, kernel, null, pointers_to
from ..tiles import LOG2_E, block_of, if_given, load_optional, load_tile, row_options, store_tile
from ..tilings import padded_count
from .inputs import Inputs, Options

NO_TARGET = tl.constexpr(-1)


@kernel
def classes_prepare(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    target_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    n_slots: tl.int64,
    n_rows: tl.int32,
    n_keys: tl.int32,
    ignore_index: tl.int64,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The queries are a copy of the input, with zeros in the rows that are ignored."""
    rows, features = block_of(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_D)
    tl.store(scale_ptr, 1.0, tl.program_id(0) == 0)
    if tl.program_id(0) < n_slots // BLOCK_M:
        targets = tl.load(target_ptr + rows, rows < n_rows, other=0).to(tl.int64)
        is_valid = (rows < n_rows) & (targets != ignore_index)
        is_class = (targets >= 0) & (targets < n_keys)
        tl.device_assert(is_class | ~is_valid, "a target is out of range, and is not ignore_index")
        is_valid &= is_class

        queries = load_tile(input_ptr, rows, is_valid, features, DIM)  # [BLOCK_M, BLOCK_D]
        store_tile(queries_ptr, rows, rows < n_slots, features, DIM, queries)
        tl.store(query_ids_ptr + rows, tl.where(is_valid, targets, NO_TARGET).to(tl.int32))
        products = queries.to(tl.float32) * load_tile(weight_ptr, targets, is_valid, features, DIM).to(tl.float32)
        positive_bias = load_optional(bias_ptr, targets, is_valid, 0.0).to(tl.float32)
        describe_queries(statistics_ptr, counters_ptr, n_slots, rows, tl.sum(products, 1), positive_bias, is_valid)
    else:
        classes = rows - n_slots
        bias = load_optional(bias_ptr, classes, classes < n_keys, 0.0).to(tl.float32)
        tl.store(key_bias_ptr + classes, tl.where(classes < n_keys, bias * LOG2_E, -float("inf")))
        tl.store(key_ids_ptr + classes, classes.to(tl.int32))


@kernel
def classes_gradients(
    weight_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    forward_sums_ptr: tl.tensor,
    query_sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    n_slots: tl.int64,
    n_key_slots: tl.int64,
    n_forward_sums: tl.int32,
    n_query_sums: tl.int32,
    n_key_sums: tl.int32,
    n_bias_sums: tl.int32,
    n_rows: tl.int32,
    n_keys: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Sums from the backward pass hold the targets' terms already. Those from the forward pass lack them."""
    rows, features = block_of(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_D)
    weight = loss_weight(grad_loss_ptr, statistics_ptr, n_slots, 0)
    if tl.program_id(0) < n_slots // BLOCK_M:
        targets = tl.load(query_ids_ptr + rows)
        gradient = add_up(query_sums_ptr, rows, n_slots, n_query_sums, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
        if n_forward_sums > 0:
            gradient += add_up_forward(
                forward_sums_ptr, statistics_ptr, parts_ptr, rows, n_slots, n_forward_sums, DIM, BLOCK_D
            )
            positives = load_tile(weight_ptr, targets, targets != NO_TARGET, features, DIM).to(tl.float32)
            gradient -= tl.load(statistics_ptr + MISS * n_slots + rows)[:, None] * positives
        gradient = tl.where(targets[:, None] != NO_TARGET, gradient * weight, 0.0)
        store_tile(grad_input_ptr, rows, if_given(grad_input_ptr, rows < n_rows), features, DIM, gradient)
    else:
        classes = rows - n_slots
        grad_weight = add_up(key_sums_ptr, classes, n_key_slots, n_key_sums, DIM, BLOCK_D) * weight
        store_tile(grad_weight_ptr, classes, if_given(grad_weight_ptr, classes < n_keys), features, DIM, grad_weight)
        if bias_sums_ptr is not None:
            grad_bias = add_up(bias_sums_ptr, classes, n_key_slots, n_bias_sums, 1, 1) * weight
            store_tile(grad_bias_ptr, classes, classes < n_keys, tl.arange(0, 1), 1, grad_bias)


class KernelPlan(KernelLoss):
    def __init__(self, inputs: Inputs, options: Options, needs_gradient: frozenset[str]) -> None:
        super().__init__(inputs, needs_gradient)
        self.ignore_index = options.ignore_index
        self.host_checks_targets = not backends.on_gpu(inputs.input)
        (n_classes, dim), dtype = inputs.linear_weight.shape, inputs.input.dtype
        n_rows, pointers, reserve = inputs.target.numel(), pointers_to(inputs), self.workspace.reserve
        n_slots, n_key_slots = padded_count(n_rows), padded_count(n_classes)

        softmax = Softmax(
            queries=reserve(n_slots * dim, dtype),
            keys=pointers.linear_weight,
            query_ids=reserve(n_slots, torch.int32),
            key_ids=reserve(n_key_slots, torch.int32),
            key_bias=reserve(n_key_slots),
            n_groups=1,
            n_queries=n_slots,
            n_keys=n_classes,
            match_is_positive=True,
            keys_need_gradient="linear_weight" in needs_gradient,
            bias_needs_gradient="linear_bias" in needs_gradient,
        )
        reduction = Reduction(
            loss_shape=tuple(inputs.target.shape) if options.reduction == "none" else (),
            divisor=1.0 if options.reduction == "sum" else 0.0,
            empty_mean=math.nan,  # As in torch.
            unreduced_rows=n_rows if options.reduction == "none" else 0,
        )
        route = self.route(inputs, softmax, reduction)

        arguments: dict[str, Any] = route.arguments | row_options(dim)
        arguments |= {
            "input_ptr": pointers.input,
            "weight_ptr": pointers.linear_weight,
            "target_ptr": pointers.target,
            "bias_ptr": pointers.linear_bias or null(dtype),
            "grad_input_ptr": self.gradient_pointer(inputs, "input", dtype),
            "grad_weight_ptr": self.gradient_pointer(inputs, "linear_weight", dtype),
            "grad_bias_ptr": self.gradient_pointer(inputs, "linear_bias", dtype),
            "n_rows": n_rows,
            "ignore_index": options.ignore_index,
        }
        grid = ((n_slots + n_key_slots) // arguments["BLOCK_M"],)
        first = Launch(classes_prepare, grid, arguments | {"debug": True})  # Without `debug`, nothing is asserted.
        self.bind(inputs, route, first, Launch(classes_gradients, grid, arguments))

    def check_on_host(self, inputs: Inputs) -> None:
        if self.host_checks_targets:
            valid_targets(inputs.target, None, self.ignore_index, n_classes=len(inputs.linear_weight))
