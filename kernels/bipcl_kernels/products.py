"""Matrix products for the fallbacks, on whichever of PyTorch's CPU libraries is faster for the operands.

torch sends fp32 to MKL, which is slow on AMD processors and on thin products, so large ones go to oneDNN.
bf16 goes there anyway.
"""

import torch
from torch import Tensor

ONEDNN_MIN_WORK = 1 << 22
"""Below this many multiply-adds, oneDNN's 15 µs of set-up outweigh its gain."""
THIN_ROWS = 16
"""A product with fewer rows is bound by reading its right operand, and takes about as long as one with this many."""
WORK_PER_COPY = 256
"""oneDNN needs a row-major left operand. Transposing an element for it pays if it serves this many multiply-adds."""


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for matrices or batches of them. The bias is a row."""
    if left.ndim == 3:
        result = left * right if left.shape[2] == 1 else torch.bmm(left, right)
        return result if bias is None else result.add_(bias.unsqueeze(-2))
    if _suits_onednn(left, right):
        height, width = left.shape[0], right.shape[1]
        if left.is_contiguous():
            return _onednn(left, right, bias)
        if width >= WORK_PER_COPY:
            return _onednn(left.contiguous(), right, bias)
        if bias is None and left.T.is_contiguous():
            depth = left.shape[1]
            if height * depth >= WORK_PER_COPY * (height + depth):
                return _onednn(right.T.contiguous(), left.T, None).T.contiguous()
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """total + left @ right, in place. The sum is kept in `dtype`, which may be wider than the operands'."""
    if total is not None and total.ndim == 2 and left.dtype == dtype and not _suits_onednn(left, right):
        return total.addmm_(left, right)
    term = product(left, right)
    term = term if term.dtype == dtype else term.to(dtype)
    return term if total is None else total.add_(term)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        right.numel() * max(left.shape[0], THIN_ROWS) >= ONEDNN_MIN_WORK
        and left.numel() > 0
        and left.dtype == torch.float32
        and left.is_cpu
        and (right.is_contiguous() or right.T.is_contiguous())
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
