"""Matrix products for the fallbacks, on whichever of PyTorch's CPU libraries is faster for the operands."""

import torch
from torch import Tensor

ONEDNN_MIN_WORK = 1 << 23
"""Below this many multiply-adds, oneDNN's 15 µs of set-up outweigh its gain."""


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """left @ right, for matrices or batches of them."""
    if left.ndim == 3 and left.shape[0] > 1:
        return torch.bmm(left, right, out=out)
    if left.ndim == 3:
        return product(left[0], right[0], None if out is None else out[0])[None]
    # oneDNN allocates its result. A wide one would cost more in page faults than the product gains.
    if (out is None or left.shape[1] > right.shape[1]) and _suits_onednn(left, right):
        result = torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")
        return result if out is None else out.copy_(result)
    return torch.mm(left, right, out=out)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """total + left @ right, in place. A sum of several products is kept in `dtype`, which may be wider."""
    if total is not None and total.ndim == 2 and left.dtype == dtype and not _suits_onednn(left, right):
        return total.addmm_(left, right)
    term = product(left, right)
    return term if total is None else total.to(dtype).add_(term.to(dtype))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """torch sends fp32 to MKL, which is slow on AMD processors and on thin products. bf16 goes to oneDNN anyway."""
    return (
        left.numel() * right.shape[1] >= ONEDNN_MIN_WORK
        and left.dtype == torch.float32
        and left.is_cpu
        and left.is_contiguous()
        and (right.is_contiguous() or right.T.is_contiguous())
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
