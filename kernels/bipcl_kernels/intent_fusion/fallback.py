"""Intent fusion in PyTorch, a cache-sized chunk of rows at a time.

Backward recomputes each chunk's assignment, unless there is only one chunk, so no large [N, K] matrix is held.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..op import Gradients, Plan, Request
from ..precision import cast, product_dtype, sum_dtype
from ..products import Pieces, add_product, cut, product, uses_onednn, work_dtype
from ..tilings import padded_count
from .inputs import Inputs

CHUNK_ELEMENTS = 1 << 20
GPU_CHUNK_ELEMENTS = 1 << 25
MIN_CHUNK_ROWS = 1024
"""Each chunk adds to the weights' gradients, which costs more than it saves if chunks are thin."""
SIZES_PER_OCTAVE = 4
"""A chunk multiplies six shapes, so its size is rounded more coarsely than a loss's."""


class FallbackPlan(Plan):
    """Rows of zeros fill the last chunk. Their incoming gradient is 0, so they add nothing to the weights'."""

    def __init__(self, inputs: Inputs, request: Request) -> None:
        x, (self.dim, n_intents) = inputs.x, inputs.prototypes.shape
        self.n_rows, widest = math.prod(x.shape[:-1]), max(n_intents, 2 * self.dim)
        work = self.n_rows * self.dim * widest
        self.halves = [self.dim, self.dim]
        self.traced = request.traced
        self.work, self.wide = work_dtype(x, work) if x.is_cpu else product_dtype(x), sum_dtype(x)
        most_rows = max(MIN_CHUNK_ROWS, (CHUNK_ELEMENTS if x.is_cpu else GPU_CHUNK_ELEMENTS) // widest)
        self.chunks = (
            cut(self.n_rows, most_rows, uses_onednn(x, work), SIZES_PER_OCTAVE) if self.n_rows else Pieces(1, 0)
        )
        self.is_own_chunk = x.ndim == 2 and x.dtype == self.work and self.chunks == (1, self.n_rows)
        self.keeps_assignment = self.chunks.number == 1 and bool(request.needs_gradient) and not request.traced

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        prototypes, gate_weight = cast(inputs.prototypes, self.work), cast(inputs.gate_weight, self.work)
        x_chunks = self._chunks(inputs.x)
        kept = []
        if len(x_chunks) == 1:
            z, gate, assignment = _forward_chunk(x_chunks[0], prototypes, gate_weight)
            h, kept = torch.addcmul(x_chunks[0], gate, z), [assignment] * self.keeps_assignment
        else:
            h, z, gate = (prototypes.new_empty(math.prod(self.chunks), self.dim) for _ in range(3))
            for x, h_rows, z_rows, gate_rows in zip(x_chunks, *map(self.chunks.split, (h, z, gate)), strict=True):
                _forward_chunk(x, prototypes, gate_weight, z_rows, gate_rows)
                torch.addcmul(x, gate_rows, z_rows, out=h_rows)
        h, z = self._like(h, inputs.x), self._like(z, inputs.x)
        if self.traced:  # The kernel's log-sum-exp has a place among the results.
            return h, z, self._like(gate, inputs.x), h.new_zeros(padded_count(self.n_rows), dtype=torch.float32)
        return h, z, gate, *kept

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        all_z, all_gates, *kept = saved
        all_grad_h, all_grad_z = grad_outputs
        all_grad_h = torch.zeros_like(all_z) if all_grad_h is None else all_grad_h
        prototypes, gate_weight = cast(inputs.prototypes, self.work), cast(inputs.gate_weight, self.work)
        all_grad_x = None if self.chunks.number == 1 else prototypes.new_empty(math.prod(self.chunks), self.dim)

        grad_prototypes = grad_weight = None
        tensors = (inputs.x, all_z, all_gates, all_grad_h, all_grad_z, all_grad_x)
        for x, z, gate, grad_h, grad_z, grad_x in zip(*map(self._chunks, tensors), strict=True):
            grad_gate_logits = torch.ops.aten.sigmoid_backward.default(grad_h * z, gate)
            grad_weight = add_product(grad_weight, torch.cat([x, z], 1).T, grad_gate_logits, self.wide)
            gate_to_x, gate_to_z = product(grad_gate_logits, gate_weight.T).split_with_sizes(self.halves, 1)
            total_grad_z = torch.addcmul(gate_to_z, grad_h, gate)
            if grad_z is not None:
                total_grad_z += grad_z

            assignment = kept[0] if self.keeps_assignment else _assign(x, prototypes)
            grad_scores = product(total_grad_z, prototypes).mul_(assignment)
            grad_scores.addcmul_(assignment, grad_scores.sum(1, keepdim=True), value=-1)
            grad_prototypes = add_product(grad_prototypes, total_grad_z.T, assignment, self.wide)
            grad_prototypes = add_product(grad_prototypes, x.T, grad_scores, self.wide)
            grad_x = add_product(torch.add(grad_h, gate_to_x, out=grad_x), grad_scores, prototypes.T, self.work)
        return self._like(grad_x if all_grad_x is None else all_grad_x, inputs.x), grad_prototypes, grad_weight

    def _chunks(self, x: Tensor | None) -> Sequence[Any]:
        if self.is_own_chunk:
            return [x]
        return self.chunks.split(x if x is None else cast(x if x.ndim == 2 else x.reshape(-1, self.dim), self.work))

    def _like(self, rows: Tensor, x: Tensor) -> Tensor:
        """`rows` in the shape and dtype of x."""
        if self.is_own_chunk:
            return rows
        # Autograd forbids changing a Function's output in place if it is a view, and `data` is none.
        return rows[: self.n_rows].to(x.dtype).view(x.shape).data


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
