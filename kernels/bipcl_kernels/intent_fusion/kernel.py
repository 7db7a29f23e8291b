"""Intent fusion in Triton: z = softmax(x P) Pᵀ, gate = sigmoid(x Wx + z Wz), h = x + gate ⊙ z.

x is [N, d], P is [d, K], and W = [Wx; Wz] is [2d, d]. The [N, K] assignment lives only in registers:
forward keeps each row's log-sum-exp, and backward recomputes the tiles from it. Nothing uses atomics, so
results repeat bit for bit. Vectors with a value for each row are padded to ROW_UNIT.

K is never a compile-time constant: with K = 1 folded in, the ptxas of triton 3.6 and 3.7 builds a wrong gate on Hopper.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tilings
from ..launch import Launch, Launcher, Pointer, Workspace, empty_like, kernel
from ..op import Gradients, Plan, Request
from ..tiles import (
    LOG2_E,
    block_of,
    ceil_div,
    known_multiple,
    load_tile,
    matmul_options,
    padded_size,
    split_loop,
    store_tile,
)
from ..tilings import padded_count
from .inputs import Inputs, intent_unit


@triton.jit
def _scores(x: tl.tensor, prototypes: tl.tensor, is_intent: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """x P in base-2 units; -inf in the lanes past K."""
    return tl.where(is_intent[None, :], tl.dot(x, prototypes, input_precision=PRECISION) * LOG2_E, -float("inf"))


@kernel
def fusion_forward(
    x_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    h_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    n_rows: tl.int32,
    n_intents: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    INTENT_UNIT: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows. It streams the prototypes through an online softmax, then the gate's columns."""
    n_intents = known_multiple(n_intents, INTENT_UNIT)
    rows = block_of(tl.program_id(0), BLOCK_M)
    features = tl.arange(0, BLOCK_D)
    is_row, is_feature = rows < n_rows, features < DIM
    x = load_tile(x_ptr, rows, is_row, features, DIM)

    row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in tl.range(0, n_intents, BLOCK_N, num_stages=STAGES):
        intents = start + tl.arange(0, BLOCK_N)
        prototypes = load_tile(prototypes_ptr, features, is_feature, intents, n_intents)
        scores = _scores(x, prototypes, intents < n_intents, PRECISION)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        decay, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
        sum_exp = sum_exp * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(x.dtype), tl.trans(prototypes), acc * decay[:, None], input_precision=PRECISION)
        row_max = new_max
    z = (acc / sum_exp[:, None]).to(x.dtype)
    store_tile(z_ptr, rows, is_row, features, DIM, z)
    tl.store(lse_ptr + rows, row_max + tl.log2(sum_exp), rows < padded_size(n_rows))

    # A wide W does not fit shared memory, so it goes by in column blocks, and slices of x and z are read back.
    COLUMNS: tl.constexpr = min(BLOCK_D, BLOCK_N)
    if COLUMNS < BLOCK_D:
        tl.debug_barrier()
    for start in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = start + tl.arange(0, COLUMNS)
        weight_x = load_tile(weight_ptr, features, is_feature, columns, DIM)
        weight_z = load_tile(weight_ptr + DIM * DIM, features, is_feature, columns, DIM)
        gate = tl.dot(x, weight_x, input_precision=PRECISION)
        gate = tl.sigmoid(tl.dot(z, weight_z, gate, input_precision=PRECISION))
        x_part = x if COLUMNS == BLOCK_D else load_tile(x_ptr, rows, is_row, columns, DIM)
        z_part = z if COLUMNS == BLOCK_D else load_tile(z_ptr, rows, is_row, columns, DIM)
        store_tile(gate_ptr, rows, is_row, columns, DIM, gate)
        store_tile(h_ptr, rows, is_row, columns, DIM, x_part.to(tl.float32) + gate * z_part.to(tl.float32))


@kernel
def fusion_backward_rows(
    x_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_h_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_gate_logits_ptr: tl.tensor,
    total_grad_z_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    n_grad_z_rows: tl.int32,
    n_rows: tl.int32,
    n_intents: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    INTENT_UNIT: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows. It writes their gradient, and those of the gate's logits and of z.

    `delta` is each row's Σ grad_z ⊙ z, which softmax's backward subtracts.
    """
    n_intents = known_multiple(n_intents, INTENT_UNIT)
    rows = block_of(tl.program_id(0), BLOCK_M)
    features = tl.arange(0, BLOCK_D)
    is_row, is_feature = rows < n_rows, features < DIM
    dtype = x_ptr.dtype.element_ty

    grad_x = load_tile(grad_h_ptr, rows, is_row, features, DIM).to(tl.float32)
    grad_z = grad_x * load_tile(gate_ptr, rows, is_row, features, DIM).to(tl.float32)
    grad_z += load_tile(grad_z_ptr, rows, rows < n_grad_z_rows, features, DIM).to(tl.float32)
    COLUMNS: tl.constexpr = min(BLOCK_D, BLOCK_N)
    for start in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = start + tl.arange(0, COLUMNS)
        gate = load_tile(gate_ptr, rows, is_row, columns, DIM).to(tl.float32)
        grad_gate_logits = gate * (1 - gate) * load_tile(grad_h_ptr, rows, is_row, columns, DIM).to(tl.float32)
        grad_gate_logits = (grad_gate_logits * load_tile(z_ptr, rows, is_row, columns, DIM).to(tl.float32)).to(dtype)
        store_tile(grad_gate_logits_ptr, rows, is_row, columns, DIM, grad_gate_logits)
        weight_x = load_tile(weight_ptr, features, is_feature, columns, DIM)
        weight_z = load_tile(weight_ptr + DIM * DIM, features, is_feature, columns, DIM)
        grad_x = tl.dot(grad_gate_logits, tl.trans(weight_x), grad_x, input_precision=PRECISION)
        grad_z = tl.dot(grad_gate_logits, tl.trans(weight_z), grad_z, input_precision=PRECISION)
    grad_z = grad_z.to(dtype)
    delta = tl.sum(grad_z.to(tl.float32) * load_tile(z_ptr, rows, is_row, features, DIM).to(tl.float32), 1)
    store_tile(total_grad_z_ptr, rows, is_row, features, DIM, grad_z)
    tl.store(delta_ptr + rows, delta, rows < padded_size(n_rows))

    x = load_tile(x_ptr, rows, is_row, features, DIM)
    lse = tl.load(lse_ptr + rows, is_row, other=0.0)
    for start in tl.range(0, n_intents, BLOCK_N, num_stages=STAGES):
        intents = start + tl.arange(0, BLOCK_N)
        prototypes = load_tile(prototypes_ptr, features, is_feature, intents, n_intents)
        assignment = tl.exp2(_scores(x, prototypes, intents < n_intents, PRECISION) - lse[:, None])
        grad_scores = assignment * (tl.dot(grad_z, prototypes, input_precision=PRECISION) - delta[:, None])
        grad_x = tl.dot(grad_scores.to(dtype), tl.trans(prototypes), grad_x, input_precision=PRECISION)
    store_tile(grad_x_ptr, rows, is_row, features, DIM, grad_x)


@kernel
def fusion_backward_weights(
    x_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    z_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_gate_logits_ptr: tl.tensor,
    total_grad_z_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    n_rows: tl.int32,
    n_intents: tl.int32,
    steps: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    INTENT_UNIT: tl.constexpr,
) -> None:
    """A program owns BLOCK_M columns of P, Wx or Wz, and sums their gradient over one part of the rows.

    Each part has a line of `parts`, which holds the three gradients one after the other. Tiles are
    transposed, so that the assignment is a product's left operand, which can stay in registers.
    """
    n_intents = known_multiple(n_intents, INTENT_UNIT)
    block, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    features = tl.arange(0, BLOCK_D)
    is_feature = features < DIM
    first = part * steps * BLOCK_N
    last = tl.minimum(first + steps * BLOCK_N, n_rows)
    padded_last = padded_size(last)
    parts_ptr += part * DIM * (n_intents + 2 * DIM)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    intent_blocks = tl.cdiv(n_intents, BLOCK_M)
    if block < intent_blocks:
        intents = block * BLOCK_M + tl.arange(0, BLOCK_M)
        prototypes = tl.trans(load_tile(prototypes_ptr, features, is_feature, intents, n_intents))
        for start in tl.range(first, last, BLOCK_N, num_stages=STAGES):
            rows = start + tl.arange(0, BLOCK_N)
            x = load_tile(x_ptr, rows, rows < last, features, DIM)
            grad_z = load_tile(total_grad_z_ptr, rows, rows < last, features, DIM)
            lse = tl.load(lse_ptr + rows, rows < padded_last, other=0.0)
            delta = tl.load(delta_ptr + rows, rows < padded_last, other=0.0)
            # Lanes past K may overflow. They mix with no other lane, and are not stored.
            assignment = tl.exp2(tl.dot(prototypes, tl.trans(x), input_precision=PRECISION) * LOG2_E - lse[None, :])
            acc = tl.dot(assignment.to(x.dtype), grad_z, acc, input_precision=PRECISION)
            grad_scores = assignment * (
                tl.dot(prototypes, tl.trans(grad_z), input_precision=PRECISION) - delta[None, :]
            )
            acc = tl.dot(grad_scores.to(x.dtype), x, acc, input_precision=PRECISION)
        store_tile(parts_ptr, features, is_feature, intents, n_intents, tl.trans(acc))
    else:
        half = (block - intent_blocks) % 2
        columns = (block - intent_blocks) // 2 * BLOCK_M + tl.arange(0, BLOCK_M)
        source_ptr = x_ptr if half == 0 else z_ptr
        for start in range(first, last, BLOCK_N):
            rows = start + tl.arange(0, BLOCK_N)
            source = load_tile(source_ptr, rows, rows < last, features, DIM)
            grad_gate_logits = load_tile(grad_gate_logits_ptr, rows, rows < last, columns, DIM)
            acc = tl.dot(tl.trans(grad_gate_logits), source, acc, input_precision=PRECISION)
        store_tile(parts_ptr + DIM * (n_intents + half * DIM), features, is_feature, columns, DIM, tl.trans(acc))


class KernelPlan(Plan):
    def __init__(self, inputs: Inputs, request: Request) -> None:
        x, (dim, n_intents) = inputs.x, inputs.prototypes.shape
        n_rows = math.prod(x.shape[:-1])
        forward, by_rows, by_weights = (
            matmul_options(x, tilings.choose(name, x))
            for name in ("fusion_forward", "fusion_backward_rows", "fusion_backward_weights")
        )
        column_blocks = ceil_div(n_intents, by_weights["BLOCK_M"]) + 2 * ceil_div(dim, by_weights["BLOCK_M"])
        split = split_loop(n_rows, by_weights["BLOCK_N"], column_blocks, x.device)
        self.weight_sizes = [dim * n_intents, 2 * dim * dim]
        self.n_parts, self.parts_size = split.parts, split.parts * sum(self.weight_sizes)
        self.padded_rows = padded_count(n_rows)

        # The compiler is promised the gate and the log-sum-exp as tensors of their own.
        self.traced = request.traced
        state = ("gate", "lse") if self.traced else ("workspace",)
        self.workspace = Workspace("workspace", x.device)
        self.scratch = self.workspace.or_own(2 * x.nbytes if request.needs_gradient and not self.traced else math.inf)
        names = ("x", "prototypes", "h", "z", "grad_h", "grad_z", "grad_x")
        arguments = {f"{name}_ptr": Pointer(name, x.dtype) for name in names} | {
            "weight_ptr": Pointer("gate_weight", x.dtype),
            "gate_ptr": Pointer("gate", x.dtype) if self.traced else self.workspace.reserve(n_rows * dim, x.dtype),
            "lse_ptr": Pointer("lse", torch.float32) if self.traced else self.workspace.reserve(self.padded_rows),
            "grad_gate_logits_ptr": self.scratch.reserve(n_rows * dim, x.dtype),
            "total_grad_z_ptr": self.scratch.reserve(n_rows * dim, x.dtype),
            "delta_ptr": self.scratch.reserve(self.padded_rows),
            "parts_ptr": Pointer("parts", torch.float32),
            "n_rows": n_rows,
            "n_intents": n_intents,
            "steps": split.steps,
            "INTENT_UNIT": intent_unit(n_intents),
        }
        weights = Launch(fusion_backward_weights, (column_blocks, split.parts), arguments | by_weights)

        def backward(has_grad_z: bool) -> Launcher:
            grid, own = (ceil_div(n_rows, by_rows["BLOCK_M"]),), {"n_grad_z_rows": n_rows * has_grad_z}
            names = (*Inputs._fields, "z", *state, "grad_h", "grad_z", "scratch", "grad_x", "parts")
            return Launcher(x.device, names, [Launch(fusion_backward_rows, grid, arguments | by_rows | own), weights])

        self.launch_backward, self.launch_backward_of_h = backward(has_grad_z=True), backward(has_grad_z=False)
        self.launch_forward = Launcher(
            x.device,
            (*Inputs._fields, "h", "z", *state),
            [Launch(fusion_forward, (ceil_div(n_rows, forward["BLOCK_M"]),), arguments | forward)],
            upcoming=self.launch_backward.launches if request.needs_gradient else (),
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        h = empty_like(inputs.x)
        results: tuple[Tensor, ...]
        if self.traced:
            results = h, torch.empty_like(h), torch.empty_like(h), h.new_empty(self.padded_rows, dtype=torch.float32)
        else:
            results = h, torch.empty_like(h), self.workspace.allocate()
        self.launch_forward(*inputs, *results)
        return results

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]) -> Gradients:
        x, prototypes, gate_weight = inputs
        grad_h, grad_z = grad_outputs
        launch = self.launch_backward
        if grad_h is None:
            grad_h = torch.zeros_like(x)
        if grad_z is None:
            launch, grad_z = self.launch_backward_of_h, grad_h  # That launch reads none of it.
        grad_x, parts = empty_like(x), torch.empty(self.parts_size, dtype=torch.float32, device=x.device)
        scratch = None if self.scratch is self.workspace else self.scratch.allocate()
        launch(*inputs, *saved, grad_h, grad_z, scratch, grad_x, parts)
        sums = parts if self.n_parts == 1 else parts.view(self.n_parts, -1).sum(0)
        grad_prototypes, grad_weight = sums.split_with_sizes(self.weight_sizes)
        return grad_x, grad_prototypes.view_as(prototypes), grad_weight.view_as(gate_weight)
