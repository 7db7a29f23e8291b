"""Sends every launch through Triton's real launcher to a mock CUDA driver: once our way, and once as `kernel[grid]`.

    python -m tests.support.mock_driver [--sabotage]

The driver must get the same binary, grid, stream and parameters both times. It prints JSON: the kernels that agree,
and those that differ. `--sabotage` shifts one of our addresses, to show that a difference is seen.
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.pretend_gpu import on_cpu_tensors
from bipcl_kernels import binaries
from bipcl_kernels.launch import Launcher, Pointer
from tests.support.launches import calls, run

ARCHITECTURE = 90
STREAM = 0x7ABC_0000_1230
"""It does not fit 32 bits."""


class Configuration(ctypes.Structure):
    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    ]


received = []


@ctypes.CFUNCTYPE(None, ctypes.POINTER(Configuration), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(configuration, function, parameters):
    """The binary's own PTX says how many parameters there are, and how wide."""
    ptx = next((binary.asm["ptx"] for binary in binaries.compiled.values() if binary.function == function), None)
    declaration = "" if ptx is None else ptx.partition(".entry")[2].partition(")")[0]
    widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]
    values = [ctypes.string_at(parameters[place], width) for place, width in enumerate(widths)]
    launch = configuration.contents
    received.append((function, list(launch.grid), list(launch.block), launch.shared_bytes, launch.stream, values))


def install_driver(folder):
    from triton.backends.nvidia.driver import CudaDriver

    library = folder / "libcuda.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    (folder / "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(loaded, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", ARCHITECTURE, 32)
    triton.runtime.driver.set_active(driver)


def main(*flags):
    verdicts = {"agree": set(), "differ": set()}

    def both_ways(launcher, *tensors, ours=Launcher.__call__):
        tensors = [x if x is None or place in launcher.strided else x.contiguous() for place, x in enumerate(tensors)]
        if "--sabotage" in flags and launcher.launches:
            launcher._bind()
            next(iter(launcher.pointers.values()))[0] += 16
        received.clear()
        with ThreadPoolExecutor(1) as thread:  # Like autograd's thread, a new one has no context.
            thread.submit(ours, launcher, *tensors).result()

        by_name = dict(zip(launcher.names, tensors, strict=False))
        for launch, by_us in zip(launcher.launches, received.copy(), strict=True):
            arguments = [x.view(by_name) if isinstance(x, Pointer) else x for x in launch.arguments]
            launch.kernel[launch.grid](*arguments, **launch.options)
            agrees = by_us == received[-1] and by_us[-1] != []
            verdicts["agree" if agrees else "differ"].add(launch.kernel.__name__)

    with contextlib.ExitStack() as stack:
        install_driver(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(on_cpu_tensors(ARCHITECTURE))
        stack.enter_context(mock.patch.object(Launcher, "__call__", both_ways))
        for call in [*calls(torch.bfloat16, 64), *list(calls(torch.bfloat16, 300))[:3]]:
            run(call)
    print(json.dumps({verdict: sorted(names) for verdict, names in verdicts.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
