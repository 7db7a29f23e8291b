"""Makes a forward and a backward function into an op, for eager mode and for the compiler.

Eager calls go through an `autograd.Function`, which is the cheaper way. `torch.compile` and meta tensors take the same
two functions as the registered operators `torch.ops.bipcl.NAME` and `NAME_backward`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .precision import without_autocast

Function = Callable[..., Sequence[Tensor]]


def is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta


def define_op(
    name: str, schema: str, forward: Function, allocate: Function, backward: Function, inputs: int, outputs: int
) -> Callable[..., tuple[Tensor, ...]]:
    """The first `inputs` arguments get a gradient, and the first `outputs` results are returned.

    Args:
        schema: the arguments, in torch's notation. Tensors, which may be None, come first.
        forward: returns the outputs, then whatever else `backward` needs. The first output is not kept for it, so
            callers may change that one in place.
        allocate: returns empty tensors like the results that `backward` cannot do without.
        backward: called as `backward(output gradients, other results, *arguments)`.
            An unused output's gradient is None.
    """
    n_tensors = schema.count("Tensor")

    def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:n_tensors], *output[1:])
        ctx.options = inputs[n_tensors:]
        ctx.set_materialize_grads(False)

    def go_back(function: Function, ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{name} has no second-order gradients, so it cannot run with create_graph=True")
        saved = ctx.saved_tensors
        with without_autocast(saved[0]):
            found = function(list(gradients[:outputs]), list(saved[n_tensors:]), *saved[:n_tensors], *ctx.options)
        return *found, *[None] * (n_tensors + len(ctx.options) - inputs)

    def eager_forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with without_autocast(arguments[0]):
            results = forward(*arguments)
        keep(ctx, arguments, results)
        return tuple(results[:outputs])

    def allocate_gradients(_gradients: Any, _results: Any, *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments[:inputs]]

    methods = {"forward": eager_forward, "backward": lambda ctx, *gradients: go_back(backward, ctx, gradients)}
    eager: Any = type(name, (torch.autograd.Function,), {key: staticmethod(value) for key, value in methods.items()})
    operator = register(name, schema, forward, allocate)
    reverse = register(
        f"{name}_backward", f"Tensor?[] gradients, Tensor[] results, {schema}", backward, allocate_gradients
    )
    operator.register_autograd(lambda ctx, gradients: go_back(reverse, ctx, gradients), setup_context=keep)

    def call(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(operator(*arguments)[:outputs]) if is_traced(arguments[0]) else eager.apply(*arguments)

    return call


def register(name: str, schema: str, function: Function, allocate: Function) -> Any:
    """An operator whose results have exactly the dtypes and strides that `allocate` promises the compiler."""

    def run(*arguments: Any) -> list[Tensor]:
        promised = allocate(*arguments)
        with without_autocast(promised[0]):
            pairs = zip(function(*arguments), promised, strict=False)
        return [x if _can_stand_for(x, promise) else promise.copy_(x) for x, promise in pairs]

    operator = torch.library.custom_op(f"bipcl::{name}", run, mutates_args=(), schema=f"({schema}) -> Tensor[]")
    operator.register_fake(allocate)
    return operator


def _can_stand_for(x: Tensor, promise: Tensor) -> bool:
    owns_its_memory = x.untyped_storage().nbytes() == x.nbytes
    return owns_its_memory and (x.dtype, x.stride()) == (promise.dtype, promise.stride())
