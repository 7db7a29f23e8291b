"""Launches Triton kernels at little cost to the host.

A plan binds each kernel's grid, sizes and constants once. A call then only fills in the addresses of its tensors.

Triton compiles a kernel anew for pointers that are not aligned and for sizes that are 1 or a multiple of 16. Here
every pointer is aligned and no size is looked at. A binary therefore depends only on dtypes and constants: a new batch
size compiles nothing, and the binary that passed its trial on a small input is the one that runs on a large input.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import binaries

ALIGNMENT = 16
SMALL_SCRATCH = 1 << 22
COMPILER_OPTIONS = ("num_warps", "num_stages", "debug")

_STREAM = object()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel whose sizes are annotated `tl.int32` or `tl.int64`."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


class Pointer(NamedTuple):
    """Stands for a tensor that each call brings, or for a part of one."""

    tensor: str | None
    """None for a null pointer."""
    dtype: torch.dtype
    start: int = 0
    stop: int | None = None
    """In bytes."""

    def skip(self, count: int) -> "Pointer":
        """The same part, without its first `count` elements."""
        return Pointer(self.tensor, self.dtype, self.start + count * self.dtype.itemsize, self.stop)

    def view(self, tensors: Mapping[Any, Tensor]) -> Tensor:
        if self.tensor is None:
            return torch.empty(0, dtype=self.dtype)
        tensor = tensors[self.tensor]
        return tensor if self.stop is None else tensor[self.start : self.stop].view(self.dtype)


def null(dtype: torch.dtype) -> Pointer:
    """For an optional tensor that is absent. A kernel tests for it as it runs, where None would compile it again."""
    return Pointer(None, dtype)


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

    def or_own(self, size: float) -> "Workspace":
        """Where `size` bytes go that only backward needs: here if they are few, so that they cost no allocation."""
        return self if size <= SMALL_SCRATCH else Workspace("scratch", self.device)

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
        kinds = [x.dtype if type(x) is Pointer else x is None for x in self.arguments]
        constants = [arguments[name] for name in kernel.arg_names if name.isupper()]
        self.variant = (kernel, *kinds, *constants, *self.options.values())
        """All that the binary depends on. Compile-time parameters are those in capitals."""

    def compile(self) -> Any:
        arguments = [binaries.AnyTensor(x.dtype) if isinstance(x, Pointer) else x for x in self.arguments]
        return self.kernel.warmup(*arguments, grid=self.grid, **self.options)


class Launcher:
    """Runs launches one after the other, on the current stream of `device`, whichever device is current.

    A call brings the tensors that `names` lists, in that order. One that no pointer names may be None, or left off
    the end. One that is not contiguous or not aligned is copied first, so those that kernels write must be both. Those
    in `strided` keep their strides, which the kernels must have been told. `upcoming` launches are compiled beside
    these.
    """

    def __init__(
        self,
        device: torch.device,
        names: Sequence[str],
        launches: Sequence[Launch],
        strided: Sequence[str] = (),
        upcoming: Sequence[Launch] = (),
    ) -> None:
        self.strided = {names.index(name) for name in strided}
        self.device_index = device.index or 0
        self.names = names
        self.launches = [launch for launch in launches if all(launch.grid)]
        self.upcoming = upcoming
        self.calls: list[tuple[Callable[..., None], Callable[..., Any]]] = []
        """For each launch, its binary's function and what picks that function's arguments from a call's values."""

    def __call__(self, *tensors: Any) -> None:
        if not self.calls and (not self.launches or triton.knobs.runtime.interpret):
            return self._interpret(tensors)
        if torch.cuda.current_device() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self(*tensors)
        if not self.calls:
            self._bind()

        values = [*self.constants, self.current_stream(self.device_index)]
        for place, starts in self.pointers.items():
            tensor = tensors[place]
            address = tensor.data_ptr()
            is_in_order = tensor.is_contiguous() or place in self.strided
            if address % ALIGNMENT or not is_in_order or (not address and tensor.numel()):
                return self(*tensors[:place], self._copy(tensor, place), *tensors[place + 1 :])
            for start in starts:
                values.append(address + start)
        for run, pick_arguments in self.calls:
            run(*pick_arguments(values))
        return None

    def _copy(self, tensor: Tensor, place: int) -> Tensor:
        """A copy also unwraps a gradient that a collective has yet to deliver, which has no address."""
        if place in self.strided:
            return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        copy = tensor.clone(memory_format=torch.contiguous_format)
        if not copy.data_ptr():
            raise TypeError(f"{self.names[place]} is a {type(tensor).__name__}, whose memory a kernel cannot read")
        return copy

    def _bind(self) -> None:
        """Finds where each argument will be among a call's values: the constants, the stream, then the addresses."""
        calls, runs = [], []
        loaded = binaries.load(self.device_index, self.launches, self.upcoming)
        for launch, binary in zip(self.launches, loaded, strict=True):
            runs.append(binary.run)  # This loads the binary, and raises if the card is too small for it.
            # Inductor calls its binaries in this way too. The three Nones are for Triton's profiling hooks.
            header = (*launch.grid, _STREAM, binary.function, binary.packed_metadata, None, None, None)
            calls.append([0 if type(x) is Pointer and x.tensor is None else x for x in (*header, *launch.arguments)])

        arguments = [x for call in calls for x in call]
        self.constants = [x for x in arguments if type(x) is not Pointer and x is not _STREAM]
        pointers = sorted({(x.tensor, x.start) for x in arguments if type(x) is Pointer})
        by_tensor = itertools.groupby(pointers, key=operator.itemgetter(0))
        self.pointers = {self.names.index(name): [start for _, start in own] for name, own in by_tensor}
        """For each tensor's place in a call, the offsets at which kernels point into it."""

        next_constant, stream = itertools.count(), len(self.constants)
        addresses = {pointer: index for index, pointer in enumerate(pointers, stream + 1)}

        def index_of(x: Any) -> int:
            if type(x) is Pointer:
                return addresses[x.tensor, x.start]
            return stream if x is _STREAM else next(next_constant)

        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.calls = [(run, operator.itemgetter(*map(index_of, call))) for run, call in zip(runs, calls, strict=True)]

    def _interpret(self, tensors: Sequence[Any]) -> None:
        """Triton's interpreter takes tensors, not addresses."""
        by_name = {
            name: x if x is None or place in self.strided else x.contiguous()
            for place, (name, x) in enumerate(zip(self.names, tensors, strict=False))
        }
        for launch in self.launches:
            arguments = [x.view(by_name) if isinstance(x, Pointer) else x for x in launch.arguments]
            launch.kernel[launch.grid](*arguments, **launch.options)
