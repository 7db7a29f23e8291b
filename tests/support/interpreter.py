"""Mends Triton's interpreter where it differs from a GPU: bfloat16, access out of bounds, and the programs' order."""

import collections
import contextlib
import functools

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

extents = []
"""The byte ranges of the running kernel's tensors."""
counts = collections.Counter()
order = []
"""The programs that have yet to run. A GPU promises no order, so they are shuffled."""


def _wrap(owner, name):
    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda self, *args, **kwargs: wrapper(functools.partial(original, self), *args, **kwargs))

    return replace


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    inside = np.zeros(addresses.shape, bool)
    for start, stop in extents:
        inside |= (start <= addresses) & (addresses < stop)
    if not inside.all():
        raise IndexError("a kernel accessed memory outside its tensors")


@functools.cache
def install():
    patched_modules, patch_language = set(), interpreter._patch_lang

    def patch_once_a_launch(function):
        """Triton patches its language again in every call of a device function, which takes a third of the time."""
        if id(function.__globals__) not in patched_modules:
            patched_modules.add(id(function.__globals__))
            return patch_language(function)
        return None

    interpreter._patch_lang = patch_once_a_launch

    @_wrap(GridExecutor, "__call__")
    def run(original, *args, **kwargs):
        extents.clear()
        patched_modules.clear()
        for tensor in args:
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                extents.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()))
        with np.errstate(all="ignore"), _disable_current_modes():  # A GPU runs no torch operation in a kernel.
            return original(*args, **kwargs)

    @_wrap(InterpreterBuilder, "set_grid_dim")
    def shuffle(original, *grid):
        original(*grid)
        order[:] = np.random.default_rng(counts["launches"]).permutation(np.prod(grid))
        counts["launches"] += 1

    @_wrap(InterpreterBuilder, "set_grid_idx")
    def take_next(original, *_):
        original(*map(int, np.unravel_index(order.pop(), interpreter.interpreter_builder.grid_dim)))

    @_wrap(InterpreterBuilder, "create_masked_load")
    def load(original, pointers, mask, *rest):
        _check_bounds(pointers, mask)
        return original(pointers, mask, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def store(original, pointers, value, mask, *rest):
        _check_bounds(pointers, mask)
        return original(pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder, "create_atomic_rmw")
    def atomic(original, operation, pointers, value, mask, *rest):
        _check_bounds(pointers, mask)
        return original(operation, pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder, "create_dot")
    def dot(original, a, b, *rest):
        counts["products"] += 1
        return original(_widen(a), _widen(b), *rest)

    @_wrap(InterpreterBuilder, "cast_impl")
    def cast(original, source, target):
        if target.scalar == tl.bfloat16 and source.dtype.scalar == tl.float32:
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return original(_widen(source), target)


@contextlib.contextmanager
def only_last_program(monkeypatch, skip=()):
    """Runs just the first and the last program along the grid's first axis, and none of the kernels named in `skip`."""
    run, builder = GridExecutor.__call__, interpreter.interpreter_builder

    def run_last(self, *args, **kwargs):
        if self.fn.__name__ not in skip:
            grid, self.grid = self.grid, (min(2, self.grid[0]), *self.grid[1:])

            def set_last(x, y, z):
                builder.grid_dim, builder.grid_idx = grid, (x * (grid[0] - 1), y, z)

            patch.setattr(builder, "set_grid_idx", set_last)
            run(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", run_last)
        yield
