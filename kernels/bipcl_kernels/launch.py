"""Launches Triton kernels at little cost to the host.

A plan binds each kernel's grid, sizes and constants once. A call then only fills in the addresses of its tensors.

Triton compiles a kernel anew for pointers that are not aligned and for sizes that are 1 or a multiple of 16. Here
every pointer is aligned and no size is specialised on. A binary therefore depends only on dtypes and constants, and
the one that passed its trial on a small input is the one that runs on a large input.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16
COMPILER_OPTIONS = ("num_warps", "num_stages", "debug")

_binaries: dict[tuple[Any, ...], Any] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel whose sizes are annotated `tl.int32` or `tl.int64`."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


class Pointer(NamedTuple):
    """Stands for a tensor that each call brings, or for a part of one."""

    tensor: str
    dtype: torch.dtype
    start: int = 0
    stop: int | None = None
    """In bytes."""

    def view(self, tensor: Tensor) -> Tensor:
        return tensor if self.stop is None else tensor[self.start : self.stop].view(self.dtype)


def pointers_to(inputs: Any) -> Any:
    """The NamedTuple `inputs`, with a pointer in place of each tensor."""
    return inputs._make(x if x is None else Pointer(name, x.dtype) for name, x in inputs._asdict().items())


def empty_like(x: Any) -> Tensor:
    """A contiguous tensor for a kernel to write. `torch.empty_like` is the cheapest, but keeps a transposed layout."""
    return torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)


class Workspace:
    """Lays buffers out in one tensor, since an allocation costs the host about as much as a launch."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.size = 0

    def reserve(self, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        start = self.size
        stop = start + count * dtype.itemsize
        self.size = -(-stop // 128) * 128
        return Pointer(self.name, dtype, start, stop)

    def allocate(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device=self.device)


class Launch:
    """A kernel with its grid. It takes its parameters by name from `arguments`, which may hold others too."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.arguments = [arguments[name] for name in kernel.arg_names]
        self.options = {name: arguments[name] for name in COMPILER_OPTIONS if name in arguments}
        self.options |= {"enable_fp_fusion": True, "sanitize_overflow": False}
        pointers = [x.dtype if isinstance(x, Pointer) else x is None for x in self.arguments]
        constants = [arguments[name] for name in kernel.arg_names if name.isupper()]
        self.variant = (kernel, *pointers, *constants, *self.options.values())
        """All that the binary depends on. Compile-time parameters are those in capitals."""

    def binary(self, device_index: int) -> Any:
        key = (device_index, self.variant)
        if key not in _binaries:
            dtypes = [x.dtype if isinstance(x, Pointer) else x for x in self.arguments]
            _binaries[key] = self.kernel.warmup(*dtypes, grid=self.grid, **self.options)
        return _binaries[key]


class _Ready(NamedTuple):
    """A launch whose binary is loaded on the device."""

    run: Callable[..., None]
    grid: tuple[int, ...]
    function: int
    metadata: Any
    pick_arguments: Callable[[list[Any]], tuple[Any, ...]]


class Launcher:
    """Runs launches one after the other, on the current stream of `device`, whichever device is current."""

    def __init__(self, device: torch.device, launches: Sequence[Launch]) -> None:
        self.device_index = device.index or 0
        self.launches = [launch for launch in launches if all(launch.grid)]
        self.ready: list[_Ready] = []

    def __call__(self, inputs: Any, **tensors: Tensor | None) -> None:
        """A pointer names one of `tensors`, or else a field of `inputs`.

        A tensor that is not contiguous or not aligned is copied first, so those that kernels write must be both.
        """
        if not self.ready:
            if not self.launches or triton.knobs.runtime.interpret:
                return self._interpret(inputs, tensors)
            self._load()
        if torch.cuda.current_device() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self(inputs, **tensors)

        values = self.constants.copy()
        copies = []  # They must live until the kernels are queued.
        for name, starts in self.starts:
            tensor: Any = tensors[name] if name in tensors else getattr(inputs, name)
            address = tensor.data_ptr()
            if address % ALIGNMENT or not tensor.is_contiguous():
                copies.append(tensor.clone(memory_format=torch.contiguous_format))
                address = copies[-1].data_ptr()
            for start in starts:
                values.append(address + start)

        # Inductor calls its binaries in this way too. The three Nones are Triton's profiling hooks.
        stream = self.current_stream(self.device_index)
        for run, (x, y, z), function, metadata, pick_arguments in self.ready:
            run(x, y, z, stream, function, metadata, None, None, None, *pick_arguments(values))
        return None

    def _load(self) -> None:
        """Compiles what is new, and finds each argument's place in a list of the constants and then the addresses."""
        arguments = [x for launch in self.launches for x in launch.arguments]
        constants = [x for x in arguments if not isinstance(x, Pointer)]
        pointers = sorted({(x.tensor, x.start) for x in arguments if isinstance(x, Pointer)})
        address_places = {pointer: len(constants) + place for place, pointer in enumerate(pointers)}
        constant_places = iter(range(len(constants)))
        starts: dict[str, list[int]] = {}
        for name, start in pointers:
            starts.setdefault(name, []).append(start)

        ready = []
        with torch.cuda.device(self.device_index):
            for launch in self.launches:
                binary = launch.binary(self.device_index)
                run = binary.run  # This loads it, and raises if the card is too small for it.
                places = [
                    address_places[x.tensor, x.start] if isinstance(x, Pointer) else next(constant_places)
                    for x in launch.arguments
                ]
                pick_arguments = operator.itemgetter(*places)
                ready.append(_Ready(run, launch.grid, binary.function, binary.packed_metadata, pick_arguments))
        self.constants = constants
        self.starts = list(starts.items())
        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.ready = ready

    def _interpret(self, inputs: Any, tensors: Mapping[str, Any]) -> None:
        """Triton's interpreter takes tensors, not addresses."""
        tensors = inputs._asdict() | tensors
        for launch in self.launches:
            arguments = [
                x.view(tensors[x.tensor].contiguous()) if isinstance(x, Pointer) else x for x in launch.arguments
            ]
            launch.kernel[launch.grid](*arguments, **launch.options)
