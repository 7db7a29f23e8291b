"""Time, memory and the hardware's limits."""

import functools
import importlib.metadata
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from bipcl_kernels.precision import has_fast_bfloat16
from bipcl_kernels.products import product

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.

WORKING_SETS = [1 << power for power in range(18, 29, 2)]
"""In bytes, from within the nearest cache to far past the largest."""

Work = Callable[[], Any]


def seconds_of(work: Work, device: torch.device, calls: int = 1) -> float:
    """Wall time a call, launches included."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    synchronize(device)
    started = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - started) / calls


def race(contenders: Mapping[str, Work], device: torch.device, seconds: float, rounds: int = 7) -> dict[str, float]:
    """Median milliseconds a call. The contenders take turns, so that a busy spell of the machine hits them all.

    Each gets about `seconds`, and three rounds at least. They must have been run once already.
    """
    first = {name: seconds_of(work, device) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(max(3, min(rounds, int(seconds / max(first.values()))))):
        for name, work in contenders.items():
            times[name].append(seconds_of(work, device, max(1, int(seconds / rounds / first[name]))))
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def busy_ms(work: Work, device: torch.device, calls: int = 3) -> float:
    """How long a call keeps the GPU busy. Python's share is left out, as it is in a CUDA graph."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        seconds_of(work, device, calls)
    return sum(event.device_time_total for event in profile.key_averages()) / calls / 1000


def extra_bytes(work: Callable[[], list[torch.Tensor]], device: torch.device) -> int:
    """The most tensor memory that a call holds at once, less what it returns."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, results = torch.cuda.memory_allocated(device), work()
        peak = torch.cuda.max_memory_allocated(device) - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results = work()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        peak = int(torch.tensor([0, *changes]).cumsum(0).max())
    return max(0, peak - sum(result.nbytes for result in results))


def peak_process_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate that a large square product reaches here. A GPU can also take fp32 as six bf16 products."""
    if device.type == "cpu" and dtype not in usable_dtypes(device):  # The ops multiply such inputs in fp32.
        return peak_flops(device, torch.float32)
    size = 8192 if device.type == "cuda" else 1024
    x = torch.randn(size, size, device=device).to(dtype)
    rate = 2 * size**3 / min(seconds_of(work, device) for work in [lambda: x @ x, lambda: product(x, x)] * 15)
    has_tensor_cores = device.type == "cuda" and dtype == torch.float32 and has_fast_bfloat16(device)
    return max(rate, peak_flops(device, torch.bfloat16) / 6) if has_tensor_cores else rate


def peak_bandwidth(device: torch.device, working_set: float) -> float:
    """The most bytes a second for data of this size, which may fit a cache."""
    return max(_bandwidth(device, size) for size in WORKING_SETS if 4 * size >= min(working_set, WORKING_SETS[-1]))


@functools.cache
def _bandwidth(device: torch.device, size: int) -> float:
    """By reading `size` bytes over and over, or by copying them."""
    source, target = torch.ones(2, size // 4, device=device)
    repeats = WORKING_SETS[-1] // size
    read = min(seconds_of(lambda: source.expand(repeats, -1).sum(1), device) for _ in range(5))
    copy = min(seconds_of(lambda: target.copy_(source), device) for _ in range(5))
    return max(repeats * size / read, 2 * size / copy)


def floor_ms(flops: float, traffic: float, gathered: float, device: torch.device, dtype: torch.dtype) -> float:
    """The roofline: no implementation can beat this. Gathered bytes come from the fastest cache at best."""
    arithmetic, memory = flops / peak_flops(device, dtype), traffic / peak_bandwidth(device, traffic)
    return 1000 * max(arithmetic, memory, gathered / peak_bandwidth(device, 0))


def usable_dtypes(device: torch.device) -> list[torch.dtype]:
    return [torch.float32, torch.bfloat16] if has_fast_bfloat16(device) else [torch.float32]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def machine_line(machine: dict[str, Any]) -> str:
    versions = (
        f"{name} {version}" for name, version in machine["versions"].items() if name in ("bipcl", "torch", "triton")
    )
    return f"{machine['hardware']}; {', '.join(versions)}"


def describe_machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
        hardware = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {"bipcl": installed.get("bipcl", "from a checkout")}
    versions |= {name: installed[name] for name in ("torch", "triton", "numpy", "scipy") if name in installed}
    return {"hardware": hardware, "python": platform.python_version(), "versions": versions}
