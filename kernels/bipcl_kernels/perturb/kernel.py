"""The views in Triton: x + epsilon · sign(x) ⊙ ξ / ‖ξ‖ for x [N, d] and ξ [views, N, d], in one pass over ξ."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, Pointer, kernel, pointers_to
from ..tiles import block_of, ceil_div, load_tile, row_options, store_tile


@kernel
def perturb_rows(
    x_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    views_ptr: tl.tensor,
    n_rows: tl.int64,
    n_views: tl.int32,
    epsilon: tl.float32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows, in every view."""
    rows, features = block_of(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_D)
    is_row = rows < n_rows
    x = load_tile(x_ptr, rows, is_row, features, DIM).to(tl.float32)
    step = tl.where(x > 0, epsilon, tl.where(x < 0, -epsilon, 0.0))
    for _ in range(n_views):
        noise = load_tile(noise_ptr, rows, is_row, features, DIM).to(tl.float32)
        factor = 1 / tl.maximum(tl.sqrt(tl.sum(noise * noise, 1)), 1e-12)
        store_tile(views_ptr, rows, is_row, features, DIM, x + step * noise * factor[:, None])
        rows += n_rows


class Views:
    """Makes the views of inputs like those that it was built for."""

    def __init__(self, inputs: Any, epsilon: float) -> None:
        x, pointers = inputs.x, pointers_to(inputs)
        self.shape, self.dtype, self.device = inputs.noise.shape, x.dtype, x.device
        n_rows = math.prod(x.shape[:-1]) if x.numel() else 0
        arguments: dict[str, Any] = row_options(x.shape[-1]) | {
            "x_ptr": pointers.x,
            "noise_ptr": pointers.noise,
            "views_ptr": Pointer("views", x.dtype),
            "n_rows": n_rows,
            "n_views": len(inputs.noise),
            "epsilon": epsilon,
        }
        self.launch = Launcher(
            x.device,
            (*inputs._fields, "views"),
            [Launch(perturb_rows, (ceil_div(n_rows, arguments["BLOCK_M"]),), arguments)],
        )

    def __call__(self, inputs: Any) -> Tensor:
        views = torch.empty(size=self.shape, dtype=self.dtype, device=self.device)
        self.launch(*inputs, views)
        return views
