"""Intent fusion in PyTorch, a cache-sized chunk of rows at a time.

Backward recomputes each chunk's assignment, unless that is small enough to keep, so no large [N, K] matrix is held.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..op import Gradients, Plan, Request
from ..precision import product_dtype, sum_dtype
from ..products import add_product, product
from . import reference
from .inputs import Inputs

CHUNK_ELEMENTS = 1 << 20
GPU_CHUNK_ELEMENTS = 1 << 25
MIN_CHUNK_ROWS = 1024
"""Each chunk adds to the weights' gradients, which costs more than it saves if chunks are thin."""
KEPT_PER_FEATURE = 4
"""The assignment is kept if K is at most this many times d."""
SECOND_ORDER_ELEMENTS = 1 << 18
GPU_SECOND_ORDER_ELEMENTS = 1 << 24
"""Up to this size of the assignment, `create_graph=True` differentiates the formula."""


class FallbackPlan(Plan):
    def __init__(self, inputs: Inputs, request: Request) -> None:
        x, (self.dim, n_intents) = inputs.x, inputs.prototypes.shape
        n_rows = math.prod(x.shape[:-1])
        self.halves = [self.dim, self.dim]
        self.traced = request.traced
        self.work, self.wide = product_dtype(x), sum_dtype(x)
        chunk_elements = CHUNK_ELEMENTS if x.is_cpu else GPU_CHUNK_ELEMENTS
        self.chunk_rows = max(MIN_CHUNK_ROWS, chunk_elements // max(n_intents, 2 * self.dim))
        self.is_one_chunk = n_rows <= self.chunk_rows
        is_small = self.is_one_chunk or n_intents <= KEPT_PER_FEATURE * self.dim
        self.keeps_assignment = is_small and bool(request.needs_gradient) and not request.traced
        self.second_order = n_rows * n_intents <= (SECOND_ORDER_ELEMENTS if x.is_cpu else GPU_SECOND_ORDER_ELEMENTS)
        self.needs_conversion = x.ndim != 2 or x.dtype != self.work

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        x, prototypes, gate_weight = map(self._as_matrix, inputs) if self.needs_conversion else inputs
        if self.is_one_chunk:
            z, gate, assignment = _forward_chunk(x, prototypes, gate_weight)
            h, kept = torch.addcmul(x, gate, z), [assignment] * self.keeps_assignment
        else:
            h, z, gate = (x.new_empty(x.shape) for _ in range(3))
            kept = []
            for x_rows, h_rows, z_rows, gate_rows in self._chunks(x, h, z, gate):
                *_, assignment = _forward_chunk(x_rows, prototypes, gate_weight, z_rows, gate_rows)
                torch.addcmul(x_rows, gate_rows, z_rows, out=h_rows)
                kept += [assignment] * self.keeps_assignment
        if self.needs_conversion:
            h, z = (_like(result, inputs.x) for result in (h, z))
        if self.traced:  # The kernel's log-sum-exp has a place among the results.
            return h, z, _like(gate, inputs.x), inputs.x.new_zeros(inputs.x.shape[:-1], dtype=torch.float32)
        return h, z, gate, *kept

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        z, gate, *kept = saved
        grad_h, grad_z = grad_outputs
        grad_h = torch.zeros_like(z) if grad_h is None else grad_h
        if torch.is_grad_enabled():
            return _differentiate_formula(inputs, grad_h, torch.zeros_like(z) if grad_z is None else grad_z)
        x, prototypes, gate_weight = inputs
        if self.needs_conversion:
            x, prototypes, gate_weight, z, gate, grad_h = map(self._as_matrix, (*inputs, z, gate, grad_h))
            grad_z = None if grad_z is None else self._as_matrix(grad_z)

        grad_x = None if self.is_one_chunk else x.new_empty(x.shape)
        grad_prototypes = grad_weight = None
        for index, chunk in enumerate(self._chunks(x, z, gate, grad_h, grad_z, grad_x)):
            x_rows, z_rows, gate_rows, grad_h_rows, grad_z_rows, grad_x_rows = chunk
            grad_gate_logits = torch.ops.aten.sigmoid_backward.default(grad_h_rows * z_rows, gate_rows)
            grad_weight = add_product(grad_weight, torch.cat([x_rows, z_rows], 1).T, grad_gate_logits, self.wide)
            gate_to_x, gate_to_z = product(grad_gate_logits, gate_weight.T).split_with_sizes(self.halves, 1)
            total_grad_z = torch.addcmul(gate_to_z, grad_h_rows, gate_rows)
            if grad_z_rows is not None:
                total_grad_z += grad_z_rows

            assignment = kept[index] if self.keeps_assignment else _assign(x_rows, prototypes)
            grad_scores = product(total_grad_z, prototypes)
            torch._softmax_backward_data(grad_scores, assignment, 1, self.work, grad_input=grad_scores)
            grad_prototypes = add_product(grad_prototypes, total_grad_z.T, assignment, self.wide)
            grad_prototypes = add_product(grad_prototypes, x_rows.T, grad_scores, self.wide)
            grad_x_rows = add_product(
                torch.add(grad_h_rows, gate_to_x, out=grad_x_rows), grad_scores, prototypes.T, self.work
            )
        grad_x = grad_x_rows if grad_x is None else grad_x
        return _like(grad_x, inputs.x) if self.needs_conversion else grad_x, grad_prototypes, grad_weight

    def _as_matrix(self, x: Tensor) -> Tensor:
        return (x if x.ndim == 2 else x.reshape(-1, self.dim)).to(self.work)

    def _chunks(self, *tensors: Any) -> Sequence[Sequence[Any]]:
        if self.is_one_chunk:
            return [tensors]
        starts = range(0, len(tensors[0]), self.chunk_rows)
        return [[x if x is None else x[start : start + self.chunk_rows] for x in tensors] for start in starts]


def _assign(x: Tensor, prototypes: Tensor) -> Tensor:
    scores = product(x, prototypes)
    return torch.softmax(scores, 1, out=scores)


def _forward_chunk(
    x: Tensor, prototypes: Tensor, gate_weight: Tensor, z_out: Tensor | None = None, gate_out: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """z, the gate and the assignment."""
    assignment = _assign(x, prototypes)
    z = product(assignment, prototypes.T)
    gate_logits = product(torch.cat([x, z], 1), gate_weight)
    gate = torch.sigmoid(gate_logits, out=gate_logits if gate_out is None else gate_out)
    return z if z_out is None else z_out.copy_(z), gate, assignment


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """`rows` in the shape and dtype of x. Autograd forbids changing a Function's output in place if it is a view."""
    return torch.ops.aten._unsafe_view.default(rows.to(x.dtype), x.shape)


def _differentiate_formula(inputs: Inputs, grad_h: Tensor, grad_z: Tensor) -> Gradients:
    # Aliases keep the inputs' gradients apart, even if one input was computed from another.
    leaves = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(reference.intent_fusion(*leaves), leaves, (grad_h, grad_z), create_graph=True)
