"""Each op in a loop in which every call has a new shape, or new padding: how fast it stays, and how memory grows.

    python bench/changing_shapes.py [OP ...] > bench/results/cpu-changing.json

Each shape is run three times, on new inputs. The first call is the changing loop's, and the third is a fixed loop's.
"""

import argparse
import gc
import json
import multiprocessing
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

import bipcl_kernels as bk
from bipcl.devices import choose_device
from bipcl.tools.bench.measure import describe_machine, seconds_of, usable_dtypes

CALLS = 1000
DIM, CLASSES = 64, 2000
Leaf = Callable[..., Tensor]
Call = Callable[[], Any]


def with_backward(op: Callable[..., Any], *inputs: Any, **options: Any) -> Call:
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]

    def call() -> Any:
        result = op(*inputs, **options)
        output = result[0] if isinstance(result, tuple) else result
        return torch.autograd.grad(output, leaves, torch.ones_like(output))

    return call


def padding(leaf: Leaf, n: int, most: int) -> Call:
    """The shape stays, and n of its rows are real."""
    x = leaf(most, DIM)
    targets = torch.randint(CLASSES, (most,)).where(torch.randperm(most) < n, -100)
    return with_backward(bk.linear_cross_entropy, x, leaf(CLASSES, DIM), targets.to(x.device))


def sampled_softmax(leaf: Leaf, n: int, most: int) -> Call:
    """The negatives are the distinct ones of a draw, so their number changes too."""
    queries, negative_ids = leaf(n, DIM), torch.randint(5000, (1200,)).unique()
    ids = {"positive_ids": torch.randint(5000, (n,)), "negative_ids": negative_ids}
    inputs = queries, leaf(n, DIM), leaf(len(negative_ids), DIM)
    return with_backward(bk.sampled_softmax, *inputs, **{name: x.to(queries.device) for name, x in ids.items()})


def linear_cross_entropy(leaf: Leaf, n: int, most: int) -> Call:
    x = leaf(n, DIM)
    return with_backward(bk.linear_cross_entropy, x, leaf(CLASSES, DIM), torch.randint(CLASSES, (n,), device=x.device))


def supervised_contrastive(leaf: Leaf, n: int, most: int) -> Call:
    features = leaf(n, DIM)
    return with_backward(bk.supervised_contrastive, features, torch.randint(100, (n,), device=features.device))


def indexed_scores(leaf: Leaf, n: int, most: int) -> Call:
    queries = leaf(n, DIM)
    ids = torch.randint(CLASSES, (n, 32), device=queries.device)
    return with_backward(bk.indexed_scores, queries, leaf(CLASSES, DIM), ids)


def ragged_attention(leaf: Leaf, n: int, most: int) -> Call:
    """A training loop never has the same lengths twice, so the fixed loop changes them too, and keeps the shapes."""
    qkv = [leaf(n, 4, 16) for _ in range(3)]
    starts = torch.arange(0, n - 10, 10)
    offsets = torch.cat([starts + torch.randint(10, starts.shape) * (starts > 0), torch.tensor([n])])
    return with_backward(bk.ragged_attention, *qkv, offsets.to(qkv[0].device), 20)


def propagate(leaf: Leaf, n: int, most: int, graphs: dict[torch.device, bk.CsrGraph] = {}) -> Call:  # noqa: B006
    x = leaf(12_000, DIM)
    if x.device not in graphs:
        graphs[x.device] = bk.CsrGraph.from_edge_index(torch.randint(len(x), (2, 300_000), device=x.device), len(x))
    return with_backward(bk.propagate, graphs[x.device], x, 2, torch.randint(len(x), (n,), device=x.device))


LOOPS: dict[str, Callable[[Leaf, int, int], Call]] = {
    "intent_fusion": lambda leaf, n, _: with_backward(bk.intent_fusion, leaf(n, DIM), leaf(DIM, 256), leaf(128, DIM)),
    "info_nce": lambda leaf, n, _: with_backward(bk.info_nce, leaf(n, DIM), leaf(n, DIM)),
    "clip": lambda leaf, n, _: with_backward(bk.info_nce, leaf(n, DIM), leaf(n, DIM), symmetric=True),
    "nt_xent": lambda leaf, n, _: with_backward(bk.nt_xent, leaf(n, DIM), leaf(n, DIM)),
    "linear_cross_entropy": linear_cross_entropy,
    "linear_cross_entropy, padding": padding,
    "sampled_softmax": sampled_softmax,
    "supervised_contrastive": supervised_contrastive,
    "indexed_scores": indexed_scores,
    "propagate": propagate,
    "ragged_attention": ragged_attention,
    "add_layer_norm": lambda leaf, n, _: with_backward(bk.add_layer_norm, leaf(n, DIM), leaf(n, DIM), leaf(DIM)),
    "perturb": lambda leaf, n, _: with_backward(bk.perturb, leaf(n, DIM)),
    "topk_scores": lambda leaf, n, _: partial(bk.topk_scores, leaf(n, DIM), leaf(5000, DIM), 20),
}


def measure(op: str, dtype: torch.dtype, least: int) -> dict[str, Any]:
    device, most = choose_device(None), least + CALLS
    pool = (torch.randn(12_000 * DIM + 4 * most * DIM, device=device) / 4).to(dtype)

    def leaf(*shape: int) -> Tensor:
        start = DIM * random.randrange(most)
        return pool[start : start + torch.Size(shape).numel()].view(shape).requires_grad_()

    def memory() -> int:
        return psutil.Process().memory_info().rss + (torch.cuda.memory_reserved() if device.type == "cuda" else 0)

    random.seed(0)
    for _ in range(10):  # What a fixed loop at the largest size needs is no growth.
        LOOPS[op](leaf, most, most)()
    gc.collect()  # Or the one full collection after importing torch would fall on some call.
    before, changing, fixed = memory(), 0.0, 0.0
    for n in random.sample(range(least, most), CALLS):
        first, _, third = (seconds_of(LOOPS[op](leaf, n, most), device) for _ in range(3))
        changing, fixed = changing + first, fixed + third
    ms = {"changing": round(1000 * changing / CALLS, 3), "fixed": round(1000 * fixed / CALLS, 3)}
    growth = round((memory() - before) / 1e6)
    return {"op": op, "dtype": str(dtype).removeprefix("torch."), "rows": [least, most], "ms": ms, "growth_mb": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(LOOPS))
    parser.add_argument("--least-rows", type=int, default=256)
    arguments, device, rows = parser.parse_args(), choose_device(None), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for op in arguments.ops:
            for dtype in usable_dtypes(device):
                rows.append(row := fresh_process.submit(measure, op, dtype, arguments.least_rows).result())
                print(row, f"{row['ms']['fixed'] / row['ms']['changing']:.2f}", file=sys.stderr)
    print(json.dumps(describe_machine(device) | {"changing": rows}).replace('{"op"', '\n{"op"'))


if __name__ == "__main__":
    main()
