"""A full hop in Triton, y = A x, which gathers rows of x in their own dtype and sums them in fp32.

The graph's rows are cut into segments of bounded length and sorted by length, so that the segments of one program end
together and no hub holds the others up. A row of one segment is stored at once. A hub's segments leave fp32 parts,
which a second launch adds up. Nothing uses atomics, so results repeat bit for bit.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, Pointer, kernel
from ..tiles import block_of, ceil_div, load_tile, padded_width, store_tile
from .graph import CsrGraph

SEGMENTS_TO_FILL_A_GPU = 1 << 14
MIN_SEGMENT, MAX_SEGMENT = 64, 1024
TILE_ELEMENTS = 1024


@kernel
def hop_segments(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    n_segments: tl.int64,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program owns BLOCK_M segments, for BLOCK_D features. It has UNROLL gathers of each in flight."""
    segments = block_of(tl.program_id(0), BLOCK_M)
    features = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    is_segment = segments < n_segments
    first = tl.load(segments_ptr + 4 * segments, is_segment, other=0)
    length = tl.load(segments_ptr + 4 * segments + 1, is_segment, other=0)
    row = tl.load(segments_ptr + 4 * segments + 2, is_segment, other=-1)
    part = tl.load(segments_ptr + 4 * segments + 3, is_segment, other=-1)

    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(0, tl.max(length), UNROLL):
        for step in tl.static_range(UNROLL):
            is_entry = start + step < length
            columns = tl.load(columns_ptr + first + (start + step), is_entry, other=0)
            values = tl.load(values_ptr + first + (start + step), is_entry, other=0.0)
            acc += values[:, None] * load_tile(x_ptr, columns, is_entry, features, DIM).to(tl.float32)
    store_tile(y_ptr, row, row >= 0, features, DIM, acc)
    store_tile(parts_ptr, part, part >= 0, features, DIM, acc)


@kernel
def hop_hubs(
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    hubs_ptr: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns one hub, for BLOCK_D features, and adds up its parts."""
    hub = hubs_ptr + 3 * tl.program_id(0).to(tl.int64)
    row, first_part, n_parts = tl.load(hub), tl.load(hub + 1), tl.load(hub + 2)
    features = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(0, n_parts, BLOCK_M):
        parts = start + tl.arange(0, BLOCK_M)
        acc += load_tile(parts_ptr, first_part + parts, parts < n_parts, features, DIM)
    if n_parts > 0:
        tl.store(y_ptr + row.to(tl.int64) * DIM + features, tl.sum(acc, 0).to(y_ptr.dtype.element_ty), features < DIM)


class Segments(NamedTuple):
    """How a graph is cut. The counts are upper bounds, so that cutting it does not wait for the device."""

    table: Tensor
    """[segments, 4]: the first entry, the length, and either the row or the part that it writes, or -1."""
    hubs: Tensor
    """[hubs, 3]: the row, its first part, and its number of parts, which is 0 if it is no hub after all."""
    n_parts: int


def cut(graph: CsrGraph) -> Segments:
    n_rows, degrees = graph.shape[0], graph.degrees.long()
    longest = max(MIN_SEGMENT, min(graph.nnz // SEGMENTS_TO_FILL_A_GPU, MAX_SEGMENT))
    most_hubs = graph.nnz // longest
    pieces = ((degrees + longest - 1) // longest).clamp_(min=1)
    hub_pieces = pieces * (pieces > 1)
    first_parts, ends = hub_pieces.cumsum(0) - hub_pieces, pieces.cumsum(0)

    segments = torch.arange(n_rows + most_hubs, device=graph.device)
    rows = torch.searchsorted(ends, segments, right=True)
    exists = rows < n_rows
    rows.clamp_(max=n_rows - 1)
    piece, is_hub = segments - (ends - pieces)[rows], pieces[rows] > 1
    lengths = (degrees[rows] - piece * longest).clamp_(0, longest)
    columns = [
        (graph.offsets[rows] + piece * longest) * exists,
        lengths,
        rows.where(exists & ~is_hub, -1),
        (first_parts[rows] + piece).where(exists & is_hub, -1),
    ]
    table = torch.stack(columns, 1).int()[lengths.argsort(descending=True, stable=True)]
    n_hub_parts, hubs = hub_pieces.topk(min(most_hubs, n_rows))
    return Segments(table, torch.stack([hubs, first_parts[hubs], n_hub_parts], 1).int(), 2 * most_hubs)


def hop(graph: CsrGraph, x: Tensor) -> Tensor:
    """A x."""
    n_rows, dim = graph.shape[0], x.shape[1]
    y = x.new_empty(size=(n_rows, dim))
    if n_rows:
        if graph.segments is None:
            graph.segments = cut(graph)
        table, hubs, n_parts = graph.segments
        parts = x.new_empty(size=(n_parts, dim), dtype=torch.float32)
        launch = _launcher(x.device, x.dtype, dim, table.shape[0], hubs.shape[0])
        launch(x, y, parts, graph.columns, graph.values_as(torch.float32), table, hubs)
    return y


@functools.lru_cache(1024)
def _launcher(device: torch.device, dtype: torch.dtype, dim: int, n_segments: int, n_hubs: int) -> Launcher:
    dtypes = {"x": dtype, "y": dtype, "parts": torch.float32, "columns": torch.int32, "values": torch.float32}
    dtypes |= {"segments": torch.int32, "hubs": torch.int32}
    width = min(padded_width(dim), 128)
    height, column_blocks = TILE_ELEMENTS // width, ceil_div(dim, width)
    sizes = {"n_segments": n_segments, "DIM": dim, "BLOCK_D": width, "BLOCK_M": height, "UNROLL": 4, "num_warps": 4}
    arguments = {f"{name}_ptr": Pointer(name, kind) for name, kind in dtypes.items()} | sizes
    launches = [
        Launch(hop_segments, (ceil_div(n_segments, height), column_blocks), arguments),
        Launch(hop_hubs, (n_hubs, column_blocks), arguments),
    ]
    return Launcher(device, tuple(dtypes), launches)
