"""The hop onto chosen rows in Triton: y = A[rows] x, and its transpose x̄ = A[rows]ᵀ ȳ.

The chosen rows' entries are laid end to end and cut into equal shares, so a hub row is spread over many
programs and many short rows go to one. The host never learns how many entries there are. Sums are fp32
atomics, so the last bits can differ between runs.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, Pointer, kernel
from ..tiles import ceil_div, load_tile, padded_width, processor_count
from .graph import CsrGraph

PROGRAMS_PER_PROCESSOR = 32


@kernel
def hop_rows(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    n_rows: tl.int64,
    transposed: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """A program owns one share of the entries, for BLOCK_D features. `ends` is the running sum of the rows' degrees."""
    features = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    is_feature = features < DIM
    total = tl.load(ends_ptr + n_rows - 1)
    share = tl.maximum(tl.cdiv(total, tl.num_programs(0)), BLOCK_E)
    at = tl.program_id(0) * share
    stop = tl.minimum(at + share, total)

    # Bisect for the row that the share starts in.
    slot = tl.zeros([], tl.int64)
    high = slot + n_rows - 1
    while slot < high:
        middle = (slot + high) // 2
        is_before = tl.load(ends_ptr + middle) <= at
        slot, high = tl.where(is_before, middle + 1, slot), tl.where(is_before, high, middle)

    while at < stop:
        row_end = tl.load(ends_ptr + slot)
        to_entry = tl.load(offsets_ptr + tl.load(rows_ptr + slot) + 1) - row_end
        part_end = tl.minimum(row_end, stop)
        gradient = tl.load(
            source_ptr + slot * DIM + features, tl.where(transposed != 0, is_feature, False), other=0.0
        ).to(tl.float32)
        sums = tl.zeros([BLOCK_E, BLOCK_D], tl.float32)
        for start in range(at, part_end, BLOCK_E):
            positions = start + tl.arange(0, BLOCK_E)
            is_entry = positions < part_end
            columns = tl.load(columns_ptr + to_entry + positions, is_entry, other=0).to(tl.int64)
            values = tl.load(values_ptr + to_entry + positions, is_entry, other=0.0)[:, None]
            if transposed:
                targets = target_ptr + columns[:, None] * DIM + features[None, :]
                mask = is_entry[:, None] & is_feature[None, :]
                tl.atomic_add(targets, values * gradient[None, :], mask, sem="relaxed")
            else:
                sums += values * load_tile(source_ptr, columns, is_entry, features, DIM).to(tl.float32)
        if transposed == 0:
            tl.atomic_add(target_ptr + slot * DIM + features, tl.sum(sums, 0), is_feature, sem="relaxed")
        at = part_end
        slot += 1


class _Tensors(NamedTuple):
    source: Tensor
    target: Tensor
    offsets: Tensor
    columns: Tensor
    values: Tensor
    rows: Tensor
    ends: Tensor


def hop(graph: CsrGraph, x: Tensor, rows: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """A[rows] x, or A[rows]ᵀ x."""
    n_rows, dim = rows.shape[0], x.shape[1]
    out = x.new_zeros(graph.shape[1] if transposed else n_rows, dim, dtype=torch.float32)
    tensors = _Tensors(x, out, graph.offsets, graph.columns, graph.values_as(torch.float32), rows, ends)
    _launcher(x.device, tuple([tensor.dtype for tensor in tensors]), n_rows, dim, transposed)(*tensors)
    return out.to(x.dtype)


@functools.lru_cache(64)
def _launcher(
    device: torch.device, dtypes: tuple[torch.dtype, ...], n_rows: int, dim: int, transposed: bool
) -> Launcher:
    width = min(padded_width(dim), 128)
    programs = PROGRAMS_PER_PROCESSOR * processor_count(device) if n_rows else 0
    pointers = {f"{name}_ptr": Pointer(name, dtype) for name, dtype in zip(_Tensors._fields, dtypes, strict=True)}
    sizes = {
        "n_rows": n_rows,
        "DIM": dim,
        "BLOCK_D": width,
        "BLOCK_E": 16,
        "transposed": int(transposed),
        "num_warps": 2,
    }
    return Launcher(device, _Tensors._fields, [Launch(hop_rows, (programs, ceil_div(dim, width)), pointers | sizes)])
