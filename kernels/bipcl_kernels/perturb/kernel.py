"""The views in Triton: x + epsilon · sign(x) ⊙ ξ / ‖ξ‖ for x [N, d] and ξ [views, N, d], in one pass over ξ."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import block_of, ceil_div, launch, load_tile, padded_width, store_tile

TILE_ELEMENTS = 2048


@triton.jit
def perturb_rows(
    x_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    views_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_views: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
) -> None:
    """A program owns OWNED rows, in every view."""
    rows, features = block_of(tl.program_id(0), OWNED), tl.arange(0, WIDTH)
    is_row = rows < n_rows
    x = load_tile(x_ptr, rows, is_row, features, DIM).to(tl.float32)
    step = tl.where(x > 0, epsilon, tl.where(x < 0, -epsilon, 0.0))
    for _ in range(n_views):
        noise = load_tile(noise_ptr, rows, is_row, features, DIM).to(tl.float32)
        factor = 1 / tl.maximum(tl.sqrt(tl.sum(noise * noise, 1)), 1e-12)
        store_tile(views_ptr, rows, is_row, features, DIM, x + step * noise * factor[:, None])
        rows += n_rows


def forward(x: Tensor, epsilon: float, noise: Tensor) -> Tensor:
    views, dim = torch.empty_like(noise, dtype=x.dtype), x.shape[-1]
    n_rows, width = x.numel() // max(dim, 1), padded_width(dim)
    sizes = {"DIM": dim, "WIDTH": width, "OWNED": TILE_ELEMENTS // width}
    launch(perturb_rows, (ceil_div(n_rows, sizes["OWNED"]),), x, noise, views, n_rows, len(noise), epsilon, **sizes)
    return views
