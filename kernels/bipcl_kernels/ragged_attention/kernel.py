"""Ragged attention in Triton: out = dropout(softmax(q kᵀ / √e)) v within each sequence, for q, k, v [tokens, heads, e].

Programs share out the tokens, not the sequences. A block of tokens may hold many short sequences or part of a long
one, so tiles are full whatever the lengths, and the grid does not depend on them. Nothing uses atomics, so results
repeat bit for bit. Scores are in base 2.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import backends, tilings
from ..dropout import ByteDropout
from ..launch import Launch, Launcher, Pointer, empty_like, kernel, null, pointers_to
from ..op import Gradients, Plan, Request
from ..tiles import LOG2_E, ceil_div, dropout_factors, known_multiple, load_optional, matmul_options
from .inputs import Inputs, Options, check_offsets, incoming_gradients

GRADIENTS = ("grad_q", "grad_k", "grad_v")


@triton.jit
def _sequence_of(
    offsets_ptr: tl.tensor, tokens: tl.tensor, n_tokens: tl.tensor, n_sequences: tl.tensor, search_steps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where each token's sequence starts and stops. Filler gets a range that is empty for all."""
    index = tl.zeros(tokens.shape, tl.int32)
    for step in range(search_steps):  # Finds the last offset that is not past the token, bit by bit.
        candidate = index + (1 << (search_steps - 1 - step))
        offset = tl.load(offsets_ptr + tl.minimum(candidate, n_sequences))
        index = tl.where((candidate <= n_sequences) & (offset <= tokens), candidate, index)
    is_real = (index < n_sequences) & (tokens < n_tokens)
    start = tl.load(offsets_ptr + index, is_real, other=0).to(tl.int32)
    stop = tl.load(offsets_ptr + index + 1, is_real, other=0).to(tl.int32)
    # Even wrong offsets must not lead outside the tensors.
    return tl.where(is_real, tl.maximum(start, 0), n_tokens), tl.minimum(stop, n_tokens)


@triton.jit
def _head_tile(
    base: tl.tensor, tokens: tl.tensor, mask: tl.tensor, stride: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to this program's head of `tokens`, and their mask."""
    features = tl.arange(0, BLOCK_D)
    rows = tokens.to(tl.int64) * known_multiple(stride, DIM) + tl.program_id(1) * DIM
    return base + rows[:, None] + features[None, :], mask[:, None] & (features < DIM)[None, :]


@triton.jit
def _load_head(
    base: tl.tensor, tokens: tl.tensor, mask: tl.tensor, stride: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    pointers, is_inside = _head_tile(base, tokens, mask, stride, DIM, BLOCK_D)
    return tl.load(pointers, is_inside, other=0.0)


@triton.jit
def _store_head(base: tl.tensor, tokens: tl.tensor, mask: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, is_inside = _head_tile(base, tokens, mask, tl.num_programs(1) * DIM, DIM, tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), is_inside)


@triton.jit
def _load_draws(
    draws_ptr: tl.tensor, queries: tl.tensor, places: tl.tensor, mask: tl.tensor, n_places: tl.tensor
) -> tl.tensor:
    """This program's head's bytes for a tile of pairs. A key is named by its place in its sequence."""
    rows = queries.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return tl.load(draws_ptr + rows * n_places + places, mask & (places >= 0) & (places < n_places), other=0)


@kernel
def attention_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    n_tokens: tl.int32,
    n_sequences: tl.int32,
    search_steps: tl.int32,
    stride: tl.int32,
    scale: tl.float32,
    n_places: tl.int32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries of one head, and streams the keys of their sequences through an online softmax."""
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    start, stop = _sequence_of(offsets_ptr, tokens, n_tokens, n_sequences, search_steps)
    if CAUSAL:
        stop = tl.minimum(stop, tokens + 1)
    q = _load_head(q_ptr, tokens, start < stop, stride, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]

    row_max = tl.full([BLOCK_M], -3e38, tl.float32)  # Finite, or a tile without this query's keys would give NaN.
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    last = tl.max(stop)
    for first in range(tl.min(start), last, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        k = _load_head(k_ptr, keys, keys < last, stride, DIM, BLOCK_D)  # [BLOCK_N, BLOCK_D]
        v = _load_head(v_ptr, keys, keys < last, stride, DIM, BLOCK_D)
        may_attend = (start[:, None] <= keys[None, :]) & (keys[None, :] < stop[:, None])
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E)  # [BLOCK_M, BLOCK_N]
        scores = tl.where(may_attend, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        decay, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
        sum_exp = sum_exp * decay + tl.sum(weights, 1)
        if draws_ptr is not None:
            draws = _load_draws(draws_ptr, tokens[:, None], keys[None, :] - start[:, None], may_attend, n_places)
            weights *= dropout_factors(draws, threshold, keep_scale)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION)
        row_max = new_max

    is_real, is_token = start < stop, tokens < n_tokens
    _store_head(out_ptr, tokens, is_token, tl.where(is_real[:, None], acc / sum_exp[:, None], 0.0), DIM)
    lse = tl.where(is_real, row_max + tl.log2(sum_exp), 0.0)
    tl.store(lse_ptr + tl.program_id(1).to(tl.int64) * n_tokens + tokens, lse, is_token)


@triton.jit
def _load_queries(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    head_start: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """q, the result's gradient, the log-sum-exp, and what softmax's backward subtracts from a weight's gradient."""
    out = _load_head(out_ptr, tokens, mask, tl.num_programs(1) * DIM, DIM, BLOCK_D)
    grad_out = _load_head(grad_out_ptr, tokens, mask, tl.num_programs(1) * DIM, DIM, BLOCK_D)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    delta -= LOG2_E * load_optional(grad_lse_ptr, head_start + tokens, mask, 0.0)
    q = _load_head(q_ptr, tokens, mask, stride, DIM, BLOCK_D)
    return q, grad_out, tl.load(lse_ptr + head_start + tokens, mask, other=0.0), delta


@kernel
def attention_backward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    n_tokens: tl.int32,
    n_sequences: tl.int32,
    search_steps: tl.int32,
    stride: tl.int32,
    scale: tl.float32,
    n_places: tl.int32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """A program owns BLOCK_M tokens of one head: as queries, or along the grid's last axis as keys."""
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    start, stop = _sequence_of(offsets_ptr, tokens, n_tokens, n_sequences, search_steps)
    is_real, is_token = start < stop, tokens < n_tokens
    head_start = tl.program_id(1).to(tl.int64) * n_tokens  # Among the log-sum-exps.
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    if tl.program_id(2) == 0:
        if CAUSAL:
            stop = tl.minimum(stop, tokens + 1)
        q, grad_out, lse, delta = _load_queries(
            q_ptr, out_ptr, lse_ptr, grad_out_ptr, grad_lse_ptr, head_start, tokens, is_real, stride, DIM, BLOCK_D
        )
        last = tl.max(stop)
        for first in range(tl.min(start), last, BLOCK_N):
            keys = first + tl.arange(0, BLOCK_N)
            k = _load_head(k_ptr, keys, keys < last, stride, DIM, BLOCK_D)  # [BLOCK_N, BLOCK_D]
            v = _load_head(v_ptr, keys, keys < last, stride, DIM, BLOCK_D)
            may_attend = (start[:, None] <= keys[None, :]) & (keys[None, :] < stop[:, None])
            weights = tl.exp2(tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E) - lse[:, None])
            grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=PRECISION)  # [BLOCK_M, BLOCK_N]
            if draws_ptr is not None:
                draws = _load_draws(draws_ptr, tokens[:, None], keys[None, :] - start[:, None], may_attend, n_places)
                grad_weights *= dropout_factors(draws, threshold, keep_scale)
            grad_scores = tl.where(may_attend, weights * (grad_weights - delta[:, None]), 0.0)
            acc = tl.dot(grad_scores.to(k.dtype), k, acc, input_precision=PRECISION)
        _store_head(grad_q_ptr, tokens, is_token, tl.where(is_real[:, None], acc * scale, 0.0), DIM)
    else:
        places = tokens - start
        if CAUSAL:
            start = tl.maximum(start, tokens)
        own_k = _load_head(k_ptr, tokens, is_real, stride, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
        own_v = _load_head(v_ptr, tokens, is_real, stride, DIM, BLOCK_D)
        grad_v = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        last_query = tl.max(stop)
        for first_query in range(tl.min(start), last_query, BLOCK_N):
            queries = first_query + tl.arange(0, BLOCK_N)
            is_query = queries < last_query
            their_q, their_grad_out, their_lse, their_delta = _load_queries(
                q_ptr, out_ptr, lse_ptr, grad_out_ptr, grad_lse_ptr, head_start, queries, is_query, stride, DIM, BLOCK_D
            )
            is_seen = (start[:, None] <= queries[None, :]) & (queries[None, :] < stop[:, None])
            scores = tl.dot(own_k, tl.trans(their_q), input_precision=PRECISION) * (scale * LOG2_E)
            shares = tl.where(is_seen, tl.exp2(scores - their_lse[None, :]), 0.0)  # [BLOCK_M, BLOCK_N]
            factors = 1.0
            if draws_ptr is not None:
                their_draws = _load_draws(draws_ptr, queries[None, :], places[:, None], is_seen, n_places)
                factors = dropout_factors(their_draws, threshold, keep_scale)
            grad_v = tl.dot((shares * factors).to(own_v.dtype), their_grad_out, grad_v, input_precision=PRECISION)
            grad_shares = tl.dot(own_v, tl.trans(their_grad_out), input_precision=PRECISION) * factors
            grad_products = shares * (grad_shares - their_delta[None, :])
            acc = tl.dot(grad_products.to(own_k.dtype), their_q, acc, input_precision=PRECISION)
        _store_head(grad_k_ptr, tokens, is_token, tl.where(is_real[:, None], acc * scale, 0.0), DIM)
        _store_head(grad_v_ptr, tokens, is_token, tl.where(is_real[:, None], grad_v, 0.0), DIM)


class KernelPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options, request: Request, small_tiles: bool) -> None:
        q = inputs.q
        self.n_tokens, self.heads, self.dim = q.shape
        self.device, self.options = q.device, options
        self.host_checks_offsets = not backends.on_gpu(q)
        self.is_training = bool(request.needs_gradient)
        tiling = tilings.choose("short_attention" if small_tiles else "attention", q)
        self.grid = (ceil_div(self.n_tokens, tiling.block_m), self.heads)
        n_sequences = len(inputs.offsets) - 1
        pointers = pointers_to(inputs)._asdict() | {
            name: Pointer(name, q.dtype) for name in ("out", "grad_out", *GRADIENTS)
        }
        self.arguments = matmul_options(q, tiling) | {f"{name}_ptr": pointer for name, pointer in pointers.items()}
        dropout = ByteDropout(options.dropout)
        self.arguments |= {
            "lse_ptr": Pointer("lse", torch.float32),
            "grad_lse_ptr": Pointer("grad_lse", torch.float32) if options.return_lse else null(torch.float32),
            "n_tokens": self.n_tokens,
            "n_sequences": n_sequences,
            "search_steps": n_sequences.bit_length(),
            "scale": self.dim**-0.5,
            "n_places": 0 if inputs.draws is None else inputs.draws.shape[2],
            "threshold": dropout.threshold,
            "keep_scale": dropout.scale,
            "CAUSAL": options.causal,
        }
        self.launchers: dict[tuple[Any, ...], tuple[Launcher, Launcher]] = {}
        """Forward's and backward's, by the strides of q, k and v."""

    def _launchers_for(self, inputs: Inputs) -> tuple[Launcher, Launcher]:
        """Slices of one projection are read where they are. Other layouts are copied."""
        strides = inputs.q.stride(), inputs.k.stride(), inputs.v.stride()
        if strides not in self.launchers:
            stride, *inner = strides[0]
            is_sliced = len(set(strides)) == 1 and inner == [self.dim, 1] and stride % self.dim == 0
            is_sliced = is_sliced and self.heads * self.dim <= stride < 2**31
            arguments = self.arguments | {"stride": stride if is_sliced else self.heads * self.dim}
            strided = ("q", "k", "v") if is_sliced else ()
            forward = Launch(attention_forward, self.grid, arguments)
            backward = Launch(attention_backward, (*self.grid, 2), arguments)
            names = (*Inputs._fields, "out", "lse")
            self.launchers[strides] = (
                Launcher(self.device, names, [forward], strided, upcoming=[backward] * self.is_training),
                Launcher(self.device, (*names, "grad_out", "grad_lse", *GRADIENTS), [backward], strided),
            )
        return self.launchers[strides]

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if self.host_checks_offsets:
            check_offsets(inputs.offsets, self.n_tokens, self.options.max_length)
        out = empty_like(inputs.q)
        lse = torch.empty(size=(self.heads, self.n_tokens), dtype=torch.float32, device=self.device)
        launch, _ = self._launchers_for(inputs)
        launch(*inputs, out, lse)
        return out, lse

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        gradients = empty_like(inputs.q), empty_like(inputs.k), empty_like(inputs.v)
        _, launch = self._launchers_for(inputs)
        launch(*inputs, *saved, *incoming_gradients(inputs, self.options, grad_outputs), *gradients)
        return *gradients, None, None
