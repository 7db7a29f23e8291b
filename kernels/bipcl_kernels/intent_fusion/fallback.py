"""Intent fusion in PyTorch, a cache-sized chunk of rows at a time.

Only the last chunk's assignment is kept for backward, so small inputs recompute nothing and large ones
hold no [N, K] matrix.
"""

import torch
from torch import Tensor

from ..precision import add_product, product_dtype, sum_dtype

CHUNK_ELEMENTS = 1 << 19


def _chunks(rows: int, intents: int) -> list[slice]:
    size = max(64, CHUNK_ELEMENTS // intents)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def _assign(x: Tensor, prototypes: Tensor) -> Tensor:
    scores = x @ prototypes
    return torch.softmax(scores, 1, out=scores)  # type: ignore[call-overload]


def forward(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns h, z, the gate and the last chunk's assignment."""
    dtype, work = x.dtype, product_dtype(x)
    x, prototypes = x.to(work), prototypes.to(work)
    weight_x, weight_z = gate_weight.to(work).chunk(2)
    h, z, gate = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
    for rows in _chunks(len(x), prototypes.shape[1]):
        x_rows = x[rows]
        assignment = _assign(x_rows, prototypes)
        z_rows = torch.mm(assignment, prototypes.T, out=z[rows])
        gate_rows = torch.mm(x_rows, weight_x, out=gate[rows]).addmm_(z_rows, weight_z).sigmoid_()
        torch.addcmul(x_rows, gate_rows, z_rows, out=h[rows])
    return h.to(dtype), z.to(dtype), gate, assignment


def backward(
    grad_h: Tensor,
    grad_z: Tensor | None,
    x: Tensor,
    prototypes: Tensor,
    gate_weight: Tensor,
    z: Tensor,
    gate: Tensor,
    last_assignment: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of x, the prototypes and the gate's weight."""
    work = gate.dtype
    grad_h, x, prototypes, z = grad_h.to(work), x.to(work), prototypes.to(work), z.to(work)
    weight_x, weight_z = gate_weight.to(work).T.chunk(2, dim=1)
    grad_x = torch.empty_like(x)
    grad_prototypes = torch.zeros_like(prototypes, dtype=sum_dtype(x))
    grad_weight = torch.zeros_like(gate_weight, dtype=sum_dtype(x))
    grad_weight_x, grad_weight_z = grad_weight.chunk(2)

    for rows in _chunks(len(x), prototypes.shape[1]):
        x_rows, z_rows, gate_rows, grad_h_rows = x[rows], z[rows], gate[rows], grad_h[rows]
        into_gate = torch.ops.aten.sigmoid_backward(grad_h_rows * z_rows, gate_rows)
        into_z = (into_gate @ weight_z).addcmul_(grad_h_rows, gate_rows)
        if grad_z is not None:
            into_z += grad_z[rows]
        add_product(grad_weight_x, x_rows.T, into_gate)
        add_product(grad_weight_z, z_rows.T, into_gate)

        assignment = last_assignment if rows.stop >= len(x) else _assign(x_rows, prototypes)
        add_product(grad_prototypes, into_z.T, assignment)
        into_scores = into_z @ prototypes
        torch._softmax_backward_data(into_scores, assignment, 1, work, grad_input=into_scores)
        add_product(grad_prototypes, x_rows.T, into_scores)
        torch.addmm(grad_h_rows, into_gate, weight_x, out=grad_x[rows]).addmm_(into_scores, prototypes.T)
    return grad_x, grad_prototypes, grad_weight
