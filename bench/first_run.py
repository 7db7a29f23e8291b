"""How long the README's example compiles with a cold cache, for cards that need not be here. It prints JSON.

python bench/first_run.py > bench/results/cpu-first-run.json
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from pretend_gpu import pretend_gpu

import bipcl_kernels as bk
from bipcl.tools.bench.measure import describe_machine

CARDS = {"A100": "80", "RTX 4090": "89", "H100": "90", "B200": "100", "RTX 5090": "120"}


def measure(card: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache, pretend_gpu(CARDS[card]) as launched:
        os.environ["TRITON_CACHE_DIR"] = cache
        started = time.perf_counter()
        a, b = torch.randn(2, 4096, 64, requires_grad=True)
        h, _ = bk.IntentFusion(dim=64, intents=256, backend="triton")(a)
        bk.info_nce(h, b, temperature=0.2, backend="triton").backward()
        row = {"card": card, "binaries": len(set(launched)), "seconds": round(time.perf_counter() - started, 1)}
    print(row, file=sys.stderr)
    return row


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        rows = list(fresh_process.map(measure, CARDS))
    print(json.dumps(describe_machine(torch.device("cpu")) | {"first_run": rows}, indent=1))
