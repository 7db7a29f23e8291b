"""A sparse matrix as three dense arrays, with its transpose cached."""

import warnings
import weakref
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import FLOATS, INDICES, check_count, check_optional, check_range, check_shape, check_tensor
from ..precision import sum_dtype

MAX_INDEX = 2**31 - 1

_graphs: "weakref.WeakValueDictionary[tuple[int, ...], CsrGraph]" = weakref.WeakValueDictionary()
"""The checked graphs, by where their arrays lie. Compiled code passes only arrays, and needs the cached transpose."""


class CsrGraph:
    """A constant sparse matrix in CSR form, with int32 indices. It may be rectangular and asymmetric.

    Row r has `values[offsets[r]:offsets[r + 1]]` in `columns[offsets[r]:offsets[r + 1]]`.
    Build one with `from_scipy`, `from_torch` or `from_edge_index`, which check the arrays; the constructor trusts them.
    """

    segments: Any = None
    """How the Triton kernel cuts the rows. It is found at the first use, then kept."""

    def __init__(self, offsets: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        self.offsets, self.columns, self.values, self.shape = offsets, columns, values, shape
        self._cast_values = {values.dtype: values}

    @classmethod
    def holding(cls, offsets: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> "CsrGraph":
        # Returns the graph that already has these arrays, with its cached transpose. If none has, it registers one.
        graph = cls(offsets, columns, values, shape)
        return _graphs.setdefault(graph._address(), graph)

    def _address(self) -> tuple[int, ...]:
        return *(array.data_ptr() for array in (self.offsets, self.columns, self.values)), *self.shape

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, segments=None)  # Another version may have cut the rows differently.
        _graphs[self._address()] = self

    @classmethod
    def from_scipy(cls, matrix: Any) -> "CsrGraph":
        """Builds a graph from any two-dimensional scipy.sparse matrix or array. Repeated entries are summed."""
        if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
            raise TypeError(f"matrix must be a two-dimensional scipy.sparse matrix, got {type(matrix).__name__}")
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        offsets, columns, values = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
        return cls._copied(offsets, columns, values, csr.shape)

    @classmethod
    def from_torch(cls, matrix: Tensor) -> "CsrGraph":
        """Builds a graph from a dense or sparse two-dimensional tensor, on its device."""
        if not isinstance(matrix, Tensor) or matrix.ndim != 2:
            raise TypeError("matrix must be a two-dimensional torch.Tensor")
        if matrix.layout == torch.strided and matrix.dtype in INDICES and len(matrix) == 2:
            raise ValueError(
                "two rows of integers look like an edge_index: use CsrGraph.from_edge_index, or pass a matrix as floats"
            )
        if matrix.requires_grad:
            raise ValueError("matrix requires a gradient, but a graph is constant: pass matrix.detach()")
        csr = matrix.to_sparse_csr()
        return cls._copied(csr.crow_indices(), csr.col_indices(), csr.values(), csr.shape)

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, n_nodes: int, weights: Tensor | None = None, *, normalize: str | None = None
    ) -> "CsrGraph":
        """Builds a graph from edges in PyTorch Geometric's form. A hop carries rows from sources to targets.

        Args:
            edge_index: integers [2, E], the sources and then the targets. Repeated edges are summed.
            weights: [E]. Without them every edge has weight 1.
            normalize: "row" divides by the target's degree, which is the sum of the weights that reach it.
                "symmetric" divides by the root of both ends' degrees, as LightGCN does. No self-loops are added.
        """
        check_tensor("edge_index", edge_index, INDICES, None)
        if edge_index.ndim != 2 or len(edge_index) != 2:
            raise ValueError(f"edge_index must have shape [2, E], got {list(edge_index.shape)}")
        n_nodes = check_count("n_nodes", n_nodes, 0)
        if normalize not in (None, "row", "symmetric"):
            raise ValueError(f"normalize must be None, 'row' or 'symmetric', got {normalize!r}")
        check_range("edge_index", edge_index, n_nodes)
        sources, targets = edge_index[0].long(), edge_index[1].long()
        check_optional("weights", weights, FLOATS + INDICES, edge_index.device, sources.shape)
        if weights is not None and weights.requires_grad:
            raise ValueError("weights require a gradient, but a graph is constant: pass weights.detach()")
        values = torch.ones_like(sources, dtype=torch.float32) if weights is None else weights.to(sum_dtype(weights))

        if normalize is not None:
            degrees = values.new_zeros(n_nodes, dtype=torch.float64).index_add_(0, targets, values.double())
            if normalize == "symmetric" and (degrees < 0).any():
                raise ValueError("normalize='symmetric' needs degrees of at least 0, but some weights sum to less")
            factors = degrees.pow(-1 if normalize == "row" else -0.5).where(degrees != 0, 0).to(values.dtype)
            values = values * factors[targets] * (1 if normalize == "row" else factors[sources])
        shape = (n_nodes, n_nodes)
        matrix = torch.sparse_coo_tensor(torch.stack([targets, sources]), values, shape, check_invariants=False)
        return cls.from_torch(matrix.coalesce())

    @classmethod
    def _copied(cls, offsets: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> "CsrGraph":
        if max(*shape, len(columns)) > MAX_INDEX:
            raise ValueError(f"a graph has at most {MAX_INDEX:,} rows, columns and entries")
        if not values.is_floating_point() and not values.is_complex():
            values = values.float()
        check_tensor("the matrix's values", values, FLOATS, None)
        check_tensor("the matrix's columns", columns, INDICES, values.device)
        check_shape("the matrix's values", values, columns.shape)
        check_shape("the matrix's row offsets", offsets, (shape[0] + 1,))
        check_range("the matrix's columns", columns, shape[1])
        if offsets[0] != 0 or offsets[-1] != len(columns) or (offsets.diff() < 0).any():
            raise ValueError("the matrix's row offsets must rise from 0 to its number of entries")
        indices = (offsets.to(torch.int32, copy=True), columns.to(torch.int32, copy=True))
        return cls.holding(indices[0], indices[1], values.clone(), (int(shape[0]), int(shape[1])))

    @property
    def device(self) -> torch.device:
        """The device of the graph's arrays."""
        return self.values.device

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return len(self.columns)

    @cached_property
    def degrees(self) -> Tensor:
        """The number of entries in each row."""
        return self.offsets.diff()

    @cached_property
    def transposed(self) -> "CsrGraph":
        """The transposed graph, which is built at the first backward pass and kept. You may assign your own."""
        order = self.columns.argsort(stable=True)
        # Unlike `bincount`, this does not wait for a GPU.
        counts = self.columns.new_zeros(self.shape[1]).index_add_(0, self.columns, torch.ones_like(self.columns))
        rows = torch.repeat_interleave(self.degrees, output_size=self.nnz)
        entries = (rows.index_select(0, order), self.values.index_select(0, order))
        return CsrGraph(_offsets_of(counts), *entries, self.shape[::-1])

    def take_rows(self, rows: Tensor) -> "CsrGraph":
        """Returns the graph of the given rows, in their order."""
        degrees = self.degrees[rows]
        offsets = _offsets_of(degrees)
        entries = torch.repeat_interleave(self.offsets[rows] - offsets[:-1], degrees)
        entries += torch.arange(len(entries), dtype=torch.int32, device=self.device)
        taken = (self.columns.index_select(0, entries), self.values.index_select(0, entries))
        return CsrGraph(offsets, *taken, (len(rows), self.shape[1]))

    def values_as(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._cast_values:
            self._cast_values[dtype] = self.values.to(dtype)
        return self._cast_values[dtype]

    def to(self, device: torch.device | str) -> "CsrGraph":
        """Returns a copy on `device`, or this graph if it is there already."""
        values = self.values.to(torch.device(device))
        if values is self.values:
            return self
        if values.is_meta:
            return CsrGraph(self.offsets.to(device), self.columns.to(device), values, self.shape)
        moved = CsrGraph.holding(self.offsets.to(device), self.columns.to(device), values, self.shape)
        if "transposed" in vars(self):
            moved.transposed = self.transposed.to(device)
        return moved

    def to_torch(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a sparse CSR tensor that shares this graph's arrays."""
        values = self.values_as(dtype or self.values.dtype)
        return torch.sparse_csr_tensor(self.offsets, self.columns, values, self.shape, check_invariants=False)

    def __repr__(self) -> str:
        return f"CsrGraph(shape={self.shape}, nnz={self.nnz}, device={self.device})"


def _offsets_of(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _use_up_sparse_notices() -> None:
    """torch warns once in a process that sparse tensors are in beta, which is no news to our users.

    Hiding that in each call would touch the warning filters, which all threads share.
    """
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        index = torch.zeros(2, 0, dtype=torch.int64, device="cpu")
        torch.sparse_coo_tensor(index, index[0], (1, 1), device="cpu", check_invariants=False).to_sparse_csr()


_use_up_sparse_notices()
