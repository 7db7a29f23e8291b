"""Repeated multiplication by a constant sparse matrix."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..backends import choose_backend, cusparse_obstacle, triton_obstacle
from ..checks import FLOATS, INDICES, check_count, check_range, check_tensor
from ..precision import without_autocast
from ..registry import is_traced, register
from .graph import CsrGraph
from .hops import Hop, plan_hop, plan_picking

__all__ = ["CsrGraph", "GraphPropagation", "propagate"]


def propagate(
    graph: CsrGraph,
    x: Tensor,
    hops: int = 2,
    rows: Tensor | None = None,
    *,
    check_rows: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Returns `(A^hops x)[rows]`, in the dtype of x. The gradient flows to x.

    Args:
        graph: A. More than one hop needs it square.
        x: [columns of A, d].
        rows: integers [R], which may repeat. The last hop is computed only there.
        check_rows: on a GPU, checking that `rows` are in range waits for the device. Turn it off where they are
            right by construction, as capturing a CUDA graph requires.
        backend: "torch", "cusparse" or "triton" for every hop. None takes, on a GPU, cuSPARSE for the full hops
            and Triton for the hop onto `rows`.
    """
    if not isinstance(graph, CsrGraph):
        raise TypeError(f"graph must be a CsrGraph (see CsrGraph.from_scipy), got {type(graph).__name__}")
    check_tensor("x", x, FLOATS, None if getattr(x, "is_meta", False) else graph.device)
    check_count("hops", hops, 0)
    if x.ndim != 2 or x.shape[0] != graph.shape[1] or x.shape[1] == 0:
        raise ValueError(f"x must have shape [{graph.shape[1]}, d] with d ≥ 1, got {list(x.shape)}")
    if hops > 1 and graph.shape[0] != graph.shape[1]:
        raise ValueError(f"{hops} hops need a square graph, got shape {list(graph.shape)}")
    if rows is not None:
        check_tensor("rows", rows, INDICES, x.device)
        if rows.ndim != 1:
            raise ValueError(f"rows must have shape [R], got {list(rows.shape)}")
    if is_traced(x):
        arrays = [array.to(x.device) for array in (graph.offsets, graph.columns, graph.values)]
        return _operator(x, rows, *arrays, graph.shape[1], hops, False, check_rows, backend)[0]
    return _Propagate.apply(x, rows, _plan(graph, x, hops, rows, check_rows, backend))


def _plan(
    graph: CsrGraph, x: Tensor, hops: int, rows: Tensor | None, check_rows: bool, backend: str | None
) -> list[Hop]:
    size = graph.shape[0 if hops else 1]
    if rows is not None and check_rows:
        check_range("rows", rows, size)
    full = choose_backend(backend, x, **BACKENDS)
    if hops == 0:
        return [plan_picking(rows, size)]
    last = full if rows is None else choose_backend(backend, x, **ROW_BACKENDS)
    return [plan_hop(graph, None, full)] * (hops - 1) + [plan_hop(graph, rows, last)]


def _transposed(plan: list[Hop]) -> list[Hop]:
    return [Hop(hop.backward, hop.forward) for hop in reversed(plan)]


def _follow(plan: list[Hop], x: Tensor) -> Tensor:
    with without_autocast(x):
        for hop in plan:
            x = hop.forward(x.contiguous())
    return x


def _triton_obstacle(x: Tensor) -> str | None:
    return _determinism_obstacle() or triton_obstacle(x)


def _cusparse_obstacle(x: Tensor) -> str | None:
    return _determinism_obstacle() or cusparse_obstacle(x)


def _determinism_obstacle() -> str | None:
    if torch.are_deterministic_algorithms_enabled():
        return "it sums in no fixed order, and torch.use_deterministic_algorithms is on"
    return None


BACKENDS = {"cusparse": _cusparse_obstacle, "triton": _triton_obstacle}
ROW_BACKENDS = dict(reversed(BACKENDS.items()))


class _Propagate(torch.autograd.Function):
    """The op is linear, so its backward is the op again, transposed. That gives gradients of every order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor | None, plan: list[Hop]) -> Tensor:
        ctx.save_for_backward(rows)  # So that autograd notices if they change.
        ctx.plan = plan
        return _follow(plan, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Propagate.apply(gradient, *ctx.saved_tensors, _transposed(ctx.plan)), None, None


def _run(x: Tensor, rows: Tensor | None, offsets: Tensor, columns: Tensor, values: Tensor, *rest: Any) -> list[Tensor]:
    width, hops, transposed, check_rows, backend = rest
    graph = CsrGraph.holding(offsets, columns, values, (len(offsets) - 1, width))
    plan = _plan(graph, x, hops, rows, check_rows, backend)
    return [_follow(_transposed(plan) if transposed else plan, x)]


def _allocate(x: Tensor, rows: Tensor | None, offsets: Tensor, *rest: Any) -> list[Tensor]:
    width, hops, transposed = rest[2:5]
    height = rows.shape[0] if rows is not None else offsets.shape[0] - 1 if hops else width
    return [x.new_empty(width if transposed else height, x.shape[1])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.options = inputs[5:]


def _go_back(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    width, hops, transposed, _, backend = ctx.options
    return *_operator(*gradients, *ctx.saved_tensors, width, hops, not transposed, False, backend), *[None] * 9


_operator = register(
    "propagate",
    "Tensor x, Tensor? rows, Tensor offsets, Tensor columns, Tensor values, SymInt width, SymInt hops, "
    "bool transposed, bool check_rows, str? backend",
    _run,
    _allocate,
)
_operator.register_autograd(_go_back, setup_context=_keep)


class GraphPropagation(nn.Module):
    """`propagate` over a fixed graph. The graph follows the layer between devices and is not in its state_dict."""

    def __init__(self, graph: CsrGraph, hops: int = 2, *, backend: str | None = None) -> None:
        super().__init__()
        check_count("hops", hops, 0)
        self.graph, self.hops, self.backend = graph, hops, backend

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return propagate(self.graph, x, self.hops, rows, backend=self.backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Buffers would also follow .half(), and lose the edge weights' precision for good.
        # It stays off the meta device, from which no state_dict could bring it back.
        if not (probe := fn(self.graph.offsets[:0])).is_meta:
            self.graph = self.graph.to(probe.device)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.graph}, hops={self.hops}"
