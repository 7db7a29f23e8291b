"""Intent fusion in PyTorch, a cache-sized chunk of rows at a time.

Only the last chunk's assignment is kept for backward, so small inputs recompute nothing and large ones
hold no [N, K] matrix.
"""

import torch
from torch import Tensor

from ..precision import product_dtype, sum_dtype
from ..products import add_product, product

CHUNK_ELEMENTS = 1 << 20


def _in_chunks(intents: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    size = max(64, CHUNK_ELEMENTS // intents)
    return [tensors] if tensors[0].shape[0] <= size else list(zip(*(x.split(size) for x in tensors), strict=True))


def _assign(x: Tensor, prototypes: Tensor) -> Tensor:
    scores = product(x, prototypes)
    return torch.softmax(scores, 1, out=scores)


def forward(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> tuple[Tensor, ...]:
    """Returns h, z, the gate and the last chunk's assignment."""
    if (work := product_dtype(x)) != x.dtype:
        h, z, *kept = forward(x.to(work), prototypes.to(work), gate_weight.to(work))
        return h.to(x.dtype), z.to(x.dtype), *kept
    h, z, gate = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
    weight_x, weight_z = gate_weight.chunk(2)
    for x_rows, h_rows, z_rows, gate_rows in _in_chunks(prototypes.shape[1], x, h, z, gate):
        assignment = _assign(x_rows, prototypes)
        product(assignment, prototypes.T, out=z_rows)
        torch.mm(x_rows, weight_x, out=gate_rows).addmm_(z_rows, weight_z).sigmoid_()
        torch.addcmul(x_rows, gate_rows, z_rows, out=h_rows)
    return h, z, gate, assignment


def backward(
    grad_h: Tensor,
    grad_z: Tensor | None,
    x: Tensor,
    prototypes: Tensor,
    gate_weight: Tensor,
    z: Tensor,
    gate: Tensor,
    last_assignment: Tensor,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the prototypes and the gate's weight."""
    work, wide = gate.dtype, sum_dtype(x)
    if work != x.dtype:
        grad_h, x, prototypes, gate_weight, z = (tensor.to(work) for tensor in (grad_h, x, prototypes, gate_weight, z))
    weight_x, weight_z = gate_weight.T.chunk(2, dim=1)
    grad_x = torch.empty_like(x)
    grad_prototypes = grad_weight = None

    chunks = _in_chunks(prototypes.shape[1], x, z, gate, grad_x, grad_h, *([] if grad_z is None else [grad_z]))
    for chunk in chunks:
        x_rows, z_rows, gate_rows, grad_x_rows, grad_h_rows, *grad_z_rows = chunk
        through_gate = grad_h_rows * gate_rows
        into_gate = through_gate * z_rows
        into_gate.addcmul_(into_gate, gate_rows, value=-1)
        into_z = (through_gate.add_(*grad_z_rows) if grad_z_rows else through_gate).addmm_(into_gate, weight_z)
        grad_weight = add_product(grad_weight, torch.cat([x_rows, z_rows], dim=1).T, into_gate, wide)

        assignment = last_assignment if chunk is chunks[-1] else _assign(x_rows, prototypes)
        grad_prototypes = add_product(grad_prototypes, into_z.T, assignment, wide)
        into_scores = product(into_z, prototypes)
        torch._softmax_backward_data(into_scores, assignment, 1, work, grad_input=into_scores)
        grad_prototypes = add_product(grad_prototypes, x_rows.T, into_scores, wide)
        torch.add(product(into_scores, prototypes.T), grad_h_rows, out=grad_x_rows).addmm_(into_gate, weight_x)
    return grad_x, grad_prototypes, grad_weight
