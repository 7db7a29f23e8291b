"""Intent fusion in Triton: z = softmax(x P) Pᵀ, gate = sigmoid(x Wx + z Wz), h = x + gate ⊙ z.

x is [N, d], P is [d, K], and W = [Wx; Wz] is [2d, d]. The [N, K] assignment lives only in registers:
forward keeps each row's log-sum-exp, and backward recomputes the tiles from it. Nothing uses atomics, so
results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import LOG2_E, block_of, ceil_div, launch, load_tile, matmul_options, split_loop, store_tile


@triton.jit
def _scores(x: tl.tensor, prototypes: tl.tensor, is_intent: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """x P in base-2 units; -inf in the lanes past K."""
    return tl.where(is_intent[None, :], tl.dot(x, prototypes, input_precision=PRECISION) * LOG2_E, -float("inf"))


@triton.jit
def fusion_forward(
    x_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    h_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_intents: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns OWNED rows. It streams the prototypes through an online softmax, then the gate's columns."""
    rows, features = block_of(tl.program_id(0), OWNED), tl.arange(0, WIDTH)
    is_row, is_feature = rows < n_rows, features < DIM
    x = load_tile(x_ptr, rows, is_row, features, DIM)

    peak = tl.full([OWNED], -float("inf"), tl.float32)
    mass = tl.zeros([OWNED], tl.float32)
    mix = tl.zeros([OWNED, WIDTH], tl.float32)
    for start in tl.range(0, n_intents, STREAMED, num_stages=STAGES):
        intents = start + tl.arange(0, STREAMED)
        prototypes = load_tile(prototypes_ptr, features, is_feature, intents, n_intents)
        scores = _scores(x, prototypes, intents < n_intents, PRECISION)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        mass = mass * decay + tl.sum(weights, 1)
        mix = tl.dot(weights.to(x.dtype), tl.trans(prototypes), mix * decay[:, None], input_precision=PRECISION)
        peak = new_peak
    z = (mix / mass[:, None]).to(x.dtype)
    store_tile(z_ptr, rows, is_row, features, DIM, z)
    tl.store(lse_ptr + rows, peak + tl.log2(mass), is_row)

    # A wide W does not fit shared memory, so it goes by in column blocks, and slices of x and z are read back.
    COLUMNS: tl.constexpr = min(WIDTH, STREAMED)
    if COLUMNS < WIDTH:
        tl.debug_barrier()
    for start in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = start + tl.arange(0, COLUMNS)
        weight_x = load_tile(weight_ptr, features, is_feature, columns, DIM)
        weight_z = load_tile(weight_ptr + DIM * DIM, features, is_feature, columns, DIM)
        gate = tl.dot(x, weight_x, input_precision=PRECISION)
        gate = tl.sigmoid(tl.dot(z, weight_z, gate, input_precision=PRECISION))
        x_part = x if COLUMNS == WIDTH else load_tile(x_ptr, rows, is_row, columns, DIM)
        z_part = z if COLUMNS == WIDTH else load_tile(z_ptr, rows, is_row, columns, DIM)
        store_tile(gate_ptr, rows, is_row, columns, DIM, gate)
        store_tile(h_ptr, rows, is_row, columns, DIM, x_part.to(tl.float32) + gate * z_part.to(tl.float32))


@triton.jit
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
    into_gate_ptr: tl.tensor,
    into_z_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_intents: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns OWNED rows. It writes their gradient, and what flows into the gate's logits and into z.

    `delta` is each row's Σ into_z ⊙ z, which softmax's backward subtracts.
    """
    rows, features = block_of(tl.program_id(0), OWNED), tl.arange(0, WIDTH)
    is_row, is_feature = rows < n_rows, features < DIM
    dtype = x_ptr.dtype.element_ty

    grad_x = load_tile(grad_h_ptr, rows, is_row, features, DIM).to(tl.float32)
    into_z = grad_x * load_tile(gate_ptr, rows, is_row, features, DIM).to(tl.float32)
    if grad_z_ptr is not None:
        into_z += load_tile(grad_z_ptr, rows, is_row, features, DIM).to(tl.float32)
    COLUMNS: tl.constexpr = min(WIDTH, STREAMED)
    for start in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = start + tl.arange(0, COLUMNS)
        gate = load_tile(gate_ptr, rows, is_row, columns, DIM).to(tl.float32)
        into_gate = gate * (1 - gate) * load_tile(grad_h_ptr, rows, is_row, columns, DIM).to(tl.float32)
        into_gate = (into_gate * load_tile(z_ptr, rows, is_row, columns, DIM).to(tl.float32)).to(dtype)
        store_tile(into_gate_ptr, rows, is_row, columns, DIM, into_gate)
        weight_x = load_tile(weight_ptr, features, is_feature, columns, DIM)
        weight_z = load_tile(weight_ptr + DIM * DIM, features, is_feature, columns, DIM)
        grad_x = tl.dot(into_gate, tl.trans(weight_x), grad_x, input_precision=PRECISION)
        into_z = tl.dot(into_gate, tl.trans(weight_z), into_z, input_precision=PRECISION)
    into_z = into_z.to(dtype)
    delta = tl.sum(into_z.to(tl.float32) * load_tile(z_ptr, rows, is_row, features, DIM).to(tl.float32), 1)
    store_tile(into_z_ptr, rows, is_row, features, DIM, into_z)
    tl.store(delta_ptr + rows, delta, is_row)

    x = load_tile(x_ptr, rows, is_row, features, DIM)
    lse = tl.load(lse_ptr + rows, is_row, other=0.0)
    for start in tl.range(0, n_intents, STREAMED, num_stages=STAGES):
        intents = start + tl.arange(0, STREAMED)
        prototypes = load_tile(prototypes_ptr, features, is_feature, intents, n_intents)
        assignment = tl.exp2(_scores(x, prototypes, intents < n_intents, PRECISION) - lse[:, None])
        into_scores = assignment * (tl.dot(into_z, prototypes, input_precision=PRECISION) - delta[:, None])
        grad_x = tl.dot(into_scores.to(dtype), tl.trans(prototypes), grad_x, input_precision=PRECISION)
    store_tile(grad_x_ptr, rows, is_row, features, DIM, grad_x)


@triton.jit
def fusion_backward_weights(
    x_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    z_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    into_gate_ptr: tl.tensor,
    into_z_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_intents: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns OWNED columns of P, Wx or Wz, and sums their gradient over one span of rows.

    Each span has a line of `partial`, which holds the three gradients one after the other. Tiles are
    transposed, so that the assignment is a product's left operand, which can stay in registers.
    """
    block, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    features = tl.arange(0, WIDTH)
    is_feature = features < DIM
    first, last = part * span, tl.minimum(part * span + span, n_rows)
    partial_ptr += part * DIM * (n_intents + 2 * DIM)
    total = tl.zeros([OWNED, WIDTH], tl.float32)

    intent_blocks = tl.cdiv(n_intents, OWNED)
    if block < intent_blocks:
        intents = block * OWNED + tl.arange(0, OWNED)
        prototypes = tl.trans(load_tile(prototypes_ptr, features, is_feature, intents, n_intents))
        for start in tl.range(first, last, STREAMED, num_stages=STAGES):
            rows = start + tl.arange(0, STREAMED)
            x = load_tile(x_ptr, rows, rows < last, features, DIM)
            into_z = load_tile(into_z_ptr, rows, rows < last, features, DIM)
            lse = tl.load(lse_ptr + rows, rows < last, other=0.0)
            delta = tl.load(delta_ptr + rows, rows < last, other=0.0)
            # Lanes past K may overflow. They mix with no other lane, and are not stored.
            assignment = tl.exp2(tl.dot(prototypes, tl.trans(x), input_precision=PRECISION) * LOG2_E - lse[None, :])
            total = tl.dot(assignment.to(x.dtype), into_z, total, input_precision=PRECISION)
            into_scores = assignment * (
                tl.dot(prototypes, tl.trans(into_z), input_precision=PRECISION) - delta[None, :]
            )
            total = tl.dot(into_scores.to(x.dtype), x, total, input_precision=PRECISION)
        store_tile(partial_ptr, features, is_feature, intents, n_intents, tl.trans(total))
    else:
        half = (block - intent_blocks) % 2
        columns = (block - intent_blocks) // 2 * OWNED + tl.arange(0, OWNED)
        source_ptr = x_ptr if half == 0 else z_ptr
        for start in range(first, last, STREAMED):
            rows = start + tl.arange(0, STREAMED)
            source = load_tile(source_ptr, rows, rows < last, features, DIM)
            into_gate = load_tile(into_gate_ptr, rows, rows < last, columns, DIM)
            total = tl.dot(tl.trans(into_gate), source, total, input_precision=PRECISION)
        store_tile(partial_ptr + DIM * (n_intents + half * DIM), features, is_feature, columns, DIM, tl.trans(total))


def allocate(x: Tensor) -> list[Tensor]:
    """h, z, the gate and each row's log-sum-exp."""
    return [*(torch.empty_like(x) for _ in range(3)), x.new_empty(x.shape[0], dtype=torch.float32)]


def forward(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> list[Tensor]:
    n_rows, options, results = x.shape[0], matmul_options(x), allocate(x)
    grid = (ceil_div(n_rows, options["OWNED"]),)
    launch(fusion_forward, grid, x, prototypes, gate_weight, *results, n_rows, prototypes.shape[1], **options)
    return results


def backward(
    grad_h: Tensor,
    grad_z: Tensor | None,
    x: Tensor,
    prototypes: Tensor,
    gate_weight: Tensor,
    z: Tensor,
    gate: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of x, the prototypes and the gate's weight."""
    (n_rows, dim), n_intents, options = x.shape, prototypes.shape[1], matmul_options(x)
    owned = options["OWNED"]
    grad_x = torch.empty_like(x)
    incoming = (grad_h.contiguous(), None if grad_z is None else grad_z.contiguous())
    flows = (torch.empty_like(x), torch.empty_like(x), torch.empty_like(lse))
    arguments = (x, prototypes, gate_weight, z, gate, lse, *incoming, grad_x, *flows, n_rows, n_intents)
    launch(fusion_backward_rows, (ceil_div(n_rows, owned),), *arguments, **options)

    blocks = ceil_div(n_intents, owned) + 2 * ceil_div(dim, owned)
    parts, span = split_loop(n_rows, options["STREAMED"], blocks, x.device)
    partial = lse.new_empty(parts, dim * (n_intents + 2 * dim))
    sizes = (n_rows, n_intents, span)
    launch(fusion_backward_weights, (blocks, parts), x, prototypes, z, lse, *flows, partial, *sizes, **options)
    grad_prototypes, grad_weight = partial.sum(0).to(x.dtype).split([dim * n_intents, 2 * dim * dim])
    return grad_x, grad_prototypes.view_as(prototypes), grad_weight.view_as(gate_weight)
