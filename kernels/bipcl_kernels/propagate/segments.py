"""A full hop in Triton, y = A x, which gathers rows of x in their own dtype and sums them in fp32.

The graph's rows are cut into segments of bounded length and sorted by length, so that the segments of one program end
together and no hub holds the others up. A row of one segment is stored at once. A hub's segments leave parts, which
a second launch of the same kernel adds up. A part is two rows in the dtype of x: its sum, and what rounding took
from that. Nothing uses atomics, so results repeat bit for bit.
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
    rounded = acc.to(parts_ptr.dtype.element_ty).to(tl.float32)
    store_tile(parts_ptr, 2 * part, part >= 0, features, DIM, rounded)
    store_tile(parts_ptr, 2 * part + 1, part >= 0, features, DIM, tl.where(acc == rounded, 0.0, acc - rounded))


class Segments(NamedTuple):
    """How a graph is cut. The counts are upper bounds, so that cutting it does not wait for the device."""

    table: Tensor
    """[segments, 4]: the first entry, the length, and either the row or the part that it writes, or -1."""
    hubs: Tensor
    """The same for the second launch, in which a hub is one segment whose entries are its parts."""
    parts: Tensor
    ones: Tensor
    """That launch's columns and values."""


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
    hub_table = [2 * first_parts[hubs], 2 * n_hub_parts, hubs.where(n_hub_parts > 0, -1), torch.full_like(hubs, -1)]
    parts = torch.arange(4 * most_hubs, dtype=torch.int32, device=graph.device)
    return Segments(table, torch.stack(hub_table, 1).int(), parts, torch.ones_like(parts, dtype=torch.float32))


def hop(graph: CsrGraph, x: Tensor) -> Tensor:
    """A x."""
    n_rows, dim = graph.shape[0], x.shape[1]
    y = x.new_empty(size=(n_rows, dim))
    if n_rows:
        if graph.segments is None:
            graph.segments = cut(graph)
        table, hubs, part_columns, ones = graph.segments
        parts = x.new_empty(size=(part_columns.shape[0], dim))
        launch = _launcher(x.device, x.dtype, dim, table.shape[0], hubs.shape[0])
        launch(x, y, parts, graph.columns, graph.values_as(torch.float32), table, part_columns, ones, hubs)
    return y


@functools.lru_cache(64)
def _launcher(device: torch.device, dtype: torch.dtype, dim: int, n_segments: int, n_hubs: int) -> Launcher:
    width = min(padded_width(dim), 128)
    height = TILE_ELEMENTS // width

    def launch(source: str, columns: str, values: str, table: str, count: int) -> Launch:
        arguments = {
            "x_ptr": Pointer(source, dtype),
            "y_ptr": Pointer("y", dtype),
            "parts_ptr": Pointer("parts", dtype),
            "columns_ptr": Pointer(columns, torch.int32),
            "values_ptr": Pointer(values, torch.float32),
            "segments_ptr": Pointer(table, torch.int32),
            "n_segments": count,
        }
        sizes = {"DIM": dim, "BLOCK_D": width, "BLOCK_M": height, "UNROLL": 4, "num_warps": 4}
        return Launch(hop_segments, (ceil_div(count, height), ceil_div(dim, width)), arguments | sizes)

    launches = [
        launch("x", "columns", "values", "table", n_segments),
        launch("parts", "part_columns", "ones", "hubs", n_hubs),
    ]
    return Launcher(device, ("x", "y", "parts", "columns", "values", "table", "part_columns", "ones", "hubs"), launches)
