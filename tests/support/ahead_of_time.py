"""Compiles what `backend=None` would launch, for GPUs that are not here, and prints a JSON line for each binary.

    python -m tests.support.ahead_of_time                    every NVIDIA target, in fp32 and bf16, at d = 64 and 128
    python -m tests.support.ahead_of_time 89,gfx942 bfloat16:64 tf32:48:all

With `all`, a case has the ops' less common options too. With `named`, it is what `backend="triton"` would launch.
The last line, on standard error, counts the binaries that spill. The exit status is 1 if any does.
"""

import contextlib
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from bench.pretend_gpu import pretend_gpu
from bipcl_kernels import binaries
from tests.support.launches import calls, run
from tests.support.ops import forget_plans

NVIDIA_TARGETS = "80,86,89,90,100,120"
COMMON_CASES = [f"{dtype}:{dim}:all" for dtype in ("bfloat16", "float32") for dim in (64, 128)]
MOST_SPILLED_BYTES = 128


def describe(binary):
    figures = {"kernel": binary.name, "shared": binary.metadata.shared, "spilled": 0}
    figures["tensor_memory"] = getattr(binary.metadata, "tmem_size", None) or 0
    figures["assumes_small_tensors"] = "pointer_range" in binary.asm["ttir"]
    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        instructions = [name for name in ("wgmma", "tcgen05", "mma.sync") if name in binary.asm["ptx"]]
        figures |= {"registers": int(registers), "spilled": int(spilled), "tensor_cores": instructions}
        figures["tf32"] = ".tf32" in binary.asm["ptx"]
    return figures


def compile_for(target, cases):
    rows = []
    with pretend_gpu(target):
        for case in cases:
            precision, dim, *flags = case.split(":")
            torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
            forget_plans()
            binaries.compiled.clear()
            for call in calls(dtype, int(dim), every_variant="all" in flags):
                with contextlib.suppress(triton.OutOfResources):  # The binary's figures show that.
                    try:
                        run(call, "triton" if "named" in flags else None)
                    except RuntimeError as error:
                        if "the kernel takes at most" not in str(error):
                            raise
            rows += [{"target": target, "case": case, **describe(binary)} for binary in binaries.compiled.values()]
    return rows


def main(targets=NVIDIA_TARGETS, *cases):
    rows = []
    for target in targets.split(","):  # Triton remembers a device's target, so each takes a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(compile_for, target, cases or COMMON_CASES).result()
        print(*map(json.dumps, found), sep="\n", flush=True)
        rows += found
    spilled = [row["spilled"] for row in rows]
    too_many = sum(count > MOST_SPILLED_BYTES for count in spilled)
    summary = f"{too_many} of {len(rows)} binaries spill over {MOST_SPILLED_BYTES} bytes; the most is {max(spilled)}"
    print(f"triton {triton.__version__}: {summary}.", file=sys.stderr)
    sys.exit(too_many > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
