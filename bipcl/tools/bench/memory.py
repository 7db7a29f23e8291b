"""Turns running out of memory into an error, where the system would otherwise kill the process."""

import contextlib
import re
import sys
from collections.abc import Iterator

import psutil
import torch

from ...training import memory

TOO_LARGE = "it does not fit in memory"
USABLE_SHARE = 0.8
"""Of the free memory. The rest is left to other programs."""


def usable_bytes(device: torch.device) -> int:
    free = memory.free_bytes(device)
    return free if device.type == "cuda" else int(USABLE_SHARE * free)


@contextlib.contextmanager
def memory_limit(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has, and kills the process that uses it. Under a limit it refuses instead."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + usable_bytes(device)
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch raises a plain RuntimeError, so only its text tells."""
    signs = "DefaultCPUAllocator|bad_alloc|ALLOC_FAILED|size calculation overflowed|multiplication overflow"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(signs, str(error)) is not None
