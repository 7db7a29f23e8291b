"""Intent fusion in PyTorch, a cache-sized chunk of rows at a time.

Backward recomputes each chunk's assignment, unless there is only one chunk, so no large [N, K] matrix is held.
"""

import torch
from torch import Tensor

from ..precision import product_dtype, sum_dtype
from ..products import add_product, product

SMALL_ELEMENTS = 1 << 18
CHUNK_BYTES = 1 << 21
GPU_CHUNK_BYTES = 1 << 27


def is_small(x: Tensor, intents: int) -> bool:
    """Whether the number of Python calls decides the time, so that the formula itself is fastest."""
    small = SMALL_ELEMENTS if x.is_cpu else GPU_CHUNK_BYTES // 8
    return x.numel() // x.shape[-1] * intents <= small and product_dtype(x) == x.dtype


def _in_chunks(intents: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    size = max(64, (CHUNK_BYTES if tensors[0].is_cpu else GPU_CHUNK_BYTES) // (intents * tensors[0].element_size()))
    return [tensors] if tensors[0].shape[0] <= size else list(zip(*(x.split(size) for x in tensors), strict=True))


def _scores(rows: Tensor, prototypes: Tensor, room: Tensor | None) -> Tensor:
    """rows P, written over the previous chunk's."""
    return torch.mm(rows, prototypes, out=None if room is None else room[: rows.shape[0]])


def _assign(x: Tensor, prototypes: Tensor, room: Tensor | None) -> Tensor:
    scores = _scores(x, prototypes, room)
    return torch.softmax(scores, 1, out=scores)


def allocate(x: Tensor) -> list[Tensor]:
    """h, z and the gate."""
    return [torch.empty_like(x), torch.empty_like(x), torch.empty_like(x, dtype=product_dtype(x))]


def forward(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> list[Tensor]:
    """Returns those, and the assignment if it is one chunk."""
    if (work := product_dtype(x)) != x.dtype:
        h, z, *kept = forward(x.to(work), prototypes.to(work), gate_weight.to(work))
        return [h.to(x.dtype), z.to(x.dtype), *kept]
    h, z, gate = allocate(x)
    (weight_x, weight_z), assignment = gate_weight.chunk(2), None
    chunks = _in_chunks(prototypes.shape[1], x, h, z, gate)
    for x_rows, h_rows, z_rows, gate_rows in chunks:
        assignment = _assign(x_rows, prototypes, assignment)
        product(assignment, prototypes.T, out=z_rows)
        torch.mm(x_rows, weight_x, out=gate_rows).addmm_(z_rows, weight_z).sigmoid_()
        torch.addcmul(x_rows, gate_rows, z_rows, out=h_rows)
    return [h, z, gate, assignment] if assignment is not None and len(chunks) == 1 else [h, z, gate]


def backward(
    grad_h: Tensor,
    grad_z: Tensor | None,
    x: Tensor,
    prototypes: Tensor,
    gate_weight: Tensor,
    z: Tensor,
    gate: Tensor,
    kept_assignment: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the prototypes and the gate's weight."""
    work, wide = gate.dtype, sum_dtype(x)
    if work != x.dtype:
        grad_h, x, prototypes, gate_weight, z = (tensor.to(work) for tensor in (grad_h, x, prototypes, gate_weight, z))
    weight_x, weight_z = gate_weight.T.chunk(2, dim=1)
    grad_x = torch.empty_like(x)
    grad_prototypes = grad_weight = assignment = into_scores = None

    chunks = _in_chunks(prototypes.shape[1], x, z, gate, grad_x, grad_h, *([] if grad_z is None else [grad_z]))
    for x_rows, z_rows, gate_rows, grad_x_rows, grad_h_rows, *grad_z_rows in chunks:
        through_gate = grad_h_rows * gate_rows
        into_gate = through_gate * z_rows
        into_gate.addcmul_(into_gate, gate_rows, value=-1)
        into_z = (through_gate.add_(*grad_z_rows) if grad_z_rows else through_gate).addmm_(into_gate, weight_z)
        grad_weight = add_product(grad_weight, torch.cat([x_rows, z_rows], dim=1).T, into_gate, wide)

        assignment = _assign(x_rows, prototypes, assignment) if kept_assignment is None else kept_assignment
        grad_prototypes = add_product(grad_prototypes, into_z.T, assignment, wide)
        into_scores = _scores(into_z, prototypes, into_scores)
        torch._softmax_backward_data(into_scores, assignment, 1, work, grad_input=into_scores)
        grad_prototypes = add_product(grad_prototypes, x_rows.T, into_scores, wide)
        torch.add(product(into_scores, prototypes.T), grad_h_rows, out=grad_x_rows).addmm_(into_gate, weight_x)
    return grad_x, grad_prototypes, grad_weight
