"""In Triton: total = residual + dropout(x), and normed = (total − mean) · rstd ⊙ weight + bias, for rows [N, d].

Forward reads each input once and backward each gradient once. Results repeat bit for bit.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dropout import ByteDropout
from ..launch import Launch, Launcher, Pointer, empty_like, kernel, pointers_to
from ..op import Gradients, Plan, Request
from ..tiles import block_of, ceil_div, dropout_factors, load_tile, processor_count, row_options, store_tile
from .inputs import Inputs, Options

PROGRAMS_PER_PROCESSOR = 4


@triton.jit
def _dropout(
    x: tl.tensor,
    draws_ptr: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    if draws_ptr is not None:
        draws = load_tile(draws_ptr, rows, is_row, tl.arange(0, x.shape[1]), DIM)
        x *= dropout_factors(draws, threshold, scale)
    return x


@triton.jit
def _standardize(total: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows at mean 0 and variance 1, and the factor that took them there."""
    is_feature = tl.arange(0, total.shape[1]) < DIM
    centred = tl.where(is_feature[None, :], total - tl.sum(total, 1)[:, None] / DIM, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1) / DIM + eps)[:, None]
    return centred * rstd, rstd


@kernel
def norm_forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    n_rows: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    eps: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows."""
    rows, features = block_of(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_D)
    is_row = rows < n_rows
    x = load_tile(x_ptr, rows, is_row, features, DIM).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    total = _dropout(x, draws_ptr, rows, is_row, threshold, scale, DIM)
    total += load_tile(residual_ptr, rows, is_row, features, DIM).to(tl.float32)
    total = total.to(total_ptr.dtype.element_ty)  # Backward sees it rounded.
    store_tile(total_ptr, rows, is_row, features, DIM, total)

    normed, _ = _standardize(total.to(tl.float32), eps, DIM)
    normed *= tl.load(weight_ptr + features, features < DIM, other=0.0).to(tl.float32)[None, :]
    if bias_ptr is not None:
        normed += tl.load(bias_ptr + features, features < DIM, other=0.0).to(tl.float32)[None, :]
    store_tile(normed_ptr, rows, is_row, features, DIM, normed)


@kernel
def norm_backward(
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    grad_normed_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    n_rows: tl.int64,
    n_grad_total_rows: tl.int64,
    steps: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    eps: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns `steps` blocks of rows, and writes their part [2, d] of the weight's and the bias's gradients.

    It takes the rows' statistics again, which costs less than keeping them.
    """
    features = tl.arange(0, BLOCK_D)
    weight = tl.load(weight_ptr + features, features < DIM, other=0.0).to(tl.float32)[None, :]
    grad_weight = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    grad_bias = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for step in range(steps):
        rows = block_of(tl.program_id(0) * steps + step, BLOCK_M)
        is_row = rows < n_rows
        standard, rstd = _standardize(load_tile(total_ptr, rows, is_row, features, DIM).to(tl.float32), eps, DIM)
        grad_normed = load_tile(grad_normed_ptr, rows, is_row, features, DIM).to(tl.float32)  # [BLOCK_M, BLOCK_D]
        grad_weight += tl.where(is_row[:, None], grad_normed * standard, 0.0)
        grad_bias += grad_normed

        grad_standard = grad_normed * weight
        along_standard = tl.sum(grad_standard * standard, 1)[:, None] / DIM
        gradient = (grad_standard - tl.sum(grad_standard, 1)[:, None] / DIM - standard * along_standard) * rstd
        gradient += load_tile(grad_total_ptr, rows, rows < n_grad_total_rows, features, DIM).to(tl.float32)
        store_tile(grad_residual_ptr, rows, is_row, features, DIM, gradient)
        if draws_ptr is not None:
            grad_x = _dropout(gradient, draws_ptr, rows, is_row, threshold, scale, DIM)
            store_tile(grad_x_ptr, rows, is_row, features, DIM, grad_x)

    parts_ptr += tl.program_id(0).to(tl.int64) * 2 * DIM
    tl.store(parts_ptr + features, tl.sum(grad_weight, 0), features < DIM)
    tl.store(parts_ptr + DIM + features, tl.sum(grad_bias, 0), features < DIM)


class KernelPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options, request: Request) -> None:
        x, dim, pointers = inputs.x, inputs.x.shape[-1], pointers_to(inputs)
        n_rows = math.prod(x.shape[:-1])
        self.statistics_shape = (*x.shape[:-1], 1) if request.traced else None
        arguments: dict[str, Any] = row_options(dim) | {f"{name}_ptr": x for name, x in pointers._asdict().items()}
        blocks = ceil_div(n_rows, arguments["BLOCK_M"])
        steps = max(1, ceil_div(blocks, PROGRAMS_PER_PROCESSOR * processor_count(x.device)))
        n_parts = ceil_div(blocks, steps)

        self.parts_shape = (n_parts, 2, dim)
        dropout = ByteDropout(options.dropout)
        rows = ("normed", "total", "grad_normed", "grad_total", "grad_x", "grad_residual")
        arguments |= {f"{name}_ptr": Pointer(name, x.dtype) for name in rows} | {
            "parts_ptr": Pointer("parts", torch.float32),
            "n_rows": n_rows,
            "steps": steps,
            "threshold": dropout.threshold,
            "scale": dropout.scale,
            "eps": options.eps,
        }

        def backward(has_grad_total: bool) -> Launcher:
            launch = Launch(norm_backward, (n_parts,), arguments | {"n_grad_total_rows": n_rows * has_grad_total})
            return Launcher(x.device, (*Inputs._fields, *rows[1:], "parts"), [launch])

        self.launch_backward, self.launch_backward_of_normed = backward(True), backward(False)
        self.launch_forward = Launcher(
            x.device,
            (*Inputs._fields, "normed", "total"),
            [Launch(norm_forward, (blocks,), arguments)],
            upcoming=self.launch_backward.launches if request.needs_gradient else (),
        )

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        normed = empty_like(inputs.x)
        total = torch.empty_like(normed)
        self.launch_forward(*inputs, normed, total)
        if self.statistics_shape is None:
            return normed, total
        # The fallback's statistics have a place among the results that the compiler is promised.
        return normed, total, *(total.new_zeros(self.statistics_shape, dtype=torch.float32) for _ in range(2))

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]) -> Gradients:
        total, (grad_normed, grad_total), launch = saved[0], grad_outputs, self.launch_backward
        if grad_normed is None:
            grad_normed = torch.zeros_like(total)
        if grad_total is None:
            launch, grad_total = self.launch_backward_of_normed, total  # That launch reads none of it.
        grad_residual = empty_like(total)
        grad_x = grad_residual if inputs.draws is None else empty_like(total)
        parts = torch.empty(size=self.parts_shape, dtype=torch.float32, device=total.device)
        launch(*inputs, total, grad_normed, grad_total, grad_x, grad_residual, parts)
        grad_weight, grad_bias = parts.sum(0).unbind()
        return grad_x, grad_residual, grad_weight, None if inputs.bias is None else grad_bias, None
