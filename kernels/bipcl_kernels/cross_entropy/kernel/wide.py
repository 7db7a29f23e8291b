"""The route for wide rows: cuBLAS takes the products, a bounded block at a time, and kernels take the softmax.

If one block holds all products it is kept for backward, which makes three in all, as in the formula. Otherwise backward
computes each block again. A block is [batches, height, pitch · ROW_UNIT]; the two sides of a softmax are one batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...launch import Launch, Launcher, Pointer, kernel
from ...precision import cast
from ...tiles import LOG2_E, ROW_UNIT, ceil_div, padded_size, split_loop
from ...tilings import padded_count
from .logits import FLOAT16_LIFT, logit_gradients, may_match, own_block, softmax_step
from .route import Route, Run, forward_names
from .statistics import NO_LOGIT, finish_part

BLOCK_ELEMENTS = 1 << 26
MIN_BLOCK_SIDE = 256
"""However many groups share a block."""
TILE = {"BLOCK_M": 32, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2}


@kernel
def block_forward(
    block_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    n_slots: tl.int64,
    n_queries: tl.int32,
    n_keys: tl.int32,
    block_query: tl.int32,
    query_count: tl.int32,
    block_key: tl.int32,
    key_count: tl.int32,
    pitch: tl.int32,
    first_part: tl.int32,
    n_parts: tl.int32,
    steps: tl.int32,
    has_ids: tl.int32,
    swaps_sides: tl.int32,
    sums_positive: tl.int32,
    groups_per_loss: tl.int32,
    divisor: tl.float32,
    empty_mean: tl.float32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries, and runs an online softmax over one part of the block's keys.

    The block begins at query `block_query` and key `block_key`. TRANSPOSED reads it for the second side.
    """
    batch, first_row = own_block(query_count, BLOCK_M)
    group = batch * (1 + swaps_sides) + TRANSPOSED
    rows = first_row + tl.arange(0, BLOCK_M)
    query_ids = tl.load(query_ids_ptr + group * n_queries + block_query + rows, rows < query_count, other=-1)
    first_slot = (group ^ swaps_sides) * padded_size(n_keys) + block_key
    scale, width = tl.load(scale_ptr) * LOG2_E, pitch * ROW_UNIT

    shift = tl.full([BLOCK_M], NO_LOGIT, tl.float32)
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    first = tl.program_id(1) * steps * BLOCK_N
    for start in range(first, tl.minimum(first + steps * BLOCK_N, key_count), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        is_key = columns < key_count
        if TRANSPOSED:
            offsets = (batch * key_count + columns[None, :]) * width + rows[:, None]
            is_inside = is_key[None, :] & (rows < width)[:, None]
        else:
            offsets = (batch * query_count + rows[:, None]) * width + columns[None, :]
            is_inside = (rows < query_count)[:, None] & (columns < width)[None, :]
        products = tl.load(block_ptr + offsets, is_inside, other=0.0).to(tl.float32)  # [BLOCK_M, BLOCK_N]
        bias = tl.load(key_bias_ptr + first_slot + columns, is_key, other=-float("inf"))
        logits = tl.where(is_key[None, :], products, 0.0) * scale + bias[None, :]  # A row's padding holds anything.
        if may_match(has_ids, block_query + first_row, block_key + start, logits):
            key_ids = tl.load(key_ids_ptr + first_slot + columns, is_key, other=-1)
            logits = tl.where(query_ids[:, None] == key_ids[None, :], -float("inf"), logits)
        _exponentials, _decay, shift, sum_exp = softmax_step(logits, shift, sum_exp)

    finish_part(
        statistics_ptr,
        parts_ptr,
        counters_ptr,
        loss_ptr,
        shift,
        sum_exp,
        scale,
        group,
        first_row=block_query + first_row,
        part=(first_part + tl.program_id(1)).to(tl.int64),
        n_parts=n_parts,
        n_slots=n_slots,
        n_queries=n_queries,
        sums_positive=sums_positive,
        groups_per_loss=groups_per_loss,
        divisor=divisor,
        empty_mean=empty_mean,
        PRODUCT_DTYPE=block_ptr.dtype.element_ty,
    )


@kernel
def block_backward(
    block_ptr: tl.tensor,
    grad_block_ptr: tl.tensor,
    query_ids_ptr: tl.tensor,
    key_ids_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    n_slots: tl.int64,
    n_key_slots: tl.int64,
    n_queries: tl.int32,
    n_keys: tl.int32,
    block_query: tl.int32,
    query_count: tl.int32,
    block_key: tl.int32,
    key_count: tl.int32,
    pitch: tl.int32,
    first_part: tl.int32,
    steps: tl.int32,
    has_ids: tl.int32,
    swaps_sides: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TWO_WAY: tl.constexpr,
    MATCH_IS_POSITIVE: tl.constexpr,
) -> None:
    """A program owns BLOCK_M keys, and writes their logits' gradients for one part of the block's queries."""
    LIFT: tl.constexpr = FLOAT16_LIFT if block_ptr.dtype.element_ty == tl.float16 else 1.0
    batch, first_row = own_block(key_count, BLOCK_M)
    group = batch * (1 + swaps_sides)
    rows = first_row + tl.arange(0, BLOCK_M)
    key_slots = (group ^ swaps_sides) * padded_size(n_keys) + block_key + rows
    is_key = rows < key_count
    bias = tl.load(key_bias_ptr + key_slots, is_key, other=-float("inf"))
    key_ids = tl.load(key_ids_ptr + key_slots, is_key, other=-1)
    scale, width = tl.load(scale_ptr) * LOG2_E, pitch * ROW_UNIT

    grad_bias = tl.zeros([BLOCK_M], tl.float32)
    first = tl.program_id(1) * steps * BLOCK_N
    for start in range(first, tl.minimum(first + steps * BLOCK_N, query_count), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        is_query = columns < query_count
        offsets = (batch * query_count + columns[None, :]) * width + rows[:, None]
        is_inside = is_query[None, :] & (rows < width)[:, None]
        logits = tl.load(block_ptr + offsets, is_inside, other=0.0).to(tl.float32) * scale + bias[:, None]
        gradients = logit_gradients(
            logits,
            statistics_ptr,
            query_ids_ptr,
            n_slots,
            key_slots,
            is_key,
            key_ids,
            query_slots=group * n_queries + block_query + columns,
            is_query=is_query,
            compares_ids=may_match(has_ids, block_key + first_row, block_query + start, logits),
            TWO_WAY=TWO_WAY,
            MATCH_IS_POSITIVE=MATCH_IS_POSITIVE,
        )
        tl.store(grad_block_ptr + offsets, (gradients * LIFT).to(grad_block_ptr.dtype.element_ty), is_inside)
        if bias_sums_ptr is not None:
            grad_bias += tl.sum(gradients, 1)

    if bias_sums_ptr is not None:
        tl.store(bias_sums_ptr + (first_part + tl.program_id(1)) * n_key_slots + key_slots, grad_bias, is_key)


class Block(NamedTuple):
    queries: range
    keys: range
    forward: Launcher
    backward: Launcher


class Operands(NamedTuple):
    queries: Tensor
    keys: Tensor
    """The blocks' rows and their columns, both [batches, count, d]."""
    kept: Tensor | None
    """Where the products are, if one block holds them all."""


class WideRoute(Route):
    def arrange(self, like: Tensor) -> None:
        softmax = self.softmax
        self.n_batches = softmax.n_groups // (1 + softmax.swaps_sides)

        # Blocks are as near to square as the sizes allow, and begin at whole tiles.
        key_count = softmax.n_keys - softmax.first_key
        elements = max(BLOCK_ELEMENTS // self.n_batches, MIN_BLOCK_SIDE**2)
        height = _whole_tiles(min(softmax.n_queries, max(math.isqrt(elements), elements // key_count)))
        width = height if softmax.is_two_way else _whole_tiles(min(key_count, elements // height))
        self.query_ranges = _cut(range(softmax.n_queries), height)
        self.key_ranges = _cut(range(softmax.first_key, softmax.n_keys), width)
        self.is_one_block = len(self.query_ranges) == len(self.key_ranges) == 1
        if self.is_one_block:
            self.kept = self.workspace.reserve(self.n_batches * softmax.n_queries * padded_count(key_count), self.dtype)

        self.forward_split, self.backward_split = (
            split_loop(streamed, TILE["BLOCK_N"], self.n_batches * ceil_div(owned, TILE["BLOCK_M"]), self.device)
            for owned, streamed in ((height, width), (width, height))
        )
        self.reserve_parts(
            n_parts=len(self.key_ranges) * self.forward_split.parts,
            n_bias_sums=len(self.query_ranges) * self.backward_split.parts,
        )
        self.has_key_sums = softmax.keys_need_gradient and not softmax.is_two_way
        self.arguments |= {"query_sums_ptr": Pointer("query_sums", torch.float32), "n_query_sums": 1}
        if self.has_key_sums:
            self.arguments |= {"key_sums_ptr": Pointer("key_sums", torch.float32), "n_key_sums": 1}

    def bind(self, inputs: Sequence[str], gradients: Sequence[str], first: Launch, last: Launch) -> tuple[Run, Run]:
        self.names: tuple[Any, ...] = forward_names(inputs)
        self.blocks = [
            self._block(queries, keys, row, column)
            for row, queries in enumerate(self.query_ranges)
            for column, keys in enumerate(self.key_ranges)
        ]
        backward = [*self.blocks[0].backward.launches, last] if self.is_training else []
        self.first = Launcher(self.device, self.names, [first], upcoming=[*self.blocks[0].forward.launches, *backward])
        self.last = Launcher(self.device, (*self.names, *gradients, "query_sums", "key_sums"), [last])
        return self.forward, self.backward

    def _block(self, queries: range, keys: range, row: int, column: int) -> Block:
        shared = self.arguments | TILE | {"pitch": ceil_div(len(keys), ROW_UNIT.value)}
        shared |= {"block_ptr": Pointer("block", self.dtype), "grad_block_ptr": Pointer("grad_block", self.dtype)}

        def launch(kernel: Any, queries: range, keys: range, place: int, is_transposed: bool = False) -> Launch:
            owned, split = (queries, self.forward_split) if kernel is block_forward else (keys, self.backward_split)
            own = {
                "block_query": queries.start,
                "query_count": len(queries),
                "block_key": keys.start,
                "key_count": len(keys),
                "first_part": place * split.parts,
                "steps": split.steps,
                "TRANSPOSED": is_transposed,
            }
            return Launch(kernel, (self.n_batches * ceil_div(len(owned), TILE["BLOCK_M"]), split.parts), shared | own)

        forward = [launch(block_forward, queries, keys, column)]
        if self.softmax.swaps_sides:
            forward.append(launch(block_forward, keys, queries, row, is_transposed=True))
        backward = [launch(block_backward, queries, keys, row)]
        names = (*self.names, "block", "grad_block")
        return Block(queries, keys, Launcher(self.device, names, forward), Launcher(self.device, names, backward))

    def forward(self, *tensors: Any) -> None:
        self.first(*tensors)
        queries, keys, kept = self._operands(tensors)
        for block in self.blocks:
            products = self._new_block(block) if kept is None else kept
            _fill(products, block, queries, keys)
            block.forward(*tensors, products, None)

    def backward(self, *tensors_and_gradients: Any) -> None:
        softmax, tensors = self.softmax, tensors_and_gradients[: len(self.names)]
        queries, keys, kept = self._operands(tensors)
        allocate = torch.empty if self.is_one_block else torch.zeros
        like: dict[str, Any] = {"dtype": torch.float32, "device": self.device}
        query_sums = allocate((self.n_batches, self.n_slots // self.n_batches, self.dim), **like)
        key_sums = None
        if self.has_key_sums:
            key_sums = allocate((self.n_batches, self.n_key_slots // self.n_batches, self.dim), **like)
        for_queries, for_keys = query_sums.chunk(2, dim=1) if softmax.swaps_sides else (query_sums, key_sums)

        for block in self.blocks:
            gradients = self._new_block(block)  # Not in place of kept products, which a second backward pass needs.
            if kept is None:
                _fill(gradients, block, queries, keys)
            block.backward(*tensors, gradients if kept is None else kept, gradients)
            gradients = _take(gradients, range(len(block.keys)), dim=2)
            self._multiply(gradients, _take(keys, block.keys), _take(for_queries, block.queries))
            if for_keys is not None:  # A side that meets itself has a symmetric gradient, and the first product is all.
                self._multiply(gradients.mT, _take(queries, block.queries), _take(for_keys, block.keys))

        for sums in (query_sums, key_sums):
            if sums is not None and self.dtype == torch.float16:
                sums /= FLOAT16_LIFT.value
        self.last(*tensors_and_gradients, query_sums, key_sums)

    def _operands(self, tensors: Sequence[Any]) -> Operands:
        softmax, dim = self.softmax, self.dim
        workspace = tensors[self.names.index("workspace")].view(self.dtype)

        def part(start: Pointer, height: int, width: int, batch_height: int) -> Tensor:
            shape, strides = (self.n_batches, height, width), (batch_height * width, width, 1)
            return workspace.as_strided(shape, strides, start.start // self.dtype.itemsize)

        sides = 1 + softmax.swaps_sides
        queries = part(softmax.queries, softmax.n_queries, dim, sides * softmax.n_queries)
        if softmax.keys.tensor == "workspace":  # Where there are two sides, the keys are the second.
            first_key = softmax.keys.skip((sides - 1) * softmax.n_keys * dim)
            keys = part(first_key, softmax.n_keys, dim, sides * softmax.n_keys)
        else:
            keys = tensors[self.names.index(softmax.keys.tensor)].unsqueeze(0)
        if not self.is_one_block:
            return Operands(queries, keys, None)
        pitch = padded_count(softmax.n_keys - softmax.first_key)
        return Operands(queries, keys, part(self.kept, softmax.n_queries, pitch, softmax.n_queries))

    def _new_block(self, block: Block) -> Tensor:
        shape = (self.n_batches, len(block.queries), padded_count(len(block.keys)))
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _multiply(self, left: Tensor, right: Tensor, sums: Tensor) -> None:
        """Writes the product to `sums`, which is fp32, or adds it if there are several blocks."""
        out = sums if self.is_one_block else sums.new_empty(sums.shape)
        if left.is_cpu or left.dtype == out.dtype:  # Only cuBLAS widens its result.
            torch.bmm(cast(left, out.dtype), cast(right, out.dtype), out=out)
        else:
            torch.bmm(left, right, out_dtype=out.dtype, out=out)
        if out is not sums:
            sums += out


def _fill(products: Tensor, block: Block, queries: Tensor, keys: Tensor) -> None:
    out = _take(products, range(len(block.keys)), dim=2)
    torch.bmm(_take(queries, block.queries), _take(keys, block.keys).mT, out=out)


def _whole_tiles(count: int) -> int:
    return ceil_div(count, TILE["BLOCK_M"]) * TILE["BLOCK_M"]


def _cut(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _take(x: Tensor, which: range, dim: int = 1) -> Tensor:
    return x if len(which) == x.shape[dim] else x.narrow(dim, which.start, len(which))
