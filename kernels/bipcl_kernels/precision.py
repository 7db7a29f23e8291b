"""Autocast, and the dtypes that the PyTorch fallbacks compute in."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
SAFE_EXPONENT = 40
"""A softmax of base-2 logits within ±this needs no shift by their maximum."""

without_autocast = torch._C._DisableAutocast
"""A context like `torch.autocast(enabled=False)`, for every device at once and at a tenth of the cost."""


def _any_autocast_with_mps() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


# torch's own test leaves MPS out.
any_autocast = _any_autocast_with_mps if torch.backends.mps.is_built() else torch._C._is_any_autocast_enabled


def autocast_inputs(inputs: Any, names: tuple[str, ...]) -> Any:
    """The NamedTuple `inputs`, with the named fields cast as autocast would cast them for a matrix product."""
    return type(inputs)(*[autocast(x) if name in names else x for name, x in zip(inputs._fields, inputs, strict=True)])


def autocast(x: Any) -> Any:
    if not isinstance(x, Tensor) or x.is_meta or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    device_type = x.device.type
    return x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def product_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 stays where it is fast. float16 widens: softmax weights of long rows underflow in it."""
    return x.dtype if x.dtype == torch.bfloat16 and has_fast_bfloat16(x.device) else sum_dtype(x)
