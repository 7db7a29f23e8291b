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
from torch.autograd import forward_ad

from . import compat
from .precision import autocast_inputs, in_autocast, sum_dtype, widened, without_autocast

MAX_PLANS = 1024
"""An op forgets its plans when it has this many. Compiled kernels are kept."""

Gradients = Sequence[Tensor | None]


class Request(NamedTuple):
    """What a plan is made for, besides the inputs and options."""

    needs_gradient: frozenset[str]
    """The names of the inputs that will be asked for their gradient."""
    traced: bool = False
    """Whether `forward` must return exactly what `Op.allocate` has promised the compiler."""


class Plan(ABC):
    """How an op runs for one signature. It holds nothing of any one call."""

    is_differentiable = False
    """Whether autograd can differentiate `backward`. If not, `create_graph=True` differentiates the op's formula."""

    @abstractmethod
    def forward(self, inputs: Any) -> Sequence[Any]:
        """Returns the op's outputs, and then whatever other tensors `backward` needs."""

    @abstractmethod
    def backward(self, inputs: Any, saved: Sequence[Any], grad_outputs: Sequence[Any]) -> Gradients:
        """Returns a gradient or None for each input.

        Where there are several outputs, an unused one's gradient is None.
        """


class ByAutograd(NamedTuple):
    """In place of a plan: a function of the inputs that torch differentiates itself."""

    function: Callable[[Any], Any]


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
    is_capturable: ClassVar[bool] = True
    """Whether the compiler may put the op into a CUDA graph: it neither waits for the device nor caches tensors."""

    def __init__(self) -> None:
        from .operators import Operators

        self.instances.append(self)
        self.plans: dict[tuple[Any, ...], Plan | ByAutograd] = {}
        self.function = _autograd_function(self)
        self.operators = Operators(self)

    @abstractmethod
    def check(self, inputs: Any, options: Any) -> Any:
        """Raises if the arguments are wrong. Returns the options, with NumPy's numbers as Python's."""

    @abstractmethod
    def make_plan(self, inputs: Any, options: Any, request: Request) -> Plan | ByAutograd:
        """Chooses the backend. The arguments have been checked. A traced request must get a `Plan`."""

    @abstractmethod
    def allocate(self, inputs: Any, options: Any, request: Request) -> list[Tensor]:
        """Empty tensors like those that a traced plan's `forward` returns, on any backend. Sizes may be symbolic."""

    @abstractmethod
    def formula(self, inputs: Any, options: Any) -> tuple[Tensor, ...]:
        """The outputs, by the op's reference."""

    def wide_formula(self, like: Any, options: Any) -> Callable[[Any], Tensor]:
        """The formula's first output in fp32 or wider, for inputs like these."""
        if {x.dtype for x in like if x is not None and x.is_floating_point()} == {sum_dtype(like[0])}:
            return lambda inputs: self.formula(inputs, options)[0]
        return lambda inputs: self.formula(widened(inputs), options)[0]

    def __call__(self, inputs: Any, options: Any) -> Any:
        """Returns the output, or a tuple if there are several."""
        if is_traced(inputs[0]):
            inputs = autocast_inputs(inputs, self.autocast)
            return self.operators(inputs, self.check(inputs, options))
        if in_autocast(inputs[0]):
            inputs = autocast_inputs(inputs, self.autocast)
            with without_autocast(inputs[0]):
                return self.run(self.plan(inputs, options), inputs, options)
        return self.run(self.plan(inputs, options), inputs, options)

    def run(self, plan: Plan | ByAutograd, inputs: Any, options: Any) -> Any:
        if compat.in_function_transform():
            raise RuntimeError(f"{self.name} cannot run under a torch.func transform; use its formula there")
        if not isinstance(plan, ByAutograd):
            return self.function.apply(plan, options, *inputs)
        result = plan.function(inputs)
        if forward_ad.unpack_dual(result if self.n_outputs == 1 else result[0]).tangent is not None:
            refuse_forward_mode(self.name)
        return result

    def plan(self, inputs: Any, options: Any, request: Request | None = None) -> Any:
        """The plan for this call's signature, which is made if it is new."""
        try:
            parts = [
                options,
                request or torch.is_grad_enabled(),
                inputs[0].is_cuda and torch.backends.cuda.matmul.fp32_precision,
                torch.are_deterministic_algorithms_enabled(),
            ]
            for x in inputs:
                if x is None:
                    parts.append(None)
                else:
                    parts += type(x), x.shape, x.dtype, x.device, x.layout, x.requires_grad
            signature = tuple(parts)
            plan = self.plans.get(signature)
        except (AttributeError, TypeError):  # An input is no tensor, or an option is no number.
            self.check(inputs, options)
            raise
        if plan is None:
            plan = self._new_plan(inputs, self.check(inputs, options), request)
            if len(self.plans) >= MAX_PLANS:
                self.plans.clear()
            if not is_capturing(inputs[0]):  # No kernel can be tried then, so a later call may find a better plan.
                self.plans[signature] = plan
        return plan

    def _new_plan(self, inputs: Any, options: Any, request: Request | None) -> Plan | ByAutograd:
        if has_wrapper(inputs):
            return ByAutograd(lambda inputs: self.operators(inputs, options))
        return self.make_plan(inputs, options, request or Request(needing_gradient(inputs)))

    def differentiate_formula(
        self, inputs: Any, options: Any, saved: Sequence[Any], grad_outputs: Sequence[Any]
    ) -> Gradients:
        """The backward pass under `create_graph=True`. It takes as much memory as the formula."""
        # Aliases keep the inputs' gradients apart, even if one input was computed from another.
        leaves = {name: getattr(inputs, name).view_as(getattr(inputs, name)) for name in needing_gradient(inputs)}
        outputs = self.formula(widened(inputs._replace(**leaves)), options)
        used = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[1] is not None and pair[0].grad_fn]
        gradients = torch.autograd.grad(
            [output for output, _ in used],
            list(leaves.values()),
            [gradient for _, gradient in used],
            create_graph=True,
            materialize_grads=True,
        )
        by_name = dict(zip(leaves, gradients, strict=True))
        return [by_name.get(name) for name in inputs._fields]


def is_traced(x: Any) -> bool:
    """Whether a call on x goes through the registered operators.

    A selective checkpoint must see an op as one operation. It would keep the products inside, which we overwrite.
    """
    return torch.compiler.is_compiling() or getattr(x, "is_meta", False) or compat.in_selective_checkpoint()


def has_wrapper(inputs: Any) -> bool:
    """Whether an input is of a subclass with no memory of its own. It unwraps itself for a registered operator."""
    wrappers = [
        x for x in inputs if isinstance(x, Tensor) and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ]
    for x in wrappers:
        if hasattr(x, "device_mesh"):
            raise TypeError(f"an input is a {type(x).__name__}; pass its to_local() or its full_tensor()")
    return bool(wrappers)


def is_capturing(x: Tensor) -> bool:
    return not x.is_cpu and x.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_forward_mode(name: str) -> None:
    raise NotImplementedError(f"{name} has no forward-mode derivative; use its formula there")


def needing_gradient(inputs: Any) -> frozenset[str]:
    if not torch.is_grad_enabled():
        return frozenset()
    return frozenset(
        [name for name, x in zip(inputs._fields, inputs, strict=True) if x is not None and x.requires_grad]
    )


def _autograd_function(op: Op) -> Any:
    make_inputs, n_outputs = op.inputs_type._make, op.n_outputs
    n_inputs = len(op.inputs_type._fields)
    is_saved = [name not in op.unsaved_inputs for name in op.inputs_type._fields]

    def forward(ctx: Any, plan: Plan, options: Any, *tensors: Tensor | None) -> Any:
        results = plan.forward(make_inputs(tensors))
        ctx.plan, ctx.options = plan, options
        if op.unsaved_inputs:
            tensors = tuple([x if is_kept else None for x, is_kept in zip(tensors, is_saved, strict=True)])
        ctx.save_for_backward(*tensors, *results[op.first_saved :])
        if n_outputs == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return tuple(results[:n_outputs])

    def backward(ctx: Any, *grad_outputs: Any) -> Gradients:
        first_gradient = grad_outputs[0] if grad_outputs[0] is not None else grad_outputs[-1]
        if in_autocast(first_gradient):
            with without_autocast(first_gradient):
                return backward(ctx, *grad_outputs)
        tensors = ctx.saved_tensors
        inputs, saved = make_inputs(tensors[:n_inputs]), tensors[n_inputs:]
        if torch.is_grad_enabled() and not ctx.plan.is_differentiable:
            return None, None, *op.differentiate_formula(inputs, ctx.options, saved, grad_outputs)
        return None, None, *ctx.plan.backward(inputs, saved, grad_outputs)

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": lambda *_: refuse_forward_mode(op.name)}
    return type(op.name, (torch.autograd.Function,), {name: staticmethod(x) for name, x in methods.items()})
