"""Launches Triton kernels at little cost to the host.

A plan binds each kernel's grid, sizes and constants once. A call then only fills in the addresses of its tensors.

Triton compiles a kernel anew for pointers that are not aligned and for sizes that are 1 or a multiple of 16. Here
every pointer is aligned, and what a kernel may assume of its sizes is a constant that its plan passes. A binary
therefore depends only on dtypes and constants, and the one that passed its trial on a small input is the one that
runs on a large input.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16
SMALL_SCRATCH = 1 << 22
COMPILER_OPTIONS = ("num_warps", "num_stages", "debug")

_STREAM = object()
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
        kinds = [x.dtype if isinstance(x, Pointer) else x is None for x in self.arguments]
        constants = [arguments[name] for name in kernel.arg_names if name.isupper()]
        self.variant = (kernel, *kinds, *constants, *self.options.values())
        """All that the binary depends on. Compile-time parameters are those in capitals."""

    def binary(self, device_index: int) -> Any:
        key = (device_index, self.variant)
        if key not in _binaries:
            dtypes = [x.dtype if isinstance(x, Pointer) else x for x in self.arguments]
            _binaries[key] = self.kernel.warmup(*dtypes, grid=self.grid, **self.options)
        return _binaries[key]


class Launcher:
    """Runs launches one after the other, on the current stream of `device`, whichever device is current.

    A call brings the tensors that `names` lists, in that order. One that no pointer names may be None. One that is
    not contiguous or not aligned is copied first, so those that kernels write must be both. Those in `strided`
    keep their strides, which the kernels must have been told.
    """

    def __init__(
        self, device: torch.device, names: Sequence[str], launches: Sequence[Launch], strided: Sequence[str] = ()
    ) -> None:
        self.strided = {place for place, name in enumerate(names) if name in strided}
        self.device_index = device.index or 0
        self.names = names
        self.launches = [launch for launch in launches if all(launch.grid)]
        self.calls: list[tuple[Callable[..., None], Callable[..., Any]]] = []
        """For each launch, its binary's function and what picks that function's arguments from a call's values."""

    def __call__(self, *tensors: Any) -> None:
        if not self.calls:
            if not self.launches or triton.knobs.runtime.interpret:
                return self._interpret(tensors)
            self._load()
        if torch.cuda.current_device() != self.device_index:
            with torch.cuda.device(self.device_index):
                return self(*tensors)

        values = [*self.constants, self.current_stream(self.device_index)]
        for place in self.tensor_places:
            tensor = tensors[place]
            address = tensor.data_ptr()
            if address % ALIGNMENT or not (tensor.is_contiguous() or place in self.strided):
                return self(*tensors[:place], self._copy(tensor, place), *tensors[place + 1 :])
            values.append(address)
        for address_place, start in self.parts:
            values.append(values[address_place] + start)
        for run, pick_arguments in self.calls:
            run(*pick_arguments(values))
        return None

    def _copy(self, tensor: Tensor, place: int) -> Tensor:
        if place in self.strided:
            return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        return tensor.clone(memory_format=torch.contiguous_format)

    def _load(self) -> None:
        """Compiles what is new, and finds where each argument will be among a call's values.

        Those are the constants, the stream, the tensors' addresses, and the addresses of parts of tensors.
        """
        with torch.cuda.device(self.device_index):
            binaries = [launch.binary(self.device_index) for launch in self.launches]
            runs = [binary.run for binary in binaries]  # This loads one, and raises if the card is too small for it.
        # Inductor calls its binaries in this way too. The three Nones are for Triton's profiling hooks.
        calls = [
            [*launch.grid, _STREAM, binary.function, binary.packed_metadata, None, None, None, *launch.arguments]
            for launch, binary in zip(self.launches, binaries, strict=True)
        ]

        arguments = list(itertools.chain(*calls))
        constants = {_identity(x): x for x in arguments if not isinstance(x, Pointer) and x is not _STREAM}
        pointers = {_identity(x) for x in arguments if isinstance(x, Pointer)}
        tensors = sorted({(name, 0) for name, _ in pointers})
        parts = sorted(pointers.difference(tensors))
        places = {value: place for place, value in enumerate([*constants, _identity(_STREAM), *tensors, *parts])}
        pickers = [operator.itemgetter(*[places[_identity(x)] for x in call]) for call in calls]

        self.constants = list(constants.values())
        self.tensor_places = [self.names.index(name) for name, _ in tensors]
        self.parts = [(places[name, 0], start) for name, start in parts]
        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.calls = list(zip(runs, pickers, strict=True))

    def _interpret(self, tensors: Sequence[Any]) -> None:
        """Triton's interpreter takes tensors, not addresses."""
        by_name = {
            name: x if x is None or place in self.strided else x.contiguous()
            for place, (name, x) in enumerate(zip(self.names, tensors, strict=True))
        }
        for launch in self.launches:
            arguments = [x.view(by_name[x.tensor]) if isinstance(x, Pointer) else x for x in launch.arguments]
            launch.kernel[launch.grid](*arguments, **launch.options)


def _identity(argument: Any) -> Any:
    """What tells one of a launch's values from another. Equality would not do, since 1 == 1.0."""
    return (argument.tensor, argument.start) if isinstance(argument, Pointer) else id(argument)
