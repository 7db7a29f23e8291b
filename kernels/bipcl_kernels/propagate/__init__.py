"""Repeated multiplication by a constant sparse matrix."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat, trial
from ..backends import choose_backend, cusparse_obstacle, triton_obstacle
from ..checks import FLOATS, INDICES, check_count, check_range, check_tensor
from ..op import Gradients, Plan, Request, is_traced
from ..precision import in_autocast, without_autocast
from ..trial import KernelOp, passes_trial
from . import reference
from .graph import CsrGraph
from .hops import Hop, mean_of, plan_hop, plan_picking

__all__ = ["CsrGraph", "GraphPropagation", "propagate"]


def propagate(
    graph: CsrGraph,
    x: Tensor,
    hops: int = 2,
    rows: Tensor | None = None,
    *,
    mean: bool = False,
    check_rows: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Returns `(A^hops x)[rows]`, in the dtype of x. The gradient flows to x.

    Args:
        graph: the sparse matrix A. For more than one hop it must be square.
        x: [columns of A, d].
        hops: how many times to multiply by A.
        rows: integers [R], which may repeat. The last hop is computed only there.
        mean: return the mean of hops 0 to `hops` instead, as LightGCN does. It needs A square.
        check_rows: on a GPU, checking that `rows` are in range waits for the device. Turn it off where they are
            right by construction, as capturing a CUDA graph requires.
        backend: "torch", "cusparse" or "triton" for every hop. None takes, on a GPU, cuSPARSE for full hops
            in fp32 or fp64, and Triton for those in half precision and for the hop onto `rows`.
    """
    if not isinstance(graph, CsrGraph):
        raise TypeError(f"graph must be a CsrGraph (see CsrGraph.from_scipy), got {type(graph).__name__}")
    options = Options(graph.shape[1], hops, mean, check_rows, backend)
    if is_traced(x):
        return OP(
            Inputs(x, rows, *(array.to(x.device) for array in (graph.offsets, graph.columns, graph.values))), options
        )
    # An eager call hands over the graph itself, with its cached transpose. A plan would have to look it up.
    inputs = Inputs(x, rows, graph.offsets, graph.columns, graph.values)
    plan = OP.plan(inputs, options)
    return OP.run(plan.over(graph, rows) if isinstance(plan, Route) else plan, inputs, options)


class Inputs(NamedTuple):
    x: Tensor
    rows: Tensor | None = None
    offsets: Any = None
    columns: Any = None
    values: Any = None


class Options(NamedTuple):
    n_columns: int
    hops: int
    mean: bool
    check_rows: bool
    backend: str | None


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


class Walk(Plan):
    """The hops of one call. They are linear, so backward is their transposes, which gives gradients of every order."""

    is_differentiable = True

    def __init__(self, hops: list[Hop]) -> None:
        self.hops = hops

    def forward(self, inputs: Inputs) -> tuple[Tensor]:
        x = inputs.x
        if in_autocast(x):
            with without_autocast(x):
                return self.forward(inputs)
        for hop in self.hops:
            x = hop.forward(x.contiguous())
        return (x,)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        back = Walk([Hop(hop.backward, hop.forward) for hop in reversed(self.hops)])
        (grad_output,) = grad_outputs
        incoming = Inputs(grad_output, inputs.rows)
        return Inputs(OP.run(back, incoming, None)) if torch.is_grad_enabled() else Inputs(*back.forward(incoming))


class Route(Plan):
    """Which backend takes which hop. What a hop multiplies depends on the call's graph and rows."""

    def __init__(self, options: Options, full_backend: str, last_backend: str) -> None:
        self.options = options
        self.full_backend = full_backend
        self.last_backend = last_backend

    def over(self, graph: CsrGraph, rows: Tensor | None, checks_rows: bool = True) -> Walk:
        n_hops = self.options.hops
        size = graph.shape[0 if n_hops else 1]
        if rows is not None and self.options.check_rows and checks_rows:
            check_range("rows", rows, size)
        if n_hops == 0:
            return Walk([plan_picking(rows, size)])
        full_hops = [plan_hop(graph, None, self.full_backend)] * (n_hops - 1) if n_hops > 1 else []
        last_hop = plan_hop(graph, rows, self.last_backend)
        return Walk([mean_of(full_hops, last_hop, rows, size)] if self.options.mean else [*full_hops, last_hop])

    def forward(self, inputs: Inputs) -> tuple[Tensor]:
        return self.over(self._graph(inputs), inputs.rows).forward(inputs)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        return self.over(self._graph(inputs), inputs.rows, checks_rows=False).backward(inputs, saved, grad_outputs)

    def _graph(self, inputs: Inputs) -> CsrGraph:
        shape = (len(inputs.offsets) - 1, self.options.n_columns)
        return CsrGraph.holding(inputs.offsets, inputs.columns, inputs.values, shape)


class PropagateOp(KernelOp):
    name = "propagate"
    inputs_type = Inputs
    options_type = Options
    unsaved_inputs = ("x",)
    is_capturable = False

    def check(self, inputs: Inputs, options: Options) -> Options:
        x, rows, shape = inputs.x, inputs.rows, [inputs.offsets.shape[0] - 1, options.n_columns]
        check_tensor("x", x, FLOATS, inputs.values.device)
        hops = check_count("hops", options.hops, 0)
        if x.ndim != 2 or x.shape[0] != options.n_columns or x.shape[1] == 0:
            raise ValueError(f"x must have shape [{options.n_columns}, d] with d ≥ 1, got {list(x.shape)}")
        if hops + options.mean > 1 and shape[0] != shape[1]:
            raise ValueError(
                f"{'mean=True needs' if options.mean else f'{hops} hops need'} a square graph, got shape {shape}"
            )
        if rows is not None:
            check_tensor("rows", rows, INDICES, x.device)
            if rows.ndim != 1:
                raise ValueError(f"rows must have shape [R], got {list(rows.shape)}")
        return options._replace(hops=hops)

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        is_half = inputs.x.element_size() == 2  # cuSPARSE would have to widen the table.
        full = choose_backend(options.backend, inputs.x, **(ROW_BACKENDS if is_half else BACKENDS))
        last = full if inputs.rows is None else choose_backend(options.backend, inputs.x, **ROW_BACKENDS)
        if options.backend is None and last == "triton" and not passes_trial(self, inputs, options, request):
            last = full = choose_backend(None, inputs.x, cusparse=_cusparse_obstacle)
        return Route(options, full, last)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        height = inputs.offsets.shape[0] - 1 if options.hops else options.n_columns
        return [inputs.x.new_empty(height if inputs.rows is None else inputs.rows.shape[0], inputs.x.shape[1])]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        return Route(options, "triton", "triton")

    def variant(self, inputs: Inputs, options: Options) -> tuple[int]:
        return (inputs.x.shape[1],)

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        size = max(80, trial.STREAMED_ROWS // 4)  # The longest rows are hubs.
        graph = CsrGraph.from_torch(torch.rand(size, size, generator=generator).triu() * 9 / size)
        x = torch.randn(size, inputs.x.shape[1], generator=generator)
        rows = torch.randint(size, (30,), generator=generator)
        hops = 2 if inputs.x.element_size() == 2 else 1  # Only in half precision does Triton take the full hops.
        return Inputs(x, rows, graph.offsets, graph.columns, graph.values), options._replace(
            n_columns=size, hops=hops, mean=False
        )

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor]:
        graph = CsrGraph(inputs.offsets, inputs.columns, inputs.values, (options.n_columns,) * 2)
        matrix = graph.to_torch().to_dense().to(inputs.x.dtype)
        return (reference.propagate(matrix, inputs.x, options.hops, inputs.rows),)

    def differentiate_formula(
        self, inputs: Inputs, options: Options, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]
    ) -> Gradients:
        """The formula is dense, and the hops' transposes are differentiable themselves."""
        return self.make_plan(inputs, options, Request(frozenset())).backward(inputs, saved, grad_outputs)


OP = PropagateOp()


class GraphPropagation(compat.FollowsDevice):
    """`propagate` over a fixed graph. The graph follows the layer between devices and is not in its state_dict."""

    mean, check_rows = False, True  # For a layer that was pickled without them.

    def __init__(
        self, graph: CsrGraph, hops: int = 2, *, mean: bool = False, check_rows: bool = True, backend: str | None = None
    ) -> None:
        super().__init__()
        self.graph = graph
        self.hops = check_count("hops", hops, 0)
        self.mean = mean
        self.check_rows = check_rows
        self.backend = backend

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return propagate(
            self.graph, x, self.hops, rows, mean=self.mean, check_rows=self.check_rows, backend=self.backend
        )

    def move_to(self, convert: Callable[[Tensor], Tensor]) -> None:
        # It stays off the meta device, from which no state_dict could bring it back.
        if not (probe := convert(self.graph.offsets[:0])).is_meta:
            self.graph = self.graph.to(probe.device)

    def extra_repr(self) -> str:
        return f"{self.graph}, hops={self.hops}, mean={self.mean}"
