"""Races each op against its eager formula, forward and backward in fp32, on a grid of sizes and on random ones.

    python bench/grid.py [--seed SEED] [OP ...] > bench/results/cpu-grid.json

The random sizes show whether the grid has been tuned to: draw them with a new seed after any tuning.
"""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from bipcl.devices import choose_device
from bipcl.tools.bench.cases import OURS, make_case
from bipcl.tools.bench.measure import describe_machine, race
from bipcl.tools.bench.ops import make_call

ROWS = (32, 128, 256, 1024, 4096, 16_384)
WIDTHS = (32, 128, 384, 1024)
RANDOM_SIZES = 12
OTHER_SIZES = {
    "info_nce": {},
    "clip": {},
    "nt_xent": {},
    "sampled_softmax": {"m": 1024},
    "linear_cross_entropy": {"classes": 4096},
    "intent_fusion": {"k": 256},
    "perturb": {},
}
"""What each op has besides N and d. A random size is within a factor of eight of it."""


def sizes_of(op: str, draw: Callable[[float, float], int]) -> list[tuple[str, dict[str, int]]]:
    grid = [{"n": n, "d": d} | OTHER_SIZES[op] for n, d in itertools.product(ROWS, WIDTHS)]
    drawn = [
        {"n": draw(ROWS[0], ROWS[-1]), "d": draw(WIDTHS[0], WIDTHS[-1])}
        | {name: draw(size / 8, size * 8) for name, size in OTHER_SIZES[op].items()}
        for _ in range(RANDOM_SIZES)
    ]
    sizes = [("grid", size) for size in grid] + [("random", size) for size in drawn]
    if op == "nt_xent":  # N counts its views, so that the formula's logits fit in memory.
        return [(kind, size | {"n": size["n"] // 2}) for kind, size in sizes]
    return sizes


def measure(op: str, size: dict[str, int], device: torch.device) -> dict[str, float]:
    case = make_case(op, size, device, torch.float32)
    calls = {name: make_call(case, name, backward=True) for name in (OURS, "eager")}
    for call in calls.values():
        call()
    return {name: float(f"{ms:.4g}") for name, ms in race(calls, device, seconds=0.15).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OTHER_SIZES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-rows", type=int, default=ROWS[-1], help="leave out larger N, for a quick look")
    arguments = parser.parse_args()
    device, generator, rows = choose_device(None), random.Random(arguments.seed), []
    for op in arguments.ops:
        for kind, size in sizes_of(op, lambda low, high: round(low * (high / low) ** generator.random())):
            if size["n"] <= arguments.most_rows:
                ms = measure(op, size, device)
                rows.append({"op": op, "kind": kind, "size": size, "ms": ms})
                print(op, kind, size, ms, f"{ms['eager'] / ms[OURS]:.2f}×", file=sys.stderr)
    results: dict[str, Any] = describe_machine(device) | {"seed": arguments.seed, "grid": rows}
    print(json.dumps(results).replace('{"op"', '\n{"op"'))


if __name__ == "__main__":
    main()
