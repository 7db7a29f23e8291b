"""An op as the registered operators `torch.ops.bipcl.NAME` and `NAME_backward`.

`torch.compile`, selective checkpoints, meta tensors and tensor subclasses go this way. The operators run the same plans
as an eager call. Their arguments are the op's inputs, then its options, then the names of the inputs that need a
gradient.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .op import Gradients, Request, needing_gradient
from .precision import without_autocast

if TYPE_CHECKING:
    from .op import Op

SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    str: "str",
    str | None: "str?",
}


class Operators:
    def __init__(self, op: "Op") -> None:
        self.op = op
        inputs = [f"Tensor? {name}" for name in op.inputs_type._fields]
        options = [f"{SCHEMA_TYPES[kind]} {name}" for name, kind in op.options_type.__annotations__.items()]
        schema = ", ".join([*inputs, *options, "str needs_gradient"])
        tags = () if op.is_capturable else (torch.Tag.cudagraph_unsafe,)
        self.forward = register(op.name, schema, self._run_forward, self._allocate_results, tags)
        self.backward = register(
            f"{op.name}_backward",
            f"Tensor?[] grad_outputs, Tensor[] saved, {schema}",
            self._run_backward,
            self._allocate_gradients,
            tags,
        )
        self.forward.register_autograd(self._differentiate, setup_context=self._save)

    def __call__(self, inputs: Any, options: Any) -> Any:
        results = self.forward(*inputs, *options, " ".join(sorted(needing_gradient(inputs))))
        return results[0] if self.op.n_outputs == 1 else tuple(results[: self.op.n_outputs])

    def _parse(self, arguments: Sequence[Any]) -> tuple[Any, Any, Request]:
        *values, needs_gradient = arguments
        n_inputs = len(self.op.inputs_type._fields)
        inputs = self.op.inputs_type(*values[:n_inputs])
        options = self.op.options_type(*values[n_inputs:])
        return inputs, options, Request(frozenset(needs_gradient.split()), traced=True)

    def _run_forward(self, *arguments: Any) -> Sequence[Tensor]:
        inputs, options, request = self._parse(arguments)
        with without_autocast(inputs[0]):
            return self.op.plan(inputs, options, request).forward(inputs)

    def _allocate_results(self, *arguments: Any) -> list[Tensor]:
        return self.op.allocate(*self._parse(arguments))

    def _run_backward(self, grad_outputs: Gradients, saved: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        inputs, options, request = self._parse(arguments)
        with without_autocast(inputs[0]):
            gradients = self.op.plan(inputs, options, request).backward(inputs, saved, grad_outputs)
        by_name: dict[str, Any] = dict(zip(inputs._fields, gradients, strict=True))
        return [by_name[name] for name in sorted(request.needs_gradient)]

    def _allocate_gradients(self, _grad_outputs: Gradients, _saved: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        inputs, _, request = self._parse(arguments)
        needed = [getattr(inputs, name) for name in sorted(request.needs_gradient)]
        return [x.new_empty(x.shape) for x in needed]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, ctx.options, ctx.request = self._parse(inputs)
        ctx.save_for_backward(*tensors, *output[self.op.first_saved :])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, grad_results: Gradients) -> Gradients:
        fields, names = self.op.inputs_type._fields, sorted(ctx.request.needs_gradient)
        tensors, grad_outputs = ctx.saved_tensors, list(grad_results[: self.op.n_outputs])
        inputs, saved = tensors[: len(fields)], list(tensors[len(fields) :])
        by_name: dict[str, Any] = {}
        if torch.is_grad_enabled():
            gradients = self.op.differentiate_formula(self.op.inputs_type(*inputs), ctx.options, saved, grad_outputs)
            by_name = dict(zip(fields, gradients, strict=True))
        elif any(gradient is not None for gradient in grad_outputs):
            gradients = self.backward(grad_outputs, saved, *inputs, *ctx.options, " ".join(names))
            by_name = dict(zip(names, gradients, strict=True))
        return tuple(by_name.get(name) for name in (*fields, *ctx.options._fields, "needs_gradient"))


def register(
    name: str, schema: str, function: Callable[..., Any], allocate: Callable[..., list[Tensor]], tags: Sequence[Any]
) -> Any:
    """An operator whose results have exactly the dtypes and strides that `allocate` promises the compiler."""

    def run(*arguments: Any) -> list[Tensor]:
        with torch.no_grad():
            pairs = zip(function(*arguments), allocate(*arguments), strict=True)
            results: list[Tensor] = []
            for x, promise in pairs:
                is_repeated = any(x is earlier for earlier in results)
                results.append(promise.copy_(x) if is_repeated or not _can_stand_for(x, promise) else x)
            return results

    schema = f"({schema}) -> Tensor[]"
    operator = torch.library.custom_op(f"bipcl::{name}", run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(allocate)
    return operator


def _can_stand_for(x: Tensor, promise: Tensor) -> bool:
    owns_its_memory = x.untyped_storage().nbytes() == x.nbytes
    return owns_its_memory and (x.dtype, x.stride()) == (promise.dtype, promise.stride())
