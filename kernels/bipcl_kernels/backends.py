"""Which implementation of an op runs: the fastest that is right, or exactly the one that was named."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .op import Plan, Request
from .trial import KernelOp, passes_trial

MAX_ROW_WIDTH = 1 << 15
"""The most features that a program holds at once."""

Obstacle = Callable[[Tensor], str | None]
"""Says why a backend cannot take a tensor, or returns None if it can."""


class Slower(str):
    """A reason that holds only where no backend is named: this one could run, but the fallback is faster."""


def choose_backend(requested: str | None, x: Tensor, **candidates: Obstacle) -> str:
    """One of `candidates`, which are in order of preference on a GPU, or "torch", which takes everything."""
    if requested is None and not on_gpu(x):
        return "torch"
    if requested is None:
        return next((name for name, obstacle in candidates.items() if obstacle(x) is None), "torch")
    if requested != "torch":
        if requested not in candidates:
            raise ValueError(f"backend must be one of {['torch', *candidates]} or None, got {requested!r}")
        if (reason := candidates[requested](x)) and not isinstance(reason, Slower):
            raise RuntimeError(f"backend {requested!r} cannot run: {reason}")
    return requested


def trusted_kernel_plan(
    op: KernelOp, obstacle: Obstacle, inputs: Any, options: Any, request: Request, has_work: bool = True
) -> Plan | None:
    """The op's Triton plan if that was named, or if it can run and has passed its trial. Otherwise None.

    Inputs without work, such as an empty batch, get None on every backend.
    """
    if choose_backend(options.backend, inputs[0], triton=obstacle) == "torch" or not has_work:
        return None
    if options.backend is None and not passes_trial(op, inputs, options, request):
        return None
    return op.kernel_plan(inputs, options, request)


def explain_choice(x: Tensor, candidates: dict[str, Obstacle]) -> str:
    """What `backend=None` takes for `x`, and why."""
    chosen, names = choose_backend(None, x, **candidates), [*candidates, "torch"]
    if candidates and not on_gpu(x):
        return f"torch (the others need a GPU, and the tensors are on {x.device})"
    passed_over = [f"not {name}: {candidates[name](x)}" for name in names[: names.index(chosen)]]
    return f"{chosen} ({'; '.join(passed_over) or ('the first choice' if candidates else 'the only one')})"


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def cusparse_obstacle(x: Tensor) -> str | None:
    if not on_gpu(x):
        return f"it needs CUDA tensors, and these are on {x.device}"
    if x.is_cuda and not _is_ampere_or_later(x.device):
        return "it needs a GPU of compute capability 8.0 or later"
    return None


def triton_obstacle(x: Tensor) -> str | None:
    if not _has_triton():
        return "triton is not installed"
    if x.dtype == torch.float64:
        return "the kernels take float32, bfloat16 and float16, not float64"
    return None if os.environ.get("TRITON_INTERPRET") == "1" else cusparse_obstacle(x)


def triton_row_obstacle(x: Tensor, max_width: int = MAX_ROW_WIDTH) -> str | None:
    """For kernels that hold whole rows of `x` in registers."""
    if x.shape[-1] > max_width:
        return f"the kernel takes at most {max_width:,} features, got {x.shape[-1]:,}"
    return triton_obstacle(x)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)
