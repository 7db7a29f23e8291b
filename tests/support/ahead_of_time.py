"""Compiles what the public ops really launch, for GPUs that are not here, and prints a JSON line for each kernel.

python -m tests.support.ahead_of_time TARGET DTYPE:DIM[:ROWS] ...     for example: 90 bfloat16:64 tf32:48
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import bipcl_kernels as bk
from bipcl_kernels import backends


def call_ops(dtype, dim, rows):
    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, ids = leaf(rows, dim), torch.arange(rows)
    valid = torch.ones(rows, dtype=torch.bool)
    outputs = [
        *bk.intent_fusion(x, leaf(dim, rows), leaf(2 * dim, dim), backend="triton"),
        bk.info_nce(x, x, valid=valid, backend="triton"),
        bk.perturb(x),
        bk.sampled_softmax(x, x, x, positive_ids=ids, backend="triton"),
        bk.propagate(bk.CsrGraph.from_torch(torch.eye(rows)), x, 1, ids),
    ]
    sum(output.sum() for output in outputs).backward()
    if dtype == torch.bfloat16 and dim == 64:  # The variants in which optional pointers are absent.
        (bk.info_nce(x, x) + bk.intent_fusion(x, leaf(dim, rows), leaf(2 * dim, dim))[0].sum()).backward()
        bk.info_nce(x.detach(), x.detach())
    if dtype != torch.float32:
        bk.info_nce(x, x, reduction="none").backward(torch.ones(rows))


def record_launches(dtype, dim, rows):
    launches = []

    def record(kernel, *arguments, grid, warmup, **options):
        launches.append((kernel, arguments, options))

    with mock.patch.object(JITFunction, "run", record), mock.patch.object(backends, "on_gpu", lambda x: True):
        call_ops(dtype, dim, rows)
    return launches


def compile_launch(target, kernel, arguments, options):
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=parsed.__dict__)


def describe(compiled):
    figures = {"shared": compiled.metadata.shared}
    if "cubin" in compiled.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        instructions = [name for name in ("wgmma", "tcgen05", "mma.sync") if name in compiled.asm["ptx"]]
        figures |= {"registers": int(registers), "spilled": int(spilled), "tensor_cores": instructions}
        figures["tf32"] = ".tf32" in compiled.asm["ptx"]
    return figures


def main(architecture, *cases):
    target = GPUTarget("cuda", int(architecture), 32) if architecture.isdigit() else GPUTarget("hip", architecture, 64)
    for case in cases:
        precision, dim, rows = [*case.split(":"), "256"][:3]
        torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
        for kernel, arguments, options in record_launches(dtype, int(dim), int(rows)):
            figures = describe(compile_launch(target, kernel, arguments, options))
            print(json.dumps({"case": case, "kernel": kernel.__name__, **figures}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
