"""Times each Triton kernel under each tiling on a GPU, to choose the table in `bipcl_kernels.tilings`.

    python bench/tune.py bfloat16:64 float32:128

It prints a line for each op and tiling, with its kernels' microseconds. All tilings are first compiled in parallel.
"""

import contextlib
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch
import triton
from torch.profiler import ProfilerActivity, profile

from bipcl.tools.bench.cases import CASES, OURS
from bipcl.tools.bench.ops import make_call
from bipcl_kernels import tilings
from bipcl_kernels.op import Op

SIZES = {"intent_fusion": {"n": 131_072, "k": 512}, "info_nce": {"n": 16_384}, "clip": {"n": 16_384}}
TILINGS = [
    tilings.Tiling(block_m, block_n, warps, stages)
    for (block_m, warps), block_n, stages in itertools.product([(64, 4), (128, 4), (128, 8)], [16, 32, 64, 128], [2, 3])
]


def run(op: str, case: str, tiling: tilings.Tiling, timed: bool = False) -> None:
    name, dim = case.split(":")
    dtype = getattr(torch, name)
    inputs = CASES[op][0](lambda *shape: torch.randn(shape, device="cuda", dtype=dtype), d=int(dim), **SIZES[op])
    inputs.contenders[OURS] = partial(inputs.contenders[OURS], backend="triton")
    call = make_call(inputs, OURS, backward=True)
    for planner in Op.instances:
        planner.plans.clear()
    with mock.patch.object(tilings, "choose", return_value=tiling), contextlib.suppress(triton.OutOfResources):
        call()
        if timed:
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                for _ in range(5):
                    call()
                torch.cuda.synchronize()
            ours = [event for event in profiler.key_averages() if event.key.startswith(("fusion", "softmax"))]
            print(case, tuple(tiling), *(f"{event.key} {event.device_time:.0f}" for event in ours), flush=True)


def main() -> None:
    jobs = list(itertools.product(SIZES, sys.argv[1:], TILINGS))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run, *zip(*jobs, strict=True)))
    for job in jobs:
        run(*job, timed=True)


if __name__ == "__main__":
    main()
