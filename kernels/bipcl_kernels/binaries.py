"""Compiles kernels side by side, and says so if it takes a while."""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
import triton

if TYPE_CHECKING:
    from .launch import Launch

QUIET_SECONDS = 1.0
"""Binaries from Triton's cache on disk load sooner than this."""
NOTICE = "bipcl is compiling its GPU kernels. This takes a few seconds for each op, and only on the first run."

compiled: dict[tuple[int, Any], Any] = {}
"""By device index and variant."""
has_given_notice = threading.Event()
_compiling = threading.Lock()


class AnyTensor:
    """What the compiler may assume of every tensor: it is aligned, and it may be of any size."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 0

    def ptr_range(self) -> int:
        """For a tensor of under 2 GiB, AMD's compiler would cut offsets to 32 bits."""
        return 1 << 62


def load(device_index: int, launches: Sequence["Launch"], upcoming: Sequence["Launch"]) -> list[Any]:
    """The binaries of `launches` for the current device. If one is new, those of `upcoming` are compiled too."""
    try:
        return [compiled[device_index, launch.variant] for launch in launches]
    except KeyError:
        with _compiling:
            _compile({(device_index, launch.variant): launch for launch in (*launches, *upcoming)})
        return [compiled[device_index, launch.variant] for launch in launches]


def _compile(launches: dict[tuple[int, Any], "Launch"]) -> None:
    notice = threading.Timer(QUIET_SECONDS, _give_notice)
    notice.start()
    try:
        with ThreadPoolExecutor(os.cpu_count()) as threads, triton.AsyncCompileMode(threads):
            started = {key: launch.compile() for key, launch in launches.items() if key not in compiled}
    finally:
        notice.cancel()
    for key, binary in started.items():
        compiled[key] = binary.result() if hasattr(binary, "result") else binary  # Triton may have had it at hand.


def _give_notice() -> None:
    if not has_given_notice.is_set():
        logging.getLogger(__package__).warning(NOTICE)
        has_given_notice.set()
