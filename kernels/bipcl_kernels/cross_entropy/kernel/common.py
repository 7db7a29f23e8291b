"""Device functions that the losses' kernels share. A pointer is None where a loss has no such tensor."""

import triton
import triton.language as tl


@triton.jit
def logit_scale(temperature_ptr: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """1 / temperature."""
    if temperature_ptr is not None:
        scale = 1 / tl.load(temperature_ptr).to(tl.float32)
    return scale


@triton.jit
def loss_weight(
    grad_loss_ptr: tl.tensor, normalizer_ptr: tl.tensor, group: tl.tensor, groups_per_loss: tl.tensor
) -> tl.tensor:
    """The weight that all rows of `group` share in the backward pass."""
    weight = tl.full(group.shape, 1.0, tl.float32)
    if grad_loss_ptr is not None:
        weight *= tl.load(grad_loss_ptr + group // groups_per_loss)
    if normalizer_ptr is not None:
        weight *= tl.load(normalizer_ptr + group // groups_per_loss)
    return weight


@triton.jit
def is_last_to_finish(counter_ptr: tl.tensor, n_programs: tl.tensor) -> tl.tensor:
    """True in one of the `n_programs` that share a counter, which then sees what they have all stored.

    Nobody waits, and the counter is left at 0. The last program adds the others' sums in a fixed order, so a reduction
    takes no launch of its own and still repeats bit for bit.
    """
    tl.debug_barrier()  # All of this program's stores come before its arrival.
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel") == n_programs - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, is_last)
    return is_last


@triton.jit
def sum_of(values_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The sum of values that other programs of this launch have stored."""
    total = tl.zeros([512], tl.float32)
    for start in range(0, count, 512):
        index = start + tl.arange(0, 512)
        total += tl.load(values_ptr + index, index < count, other=0.0, volatile=True)
    return tl.sum(total)
