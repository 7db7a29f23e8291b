"""Compiles what the public ops really launch, for GPUs that are not here, and prints a JSON line for each binary.

python -m tests.support.ahead_of_time TARGET DTYPE:DIM[:all] ...     for example: 90 bfloat16:64 tf32:48:all

With `all`, it also compiles the variants in which the losses' options are on.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

import bipcl_kernels as bk
from bench.pretend_gpu import pretend_gpu
from bipcl_kernels import launch
from tests.support.ops import forget_plans

ROWS = 48


def calls(dtype, dim, every_variant):
    def leaf(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, temperature, ids = leaf(ROWS, dim), leaf(dtype=torch.float32), torch.arange(ROWS)
    valid, log_q, triton_only = ids >= 0, torch.zeros(ROWS), {"backend": "triton"}
    yield lambda: bk.info_nce(x, x, **triton_only)
    yield lambda: bk.info_nce(x, x, temperature, symmetric=True, **triton_only)
    if dim <= 256:
        yield lambda: bk.intent_fusion(x, leaf(dim, ROWS), leaf(2 * dim, dim), **triton_only)[0]
    yield lambda: bk.perturb(x, **triton_only)
    yield lambda: bk.propagate(bk.CsrGraph.from_torch(torch.eye(ROWS)), x, 1, ids, **triton_only)
    yield lambda: bk.propagate(bk.CsrGraph.from_torch(torch.ones(100, ROWS)), x, 1, **triton_only)
    yield lambda: bk.add_layer_norm(x, x, leaf(dim), leaf(dim), dropout=0.1, **triton_only)[0]
    is_narrow, heads = dim * x.element_size() <= 512, leaf(ROWS, 2, min(dim, 128))
    if is_narrow:
        yield lambda: bk.topk_scores(x, x, 2, exclude=(ids, ids), **triton_only)[0]
    yield lambda: bk.ragged_attention(heads, heads, heads, ids, 200, causal=True, **triton_only)
    if every_variant:
        yield lambda: bk.ragged_attention(*[leaf(ROWS, 2, 8)] * 3, ids, 20, **triton_only)
        yield lambda: bk.ragged_attention(heads, heads, heads, ids, 20, **triton_only)
        if is_narrow:
            yield lambda: bk.topk_scores(x, x, 2, **triton_only)[0]
        yield lambda: bk.linear_cross_entropy(x, x, ids, linear_bias=leaf(ROWS), label_smoothing=0.1, **triton_only)
        yield lambda: bk.nt_xent(x, x, valid=valid, reduction="none", **triton_only)
        yield lambda: bk.info_nce(x, x, negatives=x, ids=ids, negative_ids=ids, valid=valid, **triton_only)
        corrected = {"positive_ids": ids, "negative_ids": ids, "positive_log_q": log_q, "negative_log_q": log_q}
        yield lambda: bk.sampled_softmax(x, x, x, temperature, **corrected, valid=valid, reduction="sum", **triton_only)
        yield lambda: bk.sampled_softmax(x, x, x.detach(), **triton_only)
        yield lambda: bk.info_nce(x.detach(), x.detach(), **triton_only)
        if dim <= 256:
            yield lambda: bk.intent_fusion(x, leaf(dim, 1), leaf(2 * dim, dim), **triton_only)[0]


def describe(binary):
    figures = {"kernel": binary.name, "shared": binary.metadata.shared}
    figures["tensor_memory"] = getattr(binary.metadata, "tmem_size", None) or 0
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


def main(architecture, *cases):
    with pretend_gpu(architecture):
        for case in cases:
            precision, dim, *every_variant = case.split(":")
            torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
            forget_plans()
            launch._binaries.clear()
            for call in calls(dtype, int(dim), every_variant):
                with contextlib.suppress(triton.OutOfResources):  # The binary's figures show that.
                    if (output := call()).requires_grad:
                        output.sum().backward()
            for binary in launch._binaries.values():
                print(json.dumps({"case": case, **describe(binary)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
