"""Runs an op and its formula side by side."""

import sys
from typing import NamedTuple

import torch

from bipcl_kernels.op import Op

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALVES]


class Target(NamedTuple):
    device: str
    backend: str


def forget_plans():
    for op in Op.instances:
        op.plans.clear()
    for name in ("kernel", "segments"):
        if module := sys.modules.get(f"bipcl_kernels.propagate.{name}"):
            getattr(module._launcher, "cache_clear", lambda: None)()


def poisoned(allocate):
    def allocate_nan(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if tensor.dtype == torch.uint8:
            return tensor.fill_(255)  # These bytes are NaN in every float dtype.
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

    return allocate_nan


def poison_fresh_memory(monkeypatch):
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


def results(function, inputs, dtype, device="cpu"):
    """The outputs, then the inputs' gradients for fixed random output gradients."""
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, incoming)]


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    assert actual.shape == expected.shape
    if expected.numel() == 0:
        return 0.0
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-6)).item()


def assert_matches(op, formula, inputs, dtype=torch.float32, device="cpu"):
    """Holds outputs and gradients to the formula in float64.

    fp32 must be within 1e-4. Half precision may err twice as much as the formula itself does in that dtype,
    plus one rounding.
    """
    inputs = [x.to(dtype) for x in inputs]
    exact = results(formula, inputs, torch.float64)
    limits = [1e-4] * len(exact)
    if dtype in HALVES:
        own_errors = map(relative_error, results(formula, inputs, dtype), exact)
        limits = [2 * error + torch.finfo(dtype).eps for error in own_errors]
    for index, (actual, expected) in enumerate(zip(results(op, inputs, dtype, device), exact, strict=True)):
        error = relative_error(actual, expected)
        assert error <= limits[index], f"result {index} is off by {error:.2e}; the limit is {limits[index]:.2e}"


def moved(tensor, like):
    return None if tensor is None else tensor.to(like.device)
