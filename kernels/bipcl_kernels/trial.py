"""Before `backend=None` trusts a kernel on this machine, it must build, launch and match its formula.

Compilers have bugs, cards have limits, and Triton needs a C compiler. None of that can be known in advance, so each
binary is tried once in a process, on a small input, forward and backward.
"""

import warnings
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .op import Op, Plan, Request, is_capturing

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""A kernel may err by this share of a result's largest value, plus four times the formula's own error in that dtype.

That is well above what rounding does, and far below what a wrong tile does.
"""

STREAMED_ROWS = 1100
"""A sample's length along a kernel's loop. The loop is then cut into parts, each longer than its pipeline."""

failures: dict[tuple[Any, ...], str | None] = {}
"""For each variant that has been tried: why it failed, or None."""


def streamed_rows(dim: int) -> int:
    """Very wide rows are multiplied by cuBLAS, and their formula would take seconds on so many."""
    return STREAMED_ROWS if dim <= 1024 else min(STREAMED_ROWS, 150)


class KernelOp(Op):
    """An op that has Triton kernels, with what it takes to try them."""

    @abstractmethod
    def kernel_plan(self, inputs: Any, options: Any, request: Request) -> Plan:
        """The plan that runs on Triton."""

    @abstractmethod
    def variant(self, inputs: Any, options: Any) -> tuple[Any, ...]:
        """What the kernels' code depends on, besides the device, the dtypes and the gradients that are needed."""

    @abstractmethod
    def sample(self, inputs: Any, options: Any, generator: torch.Generator) -> tuple[Any, Any]:
        """Small inputs on the CPU, and options, that launch the same binaries. Dtypes are set afterwards."""


def passes_trial(op: KernelOp, inputs: Any, options: Any, request: Request) -> bool:
    """Tries the kernels if they are new. Warns once of each cause of failure."""
    key = (
        op.name,
        inputs[0].device,
        torch.backends.cuda.matmul.fp32_precision,
        request.needs_gradient,
        *(x if x is None else x.dtype for x in inputs),
        *op.variant(inputs, options),
    )
    if key not in failures:
        if is_capturing(inputs[0]):  # That says nothing about the kernel, so a later call tries it.
            _warn(op, "it cannot be tried while a CUDA graph is captured; call it once before the capture")
            return False
        # A new thread is outside the caller's autocast, inference mode, checkpointing and dispatch modes.
        with ThreadPoolExecutor(1) as thread:
            cause = thread.submit(_cause_of_failure, op, inputs, options, request).result()
        is_new = cause not in failures.values()
        failures[key] = cause
        if cause is not None and is_new:
            _warn(op, cause)
    return failures[key] is None


def _warn(op: KernelOp, cause: str) -> None:
    message = f"{op.name} runs its PyTorch fallback here, because its Triton kernel failed a trial: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _cause_of_failure(op: KernelOp, like: Any, options: Any, request: Request) -> str | None:
    sample, options = op.sample(like, options, torch.Generator().manual_seed(0))
    inputs = like._make(None if model is None else x.to(model.dtype) for x, model in zip(sample, like, strict=True))
    try:
        actual = _by_kernel(op, inputs, options, request, like[0].device)
    except torch.OutOfMemoryError:  # That says nothing about the kernel.
        raise
    except Exception as error:  # The driver, the C compiler, ptxas and the card each have their own errors.
        return f"{type(error).__name__}: {str(error).strip()}"

    widened = inputs._make(x.double() if x is not None and x.is_floating_point() else x for x in inputs)
    exact = _by_formula(op, widened, options, request)
    rounded = _by_formula(op, inputs, options, request)
    dtypes = [like[0].dtype, *(getattr(like, name).dtype for name in request.needs_gradient)]
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.bfloat16)  # The formula on the CPU does not show what TF32 does.
    tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in dtypes)
    for name, expected in exact.items():
        largest = expected.abs().max().clamp(min=1e-2)  # Some gradients are zero but for rounding.
        own_error = (rounded[name] - expected).abs().max().nan_to_num(0.0, 0.0)
        if not (actual[name] - expected).abs().max() <= tolerance * largest + 4 * own_error:
            return f"{op.name}'s {name} differs from the formula's"
    return None


def _by_formula(op: KernelOp, inputs: Any, options: Any, request: Request) -> dict[str, Tensor]:
    leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in request.needs_gradient}
    outputs = op.formula(inputs._replace(**leaves), options)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), _grad_outputs(outputs)) if leaves else ()
    return _named(outputs, dict(zip(leaves, gradients, strict=True)))


@torch.no_grad()
def _by_kernel(op: KernelOp, inputs: Any, options: Any, request: Request, device: torch.device) -> dict[str, Tensor]:
    """It calls the plan itself, since autograd's thread for the device may be the one that is waiting for the trial."""
    inputs = inputs._make(x if x is None else x.to(device) for x in inputs)
    plan = op.kernel_plan(inputs, options, request)
    results = plan.forward(inputs)
    outputs, saved = results[: op.n_outputs], results[op.first_saved :]
    if not request.needs_gradient:
        return _named(outputs, {})
    gradients = dict(zip(inputs._fields, plan.backward(inputs, saved, _grad_outputs(outputs)), strict=True))
    return _named(outputs, {name: gradients[name] for name in request.needs_gradient})


def _grad_outputs(outputs: Any) -> list[Tensor]:
    """The same on every call. A generator of its own leaves the caller's random numbers as they are."""
    generator = torch.Generator().manual_seed(1)
    return [(1 + torch.rand(x.shape, generator=generator)).bfloat16().to(x) for x in outputs]


def _named(outputs: Any, gradients: dict[str, Any]) -> dict[str, Tensor]:
    results = {f"output {number}": output for number, output in enumerate(outputs, 1)}
    results |= {f"gradient for {name}": gradient for name, gradient in gradients.items()}
    return {name: result.detach().to("cpu", torch.float64) for name, result in results.items()}
