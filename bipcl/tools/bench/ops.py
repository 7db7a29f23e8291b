"""Races each op against its rivals."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .cases import OURS, Case, make_case
from .measure import busy_ms, describe_error, dtype_name, extra_bytes, floor_ms, race
from .memory import TOO_LARGE, is_out_of_memory


def make_call(case: Case, contender: str, backward: bool) -> Callable[[], list[Tensor]]:
    """One pass, which returns the outputs and, with `backward`, the gradients."""
    function = case.contenders[contender]
    inputs = [x.detach().requires_grad_(backward) for x in case.own_inputs.get(contender, case.inputs)]
    incoming: list[Tensor] = []

    def call() -> list[Tensor]:
        result = function(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if not backward:
            return outputs
        if not incoming:
            incoming.extend(map(torch.ones_like, outputs))
        return [*outputs, *torch.autograd.grad(outputs, inputs, incoming)]

    return call


def bench_op(
    op: str, size: dict[str, Any], device: torch.device, dtype: torch.dtype, seconds: float, compiled: bool = True
) -> Iterator[dict[str, Any]]:
    """A row for the forward pass, and one for forward plus backward."""
    case = make_case(op, size, device, dtype)
    too_large = {name: TOO_LARGE for name in case.too_large if compiled or name != "compiled"}
    for passes in range(1, len(case.flops) + 1):
        names = [name for name in case.contenders if compiled or name != "compiled"]
        calls = {name: make_call(case, name, backward=passes == 2) for name in names}
        ours = calls[OURS]()
        expected = {name: None if case.random or name in case.own_inputs else ours[0] for name in names[1:]}
        absent = {name: why for name in expected if (why := why_absent(calls[name], expected[name]))}
        calls = {name: call for name, call in calls.items() if name not in absent}
        traffic = sum(x.nbytes for x in (*case.inputs, *ours)) + passes * case.hidden_bytes
        del ours, expected
        yield {
            "op": op,
            "size": size,
            "dtype": dtype_name(dtype),
            "backward": passes == 2,
            "ms": race(calls, device, seconds),
            "busy_ms": {name: busy_ms(call, device) for name, call in calls.items() if device.type == "cuda"},
            "extra_mib": {name: extra_bytes(call, device) / 2**20 for name, call in calls.items()},
            "floor_ms": floor_ms(sum(case.flops[:passes]), traffic, passes * case.gathered_bytes, device, dtype),
            "absent": too_large | absent,
        }


def why_absent(call: Callable[[], list[Tensor]], expected: Tensor | None) -> str | None:
    """A rival sits out, with the reason on record, if it cannot run here or computes something else."""
    try:
        actual = call()[0]
        is_same = expected is None or _is_close(actual, expected)
    except Exception as error:  # No compiler, no memory, an unsupported dtype: each library has its own error.
        return TOO_LARGE if is_out_of_memory(error) else describe_error(error)
    return None if is_same else "its result differs"


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """A top-k list with too few items is filled up with -inf, which counts as 0 here."""
    actual, expected = (x.detach().float().masked_fill(x.isneginf(), 0) for x in (actual, expected))
    return bool((actual - expected).norm() <= 0.05 * actual.norm())
