"""What each op's GPU route costs the host, forward and backward, against its eager formula. It needs no GPU.

The inputs are so small that the formula is all dispatch too. It prints JSON.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pretend_gpu import pretend_gpu

from bipcl.tools.bench.cases import OURS, make_case
from bipcl.tools.bench.measure import describe_machine, race
from bipcl.tools.bench.ops import make_call

CPU = torch.device("cpu")
SIZES: list[tuple[str, dict[str, Any]]] = [
    ("info_nce", {"n": 4, "d": 64}),
    ("clip", {"n": 4, "d": 64}),
    ("clip", {"n": 16, "d": 192}),  # Wide rows. Their three products really run here.
    ("nt_xent", {"n": 4, "d": 64}),
    ("sampled_softmax", {"n": 4, "m": 4, "d": 64}),
    ("linear_cross_entropy", {"n": 4, "classes": 4, "d": 64}),
    ("intent_fusion", {"n": 4, "d": 64, "k": 16}),
    ("ragged_attention", {"batch": 2, "lengths": "uniform", "longest": 3, "heads": 2, "e": 16}),
    ("add_layer_norm", {"n": 4, "d": 64}),
    ("propagate", {"graph": "toy"}),
    ("perturb", {"n": 4, "d": 64}),
    ("propagate", {"graph": "toy", "rows": 4}),
    ("topk_scores", {"n": 4, "items": 8, "k": 2}),
]


def empty_function() -> Callable[[], Any]:
    """The least that any op in Python costs: an autograd Function that only allocates a loss and two gradients."""

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(a, b)
            return a.new_empty(size=())

        @staticmethod
        def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(map(torch.empty_like, ctx.saved_tensors))

    leaves, seed = [torch.ones(4, 64, requires_grad=True) for _ in range(2)], torch.ones(())
    return lambda: torch.autograd.grad(Empty.apply(*leaves), leaves, seed)


def measure(op: str, size: dict[str, Any], launched: list[str]) -> dict[str, Any]:
    case = make_case(op, size, CPU, torch.float32)
    # Naming the backend skips the trial, which garbage would fail.
    case.contenders[OURS] = partial(case.contenders[OURS], backend="triton")
    ours, formula = (make_call(case, name, backward=len(case.flops) > 1) for name in list(case.contenders)[:2])
    calls = {OURS: ours, "eager": formula, "empty": empty_function()}
    launched.clear()
    for call in calls.values():
        call()
    launches = len(launched)
    microseconds = {name: round(1000 * ms, 1) for name, ms in race(calls, CPU, seconds=0.5, rounds=41).items()}
    print(op, size, microseconds, f"{microseconds['eager'] / microseconds[OURS]:.2f}×", file=sys.stderr)
    return {"op": op, "size": size, "launches": launches, "microseconds": microseconds}


def main() -> None:
    torch.set_num_threads(1)
    with pretend_gpu() as launched:
        rows = [measure(op, size, launched) for op, size in SIZES]
    print(json.dumps(describe_machine(CPU) | {"host": rows}, indent=1))


if __name__ == "__main__":
    main()
