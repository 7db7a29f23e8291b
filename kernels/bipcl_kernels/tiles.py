"""What the Triton kernels share: tile access, compile-time arguments, and the cutting of loops."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tilings
from .tilings import Tiling, padded_width

LOG2_E = tl.constexpr(math.log2(math.e))
ROW_UNIT = tl.constexpr(tilings.ROW_UNIT)
ROW_TILE_ELEMENTS = 2048
"""How many elements a program of a row-by-row kernel holds, if rows are no wider."""


@triton.jit
def block_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The positions in block `index`, as 64-bit integers."""
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def known_multiple(size: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`size`, which is a multiple of UNIT, in a form from which the compiler can tell."""
    return size // UNIT * UNIT


@triton.jit
def padded_size(n_rows: tl.tensor) -> tl.tensor:
    """`n_rows`, rounded up to a multiple of ROW_UNIT, as `tilings.padded_count` does on the host."""
    return tl.cdiv(n_rows, ROW_UNIT) * ROW_UNIT


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """Whether there is a tensor behind a pointer that may be null."""
    return pointer.to(tl.int64) != 0


@triton.jit
def if_given(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The mask, or nothing if the pointer is null."""
    return tl.where(is_given(pointer), mask, False)


@triton.jit
def load_optional(base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """From a pointer that may be null. It gives `other` then, and outside the mask."""
    return tl.load(base + offsets, if_given(base, mask), other=other)


@triton.jit
def load_tile(base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    """base[rows, cols] of a row-major matrix that is `width` wide; zero outside it."""
    mask = row_mask[:, None] & (cols < width)[None, :]
    return tl.load(base + rows.to(tl.int64)[:, None] * width + cols[None, :], mask, other=0.0)


@triton.jit
def store_tile(
    base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    mask = row_mask[:, None] & (cols < width)[None, :]
    tl.store(base + rows.to(tl.int64)[:, None] * width + cols[None, :], tile.to(base.dtype.element_ty), mask)


@triton.jit
def dropout_factors(draws: tl.tensor, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What `ByteDropout.factors` gives on the host."""
    return tl.where(draws.to(tl.int32) >= threshold, scale, 0.0)


def product_precision(x: Tensor) -> str:
    """fp32 is multiplied as six bfloat16 products of its parts, which is as exact as fp32 and uses tensor cores."""
    if x.dtype != torch.float32 or triton.knobs.runtime.interpret:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip else "bf16x6"


def matmul_options(x: Tensor, tiling: Tiling) -> dict[str, Any]:
    """The compile-time arguments of a kernel that multiplies tiles of `x`."""
    return {
        "DIM": x.shape[-1],
        "BLOCK_D": padded_width(x.shape[-1]),
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "STAGES": tiling.num_stages,
        "PRECISION": product_precision(x),
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
    }


def row_options(dim: int) -> dict[str, Any]:
    """The compile-time arguments of a kernel whose programs each take a few whole rows."""
    width = padded_width(dim)
    return {
        "DIM": dim,
        "BLOCK_D": width,
        "BLOCK_M": max(1, min(16, ROW_TILE_ELEMENTS // width)),
        "num_warps": max(4, min(16, width // 512)),
        "num_stages": 1,
    }


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def processor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


class Split(NamedTuple):
    """A loop cut into `parts`, each of `steps` steps at most."""

    parts: int
    steps: int


def split_loop(length: int, step: int, programs: int, device: torch.device) -> Split:
    """Cuts a loop so that `programs` for each part fill the device."""
    steps = max(1, ceil_div(length, step))
    wanted = max(1, min(2 * processor_count(device) // max(programs, 1), steps // 4))
    steps_per_part = ceil_div(steps, wanted)
    return Split(ceil_div(steps, steps_per_part), steps_per_part)
