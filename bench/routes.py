"""Races each special route of the CPU's fallbacks against its neighbour, which a changed constant makes the op take.

    python bench/routes.py [OP …] > bench/results/cpu-routes.json

A route is kept only if it is a fifth faster at a size that people use.
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import bipcl_kernels as bk
from bipcl.tools.bench.cases import OURS, Case, make_case
from bipcl.tools.bench.measure import describe_machine, race
from bipcl.tools.bench.ops import make_call
from bipcl_kernels import compat
from bipcl_kernels.op import Op

CPU = torch.device("cpu")
NEVER = 1 << 60


class Route(NamedTuple):
    name: str
    op: str
    size: dict[str, Any]
    neighbour: dict[str, Any]
    """What to change for it, by module and name."""
    dtype: torch.dtype = torch.float32
    change: Callable[[Case], None] | None = None
    """For a call that the op's usual case does not make."""


def mostly_padding(case: Case) -> None:
    x, weight = case.inputs
    target = torch.randint(len(weight), (len(x),)).where(torch.rand(len(x)) < 0.2, -100)
    case.contenders[OURS] = lambda x, weight: bk.linear_cross_entropy(x, weight, target)


def as_two_losses(a: torch.Tensor, b: torch.Tensor, temperature: Any, symmetric: bool) -> torch.Tensor:
    return (INFO_NCE(a, b, temperature) + INFO_NCE(b, a, temperature)) / 2


def looked_up_late(case: Case) -> None:
    case.contenders[OURS] = lambda *inputs: bk.info_nce(*inputs, symmetric=True)


def stand_ins(*names: str) -> dict[str, Any]:
    return {f"compat:{name}": compat.STAND_INS[name] for name in names}


INFO_NCE = bk.info_nce
CLASSES = {"n": 4096, "classes": 12_101, "d": 64}
BEAUTY = {"batch": 768, "lengths": "beauty", "longest": 20, "heads": 4, "e": 16}
FULL = {"batch": 128, "lengths": "full", "longest": 50, "heads": 2, "e": 32, "causal": True}
NO_FORMULA = {"cross_entropy:FORMULA_WORK": 0, "cross_entropy:FORMULA_QUERIES": 0}
NO_TILES = {"cross_entropy:FORMULA_WORK": NEVER, "cross_entropy:MAX_FORMULA_LOGITS": NEVER}
NO_KEPT_TILES = {f"cross_entropy.fallback.two_way:{name}": 0 for name in ("KEPT_ELEMENTS", "KEPT_PER_INPUT_ELEMENT")}
RANKING = {"n": 512, "items": 367_982, "k": 50}
# fmt: off
ROUTES = [
    Route("The formula, against tiles", "sampled_softmax", {"n": 32, "m": 128, "d": 64}, NO_FORMULA),
    Route("The formula for few queries, against tiles", "linear_cross_entropy", CLASSES | {"n": 32}, NO_FORMULA),
    Route("Tiles, against the formula", "linear_cross_entropy", CLASSES, NO_TILES),
    Route("Bounded logits, against a shift", "clip", {"n": 4096, "d": 128}, {"precision:SAFE_EXPONENT": -1}),
    Route("Early gradients, against a second pass", "linear_cross_entropy", CLASSES,
          {"cross_entropy.one_pass:can_be_early": lambda *_: False}),
    Route("Skipping 80% of padding, against zeroing it", "linear_cross_entropy", CLASSES,
          {"cross_entropy.fallback.one_way:SKIPS_PADDING": False}, change=mostly_padding),
    Route("Sorted ids, against comparing all pairs", "sampled_softmax", {"n": 2048, "m": 2048, "d": 64},
          {"cross_entropy.fallback.softmax:DENSE_ID_ELEMENTS": NEVER}, torch.bfloat16),
    Route("Two ways in one tile, against two losses", "clip", {"n": 1024, "d": 768}, {":info_nce": as_two_losses},
          change=looked_up_late),
    Route("Kept two-way tiles, against new ones", "clip", {"n": 2048, "d": 768}, NO_KEPT_TILES),
    Route("torch's own backward pass, against ours", "add_layer_norm", {"n": 64, "d": 64, "dropout": 0.1},
          {"add_layer_norm:AUTOGRAD_ELEMENTS": 0}),
    Route("Sparse pairs, against buckets", "ragged_attention", BEAUTY,
          {"ragged_attention.fallback:MAX_PAIRS_LENGTH": 0}),
    Route("Full rows as they lie, against buckets", "ragged_attention", FULL,
          {"ragged_attention.fallback:MIN_DENSE_LENGTH": NEVER}),
    Route("Group maxima, against torch's top-k", "topk_scores", RANKING,
          {"topk_scores.fallback:MIN_GROUPED_SCORES": NEVER}),
    Route("The formula, against a sampled product", "indexed_scores", {"n": 64, "m": 2, "items": 1000, "d": 64},
          {"indexed_scores:FORMULA_ELEMENTS": 0}),
    Route("Groups of groups, against groups", "topk_scores", {"n": 2237, "items": 24_000, "k": 50},
          {"topk_scores.fallback:MANY_QUERIES": NEVER}),
    Route("Thin strips, against blocks of items", "topk_scores", RANKING,
          {"topk_scores.fallback:LARGE_CATALOGUE": NEVER}),
    Route("The chosen rows' subgraph, against a full hop", "propagate", {"graph": "gowalla", "rows": 5000},
          {"propagate.hops:SUBGRAPH_SHARE": 0}),
    Route("Private: oneDNN's product, against MKL's", "linear_cross_entropy", CLASSES, stand_ins("onednn_linear")),
    Route("Private: attention's two passes, against its public call", "ragged_attention", FULL,
          stand_ins("attention_forward", "attention_backward")),
]
# fmt: on


def measure(route: Route) -> dict[str, Any]:
    case = make_case(route.op, route.size, CPU, route.dtype)
    if route.change:
        route.change(case)
    call = make_call(case, OURS, backward=len(case.flops) > 1)
    changes = [
        mock.patch.object(importlib.import_module(f"bipcl_kernels.{module}".rstrip(".")), name, value)
        for (module, name), value in ((place.split(":"), value) for place, value in route.neighbour.items())
    ]

    times: dict[str, list[float]] = {"route": [], "neighbour": []}
    for name in list(times) * 5:
        with contextlib.ExitStack() as stack:
            for change in changes if name == "neighbour" else ():
                stack.enter_context(change)
            for op in Op.instances:
                op.plans.clear()
            call()
            times[name].append(race({name: call}, CPU, seconds=0.1, rounds=3)[name])
    ms = {name: float(f"{sorted(values)[2]:.4g}") for name, values in times.items()}
    print(route.name, ms, f"{ms['neighbour'] / ms['route']:.2f}×", file=sys.stderr)
    return {
        "route": route.name,
        "op": route.op,
        "size": route.size,
        "dtype": str(route.dtype).removeprefix("torch."),
        "ms": ms,
    }


if __name__ == "__main__":
    chosen = [route for route in ROUTES if route.op in sys.argv[1:] or not sys.argv[1:]]
    results = describe_machine(CPU) | {"routes": list(map(measure, chosen))}
    print(json.dumps(results).replace('{"route": "', '\n{"route": "'))
