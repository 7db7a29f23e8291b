"""A GPU that is not here: Triton really compiles for it, launches do nothing, and CPU tensors take the kernels' route.

Results are garbage. It serves to time the host, and to see what the ops' launches compile to.
"""

import contextlib
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bipcl_kernels import backends, tilings, trial

UNLIMITED = 1 << 30


@contextlib.contextmanager
def pretend_gpu(architecture: str = "90") -> Iterator[list[str]]:
    """Yields a list that receives each launched kernel's name. `architecture` is such as "90" or "gfx942"."""
    is_nvidia = architecture.isdigit()
    target = GPUTarget("cuda", int(architecture), 32) if is_nvidia else GPUTarget("hip", architecture, 64)
    launched: list[str] = []

    def launcher(source: Any, metadata: Any) -> Any:
        name = metadata.name
        return lambda *arguments: launched.append(name)

    driver = SimpleNamespace(
        utils=SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, UNLIMITED),
            unload_module=lambda *_: None,
            get_device_properties=lambda _: {"max_shared_mem": UNLIMITED},
        ),
        launcher_cls=launcher,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    with on_cpu_tensors(target.arch if is_nvidia else None):
        yield launched


@contextlib.contextmanager
def on_cpu_tensors(architecture: int | None) -> Iterator[None]:
    """`backend=None` takes CPU tensors for those of an NVIDIA card, or for None of an AMD one. Every trial passes."""
    with (
        mock.patch.object(backends, "on_gpu", lambda x: True),
        mock.patch.object(tilings, "architecture", lambda device: architecture),
        mock.patch.object(trial, "_cause_of_failure", lambda *_: None),
        mock.patch.object(importlib.import_module("bipcl_kernels.topk_scores"), "MIN_KERNEL_SCORES", 0),
        mock.patch.object(importlib.import_module("bipcl_kernels.propagate"), "BACKENDS", {"triton": lambda x: None}),
        mock.patch.object(torch.version, "hip", None if architecture else "pretend"),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield
