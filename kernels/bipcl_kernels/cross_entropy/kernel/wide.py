"""The plan for wide rows: cuBLAS takes the products, a bounded block of logits at a time.

If one block holds them all it is kept for backward, which makes three products, as in the formula. Otherwise backward
computes each block again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...launch import Launch, Launcher, Pointer
from ...op import Gradients
from ...tiles import ceil_div, split_loop
from ..problem import Inputs, Pairing, Problem
from .plan import GRADIENT_NAMES, KernelPlan
from .softmax import PITCH_UNIT, softmax_backward, softmax_forward

BLOCK_ELEMENTS = 1 << 26
MIN_BLOCK_SIDE = 256
"""However many groups share a block."""
TILE = {"UNIT": 1, "BLOCK_M": 32, "BLOCK_N": 64, "STAGES": 2, "num_warps": 4, "num_stages": 2}
NO_PRODUCTS = {"DIM": 16, "BLOCK_D": 16, "PRECISION": "ieee", "query_parts_ptr": None, "key_parts_ptr": None}
"""What the kernels do not use on a stored block. Fixed values give one binary for all widths."""


class State(NamedTuple):
    """The tensors that forward writes and that all launches may read."""

    workspace: Tensor
    unit_queries: Tensor | None
    unit_keys: Tensor | None
    mean_key: Tensor | None


class Block(NamedTuple):
    queries: range
    keys: range
    launch_forward: Launcher
    launch_backward: Launcher


class WidePlan(KernelPlan):
    def __init__(self, problem: Problem, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        super().__init__(problem, inputs, needs_gradient)
        self.is_symmetric = problem.pairing is Pairing.SYMMETRIC
        self.n_batches = problem.n_groups
        self.bounded = problem.is_bounded(inputs)

        # Blocks are as near to square as the sizes allow. A symmetric loss has square ones.
        key_count = self.n_keys - self.first_key
        elements = max(BLOCK_ELEMENTS // self.n_batches, MIN_BLOCK_SIDE**2)
        self.height = min(self.n_queries, max(math.isqrt(elements), elements // key_count))
        self.width = self.height if self.is_symmetric else min(key_count, elements // self.height)
        query_ranges = _cut(range(self.n_queries), self.height)
        key_ranges = _cut(range(self.first_key, self.n_keys), self.width)

        self.forward_split = self._split(owned=self.height, streamed=self.width)
        self.backward_split = self._split(owned=self.width, streamed=self.height)
        self.reserve_softmax_parts(len(key_ranges) * self.forward_split.parts)
        self.reserve_bias_parts(len(query_ranges) * self.backward_split.parts)
        self.blocks = [
            self._block(queries, keys, row=row, column=column)
            for row, queries in enumerate(query_ranges)
            for column, keys in enumerate(key_ranges)
        ]
        self.launch_normalize = self._launcher(self.normalize_rows())
        self.launch_losses = self._launcher([self.finish_losses()], "loss", "mean_bias")
        self.launch_gradients = self._launcher(
            [self._finish_gradients()] if needs_gradient else [],
            *GRADIENT_NAMES,
            "query_sums",
            "key_sums",
            "grad_loss",
            "row_weights",
        )

    def _launcher(self, launches: list[Launch], *more_names: str) -> Launcher:
        return Launcher(self.device, (*Inputs._fields, *State._fields, *more_names), launches)

    def reserve_units(self, name: str, count: int) -> Pointer:
        return Pointer(name, self.dtype)  # cuBLAS needs them as tensors.

    def _split(self, owned: int, streamed: int) -> Any:
        return split_loop(streamed, TILE["BLOCK_N"], self.n_batches * ceil_div(owned, TILE["BLOCK_M"]), self.device)

    def _block(self, queries: range, keys: range, row: int, column: int) -> Block:
        shared = self.arguments | TILE | NO_PRODUCTS
        shared["logits_ptr"] = Pointer("logits", self.dtype)
        shared["grad_logits_ptr"] = Pointer("grad_logits", self.dtype)
        shared["pitch"] = ceil_div(len(keys), PITCH_UNIT.value)
        shared["BOUNDED"] = self.bounded

        def launch(kernel: Any, queries: range, keys: range, place: int, **extra: Any) -> Launch:
            is_forward = kernel is softmax_forward
            split = self.forward_split if is_forward else self.backward_split
            programs = self.n_batches * ceil_div(len(queries if is_forward else keys), TILE["BLOCK_M"])
            extent = {
                "first_query": queries.start,
                "query_count": len(queries),
                "first_key": keys.start,
                "key_count": len(keys),
                "first_part": place * split.parts,
                "steps": split.steps,
            }
            return Launch(kernel, (programs, split.parts), shared | extent | extra)

        forward = [launch(softmax_forward, queries, keys, column, TRANSPOSED=False)]
        if self.is_symmetric:
            forward.append(launch(softmax_forward, keys, queries, row, TRANSPOSED=True))
        backward = [launch(softmax_backward, queries, keys, row)] if self.needs_gradient else []
        return Block(
            queries=queries,
            keys=keys,
            launch_forward=self._launcher(forward, "logits"),
            launch_backward=self._launcher(backward, "logits", "grad_logits", "row_weights"),
        )

    def _finish_gradients(self) -> Launch:
        has_key_sums = self.keys_need_gradient and not self.problem.is_two_way
        return self.finish_gradients(
            query_parts_ptr=Pointer("query_sums", torch.float32),
            key_parts_ptr=Pointer("key_sums", torch.float32) if has_key_sums else None,
            n_query_parts=1,
            n_key_parts=1,
            PARTS_FROM_FORWARD=False,
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor | None, ...]:
        loss, mean_key, mean_bias = self.start_forward(inputs)
        unit_queries, unit_keys = self._allocate_rows(self.dtype) if self.problem.cosine else (None, None)
        state = State(self.workspace.allocate(), unit_queries, unit_keys, mean_key)
        self.launch_normalize(*inputs, *state)
        queries, keys = self._operands(inputs, state)
        for block in self.blocks:
            logits = self._logits(block, queries, keys)
            block.launch_forward(*inputs, *state, logits)
        self.launch_losses(*inputs, *state, loss, mean_bias)
        return loss, *state, logits if len(self.blocks) == 1 else None

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        *tensors, kept_logits = saved
        state = State._make(tensors)
        grad_loss, row_weights = self.split_weights(*grad_outputs)
        query_sums, key_sums = self._multiply_blocks(inputs, state, row_weights, kept_logits)
        gradients = self.allocate_gradients(inputs)
        self.launch_gradients(*inputs, *state, *gradients, query_sums, key_sums, grad_loss, row_weights)
        return gradients

    def _multiply_blocks(
        self, inputs: Inputs, state: State, row_weights: Tensor | None, kept_logits: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits' gradient times the keys, and its transpose times the queries."""
        queries, keys = self._operands(inputs, state)
        if inputs.valid is not None and not self.problem.cosine:  # 0 times NaN would spoil the keys' gradient.
            queries = queries.where(inputs.valid.reshape(self.n_batches, -1, 1), 0)
        is_whole = kept_logits is not None
        sums = self._allocate_rows(torch.float32)
        if not is_whole:
            torch._foreach_zero_([x for x in sums if x is not None])
        for_queries, for_keys = self._sides(*sums)

        for block in self.blocks:
            logits = kept_logits if kept_logits is not None else self._logits(block, queries, keys)
            grad_logits = torch.empty_like(logits) if is_whole else logits  # Kept logits may be needed again.
            block.launch_backward(*inputs, *state, logits, grad_logits, row_weights)
            grad_logits = _take(grad_logits, range(len(block.keys)), dim=2)
            _multiply(grad_logits, _take(keys, block.keys), _take(for_queries, block.queries), adds=not is_whole)
            # With all views as keys, the matrix is symmetric and the first product is all.
            if self.keys_need_gradient and self.problem.pairing is not Pairing.VIEWS:
                _multiply(grad_logits.mT, _take(queries, block.queries), _take(for_keys, block.keys), adds=not is_whole)
        return sums

    def _allocate_rows(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """A row for each query and, unless the queries are the keys, one for each key."""
        n_queries = self.query_rows // self.n_batches
        for_queries = torch.empty((self.n_batches, n_queries, self.dim), dtype=dtype, device=self.device)
        if self.problem.is_two_way:
            return for_queries, None
        return for_queries, for_queries.new_empty((self.n_batches, self.n_keys, self.dim))

    def _sides(self, for_queries: Any, for_keys: Tensor | None) -> Sequence[Tensor]:
        """Such rows as the blocks' rows and the blocks' columns."""
        if self.is_symmetric:
            return for_queries.chunk(2, dim=1)
        return for_queries, for_queries if for_keys is None else for_keys

    def _operands(self, inputs: Any, state: State) -> Sequence[Tensor]:
        if self.problem.cosine:
            return self._sides(state.unit_queries, state.unit_keys)
        return [x.reshape(self.n_batches, -1, self.dim) for x in (inputs.queries, inputs.negatives)]

    def _logits(self, block: Block, queries: Tensor, keys: Tensor) -> Tensor:
        """The block's raw products, in rows that are padded to whole vectors."""
        queries, keys = _take(queries, block.queries), _take(keys, block.keys)
        padding = -len(block.keys) % PITCH_UNIT.value
        if not padding:
            return torch.bmm(queries, keys.mT)
        logits = queries.new_empty((self.n_batches, len(block.queries), len(block.keys) + padding))
        torch.bmm(queries, keys.mT, out=logits.narrow(2, 0, len(block.keys)))
        return logits


def _cut(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _take(x: Tensor, which: range, dim: int = 1) -> Tensor:
    return x if len(which) == x.shape[dim] else x.narrow(dim, which.start, len(which))


def _multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool) -> None:
    """Writes or adds the product to `out`, which is fp32."""
    if adds:
        term = out.new_empty(out.shape)
        _multiply(left, right, term, adds=False)
        out.add_(term)
    elif left.is_cpu or left.dtype == out.dtype:  # Only cuBLAS widens its result.
        torch.bmm(left.float(), right.float(), out=out)
    else:
        torch.bmm(left, right, out_dtype=out.dtype, out=out)
