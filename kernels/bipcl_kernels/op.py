"""The way from a public call to an implementation, which every op shares.

A call's signature is its options and the shapes, dtypes and devices of its tensors. The first call with a signature
checks the arguments, chooses a backend and works out sizes and launches. The result is a `Plan`, which later calls
with that signature only look up and run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .precision import any_autocast, autocast_inputs, without_autocast

MAX_PLANS = 2048
"""An op forgets its plans when it has this many. Compiled kernels are kept."""

# The public forms of these two take several times as long.
matmul_precision = torch._C._get_fp32_precision_getter
is_deterministic = torch._C._get_deterministic_algorithms

Gradients = Sequence[Tensor | None]


class Request(NamedTuple):
    """What a plan is made for, besides the inputs and options."""

    needs_gradient: frozenset[str]
    """The names of the inputs that will be asked for their gradient."""
    traced: bool = False
    """Whether `forward` must return exactly what `Op.allocate` has promised the compiler."""


class Plan(ABC):
    """How an op runs for one signature. It holds nothing of any one call."""

    second_order = False
    """Whether autograd can differentiate `backward`."""

    shortcut: Callable[[Any], Any] | None = None
    """For eager calls: gives the output by torch's own autograd, or None if `forward` must."""

    @abstractmethod
    def forward(self, inputs: Any) -> Sequence[Any]:
        """Returns the op's outputs, and then whatever other tensors `backward` needs."""

    @abstractmethod
    def backward(self, inputs: Any, saved: Sequence[Any], grad_outputs: Sequence[Any]) -> Gradients:
        """Returns a gradient or None for each input.

        Where there are several outputs, an unused one's gradient is None.
        """


class Op(ABC):
    """An op's checks, its choice of a plan, and its autograd."""

    instances: ClassVar[list["Op"]] = []

    name: ClassVar[str]
    inputs_type: ClassVar[Any]
    """A NamedTuple of tensors. All but the first may be None."""
    options_type: ClassVar[Any]
    """A NamedTuple of numbers, strings and None."""
    n_outputs: ClassVar[int] = 1
    autocast: ClassVar[tuple[str, ...]] = ()
    """The inputs that take the autocast dtype."""
    unsaved_inputs: ClassVar[tuple[str, ...]] = ()
    """The inputs that `backward` does not read. It may get None for them."""
    first_saved: ClassVar[int] = 1
    """`backward` gets the results of `forward` from this one on. Callers may change an earlier one in place."""

    def __init__(self) -> None:
        from .operators import Operators

        self.instances.append(self)
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.function = _autograd_function(self)
        self.operators = Operators(self)
        # Function.apply spends a tenth of a small call's time on preparing for torch.func.
        self._apply = super(torch.autograd.Function, self.function).apply  # type: ignore[misc]

    @abstractmethod
    def check(self, inputs: Any, options: Any) -> Any:
        """Raises if the arguments are wrong. Returns the options, with NumPy's numbers as Python's."""

    @abstractmethod
    def make_plan(self, inputs: Any, options: Any, request: Request) -> Plan:
        """Chooses the backend. The arguments have been checked."""

    @abstractmethod
    def allocate(self, inputs: Any, options: Any, request: Request) -> list[Tensor]:
        """Empty tensors like those that a traced plan's `forward` returns, on any backend. Sizes may be symbolic."""

    def __call__(self, inputs: Any, options: Any) -> Any:
        """Returns the output, or a tuple if there are several."""
        if is_traced(inputs[0]):
            inputs = autocast_inputs(inputs, self.autocast)
            return self.operators(inputs, self.check(inputs, options))
        if any_autocast():
            inputs = autocast_inputs(inputs, self.autocast)
            with without_autocast():
                return self.run(self.plan(inputs, options), inputs)
        return self.run(self.plan(inputs, options), inputs)

    def run(self, plan: Plan, inputs: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"{self.name} cannot run under a torch.func transform; use its formula there")
        if plan.shortcut is not None and (output := plan.shortcut(inputs)) is not None:
            return output
        return self._apply(plan, inputs, *inputs)

    def plan(self, inputs: Any, options: Any, request: Request | None = None) -> Plan:
        """The plan for this call's signature, which is made if it is new."""
        try:
            parts = [
                options,
                request or torch.is_grad_enabled(),
                matmul_precision("cuda", "matmul"),
                is_deterministic(),
            ]
            for x in inputs:
                if x is None:
                    parts.append(None)
                else:
                    parts += x.shape, x.dtype, x.device, x.layout, x.requires_grad
            signature = tuple(parts)
            plan = self.plans.get(signature)
        except (AttributeError, TypeError):  # An input is no tensor, or an option is no number.
            self.check(inputs, options)
            raise
        if plan is None:
            options = self.check(inputs, options)
            plan = self.make_plan(inputs, options, request or Request(needing_gradient(inputs)))
            if len(self.plans) >= MAX_PLANS:
                self.plans.clear()
            self.plans[signature] = plan
        return plan


def is_traced(x: Any) -> bool:
    """Whether a call on x goes through the registered operators."""
    return torch.compiler.is_compiling() or getattr(x, "is_meta", False)


def refuse_second_order(name: str) -> None:
    """For a backward pass, in which gradients are enabled only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second-order gradients, so it cannot run with create_graph=True")


def needing_gradient(inputs: Any) -> frozenset[str]:
    if not torch.is_grad_enabled():
        return frozenset()
    return frozenset(
        [name for name, x in zip(inputs._fields, inputs, strict=True) if x is not None and x.requires_grad]
    )


def _autograd_function(op: Op) -> Any:
    inputs_type, n_outputs = op.inputs_type, op.n_outputs
    n_inputs = len(inputs_type._fields)
    first_saved = op.first_saved
    is_saved = [name not in op.unsaved_inputs for name in inputs_type._fields]
    saves_all = all(is_saved)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, plan: Plan, inputs: Any, *tensors: Tensor | None) -> Any:
            """`tensors` are the inputs again, one by one, so that autograd sees them."""
            results = plan.forward(inputs)
            ctx.plan = plan
            if not saves_all:
                tensors = tuple([x if is_kept else None for x, is_kept in zip(tensors, is_saved)])  # noqa: B905
            ctx.save_for_backward(*tensors, *results[first_saved:])
            if n_outputs == 1:
                return results[0]
            ctx.set_materialize_grads(False)
            return tuple(results[:n_outputs])

        @staticmethod
        def backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
            plan, tensors = ctx.plan, ctx.saved_tensors
            if torch.is_grad_enabled() and not plan.second_order:
                refuse_second_order(op.name)
            inputs, saved = tuple.__new__(inputs_type, tensors[:n_inputs]), tensors[n_inputs:]
            if any_autocast():
                with without_autocast():
                    return None, None, *plan.backward(inputs, saved, grad_outputs)
            return None, None, *plan.backward(inputs, saved, grad_outputs)

    node_type = Function._backward_cls
    node_type.__name__ = f"{op.name}_backward"
    node_type.apply = Function.backward  # Its own `apply` only looks this up, on every call.
    return Function
